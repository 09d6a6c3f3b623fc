"""Determines the result of each call in a transaction whose nonce is used."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from surefill_executor.chain.batcher_state import BatcherState
from surefill_executor.chain.revert_replay import RevertReplay
from surefill_executor.domain.gas_limits import GasLimits
from surefill_executor.domain.results import (
    CallResult,
    Displaced,
    NotRun,
    ProofUnseen,
    Reverted,
    Settled,
    SettledBefore,
    Unproven,
    Unreadable,
)
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.states import Reason
from surefill_executor.domain.transaction import Transaction
from surefill_executor.domain.verdict import Mined, NonceTaken
from surefill_executor.journal import proofs, rows
from surefill_executor.journal.outcomes import Outcome
from surefill_infra.db import Database
from surefill_infra.errors import Unavailable
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.rpc import Nodes


def build_outcome(
    transaction: Transaction, verdict: Mined | NonceTaken, items: Sequence[BatchItem], chain_time: int
) -> Outcome:
    """Return the outcome that follows from `verdict` alone. `complete_outcomes` fetches the rest."""
    if isinstance(verdict, NonceTaken):
        use = verdict.user.use
        return Outcome(
            transaction,
            items,
            [Displaced(use.inclusion, Reason.NONCE_TAKEN)] * len(items),
            use.inclusion,
            None,
            use,
        )
    receipt = verdict.receipt
    if _is_cancel(transaction, receipt.inclusion.tx_hash):
        results = transaction.build_cancel_results(items, receipt.inclusion, chain_time)
    else:
        results = transaction.route.decode_results(receipt, items)
    return Outcome(transaction, items, results, receipt.inclusion, receipt, None)


class ResultReader:
    def __init__(self, nodes: Nodes, follower: Follower, store: Database, gas_limits: GasLimits) -> None:
        self._gas_limits = gas_limits
        self._nodes, self._batcher, self._store = nodes, BatcherState(nodes, follower), store

    async def complete_outcomes(self, outcomes: Sequence[Outcome], view: ChainHead) -> list[Outcome]:
        for outcome in outcomes:
            self._observe_billing(outcome)
        outcomes = await self._add_revert_data(outcomes)
        return [
            await self._check_proofs(await self._check_earlier_settlements(outcome, view))
            for outcome in outcomes
        ]

    def _observe_billing(self, outcome: Outcome) -> None:
        """Detect billing by gas limit. Limits have headroom, so only then does a success use all of one."""
        transaction, receipt = outcome.transaction, outcome.receipt
        # `transaction.gas` is that of the first attempt, and a cancel has a limit of its own.
        if receipt and receipt.succeeded and len(transaction.attempts) == 1:
            self._gas_limits.bills_gas_limit = receipt.gas_used == transaction.gas

    async def _check_proofs(self, outcome: Outcome) -> Outcome:
        """Treat a missing proof as a failure only if its function has been seen to emit it.

        The journal that signed a recovered transaction had that evidence, and it is lost.
        """
        pairs = list(zip(outcome.items, outcome.results, strict=True))
        unproven = [item.call for item, result in pairs if isinstance(result, Unproven)]
        if not unproven or outcome.transaction.recovered:
            return outcome
        unseen = await self._store.read(lambda connection: proofs.find_unseen(connection, unproven))
        results = [
            ProofUnseen(result.inclusion)
            if isinstance(result, Unproven) and item.call.seq in unseen
            else result
            for item, result in pairs
        ]
        return replace(outcome, results=results)

    async def _add_revert_data(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Add the revert data of each reverted transaction. The receipt decides the outcome either way."""
        replayed = list(filter(self._needs_replay, outcomes))
        hashes_by_block: defaultdict[int, set[str]] = defaultdict(set)
        for outcome in replayed:
            hashes_by_block[outcome.inclusion.block_number].add(outcome.inclusion.tx_hash)
        data = await RevertReplay(self._nodes).fetch_revert_data(hashes_by_block) if replayed else {}
        explained = {
            outcome.transaction.id: replace(outcome, results=[Reverted(outcome.inclusion, revert_data)])
            for outcome in replayed
            if (revert_data := data.get(outcome.inclusion.tx_hash))
        }
        return [explained.get(outcome.transaction.id, outcome) for outcome in outcomes]

    def _needs_replay(self, outcome: Outcome) -> bool:
        """Where the limit is billed, a receipt's gas makes every revert look like an out-of-gas."""
        if not outcome.items or not outcome.receipt or outcome.receipt.succeeded:
            return False
        is_gas_unknown = self._gas_limits.bills_gas_limit and not outcome.transaction.route.measures_gas
        return is_gas_unknown or Reverted(outcome.inclusion) in outcome.results

    async def _check_earlier_settlements(self, outcome: Outcome, view: ChainHead) -> Outcome:
        """Check whether items that the receipt leaves undecided settled in a batch that the journal lacks."""
        transaction, results = outcome.transaction, list(outcome.results)
        has_run = outcome.receipt is not None and not _is_cancel(transaction, outcome.inclusion.tx_hash)
        if (check := transaction.route.plan_replay_check(results, has_run)) is None:
            return outcome
        route, indexes = check
        items = await self._store.read(
            lambda connection: rows.read_items(connection, [transaction.id])[transaction.id]
        )
        try:
            numbers = await self._batcher.fetch_settled_blocks(
                route, [items[index].call for index in indexes], view.head
            )
        except Unavailable:
            return replace(
                outcome, results=[Unreadable() if index in indexes else r for index, r in enumerate(results)]
            )
        for index, number in zip(indexes, numbers, strict=True):
            if number:
                replay_result = await self._batcher.fetch_result(route, items[index].call, number, view)
                results[index] = _attribute_to_own_batch(
                    replay_result, results[index], items[index], number, outcome
                )
            elif isinstance(results[index], Unreadable):
                results[index] = NotRun()
        # The newest block that the outcome depends on is the one to watch for a reorg.
        fills = (result.inclusion for result in results if isinstance(result, Settled | Unproven))
        newest = max([outcome.inclusion, *fills], key=lambda inclusion: inclusion.block_number)
        return replace(outcome, results=results, inclusion=replace(newest, tx_hash=outcome.inclusion.tx_hash))


def _attribute_to_own_batch(
    replay_result: CallResult, receipt_result: CallResult, item: BatchItem, number: int, outcome: Outcome
) -> CallResult:
    """If no node serves the logs, attribute a replay key that settled in our batch's block to that batch."""
    is_own_block = isinstance(receipt_result, Unreadable) and number == outcome.inclusion.block_number
    if isinstance(replay_result, SettledBefore) and is_own_block and not item.call.policy.proof:
        return Settled(outcome.inclusion)
    return replay_result


def _is_cancel(transaction: Transaction, tx_hash: str) -> bool:
    attempt = transaction.find_attempt(tx_hash)
    return attempt is not None and attempt.kind == "cancel"
