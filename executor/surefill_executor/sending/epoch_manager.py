"""Opens one key's epoch, fences the earlier ones, and tracks the nonce limit that is confirmed."""

import math
import time
from collections.abc import Callable

import structlog

from surefill_executor.chain import accounts
from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.domain.epochs import IDLE_RESERVED_NONCES, count_recent_crashes, get_open_delay_s
from surefill_executor.domain.tags import Reservation
from surefill_executor.journal import epoch_records, key_histories
from surefill_executor.journal.store import Journal
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.gas_funding import GasFunding
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.transaction_builder import TransactionBuilder
from surefill_infra.alerts import Alerts
from surefill_infra.db.leases import Fence
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.rpc import Nodes

log = structlog.get_logger()

REFRESH_INTERVAL_S = 0.9
SURPLUS_TIMEOUT_S = 600
"""A backlog leaves nonces reserved, which makes a crash costly. After this long the epoch is replaced."""
MAX_SURPLUS_NONCES = 4 * IDLE_RESERVED_NONCES


class EpochManager:
    def __init__(
        self,
        key: KeyState,
        fence: Fence,
        *,
        builder: TransactionBuilder,
        broadcaster: Broadcaster,
        funding: GasFunding,
        nodes: Nodes,
        follower: Follower,
        fee_estimator: FeeEstimator,
        journal: Journal,
        alerts: Alerts,
        on_unknown_nonce: Callable[[str], None],
    ) -> None:
        self._key, self._fence, self._builder, self._broadcaster = key, fence, builder, broadcaster
        self._funding = funding
        self._nodes = nodes
        self._follower = follower
        self._fee_estimator = fee_estimator
        self._journal, self._alerts, self._on_unknown_nonce = journal, alerts, on_unknown_nonce
        self._has_taken_over = self._has_recorded_calls = False
        self._open_at: float | None = None
        self._refreshed_at = self._limit_raised_at = -math.inf
        self.has_surplus = False
        """The epoch reserves far more nonces than it has needed lately."""

    async def step(self, resolved_nonces: dict[int, int]) -> None:
        """Run after each resolver pass. `resolved_nonces` has the nonces found used, by transaction id."""
        key, epoch, now = self._key, self._key.epoch, time.monotonic()
        epoch.confirmed_nonce = max([epoch.confirmed_nonce, *resolved_nonces.values()])
        # Single calls skip the journal until half of the idle reservation is used.
        is_lagging = epoch.declared_limit - epoch.confirmed_limit >= IDLE_RESERVED_NONCES // 2
        is_due = now - self._refreshed_at >= REFRESH_INTERVAL_S or (is_lagging and bool(resolved_nonces))
        if epoch.confirmed_limit and not is_due:
            return
        if not self._has_taken_over:
            await self._journal.write(epoch_records.take_over_key, self._fence, key.address)
            self._has_taken_over = True
        resolved_ids, self._refreshed_at = set(resolved_nonces), now
        progress = await self._journal.read(epoch_records.read_progress, key.address, epoch.id, resolved_ids)
        is_fenced = bool(epoch.confirmed_limit) and not await self._journal.read(
            key_histories.is_unread, key.address
        )
        if progress.is_fenced and not is_fenced:
            is_fenced = await self._journal.write(
                epoch_records.complete_fence, self._fence, key.address, epoch.id, resolved_ids
            )
        self._set_confirmed_limit(progress.confirmed_limit if is_fenced else 0)
        is_unfunded = key.unfunded and not is_fenced
        problem = "it cannot pay for the no-op that opens its epoch, so nothing is signed until it has funds"
        self._alerts.update_alert("empty_wallet", f"{key.address} epoch", problem if is_unfunded else None)
        if nonces := progress.get_no_op_nonces():
            await self._send_no_ops(nonces)
        elif is_fenced:
            await self._record_first_call()
            await self._funding.fund_unfenced_key(progress.next_nonce)
        self.has_surplus = (
            epoch.confirmed_limit - progress.next_nonce > MAX_SURPLUS_NONCES
            and progress.unconfirmed_nonce is None
            and now - self._limit_raised_at > SURPLUS_TIMEOUT_S
        )

    def _set_confirmed_limit(self, nonce_limit: int) -> None:
        epoch = self._key.epoch
        if nonce_limit > epoch.confirmed_limit:
            if not epoch.confirmed_limit:
                log.info(
                    "epoch_open", key=self._key.address, epoch=f"{epoch.id:010x}", nonce_limit=nonce_limit
                )
            self._limit_raised_at = time.monotonic()
            self._key.wake_sender.set()
        epoch.confirmed_limit = nonce_limit

    async def _send_no_ops(self, nonces: range) -> None:
        key = self._key
        head = (await self._follower.refresh_view()).head
        chain_nonce = await accounts.fetch_nonce(self._nodes, key.address, head.number)
        if chain_nonce > nonces.start:
            self._on_unknown_nonce(key.address)
            return
        self._broadcaster.record_chain_nonce(chain_nonce)
        if await self._is_backing_off():
            return
        reservations = dict(zip(nonces, key.epoch.reserve_for_no_ops(nonces), strict=True))
        drafts = await self._builder.draft_no_ops(
            reservations, await self._fee_estimator.estimate_fees(head), head
        )
        self._broadcaster.enqueue_drafts(
            await self._journal.write(epoch_records.store_no_ops, self._fence, drafts)
        )

    async def _is_backing_off(self) -> bool:
        address = self._key.address
        if self._open_at is None:
            records, now = await self._journal.read(epoch_records.list_records, address), self._journal.now()
            self._key.epoch.recent_crash_count = count_recent_crashes(records, now)
            self._open_at = time.monotonic() + get_open_delay_s(records, now)
        remaining_s = self._open_at - time.monotonic()
        problem = (
            f"the executor keeps restarting, and each start costs gas; the key waits {remaining_s:.0f} s"
        )
        self._alerts.update_alert("stalled", f"{address} epoch", problem if remaining_s > 0 else None)
        return remaining_s > 0

    async def _record_first_call(self) -> None:
        if self._key.epoch.call_count and not self._has_recorded_calls:
            reservation = Reservation(self._key.epoch.id, 0)
            await self._journal.write(
                epoch_records.record_epoch, self._key.address, reservation, 0, 0, has_calls=True
            )
            self._has_recorded_calls = True
