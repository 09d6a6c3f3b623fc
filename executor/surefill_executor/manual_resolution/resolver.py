"""An operator's `resolve`: collects evidence now, applies the verdict, and reports both."""

import contextlib
from typing import assert_never

from surefill_executor.domain.errors import UnknownIdError
from surefill_executor.domain.states import OPEN
from surefill_executor.domain.transaction import Phase, Transaction
from surefill_executor.domain.verdict import (
    Adopt,
    Cancel,
    ForceRelease,
    Mined,
    NonceTaken,
    Reprice,
    Resend,
    Wait,
)
from surefill_executor.interface import wire
from surefill_executor.journal import queries
from surefill_executor.journal.store import Journal
from surefill_executor.keys.key_leases import KeyLeases
from surefill_executor.read_model import records
from surefill_executor.resolving.finalizer import Finalizer
from surefill_executor.resolving.verdict_handler import Evaluation
from surefill_infra.db.leases import FencedError
from surefill_infra.errors import Unavailable
from surefill_infra.evm.follower import Follower


class ManualResolver:
    def __init__(
        self, journal: Journal, follower: Follower, finalizer: Finalizer, key_leases: KeyLeases
    ) -> None:
        self._journal = journal
        self._follower = follower
        self._finalizer = finalizer
        self._key_leases = key_leases

    async def __call__(self, request: wire.ResolveRequest) -> wire.Resolution:
        transaction, ids = await self._find_transaction(request)
        evaluation = None
        verdict = "it has not been signed"
        action = "nothing: there is nothing on chain to check"
        if transaction:
            with contextlib.suppress(Unavailable):
                await self._finalizer.verify_blocks(await self._follower.refresh_view(), fresh=True)
            applied = await self._resolve_transaction(transaction)
            evaluation = applied or await self._evaluate_transaction(transaction)
            verdict, action = explain_verdict(evaluation)
            worker = self._key_leases.workers.get(transaction.sender)
            if not applied:
                action = "nothing: it had already ended"
            elif not (worker and worker.fence) and isinstance(evaluation.verdict, Resend | Reprice | Cancel):
                action = "nothing here: that is for the instance that has the key"
        found = [record for id in ids if (record := await self._journal.read(records.read_record, id))]
        if (
            not (evaluation and evaluation.evidence)
            and len(found) == 1
            and (single := found[0]).state not in OPEN
        ):
            detail = f" ({single.detail})" if single.detail else ""
            unchecked = "; no node responded to check that again" if evaluation else ""
            verdict = f"the journal has it as {single.state}{detail}{unchecked}"
        return wire.Resolution(
            settlements=found,
            evidence=evaluation and build_evidence_report(evaluation),
            verdict=verdict,
            action=action,
        )

    async def _resolve_transaction(self, transaction: Transaction) -> Evaluation | None:
        """Return None if `transaction` already has an outcome. An unstarted worker broadcasts nothing."""
        if transaction.phase is Phase.FINAL:
            return None
        workers, sender = self._key_leases.workers, transaction.sender
        resolver = (workers.get(sender) or self._key_leases.create_worker(sender, None)).resolver
        try:
            evaluations = await resolver.resolve_open_transactions(thorough=True)
        except FencedError:
            raise Unavailable("the key has just passed to another instance; ask again") from None
        finally:
            if sender not in workers:
                resolver.close()
        return next((found for found in evaluations if found.transaction.id == transaction.id), None)

    async def _evaluate_transaction(self, transaction: Transaction) -> Evaluation:
        resolver = self._key_leases.create_worker(transaction.sender, None).resolver
        [evaluation] = await resolver.evaluate_transactions([transaction], self._follower.view, thorough=True)
        return evaluation

    async def _find_transaction(self, request: wire.ResolveRequest) -> tuple[Transaction | None, list[str]]:
        read = self._journal.read
        if request.id:
            if (settlement := await read(queries.find_by_id, request.id)) is None:
                raise UnknownIdError
            transactions = await read(queries.read_settlement_transactions, settlement.seq)
            return transactions[-1] if transactions else None, [request.id]
        if (transaction := await read(queries.find_transaction_by_hash, str(request.tx_hash))) is None:
            raise UnknownIdError("is not a transaction that this journal knows", "tx_hash")
        settlements = await read(queries.search_settlements, tx_hash=request.tx_hash, limit=1000)
        return transaction, [settlement.id for settlement in settlements]


def explain_verdict(evaluation: Evaluation) -> tuple[str, str]:
    """Return descriptions of the verdict and of the action that it causes."""
    match evaluation.verdict:
        case Mined(receipt):
            attempt = evaluation.transaction.find_attempt(receipt.inclusion.tx_hash)
            subject = "our cancel" if attempt and attempt.kind == "cancel" else "the transaction"
            predicate = "mined" if receipt.succeeded else "mined and reverted"
            return f"{subject} {predicate} in block {receipt.inclusion.block_number}", "recorded the outcome"
        case NonceTaken(user):
            return f"{user.inclusion.tx_hash} took the nonce, so ours can never mine", "recorded the drop"
        case Adopt(user):
            return (
                f"{user.inclusion.tx_hash} makes the same call at the same nonce",
                "adopted it as an attempt",
            )
        case Wait(cause):
            return cause, "nothing: it stays watched"
        case Resend():
            return "the nonce is unused, and the key is not advancing", "broadcast the same bytes again"
        case Reprice():
            return (
                "the nonce is unused, and the price is too low",
                "raised the price, as far as the ceiling allows",
            )
        case Cancel(reason):
            return f"the nonce is unused, and a cancel is due ({reason})", "sent a cancel at the same nonce"
        case ForceRelease():
            return "the chain has shown no evidence since the release", "released it without proof"
        case _:
            assert_never(evaluation.verdict)


def build_evidence_report(evaluation: Evaluation) -> wire.EvidenceSeen | None:
    transaction, evidence = evaluation.transaction, evaluation.evidence
    if evidence is None:
        return None
    return wire.EvidenceSeen(
        sender=transaction.sender,
        nonce=transaction.nonce,
        head=evidence.head.number,
        nonce_used=evidence.nonce_used,
        hashes=tuple(attempt.hash for attempt in transaction.attempts),
        receipts=tuple(
            wire.ReceiptSeen(
                tx_hash=receipt.inclusion.tx_hash,
                succeeded=receipt.succeeded,
                block_number=receipt.inclusion.block_number,
                canonical=receipt.canonical,
                deep=receipt.is_confirmed,
            )
            for receipt in evidence.receipts
        ),
        nonce_user=evidence.user.inclusion.tx_hash if evidence.user else None,
    )
