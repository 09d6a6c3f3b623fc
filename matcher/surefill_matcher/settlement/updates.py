"""Translates between the executor's wire models and the ledger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from surefill_executor.interface.client import Released, Success, Timeout, verdict_of
from surefill_executor.interface.wire import (
    Event,
    Position,
    Reason,
    SettlementRequest,
    SettlementStatus,
    State,
)
from surefill_matcher.domain import outcomes
from surefill_matcher.domain.ledger import JournalCursor, Ledger
from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.reservations import Outcome, Reservation, SettlementUpdate, build_match

MAX_POST_BYTES = 2**21
"""About a thousand plain matches. A post waits for several commits, so small posts lag in a burst."""

_OUTCOMES = {Timeout: None, Success: Outcome.SETTLED, Released: Outcome.RELEASED_BY_OPERATOR}


def build_request(reservation: Reservation, orders: Mapping[str, Order]) -> SettlementRequest:
    """Use only stored values, so that the body is identical after any restart."""
    taker = orders[reservation.taker_id]
    match = build_match(taker, reservation.fills, orders, reservation.manager_data)
    return SettlementRequest(
        id=reservation.id,
        market=reservation.symbol,
        asset_address=taker.signed.terms.asset,
        module_address=taker.signed.action.module,
        taker_order_id=taker.id,
        maker_order_id=reservation.fills[0].maker_id,
        actions=match.actions,
        signatures=match.signatures,
        order_data=match.order_data,
        max_gas=reservation.max_gas,
    )


def select_batch(ledger: Ledger, ids: Iterable[str]) -> list[str]:
    """Return the longest prefix of `ids` that one post can hold."""
    selected, size = [], 0
    for id in ids:
        if size >= MAX_POST_BYTES:
            break
        selected.append(id)
        if reservation := ledger.reservations.get(id):
            size += _estimate_request_bytes(reservation, ledger.orders)
    return selected


def _estimate_request_bytes(reservation: Reservation, orders: Mapping[str, Order]) -> int:
    """Return the approximate JSON size of the result of `build_request`."""
    signed_orders = (orders[id].signed for id in reservation.amounts)
    size = sum(250 + len(signed.action.data) + len(signed.signature) for signed in signed_orders)
    return 2 * (size + len(reservation.manager_data))


def apply_events(ledger: Ledger, epoch: int, events: Sequence[Event]) -> None:
    if epoch == ledger.journal.epoch:
        for event in events:
            outcomes.apply_update(ledger, _build_update(event, event.seq))
        _advance_position(ledger, events[-1].position)
        ledger.set_journal(replace(ledger.journal, cursor=events[-1].seq))


def apply_response(ledger: Ledger, epoch: int, statuses: Sequence[SettlementStatus], position: str) -> None:
    if epoch == ledger.journal.epoch:
        seq = Position.parse(position).seq
        for status in statuses:
            outcomes.apply_update(ledger, _build_update(status, seq))
        _advance_position(ledger, position)


def attach_journal(ledger: Ledger, epoch: int, position: str) -> None:
    """Follow the journal from `position`: on first contact, or to skip events that it has pruned."""
    if epoch == (journal := ledger.journal).epoch:
        cursor = Position.parse(position).seq
        ledger.set_journal(replace(journal, position=journal.position or position, cursor=cursor))


def is_journal_lost(journal: JournalCursor, position: str, *, may_lag: bool = False) -> bool:
    """Return whether `position`, from a response, shows another journal or an older copy of it."""
    if journal.position is None:
        return False
    known, reported = Position.parse(journal.position), Position.parse(position)
    return reported.journal != known.journal or (reported.seq < known.seq and not may_lag)


def awaits_repost(status: SettlementStatus) -> bool:
    """Return whether the executor's store was rolled back, so that it signs this only after a repost."""
    return (status.state, status.reason) == (State.HELD, Reason.STALE_STORE)


def _build_update(status: SettlementStatus, seq: int) -> SettlementUpdate:
    return SettlementUpdate(
        id=status.id,
        seq=seq,
        outcome=_OUTCOMES.get(type(verdict_of(status)), Outcome.FAILED),
        state=status.state.value,
        reason=status.reason.value if status.reason else None,
        revert=status.revert.data if status.revert else None,
        tx_hash=status.tx_hash,
        block_number=status.block_number,
        final=status.final,
        gas_used=status.gas_used or 0,
        awaits_repost=awaits_repost(status),
    )


def _advance_position(ledger: Ledger, position: str) -> None:
    known = ledger.journal.position
    if known is None or Position.parse(position).seq > Position.parse(known).seq:
        ledger.set_journal(replace(ledger.journal, position=position))
