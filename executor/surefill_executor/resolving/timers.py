"""Measures the durations that the verdict needs."""

import math
import time
from collections.abc import Callable

from surefill_executor.domain.evidence import Evidence
from surefill_executor.domain.send_errors import SendAction
from surefill_executor.domain.transaction import Transaction
from surefill_executor.domain.verdict import ElapsedTimes
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.key_state import KeyState
from surefill_infra.evm.rpc import Nodes

MAX_BUMPED_TRANSACTIONS = 64
"""Of a key's stuck transactions, only the first are bumped because blocks skipped them."""
MAX_RESEND_BACKOFF = 8
_REPLACEMENT_ACTIONS = SendAction.REPRICE, SendAction.RAISE_TIP, SendAction.USE_TRAILER


class Timers:
    def __init__(
        self, key: KeyState, broadcaster: Broadcaster, nodes: Nodes, clock: Callable[[], float]
    ) -> None:
        self._key, self._broadcaster, self._nodes, self._clock = key, broadcaster, nodes, clock
        self._started_at = self._advanced_at = time.monotonic()
        self._chain_nonce, self._advanced_block = -1, 0
        self._unexplained_since: dict[int, float] = {}
        self._untraced_since: dict[int, float] = {}
        self._inconclusive_since: dict[int, float] = {}

    def record_chain_nonce(self, chain_nonce: int, head_number: int) -> None:
        # Only an increase counts: two nodes that disagree would otherwise look like steady progress.
        if chain_nonce > self._chain_nonce:
            self._chain_nonce = chain_nonce
            self._advanced_at = time.monotonic()
            self._advanced_block = head_number

    def measure_inconclusive_s(self, transaction: Transaction) -> float:
        """Return how long `transaction` has been mined with an item's result unknown."""
        now = time.monotonic()
        return now - self._inconclusive_since.setdefault(transaction.id, now)

    def reset_timers(self, transaction: Transaction, *, is_conclusive: bool) -> None:
        if is_conclusive:
            self._inconclusive_since.pop(transaction.id, None)
        self._unexplained_since.pop(transaction.id, None)
        self._untraced_since.pop(transaction.id, None)

    def measure_elapsed(self, transaction: Transaction, evidence: Evidence | None) -> ElapsedTimes:
        now = time.monotonic()
        is_explained = evidence is not None and (
            not evidence.nonce_used or any(r.canonical for r in evidence.receipts)
        )
        is_untraced = evidence is not None and not is_explained and evidence.user is None
        if is_explained:
            self._unexplained_since.pop(transaction.id, None)
        if evidence and not is_untraced:
            self._untraced_since.pop(transaction.id, None)
        state = self._broadcaster.find_state(transaction)
        rejected_s = now - state.action_since if state else 0
        return ElapsedTimes(
            now=self._clock(),
            no_response_s=now - max(self._started_at, self._nodes.last_reply_at),
            unexplained_s=0
            if is_explained
            else now - self._unexplained_since.setdefault(transaction.id, now),
            untraced_s=now - self._untraced_since.setdefault(transaction.id, now) if is_untraced else 0,
            idle_s=self.measure_idle_s(transaction),
            skipped_block_count=self._count_skipped_blocks(transaction, evidence.head.number)
            if evidence
            else 0,
            # Half a second keeps a node that rejects every price from causing a bump at each pass.
            needs_replacement=bool(state and state.action in _REPLACEMENT_ACTIONS and rejected_s > 0.5),
            # Up to the last rejection: an attempt that waits outside the window is not being rejected.
            unsendable_s=state.sent_at - state.action_since
            if state and state.action is SendAction.CANCEL
            else 0,
        )

    def measure_idle_s(self, transaction: Transaction) -> float:
        """Return the time since the last broadcast, divided by the resend backoff, or infinity if none."""
        if (state := self._broadcaster.find_state(transaction)) is None:
            return math.inf
        if self._broadcaster.is_enqueued(transaction.nonce):
            return 0
        backoff = min(1 << state.resend_count, MAX_RESEND_BACKOFF)
        return (time.monotonic() - max(state.sent_at, self._advanced_at)) / backoff

    def _count_skipped_blocks(self, transaction: Transaction, head_number: int) -> int:
        """Count the blocks that skipped `transaction`, only after a resend, since a node may have lost it."""
        state = self._broadcaster.find_state(transaction)
        is_near_front = transaction.nonce < (self._key.chain_nonce or 0) + MAX_BUMPED_TRANSACTIONS
        if not (state and is_near_front and state.resend_count and state.accepted_block is not None):
            return 0
        if self._broadcaster.is_enqueued(transaction.nonce) or time.monotonic() - state.sent_at < 1:
            return 0
        return head_number - max(state.accepted_block, self._advanced_block)
