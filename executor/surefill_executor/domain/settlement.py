"""A settlement and its state transitions."""

from typing import Any, NamedTuple, Protocol, assert_never

from surefill_contracts.decoder import Revert
from surefill_executor.domain.evidence import Inclusion
from surefill_executor.domain.ids import RECOVERED_PREFIX
from surefill_executor.domain.results import (
    CallResult,
    Displaced,
    KeyTaken,
    Logs,
    NotRun,
    ProofUnseen,
    Reverted,
    Settled,
    SettledBefore,
    Unproven,
    Unreadable,
)
from surefill_executor.domain.states import OPEN, UNSIGNED, EventType, Reason, State
from surefill_infra.evm.values import to_hex

MAX_REQUEUES = 3


class Decoder(Protocol):
    def decode_revert(self, data: bytes) -> Revert: ...

    def decode_log(self, raw: dict[str, Any], /) -> dict[str, Any]: ...


class Settlement(NamedTuple):
    """A tuple rather than a dataclass, because it is copied several times for every fill."""

    seq: int
    id: str
    created_at: float
    state: State
    family: str | None = None
    """For a later try under a derived id: the first try's id, until this one's failure is final."""
    tries: int = 1
    """On the first try: the number of tries."""
    fingerprint: bytes | None = None
    """The request's fingerprint. A tombstone has none."""
    summary: bytes = b"{}"
    reference_1: str | None = None
    reference_2: str | None = None
    depends_on: tuple[str, ...] = ()
    expiry: int = 0
    """In chain time."""
    version: int = 0
    """The `seq` of its latest event."""
    updated_at: float = 0
    final: bool = False
    tx_hash: str | None = None
    block_number: int | None = None
    block_hash: str | None = None
    replaced_by: str | None = None
    reason: Reason | None = None
    detail: str | None = None
    revert: dict[str, Any] | None = None
    logs: Logs | None = None
    gas_used: int | None = None
    fee_wei: int | None = None
    transaction_id: int | None = None
    """The latest transaction that included it, for as long as a reorg could restore that one."""
    reported: State | None = None
    """The terminal state last reported to callers. A reorg does not reset it."""
    cancel: Reason | None = None
    requeues: int = 0
    sign_by: float | None = None
    """When its caller stops waiting. It is not signed later."""
    caller: str | None = None
    """The instance that its caller is connected to, if that caller treats a disconnect as a failure."""
    awaited: bool | None = None
    """The outcome has not been delivered to a waiting caller yet."""
    unconfirmed: bool | None = None
    """The store may have lost a cancel of it, so it gets no new nonce until it is posted again."""

    @property
    def is_recovered(self) -> bool:
        return self.id.startswith(RECOVERED_PREFIX)


class Change(NamedTuple):
    """One row that is both the audit record and the event."""

    seq: int
    type: EventType
    at: float
    settlement: Settlement
    corrects: State | None = None
    operator: str | None = None
    reference: str | None = None


_FIELD_INDEXES = {name: index for index, name in enumerate(Settlement._fields)}


def replace_fields(settlement: Settlement, **fields: Any) -> Settlement:
    """Do what `_replace` does in a third of the time, for the transitions on a fill's hot path."""
    values = list(settlement)
    for name, value in fields.items():
        values[_FIELD_INDEXES[name]] = value
    return tuple.__new__(Settlement, values)


def mark_signed(settlement: Settlement, transaction_id: int, tx_hash: str) -> Settlement:
    return replace_fields(
        settlement,
        state=State.PENDING,
        transaction_id=transaction_id,
        tx_hash=tx_hash,
        sign_by=None,
        caller=None,
    )


def mark_rejected(
    settlement: Settlement, reason: Reason, detail: str, revert: Revert | None = None
) -> Settlement:
    assert settlement.state in UNSIGNED, "only chain evidence ends a signed settlement"
    return settlement._replace(
        state=State.REJECTED,
        final=settlement.transaction_id is None,
        reason=reason,
        detail=detail,
        revert=_encode_revert(revert) if revert else None,
    )


def mark_withdrawn(settlement: Settlement, reason: Reason) -> Settlement:
    cause = "the wait timed out" if reason is Reason.WAIT_RAN_OUT else "its caller disconnected"
    return mark_rejected(settlement, reason, f"{cause} before anything was signed")


def mark_parent_failed(child: Settlement, parent: Settlement) -> Settlement:
    """Reject `child`, naming the ancestor that failed first."""
    inherited = parent.detail if parent.reason is Reason.PARENT_FAILED else None
    detail = inherited or f"it depends on {parent.id}, which was {parent.state}"
    return mark_rejected(child, Reason.PARENT_FAILED, detail)


def mark_held_as_stale(settlement: Settlement) -> Settlement:
    detail = "a store rollback may have lost a cancel of it; post it again if it is still required"
    return settlement._replace(state=State.HELD, reason=Reason.STALE_STORE, detail=detail, unconfirmed=True)


def mark_released(settlement: Settlement) -> Settlement:
    detail = "an operator's release took effect with no evidence from the chain"
    return settlement._replace(state=State.RELEASED, reason=Reason.OPERATOR, detail=detail)


def mark_reopened(settlement: Settlement) -> Settlement:
    """Return `settlement` as pending, with the fields of its earlier outcome cleared."""
    return settlement._replace(
        state=State.PENDING,
        final=False,
        block_number=None,
        block_hash=None,
        replaced_by=None,
        reason=None,
        detail=None,
        revert=None,
        logs=None,
    )


def add_cost(settlement: Settlement, gas: int, fee_wei: int) -> Settlement:
    return replace_fields(
        settlement, gas_used=(settlement.gas_used or 0) + gas, fee_wei=(settlement.fee_wei or 0) + fee_wei
    )


def is_reported_as_failed(settlement: Settlement) -> bool:
    return settlement.reported not in (None, State.SUCCESS)


def apply_result(settlement: Settlement, result: CallResult, decoder: Decoder) -> Settlement:
    """Return `settlement` in the state that follows from `result`."""
    pending = settlement if settlement.state is State.PENDING else mark_reopened(settlement)
    match result:
        case Settled(inclusion, logs):
            decoded = None if logs is None else list(map(decoder.decode_log, logs))
            return _set_inclusion(pending, inclusion, state=State.SUCCESS, cancel=None, logs=decoded)
        case Reverted(inclusion, data):
            revert = decoder.decode_revert(data)
            return _set_inclusion(
                pending,
                inclusion,
                state=State.REVERTED,
                revert=_encode_revert(revert),
                detail=format_revert(revert),
            )
        case Unproven(inclusion):
            return mark_unproven(_set_inclusion(pending, inclusion))
        case Displaced(inclusion, reason):
            return _set_inclusion(pending, inclusion)._replace(
                state=State.DROPPED,
                tx_hash=settlement.tx_hash,
                replaced_by=inclusion.tx_hash,
                reason=reason,
                detail=f"transaction {inclusion.tx_hash} used the nonce ({reason})",
            )
        case NotRun(inclusion):
            queued = pending._replace(state=State.QUEUED, requeues=settlement.requeues + 1)
            terminal_reason = settlement.cancel or (
                Reason.REORG if is_reported_as_failed(settlement) else None
            )
            if not terminal_reason and settlement.requeues < MAX_REQUEUES:
                return mark_held_as_stale(queued) if settlement.unconfirmed else queued
            if inclusion:
                return apply_result(
                    settlement, Displaced(inclusion, terminal_reason or Reason.NOT_RUN), decoder
                )
            return mark_rejected(
                queued,
                terminal_reason or Reason.NOT_RUN,
                "its transaction mined without running it to the end",
            )
        case SettledBefore() | Unreadable() | KeyTaken() | ProofUnseen():
            return settlement._replace(state=State.UNCERTAIN) if settlement.state in OPEN else settlement
        case _:
            assert_never(result)


def mark_unproven(settlement: Settlement) -> Settlement:
    detail = "it mined without the event that proves a success"
    return settlement._replace(state=State.REVERTED, reason=Reason.NO_PROOF, detail=detail, logs=None)


def format_revert(revert: Revert) -> str:
    # A revert string is the contract's text, and PostgreSQL cannot store a NUL.
    return str(revert).replace("\x00", "\\x00")[:1000]


def _set_inclusion(settlement: Settlement, inclusion: Inclusion, **fields: Any) -> Settlement:
    return replace_fields(
        settlement,
        tx_hash=inclusion.tx_hash,
        block_number=inclusion.block_number,
        block_hash=inclusion.block_hash,
        **fields,
    )


def _encode_revert(revert: Revert) -> dict[str, Any]:
    return {"name": revert.name, "args": list(revert.args), "data": to_hex(revert.data)}
