"""Caches the open settlements that this process has written, so that a fill's rows are not read back."""

from collections.abc import Iterable

import orjson

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import OPEN

MAX_SETTLEMENTS = 10_000
MAX_SETTLEMENT_BYTES = 4096
"""A larger settlement is not cached, which bounds the cache by bytes."""
MAX_CALLDATA_BYTES = 24 * 2**20


def estimate_size(settlement: Settlement) -> int:
    """Return the size in bytes of the fields that callers and contracts can make large."""
    size = len(settlement.summary) + len(settlement.detail or "")
    if settlement.logs or settlement.revert or settlement.depends_on:
        size += len(orjson.dumps((settlement.logs, settlement.revert, settlement.depends_on)))
    return size


class Cache:
    """Holds only committed values. A cache miss is read from the store."""

    def __init__(self) -> None:
        self.settlements: dict[int, Settlement] = {}
        """By `seq`. They are valid only until another process commits."""
        self.calls: dict[int, StoredCall] = {}
        """By `seq`. A posted call never changes, so these are always valid, except for `version`."""
        self._calldata_bytes = 0

    def clear(self) -> None:
        self.settlements.clear()
        self.calls.clear()
        self._calldata_bytes = 0

    def put_committed(self, settlements: Iterable[Settlement], posted: Iterable[StoredCall]) -> None:
        for settlement in settlements:
            if settlement.state not in OPEN or estimate_size(settlement) > MAX_SETTLEMENT_BYTES:
                self.evict_settlement(settlement.seq)
            elif len(self.settlements) < MAX_SETTLEMENTS or settlement.seq in self.settlements:
                self.settlements[settlement.seq] = settlement
        for call in posted:
            if call.seq in self.settlements and self._calldata_bytes < MAX_CALLDATA_BYTES:
                self.calls[call.seq] = call
                self._calldata_bytes += len(call.data)

    def evict_settlement(self, seq: int) -> None:
        self.settlements.pop(seq, None)
        if call := self.calls.pop(seq, None):
            self._calldata_bytes -= len(call.data)
