"""Creates an engine from `DATABASE_URL`, and migrates its store to the latest revision."""

import contextlib
import ssl
from pathlib import Path

import tenacity

from surefill_infra.db import postgres_url
from surefill_infra.db.engines import Engine, StoreError, write_with_lock
from surefill_infra.db.migrations import Schema
from surefill_infra.db.postgres import LOCK_NOT_AVAILABLE, Postgres
from surefill_infra.db.sqlite import Sqlite
from surefill_infra.errors import SetupError

MAX_MIGRATION_ATTEMPTS = 120


async def connect_engine(url: str, schema: Schema, *, read_only: bool = False) -> Engine:
    """Connect to `url` and migrate `schema`, or raise `SetupError`."""
    scheme, _, remainder = url.partition("://")
    try:
        async with contextlib.AsyncExitStack() as cleanup:
            if scheme == "sqlite" and remainder.startswith("/") and remainder not in ("/", "/:memory:"):
                sqlite = Sqlite(Path(remainder[1:]), read_only=read_only)
                cleanup.push_async_callback(sqlite.close)
                await _migrate_schema(sqlite, schema, read_only)
                cleanup.pop_all()
                return sqlite
            if scheme.partition("+")[0] not in ("postgres", "postgresql"):
                raise SetupError("DATABASE_URL: must be sqlite:///path/to/file or postgresql://...")
            parsed_url = postgres_url.parse_url(url)
            # Migrations are exempt from the statement timeout.
            migrator = Postgres(parsed_url, schema.service, timeout_s=None)
            cleanup.push_async_callback(migrator.close)
            if not read_only:
                await migrator.create_schema()
            await _migrate_schema(migrator, schema, read_only)
            return Postgres(
                parsed_url,
                schema.service,
                behind_pooler=await migrator.is_behind_pooler(),
                shows_timeline=await migrator.supports_timeline_query(),
            )
    except StoreError as error:
        raise SetupError(f"DATABASE_URL: {error}") from None
    except (ValueError, OverflowError, ssl.SSLError):
        raise SetupError("DATABASE_URL: cannot be parsed") from None


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, StoreError) and e.code == LOCK_NOT_AVAILABLE),
    stop=tenacity.stop_after_attempt(MAX_MIGRATION_ATTEMPTS),
    wait=tenacity.wait_fixed(0.1),
    reraise=True,
)
async def _migrate_schema(engine: Engine, schema: Schema, read_only: bool) -> None:
    """Upgrade to the latest revision. Retry while another instance's migration holds the write lock."""
    if await engine.read(schema.is_current):
        return
    if read_only:
        raise SetupError(f"DATABASE_URL: holds no {schema.service} store of this release")
    await write_with_lock(engine, schema.upgrade)
