"""Packs simulated calls into transactions, then signs, commits and broadcasts them."""

import itertools
from collections.abc import Sequence

from surefill_executor.chain.fee_cap import FeeCap
from surefill_executor.domain import routes
from surefill_executor.domain.routes import BatchedRoute, BatchItem, DirectRoute, PackedTransaction
from surefill_executor.journal import signing
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.transaction_builder import TransactionBuilder
from surefill_executor.sending.wallet import Allowance
from surefill_executor.sending.work_queue import WorkQueue
from surefill_infra.db.leases import Fence
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.profile import Profile


class Dispatcher:
    def __init__(
        self,
        sender: str,
        fence: Fence,
        *,
        builder: TransactionBuilder,
        broadcaster: Broadcaster,
        queue: WorkQueue,
        fee_cap: FeeCap,
        journal: Journal,
        gate: SigningGate,
        batched: BatchedRoute | None,
        profile: Profile,
    ) -> None:
        self._sender, self._fence, self._builder, self._broadcaster = sender, fence, builder, broadcaster
        self._queue, self._fee_cap, self._journal, self._gate = queue, fee_cap, journal, gate
        self._batched, self._profile = batched, profile
        self.calls_per_transaction = (batched or DirectRoute()).typical_item_count
        """The item count of the latest full transaction, which sizes the next claim."""

    async def dispatch_items(
        self, items: Sequence[BatchItem], head: Block, allowance: Allowance, unsigned_seqs: set[int]
    ) -> None:
        """Send as many of `items` as `allowance` covers, and remove each of those from `unsigned_seqs`."""
        packed, nonce = await self._pack_items(items, head, allowance), allowance.nonce
        while packed:
            drafts = await self._builder.draft_calls(packed, nonce, allowance.fees, head)
            count, excluded = await self._journal.write(signing.store_drafts, self._fence, self._gate, drafts)
            self._broadcaster.enqueue_drafts(drafts[:count])
            unsigned_seqs.difference_update(item.call.seq for draft in drafts[:count] for item in draft.items)
            self._queue.defer_calls(self._sender, excluded)
            # An excluded call leaves no nonce gap, because the remaining calls are signed again from `nonce`.
            nonce += count
            packed = [
                (route, remaining)
                for route, packed_items in packed[count:]
                if (remaining := [item for item in packed_items if item.call.seq not in excluded])
            ]
            # A call that was simulated after an excluded one is claimed and simulated again. Trades go on,
            # since under overload another caller's wait would end during each new simulation.
            if excluded and not all(item.call.policy.is_status_only for _, rest in packed for item in rest):
                return

    async def _pack_items(
        self, items: Sequence[BatchItem], head: Block, allowance: Allowance
    ) -> list[PackedTransaction]:
        """Pack `items` in order, and keep as many transactions as the key has nonces and funds for."""
        fees, remaining_wei = allowance.fees, allowance.spendable_wei
        max_bytes = self._profile.max_transaction_bytes
        packed: list[PackedTransaction] = []
        for route, run in itertools.groupby(items, lambda i: routes.select_route(i.call, self._batched)):
            route_items, max_gas = list(run), self._profile.get_max_gas(head)
            required_gas = min(max_gas, route.compute_splittable_gas(route_items))
            max_gas = min(max_gas, await self._fee_cap.get_max_batch_gas(required_gas, fees))
            packed += [(route, batch) for batch in route.pack_items(route_items, max_gas, max_bytes)]
        affordable: list[PackedTransaction] = []
        for route, batch in packed[: allowance.transaction_count]:
            remaining_wei -= routes.compute_max_cost_wei(route, batch, fees.max_fee_wei)
            if remaining_wei < 0:
                break
            affordable.append((route, batch))
        if len(affordable) > 1:
            self.calls_per_transaction = len(affordable[0][1])
        return affordable
