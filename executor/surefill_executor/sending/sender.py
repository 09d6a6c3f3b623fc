"""Claims queued settlements for one key, runs their preflight, and dispatches those that pass."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from surefill_executor.chain.simulator import Environment
from surefill_executor.domain import routes
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.limits import InFlightLimits
from surefill_executor.domain.preflight_results import PreflightResult, Rejection
from surefill_executor.domain.routes import BatchedRoute
from surefill_executor.domain.states import Reason
from surefill_executor.journal import expiry, signing
from surefill_executor.journal.claims import Work
from surefill_executor.journal.in_flight import Snapshot
from surefill_executor.journal.store import Journal
from surefill_executor.sending.dispatcher import Dispatcher
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.preflight import EarlyPass, Preflight
from surefill_executor.sending.wallet import Allowance, Wallet
from surefill_executor.sending.work_queue import Claim, WorkQueue
from surefill_infra.errors import Unavailable
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.follower import ChainHead
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes
from surefill_infra.tasks import cancel_tasks, compute_linger_s

MAX_CLAIM_SIZE = 2000
"""The maximum number of settlements in one claim."""
CLAIM_INTERVAL_S = 0.1
"""The interval between claims under load. Small claims cost more CPU and more gas per fill."""
STALLED_CLAIM_DELAY_S = 1
EXPIRY_INTERVAL_S = 2

_ChainState: TypeAlias = tuple[ChainHead, Allowance | None, EarlyPass | None]


class _Prefetch(NamedTuple):
    """A fetch of the chain state for a single call, started while that call was being committed."""

    call: StoredCall
    snapshot: Snapshot
    task: asyncio.Task[_ChainState]


class Sender:
    def __init__(
        self,
        key: KeyState,
        *,
        queue: WorkQueue,
        wallet: Wallet,
        preflight: Preflight,
        dispatcher: Dispatcher,
        journal: Journal,
        in_flight: InFlightLimits,
        nodes: Nodes,
        batched: BatchedRoute | None,
        profile: Profile,
        dry_run: bool,
    ) -> None:
        self._key, self._queue, self._wallet = key, queue, wallet
        self._preflight, self._dispatcher = preflight, dispatcher
        self._journal, self._in_flight, self._nodes = journal, in_flight, nodes
        self._batched, self._profile, self._dry_run = batched, profile, dry_run
        self._last_state: tuple[Block, Allowance] | None = None
        """The latest head and allowance, unless the key could not sign then."""
        self._expiry_due_at = 0.0
        self._unsigned_count = 0
        """How many calls the latest preflight deferred or rejected."""
        self._is_waiting = False
        self._incoming_call: StoredCall | None = None

    def prefetch_call(self, call: StoredCall) -> bool:
        """Start simulating `call`, which is being committed. Return False if this key is not idle."""
        if is_idle := self._is_waiting and self._last_state is not None and not self._key.stalled:
            self._incoming_call = call
            self._key.wake_sender.set()
        return is_idle

    async def step(self) -> None:
        call, self._incoming_call = self._incoming_call, None
        if not (call and self._last_state):
            await self._process_next_claim(None)
            return
        snapshot = await self._queue.read_snapshot(self._key.address)
        task = asyncio.create_task(self._fetch_chain_state([call], snapshot, *self._last_state))
        try:
            if not await self._find_work():
                await self._key.wake_sender.wait(0.25)
            await self._process_next_claim(_Prefetch(call, snapshot, task))
        finally:
            await cancel_tasks(task)

    async def _process_next_claim(self, prefetch: _Prefetch | None) -> None:
        key = self._key
        if not self._last_state:
            await self._refresh_wallet()
        if not self._last_state or not (work := await self._find_work()):
            await self._wait_for_work()
            return
        if key.stalled and not await self._is_unclaimed_after_delay(work):
            return
        last_state, per_transaction = self._last_state, self._dispatcher.calls_per_transaction
        limit = min(last_state[1].transaction_count * per_transaction, max(work.share, per_transaction))
        # Calls that are not signed take no nonce, so a long run of them is processed in growing claims.
        limit = min(MAX_CLAIM_SIZE, max(limit, 2 * self._unsigned_count))
        claim = await self._queue.claim_calls(key.address, work, limit)
        call_count, unsigned_seqs = len(claim.calls), {call.seq for call in claim.calls}
        next_claim_at = time.monotonic() + compute_linger_s(call_count, CLAIM_INTERVAL_S)
        try:
            if (claim := await self._exclude_calls_of_other_keys(claim)).calls:
                await self._send_claim(
                    claim, await self._get_chain_state(claim, last_state, prefetch), unsigned_seqs
                )
            elif not call_count:
                await key.wake_sender.wait(0.25)
        except Unavailable as outage:
            key.queue_cause = str(outage)
            await self._queue.publish_release(key.address)
            raise
        finally:
            self._queue.release_claim(key.address)
            for seq in unsigned_seqs:
                self._in_flight.remove_call(seq)
        if unsigned_seqs:
            await self._queue.publish_release(key.address)
        if call_count < MAX_CLAIM_SIZE and (pause_s := next_claim_at - time.monotonic()) > 0:
            await asyncio.sleep(pause_s)

    async def _find_work(self) -> Work | None:
        return await self._queue.find_work(self._key.address)

    async def _is_unclaimed_after_delay(self, work: Work) -> bool:
        """Let other keys claim first, and return whether they left `work`.

        Newer work has not had that delay.
        """
        await asyncio.sleep(STALLED_CLAIM_DELAY_S)
        later = await self._find_work()
        return later is not None and later.oldest_seq <= work.oldest_seq

    async def _exclude_calls_of_other_keys(self, claim: Claim) -> Claim:
        """Defer the calls that prefer another key.

        That matters only if the contract sees the key as its caller.
        """
        address = self._key.address
        key_dependent = [
            call
            for call in claim.calls
            if not call.policy.is_status_only
            and routes.select_route(call, self._batched).get_caller(address) == address
        ]
        if not (
            excluded := await self._queue.find_calls_of_other_keys(address, key_dependent, claim.work.keys)
        ):
            return claim
        self._queue.defer_calls(address, excluded)
        return claim._replace(calls=[call for call in claim.calls if call.seq not in excluded])

    async def _wait_for_work(self) -> None:
        """Wait for a wakeup.

        A blocked key refreshes its wallet each second if there is work, else less often.
        """
        self._wallet.report_unaffordable({}, self._queue.get_deferred(self._key.address))
        self._is_waiting = True
        await self._key.wake_sender.wait(0.25 if self._last_state else 1)
        self._is_waiting = False
        while not self._last_state and not self._wallet.is_outdated() and not await self._find_work():
            await self._key.wake_sender.wait(0.25)
        if self._last_state and self._wallet.is_outdated() and not await self._find_work():
            await self._refresh_wallet()

    async def _refresh_wallet(self) -> tuple[ChainHead, Allowance | None]:
        view, allowance = await self._wallet.fetch_allowance()
        self._last_state = (view.head, allowance) if allowance else None
        if not allowance and time.monotonic() >= self._expiry_due_at:
            self._expiry_due_at = time.monotonic() + EXPIRY_INTERVAL_S
            if expired := await self._journal.read(expiry.find_expired, view.head.timestamp):
                await self._journal.write(signing.reject_calls, expired)
        return view, allowance

    async def _get_chain_state(
        self, claim: Claim, last_state: tuple[Block, Allowance], prefetch: _Prefetch | None
    ) -> _ChainState:
        if prefetch:
            # If the commit failed, another call may have got its `seq`.
            calls = [call._replace(version=0) for call in claim.calls]
            if calls == [prefetch.call] and claim.snapshot == prefetch.snapshot:
                return await prefetch.task
            await cancel_tasks(prefetch.task)
        return await self._fetch_chain_state(claim.calls, claim.snapshot, *last_state)

    async def _fetch_chain_state(
        self, calls: Sequence[StoredCall], snapshot: Snapshot, last_head: Block, last_allowance: Allowance
    ) -> _ChainState:
        """Fetch the allowance and simulate `calls`, on a state at least as new as their callers saw."""
        environment = self._build_environment(last_head, last_allowance, is_pinned=False)
        early, (view, allowance) = await asyncio.gather(
            self._preflight.simulate_early(calls, snapshot, environment, self._key.chain_nonce or 0),
            self._wallet.get_allowance(),
        )
        return view, allowance, early

    def _build_environment(self, head: Block, allowance: Allowance, *, is_pinned: bool = True) -> Environment:
        return Environment(
            head=head,
            fees=allowance.fees,
            max_gas=self._profile.get_max_gas(head),
            sender=self._key.address,
            balance_wei=allowance.spendable_wei,
            is_pinned=is_pinned,
        )

    async def _send_claim(self, claim: Claim, chain_state: _ChainState, unsigned_seqs: set[int]) -> None:
        """Run preflight and dispatch `claim`. Remove each signed call from `unsigned_seqs`."""
        (view, allowance, early), result = chain_state, None
        if allowance and early and early.assumed_nonce in (None, self._key.chain_nonce):
            result = self._preflight.accept_early(early, claim, self._build_environment(view.head, allowance))
        if allowance and allowance.is_cached and not result:
            view, allowance = await self._refresh_wallet()
        self._last_state = (view.head, allowance) if allowance else None
        if not allowance:
            return
        if view.head.number < (min_block := claim.work.last_outcome_block):
            self._nodes.rotate_endpoint()
            raise Unavailable(f"head {view.head.number} is below block {min_block} of the last fill")
        result = result or await self._preflight.run(claim, self._build_environment(view.head, allowance))
        await self._record_unsigned(result)
        await self._dispatcher.dispatch_items(result.items, view.head, allowance, unsigned_seqs)

    async def _record_unsigned(self, result: PreflightResult) -> None:
        self._queue.defer_calls(self._key.address, result.deferred)
        self._unsigned_count = len(result.deferred) + len(result.rejections)
        self._key.queue_cause = next(iter(result.deferred.values()), None)
        if result.unaffordable:
            self._wallet.report_unaffordable(result.unaffordable, self._queue.get_deferred(self._key.address))
        if self._dry_run:
            passed, result.items = result.items, []
            result.rejections += [
                Rejection(item.call, Reason.DRY_RUN, f"dry run: passed, with a gas limit of {item.gas}")
                for item in passed
            ]
        if result.rejections:
            await self._journal.write(signing.reject_calls, result.rejections)
