"""Detects that a store is or may be rolled back, as after a restore or a failover to a lagging replica.

Each store has one row, its watermark, which every commit advances. It is a version vector: the number and
time of each writer's last commit. A writer commits only to a store that has every commit that it has seen, so
a store that has a writer's commit also has all that preceded it.

A running service commits every second, as it renews its leases, so the last commit is its heartbeat.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Integer,
    MetaData,
    Row,
    Select,
    Table,
    Text,
    bindparam,
    false,
    select,
)

from surefill_infra.db.clock import Clock
from surefill_infra.db.engines import Engine
from surefill_infra.db.leases import TERM_S
from surefill_infra.errors import SetupError
from surefill_infra.rollback import Rollback

STALE_AFTER_S = 120.0
MAX_WRITERS = 32
UNFINISHED = "?"
"""In `moved_to`: this is the target of a move that has not finished."""


OnStale = Callable[[Connection, Rollback], object]


class LastCommit(NamedTuple):
    number: int
    at: float
    is_closed: bool


def watermark_columns() -> list[Column[Any]]:
    """The columns that revision 0002 creates."""
    return [
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("commits", BigInteger, nullable=False),
        Column("location", Text, nullable=False),
        Column("heartbeat_at", Double, nullable=False),
        Column("clock_at", Double, nullable=False, server_default="0"),
        Column("uptime", Double, nullable=False, server_default="0"),
        Column("trusted_since", Double, nullable=False),
        Column("stale", Text),
        Column("moved_to", Text),
    ]


def define_watermark_table(service: str, metadata: MetaData) -> Table:
    return Table(
        f"{service}_watermark",
        metadata,
        Column("id", Integer, primary_key=True, autoincrement=False),
        # The last commit. Its time is kept by the writer's `Clock`, and as the database's clock read.
        Column("commits", BigInteger, nullable=False),
        Column("writer", Text, nullable=False, server_default=""),
        Column("heartbeat_at", Double, nullable=False),
        Column("clock_at", Double, nullable=False, server_default="0"),
        Column("location", Text, nullable=False),
        Column("is_closed", Boolean, nullable=False, server_default=false()),
        # A `LastCommit` by writer id.
        Column("earlier_writers", JSON, nullable=False, server_default="{}"),
        # When the store was created or `on_stale` last ran, and whether that rollback was proven.
        Column("trusted_since", Double, nullable=False),
        Column("was_rolled_back", Boolean, nullable=False, server_default=false()),
        # The cause of a proven rollback for which `on_stale` has not run yet.
        Column("stale", Text),
        Column("moved_to", Text),
    )


class Watermark:
    """One process's view of a store's watermark. Its methods run inside the caller's transaction."""

    def __init__(self, table: Table, engine: Engine) -> None:
        self._table, self._engine = table, engine
        columns = *table.c, engine.incarnation.label("incarnation")
        observed = *columns, engine.location.label("found_at"), engine.clock.label("clock")
        self._select = cast(Select[Any], select(*observed))
        self._advance = (
            table.update()
            .where(engine.write_lock)
            .values(commits=table.c.commits + 1, heartbeat_at=bindparam("now"), clock_at=engine.clock)
            .values(location=engine.location)
            .returning(*columns)
        )
        self._advance_own_commit = self._advance.where(
            table.c.writer == bindparam("writer_id"),
            table.c.commits == bindparam("seen_commits"),
            table.c.stale.is_(None),
            table.c.moved_to.is_(None),
        )
        self.clock = Clock(time.time())
        self.follows_own_commit = False
        """After `advance`: whether the previous commit is this process's own."""
        self._seen: Row[Any]
        """The watermark as of the newest commit that this process has written or read."""
        self.renew_writer_id()

    def renew_writer_id(self) -> None:
        """Required after a commit with an unknown result, which another process may have read.

        If a rollback then lost that commit, its number would otherwise be reused under the same id.
        """
        self._writer_id = secrets.token_hex(6)

    def read_row(self, connection: Connection) -> Row[Any] | None:
        return connection.execute(self._select).first()

    def detect_rollback(self, row: Row[Any]) -> Rollback | None:
        """Check a store that is being opened. Only external evidence can refute a clean close."""
        now = self.clock.now()
        # The two differ if the last writer was ignoring a step of the clock, and either may have been right.
        idle_s = min(abs(now - row.heartbeat_at), abs(now - row.clock_at))
        if row.stale:
            cause, is_proven = row.stale, True
        elif row.commits < self._engine.read_recorded_commits():
            cause, is_proven = "the store's file was replaced by an older copy", True
        elif self._is_closed_cleanly(row):
            return None
        elif row.location != row.found_at:
            cause, is_proven = "the store was not closed cleanly, and was then restored or failed over", False
        elif idle_s > STALE_AFTER_S:
            minutes = f"{idle_s / 60:.0f} minutes"
            cause, is_proven = f"the store was not closed cleanly, and was not written for {minutes}", False
        else:
            return None
        return Rollback(cause=cause, is_proven=is_proven, lost_since=row.heartbeat_at, detected_at=now)

    def open(self, connection: Connection, on_stale: OnStale) -> tuple[Row[Any], Rollback | None]:
        """Create the watermark if it is missing, and run `on_stale` if the store may be rolled back."""
        table, now = self._table, self.clock.now()
        connection.execute(select(self._engine.write_lock))
        if self.read_row(connection) is None:
            initial = {"commits": 0, "location": "", "is_closed": True}
            connection.execute(table.insert().values(id=1, heartbeat_at=now, trusted_since=now, **initial))
        row = connection.execute(self._select).one()
        if row.moved_to == UNFINISHED:
            raise SetupError("DATABASE_URL: a move to this store did not finish; run move-store again")
        if row.moved_to:
            raise SetupError(f"DATABASE_URL: this store was moved to {row.moved_to}; use that one")
        if rollback := self.detect_rollback(row):
            on_stale(connection, rollback)
            # Running instances reopen when this changes, so it must rise even if the clock was set back.
            since = max(now, row.trusted_since + 0.001)
            connection.execute(
                table.update().values(stale=None, trusted_since=since, was_rolled_back=rollback.is_proven)
            )
        return self._advance_from(connection, row), rollback

    def check_snapshot(self, connection: Connection) -> str | None:
        """Return the reason why this snapshot must not be read, if there is one."""
        seen = self._seen  # Another transaction may advance it while this one awaits its snapshot.
        if (row := self.read_row(connection)) is None:
            return "the store was emptied"
        if not (cause := _find_lost_commit(row, seen) or _find_change(row, seen)):
            self._observe_row(row)
        return cause

    def advance(self, connection: Connection) -> Row[Any] | str:
        """Acquire the write lock and count this commit, or return the reason to reopen the store."""
        parameters = {
            "now": self.clock.now(),
            "writer_id": self._writer_id,
            "seen_commits": self._seen.commits,
        }
        advanced = connection.execute(self._advance_own_commit, parameters).first()
        self.follows_own_commit = advanced is not None
        if advanced is None:
            seen = self._seen
            if (row := connection.execute(self._select.where(self._engine.write_lock)).first()) is None:
                return "the store was emptied"
            if cause := _find_lost_commit(row, seen):
                is_handled = row.was_rolled_back and row.trusted_since > seen.trusted_since
                if not is_handled:
                    lost_since = _get_last_common_commit_time(row, seen)
                    connection.execute(self._table.update().values(stale=cause, heartbeat_at=lost_since))
            if cause := cause or _find_change(row, seen):
                return cause
            advanced = self._advance_from(connection, row)
        self.clock.synchronize(advanced.clock_at)
        return advanced

    def mark_closed(self, connection: Connection) -> None:
        """Record, after `advance`, that this commit is the writer's last."""
        connection.execute(self._table.update().values(is_closed=True))

    def start_from(self, row: Row[Any]) -> None:
        self._seen = row
        self.record_commit(row)

    def record_commit(self, row: Row[Any]) -> None:
        self._observe_row(row)
        self._engine.record_commits(row.commits)

    def _observe_row(self, row: Row[Any]) -> None:
        if row.commits > self._seen.commits:
            self._seen = row

    def _advance_from(self, connection: Connection, row: Row[Any]) -> Row[Any]:
        newest = sorted(_get_writers(row).items(), key=lambda entry: entry[1].number)[-MAX_WRITERS:]
        earlier = {writer: list(commit) for writer, commit in newest if writer != self._writer_id}
        changes = {"writer": self._writer_id, "earlier_writers": earlier, "is_closed": False}
        return connection.execute(self._advance, {"now": self.clock.now(), **changes}).one()

    def _is_closed_cleanly(self, row: Row[Any]) -> bool:
        """Return whether the last writer closed the store while no other instance was running."""
        others = _get_writers(row).values() if self._engine.shared else ()
        return row.is_closed and all(last.is_closed or last.at < row.heartbeat_at - TERM_S for last in others)


def _get_writers(row: Row[Any]) -> dict[str, LastCommit]:
    earlier = {writer: LastCommit(*commit) for writer, commit in row.earlier_writers.items()}
    return earlier | {row.writer: LastCommit(row.commits, row.heartbeat_at, row.is_closed)}


def _find_lost_commit(row: Row[Any], seen: Row[Any]) -> str | None:
    if last := _get_writers(row).get(seen.writer):
        is_lost = last.number < seen.commits
    else:
        is_lost = not _may_be_evicted(row, seen)
    return f"the store lacks commit {seen.commits}, which a running instance has seen" if is_lost else None


def _may_be_evicted(row: Row[Any], seen: Row[Any]) -> bool:
    writers = _get_writers(row)
    return len(writers) >= MAX_WRITERS and min(last.number for last in writers.values()) > seen.commits


def _find_change(row: Row[Any], seen: Row[Any]) -> str | None:
    if row.stale or row.moved_to:
        return str(row.stale or f"the store was moved to {row.moved_to}")
    if row.trusted_since != seen.trusted_since:
        return "another instance has found that the store may be rolled back"
    if seen.writer != row.writer and seen.writer not in row.earlier_writers:
        return f"{MAX_WRITERS} other writers have opened the store since this instance last read it"
    return None


def _get_last_common_commit_time(row: Row[Any], seen: Row[Any]) -> float:
    known = _get_writers(seen)
    stored = _get_writers(row).items()
    return max((last.at for id, last in stored if id in known and last.number <= known[id].number), default=0)
