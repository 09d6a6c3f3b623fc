"""Builds the status, logs each change, and runs the periodic checks that raise alerts."""

import asyncio
import time
from collections.abc import Sequence

import structlog
from sqlalchemy import Connection

from surefill_executor.chain import accounts
from surefill_executor.domain.settlement import Change
from surefill_executor.domain.states import Reason
from surefill_executor.interface import wire
from surefill_executor.journal import queries
from surefill_executor.journal.store import Journal
from surefill_executor.keys.key_leases import KeyLeases
from surefill_executor.read_model import records
from surefill_executor.resolving.history_reader import HistoryReader
from surefill_executor.settings import ExecutorSettings
from surefill_infra.alerts import Alerts
from surefill_infra.evm import replies
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes

log = structlog.get_logger()

UNCLAIMED_AFTER_S = 10
"""A caller that disconnects usually posts again within seconds."""
NODE_DOWN_AFTER_S = 10
BALANCE_REFRESH_INTERVAL_S = 30
_UNLOGGED_EVENT_TYPES = frozenset({"queued", "held", "final"})


class Monitor:
    def __init__(
        self,
        settings: ExecutorSettings,
        profile: Profile,
        *,
        journal: Journal,
        nodes: Nodes,
        follower: Follower,
        key_leases: KeyLeases,
        history: HistoryReader,
        alerts: Alerts,
    ) -> None:
        self._settings, self._profile, self._journal, self._nodes = settings, profile, journal, nodes
        self._follower, self._key_leases, self._history, self._alerts = follower, key_leases, history, alerts
        self._accounts: dict[str, tuple[int, int]] = {}
        self._accounts_fetched_at = -float(BALANCE_REFRESH_INTERVAL_S)
        self._started_at = time.monotonic()
        self._journal.feed.listeners.append(self._on_changes)

    def get_unready_cause(self) -> str | None:
        """Return why a new settlement cannot settle now, or None if the instance is ready."""
        if self._follower.view is None:
            return "no node is answering for this chain"
        return self._journal.database.failure

    async def step(self) -> None:
        await asyncio.sleep(1)
        alerts = self._alerts
        alerts.update_alert("store_down", "store", self._journal.database.failure)
        for endpoint in self._nodes.endpoints:
            since_reply_s = time.monotonic() - max(endpoint.last_reply_at, self._started_at)
            alerts.update_alert(
                "node_down", endpoint.name, endpoint.failure if since_reply_s > NODE_DOWN_AFTER_S else None
            )
        unclaimed_count = await self._journal.read(
            queries.count_unclaimed, self._journal.now() - UNCLAIMED_AFTER_S
        )
        unclaimed_count = unclaimed_count if self._key_leases.is_leader else 0
        alerts.update_alert(
            "unclaimed_success",
            "journal",
            f"{unclaimed_count} fills that no caller came back for" if unclaimed_count else None,
        )
        if time.monotonic() - self._accounts_fetched_at > max(
            BALANCE_REFRESH_INTERVAL_S, 10 * len(self._key_leases.addresses)
        ):
            await self._fetch_accounts()

    async def _fetch_accounts(self) -> None:
        for address in self._key_leases.addresses:
            rpc_calls = [
                accounts.build_nonce_rpc_call(address, "latest"),
                accounts.build_balance_rpc_call(address),
            ]
            nonce, balance = await self._nodes.rpc_batch(rpc_calls)
            self._accounts[address] = accounts.parse_nonce(nonce), replies.parse_quantity(balance)
        self._accounts_fetched_at = time.monotonic()

    async def read_status(self) -> wire.Status:
        return await self._journal.read(self._build_status)

    def _build_status(self, connection: Connection) -> wire.Status:
        open_counts, view = queries.count_open_by_sender(connection), self._follower.view
        instance_fields = {
            "head": view.head.number if view else None,
            "confirmations": str(self._profile.confirmations),
            "batcher": self._settings.batcher_address,
            "dry_run": self._settings.dry_run,
            "receipt_timeout_ms": self._settings.receipt_timeout_ms,
            "keys": [
                self._build_key_status(address, open_counts.get(address, 0))
                for address in dict.fromkeys([*self._key_leases.addresses, *open_counts])
            ],
            "nodes": [
                wire.NodeStatus(
                    name=node.name, healthy=not node.failure, failure=node.failure, calls=node.calls.total()
                )
                for node in self._nodes.endpoints
            ],
            "reading_history": [
                wire.HistoryProgress(
                    key=address,
                    nonces_read=len(state.search.block_by_nonce),
                    nonces_total=len(state.search.target_nonces),
                    block=state.search.block_number,
                )
                for address, state in self._history.searches.items()
            ],
            "alerts": [
                wire.AlertStatus(name=alert.name, subject=alert.subject, cause=alert.cause)
                for alert in self._alerts.get_active()
            ],
        }
        return records.read_stored_status(connection, self._journal.now()).model_copy(update=instance_fields)

    def _build_key_status(self, address: str, open_transactions: int) -> wire.KeyStatus:
        key = worker.key if (worker := self._key_leases.workers.get(address)) else None
        nonce, balance_wei = self._accounts.get(address, (None, None))
        if key and key.balance_read_at > self._accounts_fetched_at:
            balance_wei = key.balance_wei
        nonces = [value for value in (nonce, key.chain_nonce if key else None) if value is not None]
        return wire.KeyStatus(
            address=address,
            owned_here=worker is not None,
            can_sign=address in self._key_leases.addresses,
            chain_nonce=max(nonces, default=None),
            open_transactions=open_transactions,
            balance_wei=balance_wei,
            window=key.window if key else None,
            blocked_by=key.blocked_by if key else None,
        )

    def _on_changes(self, changes: Sequence[Change]) -> None:
        if log_entries := [
            _build_log_fields(change) for change in changes if change.type not in _UNLOGGED_EVENT_TYPES
        ]:
            log.info("settlement", each=log_entries)
        for _, _, _, settlement, corrects, _, _ in changes:
            if settlement.reason is Reason.GAS_BUDGET:
                self._alerts.raise_alert(
                    "gas_budget",
                    "journal",
                    "calls are rejected, since a contract's max_gas_wei_per_hour is spent",
                )
            if corrects:
                cause = f"one reported as {corrects} has ended as {settlement.state}"
                self._alerts.raise_alert("corrected", "journal", cause)


def _build_log_fields(change: Change) -> dict[str, str | None]:
    fields = {"id": change.settlement.id, "change": change.type, "tx_hash": change.settlement.tx_hash}
    return fields | {"operator": change.operator} if change.operator else fields
