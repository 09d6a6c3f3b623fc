"""The journal: bound to one chain, and written through units of work."""

import secrets
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import Connection, select

from surefill_executor.journal import dependencies, epoch_records, holds, key_histories, rows, tables
from surefill_executor.journal.cache import Cache
from surefill_executor.journal.feed import Feed
from surefill_executor.journal.rows import Header
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import Database, Rollback
from surefill_infra.errors import SetupError
from surefill_infra.evm.blocks import Block

T = TypeVar("T")
P = ParamSpec("P")


def handle_rollback(connection: Connection, rollback: Rollback) -> None:
    """Hold the open settlements of a store that may be rolled back, before any other write commits."""
    if _is_bound(connection):
        unit = UnitOfWork(connection, time.time())
        holds.mark_opened(unit)
        unit.flush()
        unit = UnitOfWork(connection, time.time())
        holds.mark_rolled_back(unit, rollback.cause, is_proven=rollback.is_proven)
        epoch_records.reserve_for_legacy_keys(unit)
        unit.flush()


def _handle_server_change(connection: Connection) -> None:
    """Fence every key again: the new server may lack commits, even another instance's takeover of a key."""
    unit = UnitOfWork(connection, time.time())
    key_histories.require_new_no_ops(unit)
    unit.flush()


def find_binding_mismatch(header: Header, chain_id: int, venue: str | None) -> str | None:
    """Return why the journal of `header` cannot serve `chain_id` and `venue`, or None if it can."""
    if header.chain_id != chain_id:
        return f"the store belongs to chain {header.chain_id}; give this chain a store of its own"
    if venue and header.venue not in (None, venue):
        return f"the store belongs to Matching {header.venue}; give this venue a store of its own"
    return None


class Journal:
    def __init__(self, database: Database, header: Header) -> None:
        self.database, self.identity, self.now = database, header.identity, database.now
        self.feed = Feed(database, header.event_seq)
        self.cache = Cache()
        database.on_server_change = _handle_server_change

    @classmethod
    async def bind(cls, database: Database, chain_id: int, venue: str | None, finalized: Block) -> Self:
        """Bind a new store to `chain_id` and `venue`. Raise `SetupError` if it is bound to others."""

        def write_header(connection: Connection) -> Header:
            if not _is_bound(connection):
                new = Header(
                    secrets.token_hex(8), chain_id, venue, finalized.number, finalized.hash, database.now()
                )
                connection.execute(tables.journal.insert(), new._asdict())
            header = rows.read_header(connection)
            if problem := find_binding_mismatch(header, chain_id, venue):
                raise SetupError(f"DATABASE_URL: {problem}")
            if venue and not header.venue:
                connection.execute(tables.journal.update().values(venue=venue))
            if not database.shared:
                # Any earlier lease holder has exited, since this process has the file lock.
                tables.leases.release_leases(connection)
            return header

        return cls(database, await database.write(write_header))

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self.database.read(lambda connection: query(connection, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[UnitOfWork, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run_unit(connection: Connection) -> tuple[T, UnitOfWork]:
            if not self.database.follows_own_commit:
                self.cache.clear()
            unit = UnitOfWork(connection, self.now(), self.cache)
            result = change(unit, *args, **kwargs)
            dependencies.propagate_outcomes(unit)
            unit.flush()
            return result, unit

        def handle_commit(commit_result: tuple[T, UnitOfWork]) -> None:
            unit = commit_result[1]
            self.cache.put_committed(unit.settlements.values(), unit.posted)
            self.feed.publish_changes(unit.changes)

        result, _ = await self.database.write(run_unit, handle_commit)
        return result

    async def dry_run_write(
        self, change: Callable[Concatenate[UnitOfWork, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `change`, which must write only through its unit, and discard its writes."""
        return await self.read(lambda connection: change(UnitOfWork(connection, self.now()), *args, **kwargs))


def _is_bound(connection: Connection) -> bool:
    return connection.scalar(select(tables.journal.c.identity)) is not None
