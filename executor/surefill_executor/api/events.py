"""`/v1/events`: every change, in order, as server-sent events."""

import asyncio
import contextlib
import time

from aiohttp import web
from pydantic import BaseModel, Field

from surefill_executor.api.position import check_position
from surefill_executor.interface import wire
from surefill_executor.journal import rows
from surefill_executor.journal.store import Journal
from surefill_executor.publishing.event_cache import EventCache
from surefill_infra.errors import Unavailable
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute

HEARTBEAT_INTERVAL_S = 5
WRITE_TIMEOUT_S = 60
PAGE_SIZE = 500
"""Events per write. A stalled reader holds one page in memory."""


class EventsQuery(BaseModel, frozen=True):
    after: wire.Cursor | None = None


class _ResumeHeader(BaseModel, frozen=True):
    after: wire.Cursor = Field(alias="Last-Event-ID")


class _EventsPrunedError(Exception):
    """The next events of a reader have been pruned."""


class EventsApi:
    def __init__(self, journal: Journal, event_cache: EventCache) -> None:
        self._journal, self._event_cache = journal, event_cache
        self._catch_up_lock = asyncio.Lock()
        self._catch_up_delay_s = 0.0

    def build_routes(self) -> list[HttpRoute]:
        return [
            HttpRoute(
                method="GET",
                path="/v1/events",
                handler=self.stream_events,
                operation_id="events",
                access=Access.READ,
                query=EventsQuery,
                headers=("Last-Event-ID", wire.POSITION_HEADER),
                response_model="text/event-stream",
            )
        ]

    async def stream_events(self, request: HttpRequest) -> web.StreamResponse:
        """Stream every change after `Last-Event-ID` or `after`, or from the start, in order with no gap."""
        feed, seq = self._journal.feed, await self._read_start_seq(request)
        stream = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
        )
        await stream.prepare(request.request)
        # The reader resumes from its last id, so closing the stream handles each of these errors.
        with contextlib.suppress(Unavailable, ConnectionError, TimeoutError, _EventsPrunedError):
            await stream.write(b": open\n\n")
            while not feed.closed:
                await feed.wait_for_change(seq, HEARTBEAT_INTERVAL_S)
                frames = await self._read_frames_throttled(seq)
                seq += len(frames)
                async with asyncio.timeout(WRITE_TIMEOUT_S):
                    await stream.write(b"".join(frames) or b":\n\n")
                await asyncio.sleep(0)
        return stream

    async def _read_start_seq(self, request: HttpRequest) -> int:
        """Return the `seq` after which the stream starts. Raise a 410 or 412 if the journal lacks it."""
        if last_event_id := request.request.headers.get("Last-Event-ID", "").strip():
            seq: int | None = request.validate_values(_ResumeHeader, {"Last-Event-ID": last_event_id}).after
        else:
            seq = request.parse_query(EventsQuery).after
        await check_position(request, self._journal)
        header = await self._journal.read(rows.read_header)
        seq = header.pruned_seq if seq is None else seq
        if seq > header.event_seq:
            problem = f"is ahead of this journal, which ends at {header.event_seq} and may be an old back-up"
            raise HttpError(412, problem, field="Last-Event-ID")
        if seq < header.pruned_seq:
            raise HttpError(410, f"events up to {header.pruned_seq} have been pruned", field="Last-Event-ID")
        return seq

    async def _read_frames_throttled(self, seq: int) -> list[bytes]:
        """Readers more than a page behind share a lock, and together use at most half of the loop's time."""
        if self._journal.feed.cursor - seq <= PAGE_SIZE:
            return await self._read_frames(seq)
        async with self._catch_up_lock:
            await asyncio.sleep(self._catch_up_delay_s)
            started_at = time.monotonic()
            frames = await self._read_frames(seq)
            self._catch_up_delay_s = min(time.monotonic() - started_at, 0.1)
            return frames

    async def _read_frames(self, seq: int) -> list[bytes]:
        is_behind = seq < self._journal.feed.cursor
        page = await self._event_cache.read_page(seq, PAGE_SIZE)
        if is_behind and (not page or page[-1].seq != seq + len(page)):
            raise _EventsPrunedError
        return [b"id: %d\nevent: %b\ndata: %b\n\n" % (event.seq, event.type, event.json) for event in page]
