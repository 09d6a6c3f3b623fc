"""Makes a store that is or may be rolled back safe to trade from, and destroys nothing in it."""

from collections.abc import Iterable
from dataclasses import asdict, replace

from sqlalchemy import Connection, or_, select

from surefill_infra.db import Rollback, is_in_values
from surefill_matcher.store import loading
from surefill_matcher.store import tables as t

TRADE_ID_GAP = 10**9
"""Readers may have seen trade ids that the store has lost, so the next ones start well past those."""


def suspend_orders(connection: Connection, rollback: Rollback) -> None:
    """Suspend every order that could still trade, since its owner may have cancelled it in the lost time.

    That includes the filled orders of reservations that are not final, which a reorg could reopen.
    """
    earlier = loading.read_rollbacks(connection)
    if earlier and earlier[-1].is_proven and not rollback.is_proven and _has_suspended_orders(connection):
        # A later crash must not let an operator release what a proven rollback holds.
        rollback = replace(rollback, cause=earlier[-1].cause, is_proven=True)
    connection.execute(t.rollbacks.insert().values(asdict(rollback)))
    reservations = connection.execute(select(t.reservations).where(t.IS_LIVE))
    reserved = {id for row in reservations for id in loading.parse_reservation_row(row).amounts}
    could_trade = or_(t.IS_LIVE, is_in_values(t.orders.c.id, reserved))
    connection.execute(t.orders.update().where(could_trade).values(is_suspended=True))
    connection.execute(t.reservations.update().where(t.IS_LIVE).values(restored=True))
    connection.execute(t.state.update().values(last_trade_id=t.state.c.last_trade_id + TRADE_ID_GAP))


def clear_rollbacks(connection: Connection, operator: str, *, force: bool) -> list[Rollback]:
    """Record an operator's statement that nothing was lost, and return the rollbacks that remain."""
    unproven = () if force else (~t.rollbacks.c.is_proven,)
    uncleared = t.rollbacks.update().where(t.rollbacks.c.cleared_by.is_(None), *unproven)
    connection.execute(uncleared.values(cleared_by=operator))
    return loading.read_rollbacks(connection)


def find_unknown_starts(connection: Connection, ids: Iterable[str]) -> set[str]:
    ids, column = set(ids), t.known_starts.c.id
    return ids - set(connection.scalars(select(column).where(is_in_values(column, ids))))


def add_known_starts(connection: Connection, ids: Iterable[str]) -> None:
    for id in sorted(find_unknown_starts(connection, ids)):
        connection.execute(t.known_starts.insert().values(id=id))


def _has_suspended_orders(connection: Connection) -> bool:
    query = select(t.orders.c.seq).where(t.IS_LIVE, t.orders.c.is_suspended)
    return connection.scalar(query.limit(1)) is not None
