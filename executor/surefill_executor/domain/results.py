"""The possible results of a call once its transaction's nonce is used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from surefill_executor.domain.call import Proof
from surefill_executor.domain.evidence import Inclusion
from surefill_executor.domain.states import Reason

Logs: TypeAlias = Sequence[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Settled:
    inclusion: Inclusion
    logs: Logs | None = None


@dataclass(frozen=True, slots=True)
class Reverted:
    inclusion: Inclusion
    data: bytes = b""


@dataclass(frozen=True, slots=True)
class Unproven:
    """It did not revert, and did not log the event that proves a success."""

    inclusion: Inclusion


@dataclass(frozen=True, slots=True)
class ProofUnseen:
    """It did not revert, and lacks an event that its function has never been seen to emit."""

    inclusion: Inclusion


@dataclass(frozen=True, slots=True)
class Displaced:
    """The transaction at `inclusion` used the nonce."""

    inclusion: Inclusion
    reason: Reason


@dataclass(frozen=True, slots=True)
class NotRun:
    """Proven not to have run, for a cause outside the call. `inclusion` is set if a cancel used the nonce."""

    inclusion: Inclusion | None = None


@dataclass(frozen=True, slots=True)
class SettledBefore:
    """The Batcher skipped it as a replay, and the transaction that settled it has not been found."""


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Its batch mined, and the receipt has no result for it."""


@dataclass(frozen=True, slots=True)
class KeyTaken:
    """The Batcher has its key for other calldata, which may be this call with a newer signature."""


Inconclusive: TypeAlias = SettledBefore | Unreadable | KeyTaken | ProofUnseen
CallResult: TypeAlias = Settled | Reverted | Unproven | Displaced | NotRun | Inconclusive


def is_proven(proof: Proof | None, logs: Logs) -> bool:
    return proof is None or any(
        str(log.get("address")).lower() == proof.contract
        and any(str(topic).lower() in proof.topics for topic in (log.get("topics") or ())[:1])
        for log in logs
    )
