"""Learns how many unmined transactions of one key the nodes' pools accept."""

import time

import structlog

from surefill_executor.sending.key_state import MAX_WINDOW, KeyState

log = structlog.get_logger()

GUARANTEED_WINDOW = 16
GROW_AFTER_S = 60
RESTORE_AFTER_S = 2
"""A limit below `GUARANTEED_WINDOW` is most likely temporary congestion."""


class PoolWindow:
    def __init__(self, key: KeyState, max_transactions: int | None = None) -> None:
        """`max_transactions` is the pool's limit, where the chain's profile has one."""
        self._key, self._resized_at = key, 0.0
        key.window = self._max_transactions = max_transactions or MAX_WINDOW

    def set_size(self, size: int) -> None:
        self._key.window, self._resized_at = min(size, self._max_transactions), time.monotonic()
        log.info("window", key=self._key.address, transactions=self._key.window)

    def grow_if_due(self, *, is_rejected: bool) -> None:
        window, unchanged_s = self._key.window, time.monotonic() - self._resized_at
        if window >= self._max_transactions:
            return
        if window < GUARANTEED_WINDOW and unchanged_s > RESTORE_AFTER_S and not is_rejected:
            self.set_size(GUARANTEED_WINDOW)
        elif unchanged_s > GROW_AFTER_S:
            self.set_size(2 * window)
