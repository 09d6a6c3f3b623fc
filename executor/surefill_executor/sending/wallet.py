"""Determines whether a key may sign new transactions, from which nonce, and with what funds."""

import asyncio
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from surefill_executor.chain import accounts
from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.domain.fees import GWEI
from surefill_executor.journal import signing
from surefill_executor.journal.store import Journal
from surefill_executor.sending.key_state import KeyState
from surefill_infra.alerts import Alerts
from surefill_infra.evm import replies
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.transaction import Fees

MIN_AFFORDABLE_GAS = 150_000
BALANCE_TTL_S = 30
BLOCKED_BALANCE_TTL_S = 3

_ALERT_CAUSES = {
    "fee_ceiling": "the base fee is above MAX_FEE_PER_GAS_GWEI, so nothing new is signed",
    "empty_wallet": "its {balance_wei} wei cannot pay for the next transaction",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Allowance:
    nonce: int
    transaction_count: int
    spendable_wei: int
    fees: Fees
    is_cached: bool = False
    """No node was queried, so the head may be older than one that a caller has seen."""


class Wallet:
    def __init__(
        self,
        key: KeyState,
        *,
        nodes: Nodes,
        follower: Follower,
        fee_estimator: FeeEstimator,
        journal: Journal,
        alerts: Alerts,
        on_chain_nonce: Callable[[int], None],
        on_unknown_nonce: Callable[[str], None],
        dry_run: bool,
    ) -> None:
        self._key, self._nodes, self._follower, self._fee_estimator = key, nodes, follower, fee_estimator
        self._journal, self._alerts, self._dry_run = journal, alerts, dry_run
        self._on_chain_nonce, self._on_unknown_nonce = on_chain_nonce, on_unknown_nonce
        self._balance_nonce = 0
        """The key's nonce when its balance was read. Transactions from there on are not counted in it."""
        self._unaffordable: dict[int, int] = {}
        """The cost in wei of each queued call that exceeds the whole balance, by `seq`."""
        self._read_at, self._could_sign = float("-inf"), False

    def is_outdated(self) -> bool:
        """Return whether an idle key should refresh its state, to keep its status and alerts current."""
        return time.monotonic() - self._read_at >= (
            BALANCE_TTL_S if self._could_sign else BLOCKED_BALANCE_TTL_S
        )

    def report_unaffordable(self, costs_wei: Mapping[int, int], deferred_seqs: Container[int]) -> None:
        """Alert for as long as one of `deferred_seqs` costs more than the key's balance."""
        balance_wei = self._key.balance_wei or 0
        costs = (self._unaffordable | dict(costs_wei)).items()
        self._unaffordable = {seq: wei for seq, wei in costs if wei > balance_wei and seq in deferred_seqs}
        cost_wei = next(iter(self._unaffordable.values()), None)
        cause = f"its {balance_wei} wei cannot pay the {cost_wei} wei that a queued call needs"
        self._alerts.update_alert("empty_wallet", f"{self._key.address} value", cause if cost_wei else None)

    async def get_allowance(self) -> tuple[ChainHead, Allowance | None]:
        """Use the cached nonce and balance if they are current and ample, or else `fetch_allowance`."""
        key, view = self._key, self._follower.view
        is_known = view and view.head.hash == key.nonce_head_hash
        is_fresh = self._follower.is_current() and time.monotonic() - key.balance_read_at < BALANCE_TTL_S
        if view and is_known and is_fresh and key.chain_nonce is not None and key.balance_wei:
            allowance = await self._compute_allowance(view, key.chain_nonce, key.balance_wei)
            if allowance and allowance.spendable_wei > key.balance_wei // 2:
                return view, replace(allowance, is_cached=True)
        return await self.fetch_allowance()

    async def fetch_allowance(self) -> tuple[ChainHead, Allowance | None]:
        """Fetch the head, nonce and balance in one round trip.

        The allowance is None if the key must not sign.
        """
        key = self._key
        calls = [
            accounts.build_nonce_rpc_call(key.address, "latest"),
            accounts.build_balance_rpc_call(key.address),
        ]
        view, (mined, balance) = await asyncio.gather(
            self._follower.refresh_view(), self._nodes.rpc_batch(calls)
        )
        chain_nonce = accounts.parse_nonce(mined)
        key.balance_wei, key.balance_read_at = replies.parse_quantity(balance), time.monotonic()
        self._balance_nonce = chain_nonce
        allowance = await self._compute_allowance(view, chain_nonce, key.balance_wei)
        key.nonce_head_hash = view.head.hash if allowance else ""
        self._read_at, self._could_sign = time.monotonic(), allowance is not None
        return view, allowance

    async def _compute_allowance(
        self, view: ChainHead, chain_nonce: int, balance_wei: int
    ) -> Allowance | None:
        key, fees = self._key, await self._fee_estimator.estimate_fees(view.head)
        if self._dry_run:
            return Allowance(
                nonce=chain_nonce, transaction_count=key.window, spendable_wei=balance_wei, fees=fees
            )

        def read_stored_state(connection: Connection) -> tuple[int, int]:
            reserved_gwei = signing.read_reserved_gwei(connection, key.address, self._balance_nonce)
            return signing.read_next_nonce(connection, key.address), reserved_gwei

        nonce, reserved_gwei = await self._journal.read(read_stored_state)
        if chain_nonce > nonce:
            # The journal owns the nonce, and skips one only when the transaction that used it is found.
            self._on_unknown_nonce(key.address)
            key.blocked_by = "unread_history"
            return None
        self._on_chain_nonce(chain_nonce)
        spendable_wei = balance_wei - reserved_gwei * GWEI
        is_underfunded = spendable_wei < MIN_AFFORDABLE_GAS * fees.max_fee_wei
        blocked = {
            "fee_ceiling": fees.max_fee_wei < (view.head.base_fee_wei or 0),
            "empty_wallet": key.unfunded or (is_underfunded and not reserved_gwei),
        }
        for name, cause in _ALERT_CAUSES.items():
            self._alerts.update_alert(
                name, key.address, cause.format(balance_wei=balance_wei) if blocked[name] else None
            )
        key.blocked_by = next(filter(blocked.get, blocked), None)
        capacity = min(chain_nonce + key.window, key.epoch.confirmed_limit) - nonce
        if key.blocked_by or is_underfunded or capacity <= 0:
            return None
        return Allowance(nonce=nonce, transaction_count=capacity, spendable_wei=spendable_wei, fees=fees)
