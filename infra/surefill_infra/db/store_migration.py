"""Moves a store to another database, SQLite or PostgreSQL.

Source and target are never both usable: the target is marked unfinished until it is verified and the source
is marked as moved. After a failure at any step, the same move can be retried.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row, Select, Table, func, inspect, select, tuple_

from surefill_infra.db.bulk import insert_many
from surefill_infra.db.clock import Clock
from surefill_infra.db.connector import connect_engine
from surefill_infra.db.engines import Engine, write_with_lock
from surefill_infra.db.leases import RENEW_INTERVAL_S
from surefill_infra.db.migrations import Schema
from surefill_infra.db.watermark import UNFINISHED, Watermark
from surefill_infra.errors import SetupError
from surefill_infra.rollback import Rollback

PAGE_ROWS = 1000


class MoveError(Exception):
    """The move failed, and the source is unchanged."""


async def migrate_store(source_url: str, target_url: str, schema: Schema) -> dict[str, int]:
    """Move the store, and return row counts by table. Raise `MoveError`, `SetupError` or `StoreError`."""
    async with contextlib.AsyncExitStack() as stack:
        source = await connect_engine(source_url, schema)
        stack.push_async_callback(source.close)
        try:
            target = await connect_engine(target_url, schema)
        except SetupError as error:
            raise SetupError(str(error).replace("DATABASE_URL", "the new store", 1)) from None
        stack.push_async_callback(target.close)
        return await _StoreMigration(source, target, schema).run()


class _StoreMigration:
    def __init__(self, source: Engine, target: Engine, schema: Schema) -> None:
        self._source, self._target, self._watermark_table = source, target, schema.watermark
        self._tables = [table for table in schema.metadata.sorted_tables if table is not schema.watermark]
        self._watermark = Watermark(schema.watermark, source)

    async def run(self) -> dict[str, int]:
        source_row = await self._source.read(self._watermark.read_row)
        if source_row is None or source_row.moved_to == UNFINISHED:
            raise MoveError("the store has not been used by this release; start its service on it once")
        self._watermark.clock = Clock(source_row.clock)
        rollback = self._watermark.detect_rollback(source_row)
        if self._source.shared:
            await asyncio.sleep(2.5 * RENEW_INTERVAL_S)
            await self._source.read(partial(self._check_unchanged, source_row))
        await write_with_lock(self._target, partial(self._prepare_target, source_row, rollback))
        counts = {table.name: await self._copy_table(table) for table in self._tables}
        await write_with_lock(self._source, partial(self._retire_source, source_row))
        self._target.record_commits(source_row.commits)
        await write_with_lock(self._target, self._finish_target)
        return counts

    def _check_unchanged(self, source_row: Row[Any], connection: Connection) -> None:
        if connection.scalar(select(self._watermark_table.c.commits)) != source_row.commits:
            raise MoveError("a service is writing to the store; stop every instance first")

    def _prepare_target(
        self, source_row: Row[Any], rollback: Rollback | None, connection: Connection
    ) -> None:
        tables = [self._watermark_table, *reversed(self._tables)]
        is_retry = connection.scalar(select(self._watermark_table.c.moved_to)) == UNFINISHED
        if source_row.moved_to and not (is_retry and source_row.moved_to == self._target.display_name):
            raise MoveError(f"the store was already moved to {source_row.moved_to}")
        if not is_retry and any(connection.execute(select(table).limit(1)).first() for table in tables):
            raise MoveError(
                f"{self._target.display_name} holds a store already, and a move overwrites nothing"
            )
        names = inspect(connection).get_table_names()
        if not self._target.shared and sum(name.endswith("_watermark") for name in names) > 1:
            raise MoveError(
                f"{self._target.display_name} is another service's; on SQLite each needs its own file"
            )
        for table in tables:
            connection.execute(table.delete())
        values = {column.name: getattr(source_row, column.name) for column in self._watermark_table.c}
        if rollback is None:
            values |= {"is_closed": True, "earlier_writers": {}}
        elif rollback.is_proven:
            values["stale"] = rollback.cause
        connection.execute(self._watermark_table.insert(), values | {"moved_to": UNFINISHED})

    async def _copy_table(self, table: Table) -> int:
        names, count, difference = tuple(table.c.keys()), 0, 0
        async for rows in _read_pages(self._source, table):
            await write_with_lock(self._target, partial(insert_many, table=table, names=names, rows=rows))
            count, difference = count + len(rows), difference + _compute_checksum(rows)
        async for rows in _read_pages(self._target, table):
            difference -= _compute_checksum(rows)
        if difference:
            raise MoveError(f"the copy of the table {table.name} differs from the original")
        return count

    def _retire_source(self, source_row: Row[Any], connection: Connection) -> None:
        self._check_unchanged(source_row, connection)
        connection.execute(self._watermark_table.update().values(moved_to=self._target.display_name))

    def _finish_target(self, connection: Connection) -> None:
        for table in self._tables:
            if connection.dialect.name == "postgresql" and (key := table.autoincrement_column) is not None:
                sequence = func.pg_get_serial_sequence(table.name, key.name)
                connection.execute(select(func.setval(sequence, func.max(key))))
            if connection.dialect.name == "postgresql":
                # Until autovacuum runs, the planner would otherwise treat the table as empty.
                connection.exec_driver_sql(f'ANALYZE "{table.name}"')
        connection.execute(self._watermark_table.update().values(moved_to=None))


async def _read_pages(engine: Engine, table: Table) -> AsyncIterator[Sequence[Row[Any]]]:
    key = list(table.primary_key)
    query = first = select(table).order_by(*key).limit(PAGE_ROWS)
    while rows := await engine.read(partial(_read_rows, query)):
        yield rows
        query = first.where(tuple_(*key) > tuple(rows[-1]._mapping[column] for column in key))


def _read_rows(query: Select[Any], connection: Connection) -> Sequence[Row[Any]]:
    return connection.execute(query).all()


def _compute_checksum(rows: Sequence[Row[Any]]) -> int:
    """Return an order-independent checksum, since the two databases collate text differently."""
    return sum(int.from_bytes(hashlib.sha256(repr(tuple(row)).encode()).digest()) for row in rows)
