"""Derive the outcome, verdict and advice of `resolve` from settlements or from a transaction."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal, Self

from pydantic import BaseModel, SerializeAsAny

from surefill.operations.chain_transaction import ChainTransaction
from surefill.operations.report import ExitCode
from surefill_executor.interface import wire
from surefill_executor.interface.wire import OPEN, UNSETTLED, Reason, State
from surefill_matcher.interface.wire import Order

Outcome = Literal["settled", "not_settled", "mixed", "open", "released", "no_match", "unknown", "unreadable"]

EXIT_CODES: dict[Outcome, ExitCode] = {
    "settled": ExitCode.OK,
    "not_settled": ExitCode.NOT_SETTLED,
    "mixed": ExitCode.NOT_SETTLED,
    "no_match": ExitCode.NOT_SETTLED,
    "open": ExitCode.OPEN,
    "released": ExitCode.OPEN,
    "unknown": ExitCode.NO_ANSWER,
    "unreadable": ExitCode.BAD_INPUT,
}
_ADVICE: dict[Outcome, tuple[str, str]] = {
    "settled": ("Finalize the pair. Do not send it again.", "Book it. Do not send it again."),
    "not_settled": (
        "Release the pair. It may be matched again.",
        "Book nothing. If it is still required, send it under a new id.",
    ),
    "mixed": ("Finalize what succeeded, and release the rest.", "Book only what succeeded."),
    "open": ("Keep the pair.", "Do not send it again under another id."),
    "released": (
        "Do not match this quantity again: there is no proof, and it may yet turn out filled.",
        "Do not send it again: there is no proof, and it may yet turn out to have settled.",
    ),
}
"""By outcome: the advice for a trade, and for any other call."""
_RECOVERED_ADVICE = (
    "The success was recovered from the chain after a rollback, so its caller may have booked it already."
    " Look for its hash in your books before you change them. Do not send it again."
)


class Conclusion(BaseModel):
    subject: str
    outcome: Outcome
    source: Literal["service", "store", "chain"] | None = None
    verdict: str
    action: str = "nothing"
    next: str
    settlements: Sequence[SerializeAsAny[wire.Settlement]] = ()
    evidence: wire.EvidenceSeen | None = None
    transaction: ChainTransaction | None = None
    order: Order | None = None

    @classmethod
    def from_settlements(
        cls, subject: str, settlements: Sequence[wire.Settlement], source: Literal["service", "store"]
    ) -> Self:
        states = Counter(settlement.state for settlement in settlements)
        outcome = classify_states(states)
        advice = get_advice(settlements)
        if any(settlement.unclaimed and not settlement.recovered for settlement in settlements):
            advice = "No caller has received this success. Book it, then `surefill acknowledge ID`."
        elif any(
            settlement.reason is Reason.STALE_STORE and settlement.state in OPEN for settlement in settlements
        ):
            advice += " It is held since the journal may be rolled back; `surefill doctor` says more."
        elif outcome == "open" and source == "store":
            advice += " Start the executor: it drives every open settlement to a terminal state."
        elif outcome == "open":
            advice += " The executor drives it to a terminal state; `surefill cancel ID` cancels it."
        return cls(
            subject=subject,
            outcome=outcome,
            source=source,
            verdict="the journal has " + ", ".join(f"{count} {state}" for state, count in states.items()),
            next=advice,
            settlements=settlements,
        )

    @classmethod
    def from_transaction(cls, subject: str, transaction: ChainTransaction) -> Self:
        outcome, verdict, advice = _classify_transaction(transaction)
        return cls(
            subject=subject,
            outcome=outcome,
            source="chain",
            verdict=verdict,
            next=advice,
            transaction=transaction,
        )


def get_advice(settlements: Sequence[wire.SettlementStatus]) -> str:
    outcome = classify_states([settlement.state for settlement in settlements])
    if any(settlement.recovered and settlement.state is State.SUCCESS for settlement in settlements):
        others = "" if outcome == "settled" else " The others have no success; resolve each by its id."
        return _RECOVERED_ADVICE + others
    is_trade = all(settlement.kind in ("trade", None) for settlement in settlements)
    return _ADVICE[outcome][not is_trade]


def classify_states(states: Collection[State]) -> Outcome:
    if OPEN.intersection(states):
        return "open"
    if State.RELEASED in states:
        return "released"
    if State.SUCCESS not in states:
        return "not_settled"
    return "mixed" if UNSETTLED.intersection(states) else "settled"


def _classify_transaction(transaction: ChainTransaction) -> tuple[Outcome, str, str]:
    """Return the outcome, the verdict and the advice."""
    open_advice = _ADVICE["open"][bool(transaction.calls)]
    if transaction.status == "not_found":
        return (
            "unknown",
            "the node does not know this hash, which is no proof that it cannot mine",
            f"{open_advice} Check the hash and the chain, then see what its sender did with that nonce.",
        )
    if transaction.status == "pending":
        return "open", "it is not in a canonical block, and may yet mine", f"{open_advice} Ask again."
    mined = "mined" if transaction.status == "success" else "mined and reverted"
    mined += f" in block {transaction.block_number}"
    if not transaction.deep:
        return "open", f"{mined}, which is not confirmed yet", f"{open_advice} Ask again."
    if transaction.is_transfer:
        verdict = f"{mined}, and is a cancel or a plain transfer"
        return "no_match", verdict, "Book nothing on it. Check the hash."
    results = Counter([*transaction.results, *("settled" for _ in transaction.other_fills)])
    counts = ", ".join(f"{count} {result.replace('_', ' ')}" for result, count in results.items())
    verdict = (
        mined if results.total() == 1 and transaction.status == "reverted" else f"{mined}, with {counts}"
    )
    if not results or "unknown" in results:
        return (
            "unknown",
            verdict if results else f"{mined}, but it is no known call and logs no fill of a known module",
            f"{open_advice} Ask again with TRADE_MODULE_ADDRESS and CONTRACTS_FILE set, or read its logs.",
        )
    if not transaction.calls and results.keys() == {"unconfirmed"}:
        cause = "the venue's module logged no fill for its match"
        return "no_match", f"{mined}, but {cause}", "Book nothing on it. Check the hash and the venue."
    settled_count = results["settled"] + results["already_settled"]
    if transaction.calls:
        caution = (
            "Another transaction may have settled the same call: `surefill resolve ID` asks the journal."
        )
        if settled_count == results.total():
            return "settled", verdict, "Book it, unless your books have it. Do not send it again."
        if settled_count:
            return "mixed", verdict, f"Book only what settled. {caution}"
        return "not_settled", verdict, f"Book nothing on it. {caution}"
    if settled_count == results.total():
        advice = "Finalize each pair below, unless your books have it. Do not send it again."
        return "settled", verdict, advice
    caution = "unless another transaction settled the same match: compare FILLED with your books."
    if settled_count:
        return "mixed", verdict, f"Finalize what settled. Release the rest, {caution}"
    return "not_settled", verdict, f"Release the pair, {caution}"
