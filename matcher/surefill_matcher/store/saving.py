"""Writes a ledger's changes with a fixed number of statements, regardless of their count."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, Executable, bindparam

from surefill_contracts.derive.match import Action
from surefill_infra.db.bulk import insert_many, update_many
from surefill_infra.db.leases import Fence
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.reservations import Reservation
from surefill_matcher.domain.trades import Trade, build_trades
from surefill_matcher.store import risk_records
from surefill_matcher.store import tables as t

Row = dict[str, Any]
Values = tuple[Any, ...]

_ORDER_PROGRESS = ("seq", "is_live", "filled", "reserved", "written_off", "cancel_reason", "is_suspended")
_ORDER_TERMS = (
    *("id", "key", "symbol", "signature", "post_only", "time_in_force", "filled_before", "created_at"),
    *Action.model_fields,
)
_get_action_values = attrgetter(*Action.model_fields)
_RESERVATION_PROGRESS = (
    *("id", "is_live", "epoch", "stage", "forced", "seq", "state", "reason", "revert"),
    *("tx_hash", "block_number", "final", "first_trade_id", "gas_used", "restored"),
)
_RESERVATION_FIXED = ("symbol", "taker_id", "manager_data", "created_at", "created_block", "max_gas")
_get_reservation_progress, _get_fixed_values = (
    attrgetter(*_RESERVATION_PROGRESS),
    attrgetter(*_RESERVATION_FIXED),
)
_TRADE = (*Trade._fields, "taker_owner", "maker_owner")
_TRADE_INCLUSION = ("trade_id", "tx_hash", "block_number", "final")

_DELETE_TRADE = t.trades.delete().where(t.trades.c.trade_id == bindparam("target"))
_ADD_AUDIT = t.audit.insert()
_ADD_DIGEST = t.spent_digests.insert()
_DELETE_DIGESTS = t.spent_digests.delete().where(t.spent_digests.c.expiry < bindparam("now"))
_SET_STATE = t.state.update()


def prepare_commit(ledger: Ledger, fence: Fence) -> Callable[[Connection], None]:
    changes, journal, now = ledger.changes, ledger.journal, ledger.clock.wall
    rows: dict[Executable, list[Row]] = {}

    def add_row(statement: Executable, row: Row) -> None:
        rows.setdefault(statement, []).append(row)

    new_orders, changed_orders = list[Values](), list[Values]()
    new_reservations, changed_reservations = list[Values](), list[Values]()
    new_trades, changed_trades = list[Values](), list[Values]()
    for order_id, stored in changes.orders.items():
        order = ledger.orders[order_id]
        if stored:
            changed_orders.append(_get_order_progress(order))
        else:
            new_orders.append(_get_order_progress(order) + _get_order_terms(order))
    for reservation_id, before in changes.reservations.items():
        after = ledger.reservations[reservation_id]
        if before:
            changed_reservations.append(_get_reservation_progress(after))
        else:
            new_reservations.append(_get_reservation_progress(after) + _get_reservation_terms(after))
        old_id, new_id = before and before.first_trade_id, after.first_trade_id
        if old_id and old_id == new_id:
            for trade_id in range(old_id, old_id + len(after.fills)):
                changed_trades.append((trade_id, after.tx_hash, after.block_number, after.final))
        elif old_id:
            for trade_id in range(old_id, old_id + len(after.fills)):
                add_row(_DELETE_TRADE, {"target": trade_id})
        if new_id and new_id != old_id:
            for trade in build_trades(after, taker := ledger.orders[after.taker_id]):
                new_trades.append((*trade, taker.owner, ledger.orders[trade.maker_order_id].owner))
    for entry in changes.audit:
        reservation = entry.reservation
        inclusion = {
            name: getattr(reservation, name) for name in ("tx_hash", "block_number", "first_trade_id")
        }
        add_row(
            _ADD_AUDIT,
            {"at": now, "kind": entry.kind, "settlement_id": reservation.id, "detail": entry.detail}
            | inclusion,
        )
    for digest, expiry in changes.spent_digests.items():
        add_row(_ADD_DIGEST, {"digest": digest, "expiry": expiry})
        rows[_DELETE_DIGESTS] = [{"now": int(now)}]
    if changes.journal or changes.reservations:
        cursor_values = {"epoch": journal.epoch, "position": journal.position, "cursor": journal.cursor}
        add_row(
            _SET_STATE,
            {"last_trade_id": ledger.last_trade_id, "senders": sorted(journal.senders), **cursor_values},
        )

    save_risk_records = risk_records.prepare_save(ledger)

    def save(connection: Connection) -> None:
        t.leases.check_fence(connection, fence)
        insert_many(connection, t.orders, _ORDER_PROGRESS + _ORDER_TERMS, new_orders)
        update_many(connection, t.orders, _ORDER_PROGRESS, changed_orders)
        names = (*_RESERVATION_PROGRESS, *_RESERVATION_FIXED, "fills")
        insert_many(connection, t.reservations, names, new_reservations)
        update_many(connection, t.reservations, _RESERVATION_PROGRESS, changed_reservations)
        insert_many(connection, t.trades, _TRADE, new_trades)
        update_many(connection, t.trades, _TRADE_INCLUSION, changed_trades)
        for statement, parameters in rows.items():
            connection.execute(statement, parameters)
        save_risk_records(connection)

    return save


def _get_order_progress(order: Order) -> Values:
    reason = order.cancel_reason and order.cancel_reason.value
    return (
        order.seq,
        order.is_live,
        order.filled,
        order.reserved,
        order.written_off,
        reason,
        order.is_suspended,
    )


def _get_order_terms(order: Order) -> Values:
    signed = order.signed
    return (
        *(signed.id, signed.key, signed.symbol, signed.signature, signed.post_only, signed.time_in_force),
        *(order.filled_before, order.created_at, *_get_action_values(signed.action)),
    )


def _get_reservation_terms(reservation: Reservation) -> Values:
    return *_get_fixed_values(reservation), [list(map(str, fill)) for fill in reservation.fills]
