"""Stores events as runs, and expands them when they are read.

A run is consecutive events with equal fields for consecutive settlements, such as the items of one
transaction. It is one row, which has the `seq` of its first event and of its first settlement.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, select

from surefill_executor.domain.settlement import Change, Settlement, replace_fields
from surefill_executor.journal import rows, tables
from surefill_infra.db import is_in_values

MAX_RUN_LENGTH = 128
"""Readers look this far back for the start of a run, so it can never be lowered."""

_SHARED = ("type", "at", "corrects", "operator", "reference")
COLUMNS = ("seq", "settlement_seq", "length", "costs", *_SHARED, *tables.STATUS_COLUMNS)

_events = tables.events.c
_RUNS = select(*_events[COLUMNS]).order_by(_events.seq)
_get_shared_fields = attrgetter(*_SHARED, *(f"settlement.{name}" for name in tables.STATUS_COLUMNS))


def encode_runs(changes: Sequence[Change]) -> Iterator[tuple[Any, ...]]:
    """Yield the values of `COLUMNS` for each run in `changes`."""
    groups = itertools.groupby(
        changes, lambda change: (change.seq - change.settlement.seq, _get_shared_fields(change))
    )
    for (_, (type, *shared)), members in groups:
        while run := list(itertools.islice(members, MAX_RUN_LENGTH)):
            settlements = [change.settlement for change in run]
            yield run[0].seq, settlements[0].seq, len(run), _encode_costs(settlements), str(type), *shared


def read_events_after(connection: Connection, seq: int, limit: int) -> list[Change]:
    """Return up to `limit` unpruned events after `seq`."""
    later = _events.seq > seq - MAX_RUN_LENGTH, _events.seq + _events.length > seq + 1
    if (start := connection.scalar(select(func.min(_events.seq)).where(*later))) is None:
        return []
    seq_range = range(max(start, seq + 1), max(start, seq + 1) + limit)
    found = connection.execute(_RUNS.where(_events.seq >= start, _events.seq < seq_range.stop)).all()
    return _expand_runs(
        connection,
        [(run, offset) for run in found for offset in range(run.length) if run.seq + offset in seq_range],
    )


def read_history(connection: Connection, settlement_seq: int) -> list[Change]:
    found = connection.execute(_RUNS.where(_build_run_filter(_events.settlement_seq, settlement_seq))).all()
    return _expand_runs(connection, [(run, settlement_seq - run.settlement_seq) for run in found])


def read_event_time(connection: Connection, seq: int) -> float | None:
    """Return the time of the event `seq`, or None if it has been pruned or does not exist yet."""
    at: float | None = connection.scalar(select(_events.at).where(_build_run_filter(_events.seq, seq)))
    return at


def build_settlement_filter(settlement_seqs: Iterable[int]) -> ColumnElement[bool]:
    """Match every run with an event of `settlement_seqs`, and possibly some runs just before those."""
    starts = set[int]().union(*(range(seq - MAX_RUN_LENGTH + 1, seq + 1) for seq in settlement_seqs))
    return is_in_values(_events.settlement_seq, starts)


def _build_run_filter(start: ColumnElement[int], seq: int) -> ColumnElement[bool]:
    return start.between(seq - MAX_RUN_LENGTH + 1, seq) & (start + _events.length > seq)


def _encode_costs(settlements: Sequence[Settlement]) -> list[tuple[int | None, str] | None] | None:
    costs = [None if each.fee_wei is None else (each.gas_used, str(each.fee_wei)) for each in settlements]
    return costs if any(costs) else None


def _expand_runs(
    connection: Connection, positions: Sequence[tuple[Row[*tuple[Any, ...]], int]]
) -> list[Change]:
    """Return the event at each pair of a run and an offset, with the settlement's state after it."""
    seqs = {run.settlement_seq + offset for run, offset in positions}
    stored = rows.read_settlements(
        connection, rows.SETTLEMENTS.where(is_in_values(tables.settlements.c.seq, seqs))
    )
    by_seq, changes = {settlement.seq: settlement for settlement in stored}, []
    for run, offset in positions:
        seq, first, _, costs, type, time, corrects, operator, reference, *status = run
        gas_used, fee = (costs and costs[offset]) or (None, None)
        settlement = replace_fields(
            by_seq[first + offset],
            version=seq + offset,
            gas_used=gas_used,
            fee_wei=fee and int(fee),
            **dict(zip(tables.STATUS_COLUMNS, status, strict=True)),
        )
        changes.append(Change(seq + offset, type, time, settlement, corrects, operator, reference))
    return changes
