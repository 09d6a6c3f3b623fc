"""Acts on non-terminal verdicts: uncertainty, forced releases, resends, fee bumps and cancels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from surefill_executor.domain.evidence import Evidence
from surefill_executor.domain.transaction import Transaction
from surefill_executor.domain.verdict import (
    Adopt,
    Cancel,
    ForceRelease,
    Mined,
    NonceTaken,
    Reprice,
    Resend,
    Timeouts,
    Verdict,
    Wait,
    is_release_due,
)
from surefill_executor.journal import outcomes, signed_bytes
from surefill_executor.journal.store import Journal
from surefill_executor.resolving.timers import Timers
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.replacer import Replacer
from surefill_infra.alerts import Alerts
from surefill_infra.evm.follower import ChainHead


@dataclass(frozen=True, slots=True)
class Evaluation:
    transaction: Transaction
    evidence: Evidence | None
    verdict: Verdict


class VerdictHandler:
    def __init__(
        self,
        key: KeyState,
        *,
        broadcaster: Broadcaster,
        timers: Timers,
        replacer: Replacer | None,
        journal: Journal,
        timeouts: Timeouts,
        alerts: Alerts,
    ) -> None:
        self._key, self._broadcaster, self._timers, self._replacer = key, broadcaster, timers, replacer
        self._journal, self._timeouts, self._alerts = journal, timeouts, alerts

    async def record_uncertainty(
        self, evaluations: Sequence[Evaluation], inconclusive: Sequence[Transaction]
    ) -> bool:
        """Store forced releases and changes of `uncertain`. Return True if `evaluations` are now stale."""
        journal = self._journal
        forced = [e.transaction for e in evaluations if isinstance(e.verdict, ForceRelease)]
        for mined in inconclusive:
            if is_release_due(
                mined, journal.now(), self._timers.measure_inconclusive_s(mined), self._timeouts
            ):
                forced.append(mined._replace(version=mined.version + 1))  # Its outcome was just stored.
        if forced:
            await journal.write(outcomes.force_release, forced)
            self._alerts.raise_alert(
                "forced_release", self._key.address, "a release took effect with no proof"
            )
        changed = [
            e.transaction._replace(uncertain=not e.transaction.uncertain)
            for e in evaluations
            if isinstance(e.verdict, Wait | Resend | Reprice | Cancel)
            and e.transaction.uncertain != (isinstance(e.verdict, Wait) and e.verdict.uncertain)
        ]
        if changed:
            await journal.write(outcomes.set_uncertain, changed)
        return bool(changed)

    async def apply_verdicts(self, evaluations: Sequence[Evaluation], view: ChainHead | None) -> None:
        resend, replace = [], []
        for evaluation in evaluations:
            match evaluation.verdict:
                case Mined() | NonceTaken() | Adopt() | Wait() | ForceRelease():
                    pass
                case Resend():
                    resend.append(evaluation.transaction)
                case Reprice():
                    replace.append(evaluation.transaction)
                case Cancel(reason):
                    replace.append(evaluation.transaction._replace(cancel=reason))
                case _:
                    assert_never(evaluation.verdict)
        unmined = [e.transaction for e in evaluations if e.evidence and not e.evidence.nonce_used]
        if self._replacer and view:
            unreplaced = await self._replacer.replace_transactions(replace, view.head)
            if unmined and self._key.stalled:
                await self._replacer.fill_nonce_gap(unmined[0], view.head)
        else:
            # With no key to cancel it at its deadline, only the call itself can still produce an outcome.
            unreplaced = [e.transaction for e in evaluations if isinstance(e.verdict, Cancel | Reprice)]
        resend += [t for t in unreplaced if self._timers.measure_idle_s(t) >= self._timeouts.resend_s]
        if resend:
            await self._resend_transactions(resend, lowest=unmined[0].nonce)

    async def _resend_transactions(self, transactions: Sequence[Transaction], lowest: int) -> None:
        last = max(lowest, (self._key.chain_nonce or 0) + self._key.window - 1)
        due = [t for t in transactions if t.is_broadcastable and t.nonce <= last]
        raws = await self._journal.read(signed_bytes.read_signed_bytes, [t.offer for t in due])
        for transaction in due:
            if raw := raws.get(transaction.offer):
                self._broadcaster.enqueue_attempt(transaction.nonce, transaction.offer, raw)
