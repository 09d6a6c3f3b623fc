"""Saves and loads the risk records: owner suspensions, and each wallet's fills and wasted gas."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, select

from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.store.tables import defence

_DELETE = defence.delete().where(defence.c.kind == bindparam("kind"), defence.c.key == bindparam("key"))
_INSERT = defence.insert()


def load_records(ledger: Ledger, connection: Connection) -> None:
    for kind, key, record in connection.execute(select(defence).where(defence.c.kind.in_(ledger.records))):
        records = ledger.records[kind]
        records.update({key: _get_adapter(records.record_type).validate_json(record)})


def prepare_save(ledger: Ledger) -> Callable[[Connection], None]:
    """Return a unit of work that saves the changes since the last call."""
    keys, rows = [], []
    for kind, records in ledger.records.items():
        for key in records.unsaved:
            keys.append({"kind": kind, "key": key})
            if key in records:
                record = _get_adapter(records.record_type).dump_json(records[key]).decode()
                rows.append({"kind": kind, "key": key, "record": record})
        records.unsaved.clear()

    def save(connection: Connection) -> None:
        if keys:
            connection.execute(_DELETE, keys)
        if rows:
            connection.execute(_INSERT, rows)

    return save


_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
