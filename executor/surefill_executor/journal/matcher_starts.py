"""Records each start of the matcher. A matcher whose store lacks one detects that it is rolled back."""

import secrets
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, select

from surefill_executor.journal import tables
from surefill_executor.journal.unit_of_work import UnitOfWork

PAGE_ROWS = 100

_starts = tables.matcher_starts


def list_newest(connection: Connection) -> Sequence[Row[Any]]:
    return connection.execute(select(_starts).order_by(_starts.c.seq.desc()).limit(PAGE_ROWS)).all()


def record_start(unit: UnitOfWork, id: str, *, is_gap: bool = False) -> None:
    """Record the start `id`, unless it is already recorded."""
    if unit.connection.scalar(select(_starts.c.seq).where(_starts.c.id == id)) is None:
        seq = (unit.connection.scalar(select(func.max(_starts.c.seq))) or 0) + 1
        unit.connection.execute(_starts.insert().values(seq=seq, id=id, at=unit.now, is_gap=is_gap))


def record_gap(unit: UnitOfWork) -> None:
    """Record that the journal itself was rolled back, and so may lack starts."""
    record_start(unit, secrets.token_hex(8), is_gap=True)
