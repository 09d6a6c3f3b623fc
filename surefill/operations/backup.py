"""`surefill backup`: a consistent copy of a SQLite store, while its service runs."""

import asyncio
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from surefill import terminal
from surefill.operations.connections import Connections
from surefill.operations.report import CommandError, Report
from surefill.operations.settings import ServiceName
from surefill_infra.errors import SetupError


class BackupReport(Report):
    service: ServiceName
    path: Path
    bytes: int

    def print_text(self) -> None:
        terminal.print_line(
            f"Backed up the {self.service}'s store to {self.path} ({self.bytes / 1e6:,.1f} MB)."
        )


async def back_up_store(connections: Connections, service: ServiceName, path: Path) -> BackupReport:
    url = connections.find_store_url(service) or ""
    if url.startswith("postgres"):
        raise CommandError("the store is PostgreSQL; back it up with pg_dump --format=custom")
    if not url or not _is_store(store := Path(url.removeprefix("sqlite:///")), service):
        raise SetupError(f"DATABASE_URL: names no {service} store")
    with terminal.show_progress("Copying"):
        return await asyncio.to_thread(_copy_store, service, store, path)


def _is_store(file: Path, service: ServiceName) -> bool:
    """Open `file` directly, so that a store of an older release can be backed up before its upgrade."""
    with suppress(OSError, sqlite3.Error), closing(_open_read_only(file)) as store:
        return _has_table(store, f"{service}_version")
    return False


def _open_read_only(store: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{store.expanduser().resolve().as_uri()}?mode=ro", uri=True)


def _has_table(store: sqlite3.Connection, name: str) -> bool:
    return bool(store.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())


def _copy_store(service: ServiceName, store: Path, path: Path) -> BackupReport:
    path = path / store.name if path.is_dir() else path
    if path.exists():
        raise CommandError(f"{path} exists, and a back-up overwrites nothing")
    try:
        # Renamed last, so that `path` never holds a partial copy.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as temp_directory:
            (temp_file := Path(temp_directory, "store")).touch(mode=0o600)
            with closing(_open_read_only(store)) as source, closing(sqlite3.connect(temp_file)) as copy:
                source.backup(copy)  # In one step: an incremental backup restarts after each write.
                if _has_table(copy, watermark := f"{service}_watermark"):
                    copy.execute(f"UPDATE {watermark} SET stale = 'the store is a restored back-up'")
                    copy.commit()
                copy.execute("PRAGMA journal_mode=DELETE")
            os.replace(temp_file, path)
    except (OSError, sqlite3.Error) as error:
        raise CommandError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
    return BackupReport(service=service, path=path, bytes=path.stat().st_size)
