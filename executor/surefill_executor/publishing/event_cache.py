"""Serializes each event once, for every reader of the stream and every webhook."""

import itertools
from collections import OrderedDict
from typing import NamedTuple

from surefill_executor.domain.settlement import Change
from surefill_executor.journal.store import Journal
from surefill_executor.read_model import views
from surefill_infra import compact_json

MAX_CACHED_EVENTS = 10_000
MAX_CACHED_BYTES = 16 * 2**20


class SerializedEvent(NamedTuple):
    seq: int
    type: bytes
    at: float
    json: bytes


class EventCache:
    def __init__(self, journal: Journal) -> None:
        self._feed, self._journal_identity = journal.feed, journal.identity
        self._events_by_seq: OrderedDict[int, SerializedEvent] = OrderedDict()
        self._cached_bytes = 0

    async def read_page(self, seq: int, limit: int) -> list[SerializedEvent]:
        """Return up to `limit` events after `seq`. Pruned events are skipped."""
        cached_seqs = itertools.takewhile(self._events_by_seq.__contains__, range(seq + 1, seq + 1 + limit))
        page = list(map(self._events_by_seq.__getitem__, cached_seqs))
        if len(page) < limit:
            changes = await self._feed.get_changes_after(seq + len(page), limit - len(page))
            page += map(self._serialize_change, changes)
        while len(self._events_by_seq) > MAX_CACHED_EVENTS or self._cached_bytes > MAX_CACHED_BYTES:
            _, evicted = self._events_by_seq.popitem(last=False)
            self._cached_bytes -= len(evicted.json)
        return page

    def _serialize_change(self, change: Change) -> SerializedEvent:
        if change.seq not in self._events_by_seq:
            json = compact_json.encode_json(views.build_event(change, self._journal_identity))
            self._events_by_seq[change.seq] = SerializedEvent(
                change.seq, change.type.encode(), change.at, json
            )
            self._cached_bytes += len(json)
        return self._events_by_seq[change.seq]
