"""The outcome of preflight for each call, and the reasons for a rejection."""

from dataclasses import dataclass, field

from surefill_contracts.decoder import Revert
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.results import is_proven
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.settlement import Decoder, format_revert
from surefill_executor.domain.simulation import Failed, Passed
from surefill_executor.domain.states import Reason

NEEDS_ID_DETAIL = (
    "the same fill would fit a second time, so a retry could not be told from a new fill. It needs an id;"
    " or set FILLS_NEVER_REPEAT=true if the engine never fills a pair twice for one amount and price"
)
WAITS_FOR_CALLS_DETAIL = "it waits for calls in flight that may change its outcome"
_FALSE = bytes(32)


@dataclass(frozen=True, slots=True)
class Rejection:
    call: StoredCall
    reason: Reason
    detail: str
    revert: Revert | None = None


@dataclass(slots=True)
class PreflightResult:
    items: list[BatchItem] = field(default_factory=list)
    """In the order in which they were simulated, and must be signed."""
    rejections: list[Rejection] = field(default_factory=list)
    deferred: dict[int, str] = field(default_factory=dict)
    """The cause of each deferral, by `seq`."""
    unaffordable: dict[int, int] = field(default_factory=dict)
    """The cost in wei of each deferred call that the key cannot pay for, by `seq`."""

    def defer_unaffordable(self, call: StoredCall, cost_wei: int) -> None:
        self.deferred[call.seq] = f"the key cannot pay the {cost_wei} wei that a call needs"
        self.unaffordable[call.seq] = cost_wei


def has_effect(call: StoredCall, result: Passed) -> bool:
    """Return whether a receipt for `result` would count as a success."""
    if call.policy.returns_bool and result.returned == _FALSE:
        return False
    return result.logs is None or is_proven(call.policy.proof, result.logs)


def explain_failure(call: StoredCall, result: Passed | Failed, gas: int, decoder: Decoder) -> Rejection:
    """Build the rejection for a run with ample `gas` that reverted, had no effect, or used too much gas."""
    if isinstance(result, Passed):
        if has_effect(call, result):
            return reject_too_large(call, f"{result.gas_used} gas")
        if result.returned == _FALSE:
            return Rejection(call, Reason.RETURNED_FALSE, "it returned false in simulation")
        return Rejection(
            call, Reason.NO_PROOF, "in simulation it did not emit the event that proves a success"
        )
    if result.is_out_of_gas:
        return reject_too_large(call, f"over {gas} gas")
    revert = decoder.decode_revert(result.revert_data)
    return Rejection(call, Reason.SIMULATION, format_revert(revert), revert)


def reject_too_large(call: StoredCall, usage: str) -> Rejection:
    bound = f"its max_gas of {call.policy.max_gas}" if call.policy.max_gas else "a transaction may"
    return Rejection(call, Reason.TOO_LARGE, f"it uses {usage}, which with headroom is more than {bound}")


def reject_expired(call: StoredCall) -> Rejection:
    return Rejection(call, Reason.DEADLINE, "it expired before it was signed")


def reject_without_id(call: StoredCall) -> Rejection:
    return Rejection(call, Reason.NEEDS_ID, NEEDS_ID_DETAIL)
