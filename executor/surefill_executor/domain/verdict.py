"""The resolver's decision rule: maps the evidence about one transaction to the next action."""

from dataclasses import dataclass
from typing import TypeAlias

from surefill_executor.domain.evidence import Evidence, NonceUser, Receipt
from surefill_executor.domain.states import Reason
from surefill_executor.domain.transaction import Transaction
from surefill_infra.evm.blocks import Block

REPRICE_AFTER_BLOCKS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeouts:
    resend_s: float
    uncertain_s: float
    deadline_s: float
    force_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ElapsedTimes:
    """How long this process has observed each condition. A restart resets them, which only causes delay."""

    now: float
    no_response_s: float = 0
    """Since any node last responded."""
    unexplained_s: float = 0
    """Since the evidence last explained the nonce's state."""
    untraced_s: float = 0
    """Since the nonce was seen as used, while the transaction that used it is unknown."""
    idle_s: float = 0
    """Since the key's nonce advanced, or the attempt was last broadcast."""
    skipped_block_count: int = 0
    """Blocks since a node accepted the attempt in which the key's nonce did not advance."""
    needs_replacement: bool = False
    """A node rejected the attempt's price or format, or keeps it out of the pending pool."""
    unsendable_s: float = 0
    """How long nodes have been rejecting its size or its gas limit."""


@dataclass(frozen=True, slots=True)
class Mined:
    receipt: Receipt


@dataclass(frozen=True, slots=True)
class NonceTaken:
    user: NonceUser


@dataclass(frozen=True, slots=True)
class Adopt:
    user: NonceUser


@dataclass(frozen=True, slots=True)
class Wait:
    cause: str
    uncertain: bool = False


@dataclass(frozen=True, slots=True)
class Resend:
    pass


@dataclass(frozen=True, slots=True)
class Reprice:
    pass


@dataclass(frozen=True, slots=True)
class Cancel:
    reason: Reason


@dataclass(frozen=True, slots=True)
class ForceRelease:
    pass


Verdict: TypeAlias = Mined | NonceTaken | Adopt | Wait | Resend | Reprice | Cancel | ForceRelease


def decide_verdict(
    transaction: Transaction, evidence: Evidence | None, elapsed: ElapsedTimes, timeouts: Timeouts
) -> Verdict:
    """Return the next action. Only `Mined` and `NonceTaken` are terminal.

    `evidence` is None if no node responded.
    """

    def decide_unexplained(cause: str, unresolved_s: float) -> Verdict:
        if is_release_due(transaction, elapsed.now, unresolved_s, timeouts):
            return ForceRelease()
        return Wait(cause, uncertain=transaction.uncertain or elapsed.unexplained_s >= timeouts.uncertain_s)

    if evidence is None:
        return decide_unexplained("no node responded, so there is no evidence", elapsed.no_response_s)
    for receipt in evidence.receipts:
        if receipt.canonical:
            return (
                Mined(receipt) if receipt.is_confirmed else Wait("it is in a block that is not confirmed yet")
            )
    if not evidence.nonce_used:
        return _decide_unmined(transaction, evidence.head, elapsed, timeouts)
    if (user := evidence.user) is None:
        return decide_unexplained("the nonce is used, and its user has not been found", elapsed.untraced_s)
    if transaction.find_attempt(user.inclusion.tx_hash):
        return decide_unexplained("it is in a block, and no node has returned its receipt", 0)
    if user.has_same_call:
        return Adopt(user)
    return (
        NonceTaken(user)
        if user.is_confirmed
        else Wait("another transaction used the nonce, but is not confirmed yet")
    )


def is_release_due(transaction: Transaction, now: float, unresolved_s: float, timeouts: Timeouts) -> bool:
    """Return whether `timeouts.force_s` has passed both since an operator's release and without a result."""
    return min(now - (transaction.released_at or now), unresolved_s) >= timeouts.force_s


def _decide_unmined(
    transaction: Transaction, head: Block, elapsed: ElapsedTimes, timeouts: Timeouts
) -> Verdict:
    """Decide for a transaction whose nonce is unused, and which can therefore still mine."""
    attempt = transaction.current_attempt
    if attempt.kind != "cancel":
        if transaction.cancel:
            return Cancel(transaction.cancel)
        waiting_s = max(elapsed.now, head.timestamp) - transaction.since
        if head.timestamp > transaction.expiry or waiting_s >= timeouts.deadline_s:
            return Cancel(Reason.DEADLINE)
        if elapsed.unsendable_s >= timeouts.uncertain_s:
            return Cancel(Reason.TOO_LARGE)
    elif elapsed.unsendable_s:
        return Reprice()
    is_below_base_fee = attempt.fees.max_fee_wei < (head.base_fee_wei or 0)
    is_skipped = elapsed.skipped_block_count >= REPRICE_AFTER_BLOCKS
    if is_below_base_fee or is_skipped or elapsed.needs_replacement or attempt.kind == "adopted":
        return Reprice()
    return (
        Resend() if elapsed.idle_s >= timeouts.resend_s else Wait("the nonce is unused, and it may yet mine")
    )
