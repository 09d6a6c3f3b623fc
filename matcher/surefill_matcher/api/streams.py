"""Committed changes as numbered streams, one for each channel and market or owner."""

import asyncio
import time
from collections import defaultdict, deque
from typing import Any

from pydantic import BaseModel

from surefill_matcher.api.book_snapshots import BookSnapshots
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.interface.wire import Channel, Message, MessageType, Trade
from surefill_matcher.read_model import views

MAX_HISTORY_BYTES = 2**20
"""How much of a stream is kept for resumption."""
MAX_BACKLOG_BYTES = 4 * 2**20
"""A subscriber with a larger backlog, not counting its largest frame, is disconnected."""
RESUME_TIMEOUT_S = 120
SNAPSHOT_TRADE_COUNT = 100
ORDERS_PER_PAGE = 250
"""Orders are encoded in pages of this size, and trading continues between pages."""

Topic = tuple[Channel, str]


def encode_message(message: BaseModel) -> bytes:
    return message.__pydantic_serializer__.to_json(message, exclude_unset=True)


class Subscriber:
    """One connection's backlog of frames. Adding to it never blocks."""

    def __init__(self) -> None:
        self.disconnected: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._backlog: list[bytes] = []
        self._has_frames = asyncio.Event()
        self._backlog_bytes = self._max_frame_bytes = 0

    def add_frames(self, *frames: bytes) -> None:
        if self._backlog_bytes > MAX_BACKLOG_BYTES + self._max_frame_bytes:
            self.disconnect("too slow")
        elif not self.disconnected.done():
            for frame in frames:
                self._backlog.append(frame)
                self._backlog_bytes += len(frame)
                self._max_frame_bytes = max(self._max_frame_bytes, len(frame))
            self._has_frames.set()

    async def wait_for_frames(self) -> None:
        await self._has_frames.wait()

    def drain_backlog(self) -> list[bytes]:
        frames, self._backlog, self._backlog_bytes = self._backlog, [], 0
        self._has_frames.clear()
        return frames

    def disconnect(self, reason: str) -> None:
        if not self.disconnected.done():
            self.disconnected.set_result(reason)


class Stream:
    def __init__(self, topic: Topic) -> None:
        self._topic = topic
        # Numbering starts from the clock, so a `seq` from before a restart is never reused.
        self.seq = int(time.time() * 1e6)
        self.subscribers: set[Subscriber] = set()
        self.last_subscribed_at = time.monotonic()
        self.newest_trades: dict[int, Trade] | None = None
        """The snapshot of a trades stream, by id. None if it must be read from the store."""
        self._history: deque[bytes] = deque()
        self._history_bytes = 0

    def encode_frame(self, message_type: MessageType, seq: int, **content: Any) -> bytes:
        channel, name = self._topic
        if channel != "orders":
            content["symbol"] = name
        return encode_message(Message.model_construct(type=message_type, channel=channel, seq=seq, **content))

    def publish_message(self, message_type: MessageType, **content: Any) -> None:
        self.seq += 1
        if content.get("taken_back"):
            self.newest_trades = None
        elif (newest := self.newest_trades) is not None:
            newest.update(
                (t.trade_id, t)
                for t in content["trades"]
                if message_type != "amendment" or t.trade_id in newest
            )
            self.newest_trades = dict(sorted(newest.items())[-SNAPSHOT_TRADE_COUNT:])
        self._history.append(frame := self.encode_frame(message_type, self.seq, **content))
        self._history_bytes += len(frame)
        while self._history_bytes > MAX_HISTORY_BYTES:
            self._history_bytes -= len(self._history.popleft())
        for subscriber in self.subscribers:
            subscriber.add_frames(frame)

    def get_frames_since(self, seq: int) -> list[bytes] | None:
        """Return the frames after `seq`, or None if the history no longer has all of them."""
        start = len(self._history) - (self.seq - seq)
        return list(self._history)[start:] if 0 <= start <= len(self._history) else None


class Streams:
    """A stream exists only while it has a subscriber or may be resumed, so other changes cost nothing."""

    def __init__(self) -> None:
        self.subscribers: set[Subscriber] = set()
        self.books = BookSnapshots()
        self._streams: dict[Topic, Stream] = {}

    def get_stream(self, topic: Topic) -> Stream:
        if topic not in self._streams:
            self._streams[topic] = Stream(topic)
        return self._streams[topic]

    def prune_idle(self) -> None:
        now = time.monotonic()
        for topic, stream in list(self._streams.items()):
            if stream.subscribers:
                stream.last_subscribed_at = now
            elif now - stream.last_subscribed_at > RESUME_TIMEOUT_S:
                del self._streams[topic]

    def close(self, reason: str) -> None:
        self._streams.clear()
        for subscriber in self.subscribers:
            subscriber.disconnect(reason)

    def publish_changes(self, ledger: Ledger) -> None:
        self.books.update_levels(ledger)
        if not self._streams:
            return
        changes = ledger.changes
        messages: dict[tuple[Topic, MessageType], dict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )
        corrections = [e.reservation for e in changes.audit if e.kind in ("taken_back", "booked_late")]
        corrected_ids = {id for reservation in corrections for id in (reservation.id, *reservation.amounts)}
        topic: Topic

        for (symbol, is_bid, price), size_before in changes.levels.items():
            size = ledger.books[symbol].get_side(is_bid).get_size_at(price)
            if (topic := ("book", symbol)) in self._streams and size != size_before:
                content = messages[topic, "update"]
                content["bids"] += views.build_levels([(price, size)] if is_bid else [])
                content["asks"] += views.build_levels([] if is_bid else [(price, size)])
        for id, before in changes.reservations.items():
            after = ledger.reservations[id]
            if (topic := ("trades", after.symbol)) not in self._streams:
                continue
            taker = ledger.orders[after.taker_id]
            old_trades, new_trades = (
                views.build_wire_trades(before, taker) if before else [],
                views.build_wire_trades(after, taker),
            )
            if old_trades == new_trades:
                continue
            if before and before.first_trade_id == after.first_trade_id:
                messages[topic, "amendment"]["trades"] += new_trades
            elif id in corrected_ids:
                messages[topic, "correction"]["taken_back"] += old_trades
                messages[topic, "correction"]["trades"] += new_trades
            else:
                messages[topic, "update"]["trades"] += new_trades
        for id in changes.orders:
            if (topic := ("orders", (order := ledger.orders[id]).owner)) in self._streams:
                messages[topic, "correction" if id in corrected_ids else "update"]["orders"].append(
                    views.build_order(order)
                )
        for (topic, message_type), content in messages.items():
            self._streams[topic].publish_message(message_type, **content)
