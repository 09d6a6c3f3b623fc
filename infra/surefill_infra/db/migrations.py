"""A service's tables, and the Alembic revisions that build them."""

from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from alembic import command, op
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, MetaData, Table

from surefill_infra.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Each service has its own tables and version, so both can share one PostgreSQL database."""

    service: str
    metadata: MetaData
    revisions: Path

    def build_config(self, connection: Connection) -> Config:
        config = Config(attributes={"connection": connection, "schema": self})
        for option, path in (
            ("script_location", Path(__file__).with_name("alembic")),
            ("version_locations", self.revisions),
        ):
            config.set_main_option(option, str(path).replace("%", "%%"))
        config.set_main_option("path_separator", "newline")
        return config

    @property
    def version_table(self) -> str:
        return f"{self.service}_version"

    @property
    def watermark(self) -> Table:
        return self.metadata.tables[f"{self.service}_watermark"]

    def is_current(self, connection: Connection) -> bool:
        scripts = ScriptDirectory.from_config(self.build_config(connection))
        context = MigrationContext.configure(connection, opts={"version_table": self.version_table})
        stored = context.get_current_revision()
        if stored and stored not in {script.revision for script in scripts.walk_revisions()}:
            raise SetupError(
                f"DATABASE_URL: the store was written by a newer release (format {stored}); upgrade Surefill"
            )
        return stored == scripts.get_current_head()

    def upgrade(self, connection: Connection) -> None:
        if not self.is_current(connection):
            command.upgrade(self.build_config(connection), "head")


def add_version_vector(table: str, lease_table: str) -> None:
    """Add the version vector to the watermark `table`, for revision 0004 of both services."""
    op.drop_column(table, "uptime")
    op.add_column(table, sa.Column("writer", sa.Text, nullable=False, server_default=""))
    op.add_column(table, sa.Column("earlier_writers", sa.JSON, nullable=False, server_default="{}"))
    for name in ("is_closed", "was_rolled_back"):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    # In release 0.2.0, released leases are the only evidence of a clean close.
    unexpired_leases = f"SELECT 1 FROM {lease_table} WHERE expires_at > {table}.heartbeat_at"
    op.execute(f"UPDATE {table} SET is_closed = NOT EXISTS ({unexpired_leases})")
    if op.get_bind().dialect.name == "sqlite":
        op.execute(f"UPDATE {table} SET location = ''")
