"""Queries for callers and operators. They also work on a read-only store."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Connection, func, select, union

from surefill_executor.domain.ids import get_recovered_ids
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import OPEN, Position, Reason, State
from surefill_executor.domain.transaction import Phase, Transaction
from surefill_executor.journal import event_log, rows, tables
from surefill_infra.db import is_in_values

_settlements, _items = tables.settlements.c, tables.transaction_items.c
_transactions, _attempts = tables.transactions.c, tables.attempts.c
_UNCLAIMED = _settlements.awaited.is_not(None), _settlements.reported == State.SUCCESS


def find_by_id(connection: Connection, id: str) -> Settlement | None:
    """Return the settlement `id`. One that was recovered from the chain under `id` is returned with it."""
    return find_by_ids(connection, [id]).get(id)


def find_by_ids(connection: Connection, ids: Collection[str]) -> dict[str, Settlement]:
    def read_by_ids(stored_ids: Collection[str]) -> dict[str, Settlement]:
        query = rows.SETTLEMENTS.where(is_in_values(_settlements.id, stored_ids))
        return {settlement.id: settlement for settlement in rows.read_settlements(connection, query)}

    found = read_by_ids(ids)
    if id_by_alias := {alias: id for id in ids if id not in found for alias in get_recovered_ids(id)}:
        for alias, settlement in read_by_ids(id_by_alias).items():
            found[id_by_alias[alias]] = settlement._replace(id=id_by_alias[alias])
    return found


def read_settlement_transactions(connection: Connection, seq: int) -> list[Transaction]:
    """Return the transactions that have included the settlement `seq`, oldest first."""
    ids = select(_items.transaction_id).where(_items.seq == seq)
    return sorted(rows.read_transactions(connection, _transactions.id.in_(ids)))


def find_transaction_by_hash(connection: Connection, tx_hash: str) -> Transaction | None:
    """Return the transaction that has an attempt with `tx_hash`."""
    ids = select(_attempts.transaction_id).where(_attempts.hash == tx_hash)
    found = rows.read_transactions(connection, _transactions.id.in_(ids))
    return found[0] if found else None


def search_settlements(
    connection: Connection,
    *,
    limit: int,
    state: str | None = None,
    reference: str | None = None,
    tx_hash: str | None = None,
    cursor: int | None = None,
    newest_first: bool = False,
) -> list[Settlement]:
    """Return up to `limit` settlements that match all filters.

    `state` may also be `open` or `unclaimed`. `tx_hash` may be of an attempt, or of a transaction that
    displaced one.
    """
    seq = _settlements.seq
    conditions: list[ColumnElement[bool]] = []
    if cursor is not None:
        conditions.append(seq < cursor if newest_first else seq > cursor)
    if reference:
        recovered = tables.recovered_references.c
        columns = _settlements.reference_1, _settlements.reference_2
        posted = (select(seq).where(column == reference).correlate(None) for column in columns)
        conditions.append(
            seq.in_(union(*posted, select(recovered.seq).where(recovered.reference == reference)))
        )
    if tx_hash:
        ids = select(_attempts.transaction_id).where(_attempts.hash == tx_hash)
        displaced = select(seq).where(_settlements.replaced_by == tx_hash).correlate(None)
        conditions.append(seq.in_(union(select(_items.seq).where(_items.transaction_id.in_(ids)), displaced)))
    # One query for each state walks the index in order, however many rows there are.
    by_state: Sequence[Sequence[ColumnElement[bool]]] = [()]
    if state == "unclaimed":
        by_state = [(seq.in_(select(seq).where(*_UNCLAIMED)),)]
    elif state:
        # If there is a narrower filter, keep the planner off the index of states.
        column = func.lower(_settlements.state) if reference or tx_hash else _settlements.state
        by_state = [(column == str(each),) for each in (OPEN if state == "open" else [State(state)])]
    ordered = rows.SETTLEMENTS.where(*conditions).order_by(seq.desc() if newest_first else seq).limit(limit)
    found = (
        s
        for state_conditions in by_state
        for s in rows.read_settlements(connection, ordered.where(*state_conditions))
    )
    return sorted(found, reverse=newest_first)[:limit]


def find_open_references(connection: Connection, references: Collection[str]) -> set[str]:
    """Return those of `references` that an open settlement has."""
    is_open = func.lower(_settlements.state).in_(sorted(map(str, OPEN)))
    columns = _settlements.reference_1, _settlements.reference_2
    return set(
        connection.scalars(union(*(select(c).where(is_in_values(c, references), is_open) for c in columns)))
    )


def read_mined_item_counts(
    connection: Connection, since: int, until: int, after_id: int, limit: int
) -> dict[int, int]:
    """Return the item count by id of the transactions mined in [`since`, `until`) of chain time."""
    span = _transactions.mined_at >= since, _transactions.mined_at < until, _transactions.id > after_id
    items = select(func.count()).where(_items.transaction_id == _transactions.id).scalar_subquery()
    query = select(_transactions.id, items).where(*span).order_by(_transactions.id).limit(limit)
    return {row[0]: row[1] for row in connection.execute(query)}


def read_transactions_with_gas_limits(
    connection: Connection, ids: Sequence[int]
) -> list[tuple[Transaction, dict[str, int]]]:
    """Return the transactions `ids`, each with its settlements' gas limits by settlement id."""
    gas_limits: defaultdict[int, dict[str, int]] = defaultdict(dict)
    query = select(_items.transaction_id, _settlements.id, _items.gas).where(
        is_in_values(_items.transaction_id, ids), _settlements.seq == _items.seq
    )
    for transaction_id, id, gas in connection.execute(
        query.order_by(_items.transaction_id, _items.position)
    ).all():
        gas_limits[transaction_id][id] = gas
    return [
        (t, gas_limits[t.id])
        for t in sorted(rows.read_transactions(connection, is_in_values(_transactions.id, ids)))
    ]


def contains_position(connection: Connection, position: Position) -> bool:
    """Return whether this journal's history includes `position`."""
    header = rows.read_header(connection)
    if position.journal != header.identity or not 0 <= position.seq <= header.event_seq:
        return False
    at = event_log.read_event_time(connection, position.seq)
    if at is None:
        return position.seq <= header.pruned_seq
    return Position.from_time(position.journal, position.seq, at) == position


def count_open_by_state(connection: Connection) -> dict[State, int]:
    """Count the open settlements. The queue can be long, so its length is derived from the header."""
    query = select(_settlements.state, func.count().label("rows")).where(
        is_in_values(_settlements.state, sorted(OPEN - {State.QUEUED}))
    )
    counts = {row.state: row.rows for row in connection.execute(query.group_by(_settlements.state))}
    counts[State.QUEUED] = rows.read_header(connection).unsigned - counts.get(State.HELD, 0)
    return {state: counts.get(state, 0) for state in State if state in OPEN}


def count_queued_per_key(connection: Connection, now: float) -> int:
    key_count = sum(name.startswith("0x") for name in tables.leases.read_holders(connection, now))
    return count_open_by_state(connection)[State.QUEUED] // max(1, key_count)


def find_oldest_open_time(connection: Connection) -> float | None:
    first = select(_settlements.created_at).order_by(_settlements.seq).limit(1)
    times = (connection.scalar(first.where(_settlements.state == state)) for state in OPEN)
    return min((at for at in times if at is not None), default=None)


def find_oldest_queued_seq(connection: Connection) -> int | None:
    seq: int | None = connection.scalar(
        select(func.min(_settlements.seq)).where(_settlements.state == State.QUEUED)
    )
    return seq


def count_held_as_stale(connection: Connection) -> int:
    """Count the settlements that are held because the store may be rolled back."""
    held = _settlements.state == State.HELD, _settlements.reason == Reason.STALE_STORE
    return connection.scalar(select(func.count()).where(*held)) or 0


def read_lowest_open_nonces(connection: Connection) -> dict[str, int]:
    query = select(_transactions.sender, func.min(_transactions.nonce)).where(
        _transactions.phase == Phase.OPEN
    )
    return {row[0]: row[1] for row in connection.execute(query.group_by(_transactions.sender))}


def count_unclaimed(connection: Connection, before: float) -> int:
    """Count the successes, last updated by `before`, that no caller has received."""
    return connection.scalar(select(func.count()).where(*_UNCLAIMED, _settlements.updated_at <= before)) or 0


def count_open_by_sender(connection: Connection) -> dict[str, int]:
    query = select(_transactions.sender, func.count().label("open")).where(_transactions.phase == Phase.OPEN)
    return {row.sender: row.open for row in connection.execute(query.group_by(_transactions.sender))}
