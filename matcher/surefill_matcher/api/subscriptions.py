"""Subscribes to a stream: a snapshot or the missed frames, and then every later message."""

from functools import partial

from surefill_infra.errors import Unavailable
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.api.streams import (
    ORDERS_PER_PAGE,
    SNAPSHOT_TRADE_COUNT,
    Stream,
    Subscriber,
    Topic,
    encode_message,
)
from surefill_matcher.domain.orders import Order
from surefill_matcher.read_model import reports, views
from surefill_matcher.store.command_loop import CommandLoop


async def subscribe_to_topic(
    exchange: Exchange, subscriber: Subscriber, topic: Topic, since_seq: int | None
) -> Stream:
    """Subscribe so that no commit falls between the snapshot and the first update."""
    channel, name = topic
    if stream := await exchange.pacer.run(
        channel, partial(_try_subscribe, exchange, subscriber, topic, since_seq)
    ):
        return stream
    async with exchange.pacer.get_owner_lock(name, channel):
        return await _subscribe_to_orders(exchange, subscriber, topic)


async def _try_subscribe(
    exchange: Exchange, subscriber: Subscriber, topic: Topic, since_seq: int | None
) -> Stream | None:
    """Return None if a snapshot of orders is needed, since that may be too large for one step."""
    (channel, name), commands, stream = topic, exchange.require_active(), exchange.streams.get_stream(topic)
    if since_seq is not None and (missed := stream.get_frames_since(since_seq)) is not None:
        subscriber.add_frames(stream.encode_frame("resumed", since_seq), *missed)
    elif channel == "book":
        book = exchange.streams.books.get_json(name, None)
        subscriber.add_frames(b'{"type":"snapshot","channel":"book","seq":%d,%b' % (stream.seq, book[1:]))
    elif channel == "trades":
        if stream.newest_trades is None:
            await _load_trades(commands, stream, name)
        subscriber.add_frames(
            stream.encode_frame("snapshot", stream.seq, trades=list((stream.newest_trades or {}).values()))
        )
    else:
        return None
    stream.subscribers.add(subscriber)
    return stream


async def _load_trades(commands: CommandLoop, stream: Stream, symbol: str) -> None:
    """Load the newest trades. The stream then keeps them current, so later subscribers need no query."""
    async with commands.lock_ledger():
        page = await commands.database.read(
            partial(reports.read_trades, symbol=symbol, limit=SNAPSHOT_TRADE_COUNT)
        )
        stream.newest_trades = {trade.trade_id: trade for trade in reversed(page.trades)}


async def _subscribe_to_orders(exchange: Exchange, subscriber: Subscriber, topic: Topic) -> Stream:
    """Orders are immutable, so a list of them can be encoded page by page while trading continues."""
    (channel, owner), buffer = topic, Subscriber()

    async def capture_orders() -> tuple[Stream, int, list[Order]]:
        async with exchange.require_active().lock_ledger() as ledger:
            stream = exchange.streams.get_stream(topic)
            stream.subscribers.add(buffer)
            return (
                stream,
                stream.seq,
                list(map(ledger.orders.__getitem__, ledger.ids_by_owner.get(owner, ()))),
            )

    async def encode_page(start: int) -> list[bytes]:
        return [
            encode_message(views.build_order(order))
            for order in orders[start : start + ORDERS_PER_PAGE]
            if order.is_live
        ]

    stream, seq, orders = await exchange.pacer.run(channel, capture_orders)
    try:
        encoded: list[bytes] = []
        for start in range(0, len(orders), ORDERS_PER_PAGE):
            encoded += await exchange.pacer.run(channel, partial(encode_page, start))
    finally:
        stream.subscribers.discard(buffer)
    if buffer.disconnected.done():
        raise Unavailable("the orders changed too fast for a snapshot; subscribe again")
    template = b'{"type":"snapshot","channel":"orders","seq":%d,"orders":[%b]}'
    subscriber.add_frames(template % (seq, b",".join(encoded)), *buffer.drain_backlog())
    stream.subscribers.add(subscriber)
    return stream
