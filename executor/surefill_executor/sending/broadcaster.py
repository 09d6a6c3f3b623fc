"""Broadcasts one key's stored attempts, lowest nonce first, until a node accepts each."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass

import structlog
from sortedcontainers import SortedDict

from surefill_executor.chain import accounts
from surefill_executor.domain.send_errors import SendAction, classify_send_error
from surefill_executor.domain.transaction import Transaction
from surefill_executor.journal import signed_bytes
from surefill_executor.journal.signing import Draft
from surefill_executor.journal.store import Journal
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.pool_window import GUARANTEED_WINDOW, PoolWindow
from surefill_infra.backoff import ExponentialBackoff
from surefill_infra.errors import Unavailable
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes, RpcError
from surefill_infra.tasks import Wakeup

log = structlog.get_logger()

MAX_BROADCAST_BATCH = 500


@dataclass(slots=True, kw_only=True)
class BroadcastState:
    """The broadcast status of the latest attempt at a nonce. It is only a hint for the next action."""

    tx_hash: str
    sent_at: float
    resend_count: int = 0
    accepted_block: int | None = None
    action: SendAction | None = None
    """The classification of the latest response."""
    action_since: float = 0
    error_message: str = ""
    """The text of the latest response, if it was an error."""

    @property
    def is_accepted(self) -> bool:
        return self.action is not None and self.action.is_accepted

    @property
    def is_first_resend(self) -> bool:
        return self.resend_count == 1 and self.is_accepted

    def is_stuck(self, after_s: float) -> bool:
        """Return whether it has been resent, or has been rejected for `after_s`."""
        is_rejected = self.action is not None and not self.is_accepted
        return self.resend_count > 0 or (is_rejected and time.monotonic() - self.action_since >= after_s)


class Broadcaster:
    def __init__(
        self, key: KeyState, *, nodes: Nodes, follower: Follower, journal: Journal, profile: Profile
    ) -> None:
        self._key, self._nodes, self._follower, self._journal = key, nodes, follower, journal
        self._sends_overlap = profile.stack == "arbitrum"
        self.states: SortedDict[int, BroadcastState] = SortedDict()
        self._unsent: SortedDict[int, bytes] = SortedDict()
        self._wakeup = Wakeup()
        self._window = PoolWindow(key, profile.max_pooled_transactions)
        self._backoff = ExponentialBackoff(0.1, 2)
        self._nonce_increase, self._advanced_block = 0, -2
        self._checked_block, self._checked_at = 0, 0.0
        self._force_repriced_nonce = -1

    def enqueue_attempt(self, nonce: int, tx_hash: str, raw: bytes) -> None:
        """Schedule a broadcast of `raw`, which must be committed to the journal."""
        state = self.states.get(nonce)
        if state and state.tx_hash == tx_hash:
            state.resend_count += 1
        else:
            self.states[nonce] = BroadcastState(tx_hash=tx_hash, sent_at=time.monotonic())
        self._unsent[nonce] = raw
        self._follower.watchers.add(self._key.address)
        self._wakeup.set()

    def enqueue_drafts(self, drafts: Iterable[Draft]) -> None:
        for transaction, _, signed in drafts:
            assert signed.raw
            self.enqueue_attempt(transaction.nonce, transaction.offer, signed.raw)

    def find_state(self, transaction: Transaction) -> BroadcastState | None:
        """Return the state of the transaction's current attempt, or None if that was never enqueued."""
        state = self.states.get(transaction.nonce)
        return state if state and state.tx_hash == transaction.offer else None

    def is_enqueued(self, nonce: int) -> bool:
        return nonce in self._unsent

    def remove_attempt(self, nonce: int) -> None:
        self.states.pop(nonce, None)
        self._unsent.pop(nonce, None)
        self._key.unfunded = self._key.unfunded and bool(self._unsent)

    def remove_mined_attempts(self, nonce: int) -> None:
        """Remove the attempts below `nonce`.

        Only the resolver may call it: it resends any that it sees as unmined.
        """
        for mined in list(self.states.irange(maximum=nonce - 1)):
            self.remove_attempt(mined)
        self.record_chain_nonce(nonce)

    def record_chain_nonce(self, nonce: int) -> None:
        if (
            self._key.chain_nonce is not None
            and nonce > self._key.chain_nonce
            and (view := self._follower.view)
        ):
            self._nonce_increase, self._advanced_block = nonce - self._key.chain_nonce, view.head.number
        if nonce != self._key.chain_nonce:
            self._key.chain_nonce = nonce
            self._wakeup.set()

    async def step(self) -> None:
        await self._wakeup.wait(self._backoff.delay_s or 1)
        self._window.grow_if_due(is_rejected=bool(self._backoff.delay_s))
        if view := self._follower.view:
            await self._check_pool(view.head)
            if self._unsent:
                await self._broadcast_unsent()

    async def _broadcast_unsent(self) -> None:
        # The lowest nonce is always sent, so that a lagging node cannot close the window.
        last = max(self._chain_nonce + self._key.window - 1, self.states.keys()[0])
        sent = {
            nonce: self.states[nonce]
            for nonce in list(self._unsent.irange(maximum=last))[:MAX_BROADCAST_BATCH]
        }
        if not sent:
            return
        errors = await self._nodes.broadcast_transactions(
            [self._unsent[nonce] for nonce in sent], overlap=self._sends_overlap
        )
        self._follower.expect_block()
        for (nonce, state), error in zip(sent.items(), errors, strict=True):
            self._record_response(nonce, state, error)
        rejected = {nonce: state for nonce, state in sent.items() if not state.is_accepted}
        self._key.unfunded = any(state.action is SendAction.FUND for state in rejected.values())
        if overflowed := [
            nonce for nonce, state in rejected.items() if state.action is SendAction.SHRINK_WINDOW
        ]:
            self._window.set_size(max(1, overflowed[0] - self._chain_nonce))
        if rejected:
            cause = rejected[min(rejected)].error_message
            log.warning("send_refused", key=self._key.address, count=len(rejected), cause=cause)
            self._key.send_cause = f"a node rejects it: {cause}"
            self._backoff.increase()
        else:
            self._key.send_cause = None
            self._backoff.reset()
            self._wakeup.set()
        if sent[min(sent)].resend_count:
            await self._check_resend(sent, all_accepted=not rejected)

    def _record_response(self, nonce: int, state: BroadcastState, error: Unavailable | None) -> None:
        action = SendAction.RETRY if error else SendAction.WATCH
        if isinstance(error, RpcError):
            action = classify_send_error(str(error))
        state.sent_at, state.error_message = time.monotonic(), str(error or "")
        if action is not state.action:
            state.action, state.action_since = action, state.sent_at
        if action.is_accepted:
            if state.accepted_block is None and (view := self._follower.view):
                state.accepted_block = view.head.number
            if self.states.get(nonce) is state:
                self._unsent.pop(nonce, None)

    async def _check_pool(self, head: Block) -> None:
        """Rebroadcast each unverified attempt that the pool does not count in its pending nonce.

        An accepted attempt is unverified when its first resend is due, or when a block has excluded it.
        """
        unverified = {
            n: o for n in self._unsent if (o := self.states[n]).is_first_resend
        } | self._find_excluded_attempts(head)
        if not unverified or (pending := await self._fetch_pending_nonce()) is None:
            return
        for nonce, state in unverified.items():
            if nonce < pending and nonce in self._unsent and self.states[nonce].is_first_resend:
                state.sent_at = time.monotonic()
                del self._unsent[nonce]
        if lost := {n: o for n, o in unverified.items() if n >= pending and n not in self._unsent}:
            raws = await self._journal.read(
                signed_bytes.read_signed_bytes, [o.tx_hash for o in lost.values()]
            )
            self._unsent.update((n, raws[o.tx_hash]) for n, o in lost.items() if self.states.get(n) is o)

    def _find_excluded_attempts(self, head: Block) -> dict[int, BroadcastState]:
        """Return accepted attempts that `head` excluded.

        A node may evict them, and waiting for a stall is slow.
        """
        # A nonce can be seen to advance just before the head that advanced it.
        is_new = self._checked_block != head.number <= self._advanced_block + 1
        if not is_new or time.monotonic() < self._checked_at + 1:
            return {}
        self._checked_block = head.number
        excluded = {
            nonce: state
            for nonce in self.states.irange(
                self._chain_nonce, self._chain_nonce + min(2 * self._nonce_increase, MAX_BROADCAST_BATCH)
            )
            if (state := self.states[nonce]).accepted_block is not None
            and state.accepted_block < head.number
            and state.tx_hash not in head.transactions
        }
        if excluded:
            self._checked_at = time.monotonic()
        return excluded

    async def _check_resend(self, sent: dict[int, BroadcastState], *, all_accepted: bool) -> None:
        """Handle a resend that a node accepted but does not count in the pending nonce."""
        lowest, first = next(iter(sent.items()))
        may_be_gapped = (
            first.action is SendAction.KNOWN and self._force_repriced_nonce != lowest == self._key.chain_nonce
        )
        may_be_limited = all_accepted and len(sent) > GUARANTEED_WINDOW
        if not (may_be_gapped or may_be_limited) or (pending := await self._fetch_pending_nonce()) is None:
            return
        if may_be_gapped and pending == lowest:
            # The pool treats it as gapped, and only a replacement promotes it. That is tried once per nonce,
            # since a halted sequencer with a private pool looks the same.
            self._force_repriced_nonce = lowest
            first.action = SendAction.REPRICE
            first.action_since = time.monotonic()
        elif may_be_limited and self._chain_nonce < pending <= max(sent):
            # geth returns a hash even for a transaction that it does not keep.
            self._window.set_size(max(GUARANTEED_WINDOW, pending - self._chain_nonce))
            for nonce in list(self.states.irange(minimum=pending)):
                self.remove_attempt(nonce)

    @property
    def _chain_nonce(self) -> int:
        return self._key.chain_nonce or 0

    async def _fetch_pending_nonce(self) -> int | None:
        """Return the nonce below which the pool has our transactions. A forwarding node counts none."""
        with contextlib.suppress(Unavailable):
            return await accounts.fetch_nonce(self._nodes, self._key.address, "pending")
        return None
