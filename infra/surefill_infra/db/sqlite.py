"""The SQLite engine."""

import asyncio
import contextlib
import os
import sqlite3
import time
from pathlib import Path

import filelock
from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    NullPool,
    bindparam,
    create_engine,
    exc,
    literal,
    true,
)

from surefill_infra.db.engines import DRIVER_ERRORS, ENGINE_OPTIONS, StoreError, T, Unit
from surefill_infra.errors import SetupError

MIN_VERSION = (3, 35, 0)
"""The first version with `RETURNING` and `DROP COLUMN`."""


class Sqlite:
    """Statements run on the event loop, and only the commit's fsync in a thread.

    sqlite3 releases the GIL at every row, so a worker thread would contend with a busy event loop.
    """

    shared = False

    def __init__(self, path: Path, *, read_only: bool) -> None:
        if sqlite3.sqlite_version_info < MIN_VERSION:
            raise SetupError(
                f"DATABASE_URL: needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version};"
                " upgrade SQLite or Python, or use PostgreSQL"
            )
        self._path = path = path.expanduser().resolve()
        self._file_lock = filelock.FileLock(f"{path}.lock", timeout=0, thread_local=False)
        # Hidden, so that `cp executor.db* elsewhere` and back does not replace it too.
        self._commits_file = path.with_name(f".{path.name}.commits")
        self._commits_descriptor: int | None = None
        self.display_name = str(path)
        self.write_lock: ColumnElement[bool] = true()
        self.location: ColumnElement[str] = literal("")
        self.incarnation: ColumnElement[str] = self.location
        self.clock: ColumnElement[float] = bindparam("clock", callable_=lambda: time.time(), type_=Double)
        try:
            if not read_only:
                self._file_lock.acquire()
                truncate_flag = 0 if path.exists() else os.O_TRUNC
                self._commits_descriptor = os.open(
                    self._commits_file, os.O_WRONLY | os.O_CREAT | truncate_flag, 0o644
                )
            self._writer = self._open_connection("ro" if read_only else "rwc")
            self._reader = self._open_connection("ro" if read_only else "rw")
        except filelock.Timeout:
            raise SetupError(f"DATABASE_URL: another process is already using {path}") from None
        except (OSError, exc.DBAPIError) as error:
            self._file_lock.release()
            raise SetupError(f"DATABASE_URL: cannot open {path}: {getattr(error, 'orig', error)}") from None

    def _open_connection(self, mode: str) -> Connection:
        def connect() -> sqlite3.Connection:
            uri = f"{self._path.as_uri()}?mode={mode}"
            connection = sqlite3.connect(
                uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False
            )
            if mode != "ro":
                # For a new file. A page of the usual size holds only one row of 2 kB, such as a match's call.
                connection.execute("PRAGMA page_size=8192")
                connection.execute("PRAGMA journal_mode=WAL")
            connection.execute("PRAGMA synchronous=FULL")
            connection.execute("PRAGMA foreign_keys=ON")
            connection.execute("PRAGMA cache_size=-16000")
            connection.execute("PRAGMA wal_autocheckpoint=4000")
            return connection

        return create_engine("sqlite://", creator=connect, poolclass=NullPool, **ENGINE_OPTIONS).connect()

    async def read(self, unit: Unit[T]) -> T:
        try:
            self._reader.exec_driver_sql("BEGIN")
            return unit(self._reader)
        except DRIVER_ERRORS as error:
            raise StoreError(error) from error
        finally:
            self._reader.rollback()

    async def write(self, unit: Unit[T]) -> T:
        try:
            self._writer.exec_driver_sql("BEGIN IMMEDIATE")
            result = unit(self._writer)
            await asyncio.to_thread(self._writer.commit)
        except DRIVER_ERRORS as error:
            # A commit whose fsync failed may still be found in the log after a crash.
            fsync_failed = (
                getattr(getattr(error, "orig", None), "sqlite_errorname", "") == "SQLITE_IOERR_FSYNC"
            )
            raise StoreError(error, maybe_committed=fsync_failed) from error
        finally:
            self._writer.rollback()
            # SQLAlchemy treats a failed commit as rolled back, but SQLite leaves that transaction open.
            self._writer.connection.rollback()
        return result

    def record_commits(self, commits: int) -> None:
        # Not synced: after a power cut the number may be too low, which is still true as a lower bound.
        if (file := self._commits_descriptor) is not None:
            with contextlib.suppress(OSError):
                os.pwrite(file, b"%020d " % commits, 0)

    def read_recorded_commits(self) -> int:
        try:
            return int(self._commits_file.read_bytes()[:20])
        except (OSError, ValueError):
            return 0

    async def close(self) -> None:
        if self._commits_descriptor is not None:
            os.close(self._commits_descriptor)
            self._commits_descriptor = None
        self._reader.close()
        self._writer.close()
        self._file_lock.release()
