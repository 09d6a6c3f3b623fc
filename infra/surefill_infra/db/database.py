"""Units of work: functions of a connection that commit atomically."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self

import structlog
from sqlalchemy import Connection, Row, select

from surefill_infra.db.clock import Clock
from surefill_infra.db.connector import connect_engine
from surefill_infra.db.engines import Engine, StoreError, T, Unit
from surefill_infra.db.leases import RENEW_INTERVAL_S, TERM_S
from surefill_infra.db.migrations import Schema
from surefill_infra.db.watermark import OnStale, Watermark
from surefill_infra.errors import SetupError
from surefill_infra.rollback import Rollback
from surefill_infra.tasks import spawn_task

log = structlog.get_logger()

RETRY_DELAYS_S = (0.05, 0.25, 0.75)
"""Delays between attempts of a failed unit, each in a new transaction. tenacity is too slow per commit."""

CLOSE_TIMEOUT_S = 2
UNDEFINED_TABLE = "42P01"


def _do_nothing(*arguments: object) -> None:
    pass


class Database:
    def __init__(self, engine: Engine, schema: Schema, *, read_only: bool = False) -> None:
        self._engine, self._read_only = engine, read_only
        self._watermark = Watermark(schema.watermark, engine)
        self._write_lock = asyncio.Lock()
        self.shared = engine.shared
        """Whether other processes may be writing too."""
        self.failure: str | None = None
        """Why the last write failed, if it did."""
        self.rollback: Rollback | None = None
        """Why `on_stale` ran when the store was opened, if it did."""
        self.previous_commit_at: float | None = None
        """The time of the store's last commit before it was opened. None for a new store."""
        self.follows_own_commit = False
        """While a unit writes: whether the commit before it is the last that this process saw succeed."""
        self.reopen_required = asyncio.Event()
        """Set once a rollback is detected under this process. Every unit fails from then on."""
        self.on_server_change: Unit[object] = _do_nothing
        """Commits with this process's first write to a server that has restarted or failed over.

        The store has every commit that this process has seen, but may lack other instances' last commits.
        """
        self._incarnation = ""
        self._has_written = self._is_closed = False

    @classmethod
    async def open(
        cls, url: str, schema: Schema, *, on_stale: OnStale = _do_nothing, read_only: bool = False
    ) -> Self:
        """Connect and migrate, or raise `SetupError`. A SQLite file allows one writing process.

        If the store may be rolled back, `on_stale(connection, rollback)` commits before any other write.
        """
        database = cls(await connect_engine(url, schema, read_only=read_only), schema, read_only=read_only)
        try:
            await database.start(on_stale)
        except BaseException as error:
            await database.close()
            if isinstance(error, StoreError):
                raise SetupError(f"DATABASE_URL: {error}") from None
            raise
        return database

    async def start(self, on_stale: OnStale) -> None:
        """Complete `open()`: initialize the clock, and detect a stale store."""
        watermark = self._watermark
        watermark.clock = Clock(await self._read_clock())
        if self._read_only:
            return
        row = await self._engine.read(watermark.read_row)
        self.previous_commit_at = row.heartbeat_at if row else None
        if row is None or row.moved_to or watermark.detect_rollback(row):
            open_store = partial(watermark.open, on_stale=on_stale)
            row, self.rollback = await self._commit_with_retries(partial(self._engine.write, open_store))
            self._has_written = True
        watermark.start_from(row)
        self._incarnation = row.incarnation
        if self.rollback:
            log.warning("store_may_be_stale", cause=self.rollback.cause, is_proven=self.rollback.is_proven)

    def now(self) -> float:
        """Return wall time by the database's clock, ignoring clock steps that last under a minute."""
        return self._watermark.clock.now()

    async def read(self, unit: Unit[T]) -> T:
        """Run `unit` on one snapshot. On SQLite it blocks the event loop, so read one page at most."""

        def run_checked(connection: Connection) -> T:
            if not self._read_only and (cause := self._watermark.check_snapshot(connection)):
                raise StoreError(cause, maybe_committed=True)
            return unit(connection)

        self._check_usable()
        try:
            return await self._engine.read(run_checked)
        except StoreError:
            # After a server restart, the first use of the pool fails and replaces its connections.
            return await self._engine.read(run_checked)

    async def write(self, unit: Unit[T], committed: Callable[[T], object] | None = None) -> T:
        """Run `unit` under the write lock and commit it durably, or raise `StoreError`.

        `unit` may run more than once, so it must change nothing but the store. `committed` runs before the
        next unit of this process starts. Cancelling the caller stops neither.
        """
        return await asyncio.shield(
            spawn_task(self._commit_with_retries(partial(self._commit_unit, unit, committed)))
        )

    async def close(self) -> None:
        """Mark the store as closed cleanly, if it is reachable, and disconnect."""
        async with self._write_lock:
            try:
                if self._has_written:
                    with contextlib.suppress(StoreError, TimeoutError):
                        async with asyncio.timeout(CLOSE_TIMEOUT_S if self.shared else None):
                            await self._commit_unit(self._watermark.mark_closed, None)
            finally:
                self._is_closed = True
                await self._engine.close()

    async def _read_clock(self) -> float:
        """Read the database's clock, and let a running instance commit if the watermark looks stale.

        The clock may just have stepped, or the server may just have been switched over or restarted.
        """

        def read(connection: Connection) -> tuple[Row[Any] | None, float]:
            return self._watermark.read_row(connection), connection.execute(
                select(self._engine.clock)
            ).scalar_one()

        first, database_time = await self._engine.read(read)
        if self._read_only or first is None:
            return database_time
        if abs(database_time - first.heartbeat_at) < 6 * TERM_S and first.location == first.found_at:
            return database_time
        await asyncio.sleep(2.5 * RENEW_INTERVAL_S)
        second, database_time = await self._engine.read(read)
        # If another instance is running, the two must agree on the time.
        return float(second.heartbeat_at) if second and second.commits > first.commits else database_time

    async def _commit_with_retries(self, commit: Callable[[], Awaitable[T]]) -> T:
        delays_s = iter(RETRY_DELAYS_S)
        while True:
            try:
                async with self._write_lock:
                    return await commit()
            except StoreError as error:
                if error.maybe_committed or (delay_s := next(delays_s, None)) is None:
                    self.failure = str(error)
                    raise
            await asyncio.sleep(delay_s)

    async def _commit_unit(self, unit: Unit[T], committed: Callable[[T], object] | None) -> T:
        def run_counted(connection: Connection) -> tuple[Row[Any], T] | str:
            row = self._watermark.advance(connection)
            if isinstance(row, str):
                return row
            is_same_server = row.incarnation == self._incarnation
            self.follows_own_commit = is_same_server and self._watermark.follows_own_commit
            if not is_same_server:
                self.on_server_change(connection)
            return row, unit(connection)

        self._check_usable()
        try:
            outcome = await self._engine.write(run_counted)
        except StoreError as error:
            if error.maybe_committed:
                self._watermark.renew_writer_id()
            if error.code != UNDEFINED_TABLE:
                raise
            outcome = "the store was emptied"
        if isinstance(outcome, str):
            log.error("store_went_back", cause=outcome)
            self.reopen_required.set()
            raise StoreError(outcome, maybe_committed=True)
        row, result = outcome
        self._watermark.record_commit(row)
        self._incarnation, self._has_written, self.failure = row.incarnation, True, None
        if committed:
            committed(result)
        return result

    def _check_usable(self) -> None:
        if self.reopen_required.is_set():
            raise StoreError("database rollback detected; reconnecting", maybe_committed=True)
        if self._is_closed:
            raise StoreError("the database is closed", maybe_committed=True)
