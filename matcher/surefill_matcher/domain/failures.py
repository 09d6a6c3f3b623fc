"""Applies the diagnosis of a failed match to its orders, their owners and its market. No I/O."""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence

from surefill_matcher.domain import cancellation, outcomes, trading
from surefill_matcher.domain.backoffs import Backoff, Scope, get_pair_scope
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import CancelReason, SignedOrder
from surefill_matcher.domain.owners import Fault
from surefill_matcher.domain.reservations import Reservation, Stage

RETRY_DELAYS_S = (0.5, 1, 2, 60, 240, 960, 3600)
"""For a pair of orders whose failure no probe reproduces, indexed by its number of earlier failures."""
_WALLET_REASONS = (CancelReason.SIGNATURE_INVALID, CancelReason.GAS_BURNED)


class Cause(enum.Enum):
    """Why a match failed, when there is neither a fault nor a probe that reproduces the failure."""

    EXECUTOR = "executor"  # The settlement was dropped or cancelled.
    UNEXAMINED = "unexamined"  # It failed in simulation, and no node was available for the diagnosis.
    GAS_CAP = "gas_cap"
    UNKNOWN = "unknown"


Diagnosis = Sequence[Fault] | dict[Scope, Backoff] | Cause


def get_known_diagnosis(ledger: Ledger, reservation: Reservation) -> Diagnosis | None:
    """Return the recorded faults of its orders, or no new backoffs if an active one blocks a fill."""
    if faults := [
        ledger.faults[id]._replace(order_id=id) for id in reservation.amounts if id in ledger.faults
    ]:
        return faults
    if not ledger.backoffs or reservation.gas_used or reservation.id not in ledger.reservations:
        return None
    taker, *makers = (ledger.orders[id] for id in reservation.amounts)
    return {} if any(ledger.backoffs.is_blocked(taker, maker) for maker in makers) else None


def cancel_invalid_orders(ledger: Ledger, faults: Sequence[Fault]) -> None:
    """Cancel each order at fault, and the orders of its owner that would fail for the same reason."""
    for fault in faults:
        if (invalid_order := ledger.orders.get(fault.order_id)) is None or invalid_order.id in ledger.faults:
            continue
        key = _get_fault_key(invalid_order.signed, fault.reason)
        owned = (ledger.orders[id] for id in ledger.ids_by_owner[invalid_order.owner])
        ids = [
            o.id
            for o in owned
            if (o.is_live or o is invalid_order) and _get_fault_key(o.signed, fault.reason) == key
        ]
        ledger.faults.update(dict.fromkeys(ids, fault))
        cancellation.cancel_orders(ledger, ids, fault.reason)


def release_reservation(ledger: Ledger, reservation_id: str, diagnosis: Diagnosis) -> None:
    """Release a failed reservation, and match the freed amounts again."""
    failed, now = ledger.reservations.get(reservation_id), ledger.clock.wall
    if not failed or failed.stage is not Stage.FAILED:
        return
    wallets = ledger.wallets.filter_wallets(ledger.orders[id].signed.action.signer for id in failed.amounts)
    may_be_wallet = diagnosis is Cause.UNKNOWN or any(map(ledger.wallets.is_new, wallets))
    if isinstance(diagnosis, Cause):
        label = diagnosis.value
        _apply_cause(ledger, failed, diagnosis)
    elif isinstance(diagnosis, dict):
        start_backoffs(ledger, diagnosis)
        label = "market_halted" if ledger.backoffs.is_halted(failed.symbol) else "backed_off"
    else:
        label, gas = diagnosis[0].reason.value, failed.gas_used // len(diagnosis)
        cancel_invalid_orders(ledger, diagnosis)
        for fault in diagnosis:
            action = ledger.orders[fault.order_id].signed.action
            if fault.reason is not CancelReason.EXPIRED:
                ledger.owners.add_fault(action.owner, fault, gas=gas, matched_at=failed.created_at, now=now)
            if fault.reason in _WALLET_REASONS and action.signer in wallets:
                ledger.wallets.settled[action.signer], may_be_wallet = 0, True
    if wallets and may_be_wallet and failed.gas_used:
        ledger.wallets.add_waste(wallets, failed.id, failed.gas_used, now)
    ledger.owners.add_failure(label, failed.gas_used)
    outcomes.transition_reservation(ledger, failed._replace(stage=Stage.RELEASED))
    if diagnosis is not Cause.EXECUTOR and failed.taker_id not in ledger.faults and not failed.restored:
        trading.retry_immediate_order(ledger, failed.taker_id, failed.amounts[failed.taker_id])
    trading.rematch_orders(ledger, failed.amounts)


def start_backoffs(ledger: Ledger, backoffs: dict[Scope, Backoff]) -> None:
    for scope, backoff in backoffs.items():
        ledger.backoffs.start_backoff(scope, backoff._replace(started_at=ledger.clock.wall))


def end_backoffs(ledger: Ledger, scopes: Iterable[Scope]) -> None:
    for symbol in {scope.symbol: None for scope in list(scopes) if ledger.backoffs.pop(scope, None)}:
        trading.uncross_book(ledger, symbol)


def _get_fault_key(signed: SignedOrder, reason: CancelReason) -> object:
    """Orders of one owner with equal keys share a fault of this reason."""
    if reason in (*_WALLET_REASONS, CancelReason.KEY_REVOKED):
        return signed.action.signer
    if reason is CancelReason.SUBACCOUNT_MOVED:
        return signed.action.subaccount_id, signed.terms.recipient_id
    return signed.party if reason is CancelReason.INSUFFICIENT_FUNDS else signed.id


def _apply_cause(ledger: Ledger, failed: Reservation, cause: Cause) -> None:
    if cause is Cause.GAS_CAP and failed.max_gas:
        ledger.gas_caps.raise_cap(failed.symbol, len(failed.fills), failed.max_gas)
        return
    taker, *makers = (ledger.orders[id] for id in failed.amounts)
    for maker in makers:
        causes = ledger.retry_causes.setdefault(taker.id, {}).setdefault(maker.id, Counter())
        retry_index = min(causes[cause.value], len(RETRY_DELAYS_S) - 1)
        causes[cause.value] += 1
        # A first retry needs no delay if it splits the match, or if the failure was a simulation's.
        if retry_index or not (len(makers) > 1 or failed.reason == "simulation"):
            delay_s = RETRY_DELAYS_S[retry_index] if cause is Cause.UNKNOWN else min(2**retry_index / 2, 30)
            start_backoffs(ledger, {get_pair_scope(taker, maker): Backoff(delay_s)})
