"""Applies the verdict to one key's transactions: at each block, each second, at start, and on request."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from surefill_executor.domain.evidence import Evidence
from surefill_executor.domain.history import CallDescriber
from surefill_executor.domain.results import ProofUnseen
from surefill_executor.domain.settlement import Decoder
from surefill_executor.domain.transaction import Attempt, SignedAttempt, Transaction
from surefill_executor.domain.verdict import Adopt, Mined, NonceTaken, Timeouts, Wait, decide_verdict
from surefill_executor.journal import outcomes, rows, signing
from surefill_executor.journal.outcomes import Outcome
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.resolving import result_reader
from surefill_executor.resolving.evidence_reader import EvidenceReader
from surefill_executor.resolving.result_reader import ResultReader
from surefill_executor.resolving.timers import Timers
from surefill_executor.resolving.verdict_handler import Evaluation, VerdictHandler
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.key_state import KeyState
from surefill_infra.alerts import Alerts
from surefill_infra.db import StoreError
from surefill_infra.errors import Unavailable
from surefill_infra.evm.follower import ChainHead, Follower

NONCE_TTL_S = 2.5


class Resolver:
    """Each pass starts from the journal and the chain, and depends on no state from an earlier pass."""

    def __init__(
        self,
        key: KeyState,
        *,
        evidence: EvidenceReader,
        results: ResultReader,
        timers: Timers,
        verdict_handler: VerdictHandler,
        broadcaster: Broadcaster,
        follower: Follower,
        journal: Journal,
        gate: SigningGate,
        decoder: Decoder,
        describe: CallDescriber,
        timeouts: Timeouts,
        alerts: Alerts,
    ) -> None:
        self._key, self._evidence, self._results, self._timers = key, evidence, results, timers
        self._verdict_handler, self._broadcaster, self._follower = verdict_handler, broadcaster, follower
        self._journal, self._gate, self._decoder = journal, gate, decoder
        self._describe_call, self._timeouts, self._alerts = describe, timeouts, alerts
        self._lock = asyncio.Lock()
        self._next_full_check_at = self._nonce_fetched_at = 0.0
        self._stalled_nonce: int | None = None

    def close(self) -> None:
        self._follower.watchers.discard(self._key.address)
        self._gate.set_unwritten(self._key.address, False)
        self._alerts.clear_alert("uncertain", self._key.address)

    async def wait_for_next_pass(self) -> None:
        await self._key.wake_resolver.wait(0.05 if self._evidence.nonce_search.is_searching else 1)

    async def resolve_open_transactions(self, *, thorough: bool = False) -> list[Evaluation]:
        """Evaluate every open transaction of the key, and apply the verdicts."""
        address = self._key.address
        async with self._lock:
            broadcast_nonces = set(self._broadcaster.states)
            transactions = await self._journal.read(outcomes.read_open_transactions, address)
            # Another instance may have resolved one, or a cancel was requested before its first broadcast.
            for nonce in broadcast_nonces - {t.nonce for t in transactions if t.is_broadcastable}:
                self._broadcaster.remove_attempt(nonce)
            if transactions:
                self._follower.watchers.add(address)
            view = self._follower.view
            evaluations = await self.evaluate_transactions(transactions, view, thorough=thorough)
            mined_outcomes = await self._read_outcomes(evaluations, view) if view else []
            await self._store_results(evaluations, mined_outcomes)
            self._report_status(evaluations, mined_outcomes)
            if await self._verdict_handler.record_uncertainty(
                evaluations, [e.transaction for e in mined_outcomes if not e.is_conclusive]
            ):
                self._key.wake_resolver.set()
            else:
                await self._verdict_handler.apply_verdicts(evaluations, view)
            if not self._broadcaster.states and all(
                isinstance(each.verdict, Mined | NonceTaken) for each in evaluations
            ):
                self._follower.watchers.discard(address)
            return evaluations

    async def evaluate_transactions(
        self, transactions: Sequence[Transaction], view: ChainHead | None, *, thorough: bool
    ) -> list[Evaluation]:
        """Collect the evidence and decide the verdicts, without writing anything."""
        evidence: Sequence[Evidence | None] = [None] * len(transactions)
        if transactions and view:
            with contextlib.suppress(Unavailable):
                evidence = await self._collect_evidence(transactions, view, thorough)
        evaluations = []
        for transaction, transaction_evidence in zip(transactions, evidence, strict=True):
            with self._isolate_errors(transaction):
                verdict = decide_verdict(
                    transaction,
                    transaction_evidence,
                    self._timers.measure_elapsed(transaction, transaction_evidence),
                    self._timeouts,
                )
                evaluations.append(Evaluation(transaction, transaction_evidence, verdict))
        return evaluations

    async def _collect_evidence(
        self, transactions: Sequence[Transaction], view: ChainHead, thorough: bool
    ) -> list[Evidence]:
        chain_nonce = await self._get_chain_nonce(transactions, view, thorough)
        self._timers.record_chain_nonce(chain_nonce, view.head.number)
        self._broadcaster.remove_mined_attempts(chain_nonce)
        # A transaction can stay open after its nonce is used, and must not hide a stall behind it.
        lowest = next((t for t in transactions if t.nonce >= chain_nonce), transactions[0])
        first = self._broadcaster.states.get(lowest.nonce)
        if first and first.is_stuck(self._timeouts.resend_s):
            self._stalled_nonce = chain_nonce
        # Only an increase of the nonce ends a stall. A new attempt at the same nonce does not.
        self._key.stalled = chain_nonce == self._stalled_nonce
        if self._key.stalled and time.monotonic() > self._next_full_check_at:
            # If the lowest transaction has a receipt, this node's nonce is wrong.
            self._next_full_check_at = time.monotonic() + self._timeouts.resend_s
            thorough = thorough or await self._evidence.has_receipt(lowest, view)
        return await self._evidence.collect_evidence(transactions, view, chain_nonce, thorough=thorough)

    async def _get_chain_nonce(
        self, transactions: Sequence[Transaction], view: ChainHead, thorough: bool
    ) -> int:
        """Return the key's nonce at the head.

        A value that is too low only delays an outcome until the next fetch.
        """
        key, now = self._key, time.monotonic()
        if view.head.hash == key.nonce_head_hash:
            is_fresh = self._follower.is_current() or now - self._nonce_fetched_at < NONCE_TTL_S
            nonce = key.chain_nonce if is_fresh else None
        else:
            listed = (t.nonce + 1 for t in transactions if t.offer in view.head.transactions)
            nonce, self._nonce_fetched_at = max(listed, default=None), now
        if nonce is None or thorough or key.stalled:
            nonce, self._nonce_fetched_at = await self._evidence.fetch_nonce(view), now
        key.nonce_head_hash = view.head.hash
        return nonce

    async def _read_outcomes(self, evaluations: Sequence[Evaluation], view: ChainHead) -> list[Outcome]:
        mined = [
            (each.transaction, each.verdict)
            for each in evaluations
            if isinstance(each.verdict, Mined | NonceTaken)
        ]
        if not mined:
            return []
        ids, cached_calls = [t.id for t, _ in mined], self._journal.cache.calls
        items_by_id = await self._journal.read(rows.read_items, ids, cached_calls, with_data=False)
        mined_outcomes = []
        for transaction, verdict in mined:
            with self._isolate_errors(transaction):
                mined_outcomes.append(
                    result_reader.build_outcome(
                        transaction, verdict, items_by_id[transaction.id], view.head.timestamp
                    )
                )
        return await self._results.complete_outcomes(mined_outcomes, view)

    async def _store_results(
        self, evaluations: Sequence[Evaluation], mined_outcomes: Sequence[Outcome]
    ) -> None:
        adopted = [
            (
                each.transaction,
                SignedAttempt(Attempt(use.inclusion.tx_hash, "adopted", use.fees, self._journal.now()), None),
            )
            for each in evaluations
            if isinstance(each.verdict, Adopt) and (use := each.verdict.user.use)
        ]
        try:
            await self._store_outcomes(mined_outcomes)
            if adopted:
                await self._journal.write(signing.store_replacements, None, adopted)
                self._key.wake_resolver.set()
        except StoreError:
            self._gate.set_unwritten(self._key.address, True)
            raise
        if all(evaluation.evidence for evaluation in evaluations):
            self._gate.set_unwritten(self._key.address, False)

    async def _store_outcomes(self, mined_outcomes: Sequence[Outcome]) -> None:
        if not mined_outcomes:
            return
        try:
            if not await self._journal.write(
                outcomes.record_outcomes, mined_outcomes, self._decoder, self._describe_call
            ):
                self._key.wake_resolver.set()
        except StoreError:
            raise
        except Exception:
            for outcome in mined_outcomes:
                with self._isolate_errors(outcome.transaction):
                    await self._journal.write(
                        outcomes.record_outcomes, [outcome], self._decoder, self._describe_call
                    )
        for outcome in mined_outcomes:
            self._timers.reset_timers(outcome.transaction, is_conclusive=outcome.is_conclusive)
            self._broadcaster.remove_attempt(outcome.transaction.nonce)

    def _report_status(self, evaluations: Sequence[Evaluation], mined_outcomes: Sequence[Outcome]) -> None:
        address = self._key.address
        foreign_uses = (outcome.taken_by for outcome in mined_outcomes if outcome.taken_by)
        if use := next((use for use in foreign_uses if not use.extract_tag()[1]), None):
            problem = f"its nonce {use.nonce} was used by {use.inclusion.tx_hash}, which the journal lacks"
            self._alerts.raise_alert("foreign_transaction", address, problem)
        waits = [evaluation.verdict for evaluation in evaluations if isinstance(evaluation.verdict, Wait)]
        inconclusive_causes = [
            _describe_inconclusive(outcome) for outcome in mined_outcomes if not outcome.is_conclusive
        ]
        uncertain_causes = [wait.cause for wait in waits if wait.uncertain] + inconclusive_causes
        self._alerts.update_alert(
            "uncertain",
            address,
            f"{len(uncertain_causes)} unresolved: {uncertain_causes[0]}" if uncertain_causes else None,
        )
        evidence = evaluations[0].evidence if evaluations else None
        self._key.awaits_confirmation = (
            any(receipt.canonical and not receipt.is_confirmed for receipt in evidence.receipts)
            if evidence
            else False
        )
        self._key.pending_cause = next(iter([*uncertain_causes, *(wait.cause for wait in waits)]), None)

    @contextlib.contextmanager
    def _isolate_errors(self, transaction: Transaction) -> Iterator[None]:
        """Convert a bug in handling `transaction` into an alert, so that the pass continues."""
        try:
            yield
        except Unavailable:
            raise
        except Exception as bug:
            self._alerts.report_bug(f"{transaction.sender} nonce {transaction.nonce}", bug)


def _describe_inconclusive(outcome: Outcome) -> str:
    if any(isinstance(result, ProofUnseen) for result in outcome.results):
        return (
            f"{outcome.inclusion.tx_hash} lacks a proof event that its function has never been seen to emit"
        )
    return "its batch mined, and an item's result is not known"
