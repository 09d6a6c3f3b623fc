"""Transfers gas to another key that cannot pay for its fence, since no key signs until that one is fenced."""

import structlog

from surefill_executor.chain import accounts
from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.domain.fees import GWEI
from surefill_executor.domain.tags import Reservation
from surefill_executor.journal import gas_transfers, signing
from surefill_executor.journal.store import Journal
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.transaction_builder import TransactionBuilder
from surefill_infra.db.leases import Fence
from surefill_infra.evm import replies
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.rpc import Nodes

log = structlog.get_logger()


class GasFunding:
    def __init__(
        self,
        key: KeyState,
        fence: Fence,
        *,
        builder: TransactionBuilder,
        broadcaster: Broadcaster,
        nodes: Nodes,
        follower: Follower,
        fee_estimator: FeeEstimator,
        journal: Journal,
    ) -> None:
        self._key, self._fence, self._builder, self._broadcaster = key, fence, builder, broadcaster
        self._nodes = nodes
        self._follower = follower
        self._fee_estimator = fee_estimator
        self._journal = journal

    async def fund_unfenced_key(self, nonce: int) -> None:
        """Send at most one transfer, at `nonce`. It is twice the cost, so that the no-ops can be repriced."""
        sender, view = self._key.address, self._follower.view
        if not view or not (
            costs_wei := await self._journal.read(gas_transfers.read_costs_wei, self._journal.now())
        ):
            return
        responses = await self._nodes.rpc_batch(
            [accounts.build_balance_rpc_call(key) for key in (sender, *costs_wei)]
        )
        spendable_wei, *balances_wei = map(replies.parse_quantity, responses)
        reserved_gwei = await self._journal.read(
            signing.read_reserved_gwei, sender, self._key.chain_nonce or 0
        )
        for (recipient, cost_wei), balance_wei in zip(costs_wei.items(), balances_wei, strict=True):
            value = 2 * cost_wei - balance_wei
            if recipient == sender or balance_wei >= cost_wei or value >= spendable_wei:
                continue
            epoch, fees = self._key.epoch, await self._fee_estimator.estimate_fees(view.head)
            reservations = {nonce: Reservation(epoch.id, max(epoch.declared_limit, nonce + 1))}
            [draft] = await self._builder.draft_no_ops(reservations, fees, view.head, recipient, value)
            if (reserved_gwei + draft.transaction.cost_gwei) * GWEI <= spendable_wei:
                if stored := await self._journal.write(gas_transfers.store_transfer, self._fence, draft):
                    log.info("key_funded", key=recipient, sender=sender, value_wei=str(value))
                    self._broadcaster.enqueue_drafts(stored)
                return
