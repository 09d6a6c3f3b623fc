"""Apply the executor's verdict to the journal of an executor that is down, without writing."""

from collections.abc import Sequence
from math import inf
from typing import Self

from sqlalchemy import Connection

from surefill.operations.connections import Connections
from surefill.operations.known_contracts import KnownContracts
from surefill_contracts.decoder import Decoder
from surefill_executor.chain.receipts import ReceiptFinder
from surefill_executor.domain import settlement as rules
from surefill_executor.domain.gas_limits import GasLimits
from surefill_executor.domain.results import CallResult
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.transaction import Attempt, Phase, Transaction
from surefill_executor.domain.verdict import Adopt, ElapsedTimes, Mined, NonceTaken, Timeouts, decide_verdict
from surefill_executor.interface import wire
from surefill_executor.journal import queries, rows
from surefill_executor.manual_resolution.resolver import build_evidence_report, explain_verdict
from surefill_executor.read_model import records, views
from surefill_executor.resolving import result_reader
from surefill_executor.resolving.evidence_reader import EvidenceReader
from surefill_executor.resolving.result_reader import ResultReader
from surefill_executor.resolving.verdict_handler import Evaluation
from surefill_infra.alerts import Alerts
from surefill_infra.db import Database
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.profile import load_profile
from surefill_infra.evm.rpc import Nodes

MAX_SEARCH_PASSES = 25
_NO_TIMEOUTS = Timeouts(resend_s=inf, uncertain_s=inf, deadline_s=inf, force_s=inf)


class OfflineResolver:
    def __init__(
        self, store: Database, header: rows.Header, nodes: Nodes, follower: Follower, decoder: Decoder
    ) -> None:
        self._store, self._header, self._nodes, self._follower = store, header, nodes, follower
        self._decoder, self._receipts = decoder, ReceiptFinder(nodes, follower)
        self._results = ResultReader(nodes, follower, store, GasLimits())

    @classmethod
    async def create(cls, connections: Connections) -> Self:
        """Open the journal's store. Raise `Unavailable` unless the nodes are on its chain."""
        store, nodes = await connections.open_store("executor"), await connections.connect_nodes()
        assert store
        decoder = KnownContracts.load(connections.settings).decoder
        profile = await load_profile(nodes, connections.settings)
        header = await store.read(rows.read_header)
        anchor = header.finalized_number, header.finalized_hash
        follower = Follower(nodes, profile, anchor, Alerts("resolve"))
        await follower.refresh_view()
        return cls(store, header, nodes, follower, decoder)

    async def predict_resolution(self, ids: Sequence[str]) -> wire.Resolution | None:
        """Return what the executor will record, or None unless `ids` share a non-final transaction."""
        stored, transaction = await self._store.read(lambda connection: _read_settlements(connection, ids))
        if transaction is None or transaction.phase is Phase.FINAL or not (view := self._follower.view):
            return None
        evaluation = await self._examine_transaction(transaction, view)
        verdict, _ = explain_verdict(evaluation)
        if isinstance(adopt := evaluation.verdict, Adopt):
            adopted = Attempt(adopt.user.inclusion.tx_hash, "adopted", adopt.user.use.fees, 0)
            evaluation = await self._examine_transaction(
                transaction._replace(attempts=(adopted, *transaction.attempts)), view
            )
            verdict += f", and {explain_verdict(evaluation)[0]}"
        results = await self._read_results(evaluation, view)
        settlements = []
        for settlement, record in stored:
            predicted = self._apply_evaluation(settlement, evaluation, results.get(settlement.seq))
            unchanged = {"attempts": record.attempts, "history": record.history, "position": record.position}
            settlements.append(
                wire.SettlementRecord.model_validate(views.build_settlement(predicted) | unchanged)
            )
        return wire.Resolution(
            settlements=settlements,
            evidence=build_evidence_report(evaluation),
            verdict=verdict,
            action="nothing",
        )

    async def _examine_transaction(self, transaction: Transaction, view: ChainHead) -> Evaluation:
        reader = EvidenceReader(
            transaction.sender,
            self._header.chain_id,
            self._nodes,
            self._follower,
            self._receipts,
            self._read_items,
        )
        chain_nonce = await reader.fetch_nonce(view)
        for _ in range(MAX_SEARCH_PASSES):
            [evidence] = await reader.collect_evidence([transaction], view, chain_nonce, thorough=True)
            if not reader.nonce_search.is_searching:
                break
        return Evaluation(
            transaction, evidence, decide_verdict(transaction, evidence, ElapsedTimes(now=0), _NO_TIMEOUTS)
        )

    async def _read_results(self, evaluation: Evaluation, view: ChainHead) -> dict[int, CallResult]:
        """Return the results that the executor may record, by settlement `seq`."""
        transaction, verdict = evaluation.transaction, evaluation.verdict
        if not isinstance(verdict, Mined | NonceTaken):
            return {}
        items = (await self._read_items([transaction.id]))[transaction.id]
        outcome = result_reader.build_outcome(transaction, verdict, items, view.head.timestamp)
        [outcome] = await self._results.complete_outcomes([outcome], view)
        if not outcome.is_recordable(self._header.history_unread or outcome.is_taken_by_lost_journal):
            return {}
        return {item.call.seq: result for item, result in zip(items, outcome.results, strict=True)}

    def _apply_evaluation(
        self, settlement: Settlement, evaluation: Evaluation, result: CallResult | None
    ) -> Settlement:
        if settlement.transaction_id != evaluation.transaction.id:
            return settlement
        if result is None:
            return (
                rules.mark_reopened(settlement) if evaluation.transaction.phase is Phase.ENDED else settlement
            )
        return rules.apply_result(settlement, result, self._decoder)

    async def _read_items(self, ids: list[int]) -> dict[int, list[BatchItem]]:
        return await self._store.read(lambda connection: rows.read_items(connection, ids))


def _read_settlements(
    connection: Connection, ids: Sequence[str]
) -> tuple[list[tuple[Settlement, wire.SettlementRecord]], Transaction | None]:
    stored = [
        (settlement, record)
        for id in ids
        if (settlement := queries.find_by_id(connection, id))
        and (record := records.read_record(connection, id))
    ]
    transaction_ids = {settlement.transaction_id for settlement, _ in stored}
    if len(transaction_ids) != 1:
        return stored, None
    transactions = queries.read_settlement_transactions(connection, stored[0][0].seq)
    return stored, next((t for t in transactions if t.id in transaction_ids), None)
