"""The PostgreSQL engine."""

import contextlib
import zlib
from typing import cast

import asyncpg
import structlog
from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Double,
    Text,
    event,
    func,
    literal_column,
    select,
    text,
)
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.schema import CreateSchema

from surefill_infra.db.engines import DRIVER_ERRORS, ENGINE_OPTIONS, StoreError, T, Unit
from surefill_infra.db.postgres_url import PostgresUrl

log = structlog.get_logger()

LOCK_NOT_AVAILABLE = "55P03"
_READ_ONLY = "25006"

# A pooler assigns each transaction to any session, so named prepared statements are unavailable.
_POOLER_OPTIONS = {
    "statement_cache_size": 0,
    "prepared_statement_cache_size": 0,
    "prepared_statement_name_func": lambda: "",
}

# A session caches plans, so reads too must avoid a sequential scan planned for an empty table.
_SESSION_OPTIONS = {"server_settings": {"enable_seqscan": "off", "jit": "off"}}

# Every query and join has an index; a plan made while a table looked empty would scan all of it.
# With `synchronous_commit=off`, a crash loses acknowledged commits. Every other value flushes them to disk.
_ACQUIRE_WRITE_LOCK = (
    "(SELECT concat(set_config('lock_timeout', '1s', true), set_config('enable_seqscan', 'off', true),"
    " set_config('enable_mergejoin', 'off', true), set_config('enable_hashjoin', 'off', true),"
    " CASE current_setting('synchronous_commit') WHEN 'off'"
    " THEN set_config('synchronous_commit', 'on', true) END,"
    " set_config('jit', 'off', true), pg_advisory_xact_lock({lock})) IS NOT NULL)"
)
# The control file records a promotion only at the next checkpoint; the WAL file name changes at once.
_TIMELINE = (
    "(SELECT system_identifier FROM pg_control_system()),"
    " CASE WHEN pg_is_in_recovery() THEN 'standby' ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END"
)
_DATABASE = "(SELECT oid FROM pg_database WHERE datname = current_database())"


class Postgres:
    """Serializes writers with one advisory lock, to match SQLite.

    Units therefore never race, and sequence numbers commit in order. Group commit provides the throughput.
    """

    shared = True

    # A frozen instance must not keep the write lock. Terminating its session only rolls back its unit.
    _EVICT_FROZEN = text(
        "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)"
        " WHERE locktype = 'advisory' AND objid = :lock AND granted AND datname = current_database()"
        " AND wait_event_type = 'Client' AND state_change < now() - interval '3 seconds'"
    )

    def __init__(
        self,
        url: PostgresUrl,
        service: str,
        *,
        timeout_s: float | None = 15,
        behind_pooler: bool = True,
        shows_timeline: bool = False,
    ) -> None:
        self.display_name, self._schema = url.display_name, url.schema
        self._lock = {"lock": zlib.crc32(f"surefill {service}".encode()) >> 1}
        self.write_lock: ColumnElement[bool] = literal_column(
            _ACQUIRE_WRITE_LOCK.format(**self._lock), Boolean
        )
        parts = [*([_TIMELINE] if shows_timeline else []), _DATABASE, f"{service}_watermark.tableoid"]
        self.location: ColumnElement[str] = literal_column(f"concat_ws('/', {', '.join(parts)})", Text)
        incarnation = f"concat_ws('/', date_part('epoch', pg_postmaster_start_time()), {parts[-1]})"
        self.incarnation: ColumnElement[str] = literal_column(incarnation, Text)
        self.clock: ColumnElement[float] = literal_column("date_part('epoch', clock_timestamp())", Double)
        arguments = (
            url.arguments
            | {"command_timeout": timeout_s}
            | (_POOLER_OPTIONS if behind_pooler else _SESSION_OPTIONS)
        )
        self._engine = create_async_engine("postgresql+asyncpg://", connect_args=arguments, **ENGINE_OPTIONS)
        event.listen(self._engine.sync_engine, "handle_error", _reconnect_if_read_only)

    async def read(self, unit: Unit[T]) -> T:
        try:
            async with self._engine.connect() as connection:
                await connection.execution_options(isolation_level="REPEATABLE READ")
                return await connection.run_sync(self._run_in_schema, unit)
        except DRIVER_ERRORS as error:
            raise StoreError(error) from error

    async def write(self, unit: Unit[T]) -> T:
        is_committing = False
        try:
            async with self._engine.connect() as connection:
                result = await connection.run_sync(self._run_in_schema, unit)
                is_committing = True
                await connection.commit()
                return result
        except DRIVER_ERRORS as error:
            failure = StoreError(error)
            # Only an error that the server raised against the transaction proves a rollback.
            failure.maybe_committed = is_committing and not failure.code.startswith(("23", "40", "P0"))
            if failure.code == LOCK_NOT_AVAILABLE:
                with contextlib.suppress(StoreError):
                    await self.read(lambda connection: connection.execute(self._EVICT_FROZEN, self._lock))
            raise failure from error

    def _run_in_schema(self, connection: Connection, unit: Unit[T]) -> T:
        # Set per transaction, since a pooler does not preserve session state.
        if self._schema:
            connection.execute(select(func.set_config("search_path", func.quote_ident(self._schema), True)))
        return unit(connection)

    async def create_schema(self) -> None:
        def create_if_missing(connection: Connection) -> None:
            if self._schema and not connection.scalar(select(func.current_schema())):
                connection.execute(select(self.write_lock))
                connection.execute(CreateSchema(self._schema, if_not_exists=True))

        await self.write(create_if_missing)

    async def is_behind_pooler(self) -> bool:
        """Detect a pooler, such as PgBouncer, by the synthetic process id in its handshake."""

        def has_different_pid(connection: Connection) -> bool:
            driver = cast(asyncpg.Connection, connection.connection.driver_connection)
            return bool(driver.get_server_pid() != connection.scalar(select(func.pg_backend_pid())))

        return await self.read(has_different_pid)

    async def supports_timeline_query(self) -> bool:
        """Aurora rejects the query, and Neon's timeline is always 1, so only `location` depends on it."""
        try:
            await self.read(lambda connection: connection.execute(text(f"SELECT {_TIMELINE}")))
        except StoreError as error:
            if not error.code.startswith(("42", "0A", "55000", "XX")):
                raise
            log.warning("timeline_unknown", cause=str(error))
            return False
        return True

    def record_commits(self, commits: int) -> None:
        """Do nothing: commits to a server are not recorded on the client's host."""

    def read_recorded_commits(self) -> int:
        return 0

    async def close(self) -> None:
        await self._engine.dispose()


def _reconnect_if_read_only(context: ExceptionContext) -> None:
    """After a failover, the old primary may remain as a standby while DNS points to the new one."""
    if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
        context.is_disconnect = True
