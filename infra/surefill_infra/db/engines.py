"""The interface that SQLite and PostgreSQL implement for `Database`."""

import os
import socket
import ssl
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import asyncpg
import orjson
from sqlalchemy import ColumnElement, Connection, exc, select

from surefill_infra.errors import Unavailable

T = TypeVar("T")
Unit = Callable[[Connection], T]

ENGINE_OPTIONS: dict[str, Any] = {
    "hide_parameters": True,
    "json_serializer": lambda value: orjson.dumps(value).decode(),
    "json_deserializer": orjson.loads,
}
DRIVER_ERRORS = (exc.DBAPIError, exc.TimeoutError, OSError, asyncpg.PostgresError, asyncpg.InterfaceError)


class StoreError(Unavailable):
    """The unit rolled back, unless `maybe_committed`, which means that the commit's result is unknown."""

    def __init__(self, cause: BaseException | str, *, maybe_committed: bool = False) -> None:
        origin = getattr(cause, "orig", None) or cause
        self.code: str = getattr(origin, "sqlstate", None) or getattr(origin, "sqlite_errorname", "")
        self.maybe_committed = maybe_committed
        if self.code or isinstance(origin, str):
            detail = str(origin).partition("\n")[0].rpartition(">: ")[2]
        else:
            detail = _describe_error(origin)
        super().__init__(f"the store failed: {detail}")


class Engine(Protocol):
    shared: bool
    """Whether other processes may be writing too."""
    display_name: str
    """The store's path or address, without credentials."""
    write_lock: ColumnElement[bool]
    """An expression that acquires the write lock, and evaluates to true."""
    location: ColumnElement[str]
    """Survives a crash, and changes with a restore or a failover where the server can show that."""
    incarnation: ColumnElement[str]
    """Changes with every restart, failover or restore of the server, on every host."""
    clock: ColumnElement[float]
    """The time in seconds since 1970."""

    async def read(self, unit: Unit[T]) -> T: ...

    async def write(self, unit: Unit[T]) -> T:
        """Run `unit` and commit. Its first statement must evaluate `write_lock`."""

    def record_commits(self, commits: int) -> None:
        """Keep the number of commits outside the store, so that an older copy can be detected."""

    def read_recorded_commits(self) -> int:
        """Return a lower bound for the number of commits that the store must have."""

    async def close(self) -> None: ...


async def write_with_lock(engine: Engine, unit: Unit[T]) -> T:
    """Commit `unit` under the write lock without advancing the watermark, as for a migration."""

    def run_locked(connection: Connection) -> T:
        connection.execute(select(engine.write_lock))
        return unit(connection)

    return await engine.write(run_locked)


def _describe_error(error: BaseException) -> str:
    """Describe a connection error without its text, which may contain the URL."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {getattr(error, 'verify_message', None) or error.reason or 'a bad certificate'}"
    if "rejected SSL upgrade" in str(error):
        return "TLS failed: the server does not offer it"
    if isinstance(error, socket.gaierror):
        return "its host name is not known"
    if isinstance(error, asyncpg.ClientConfigurationError):
        return (
            "TLS failed: no root certificate" if "root certificate" in str(error) else "its URL is not valid"
        )
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return type(error).__name__
