"""`surefill move-store`: moves a store between SQLite and PostgreSQL."""

from surefill import terminal
from surefill.operations.connections import Connections
from surefill.operations.report import CommandError, Report
from surefill.operations.settings import ServiceName
from surefill.operations.store_server import SCHEMAS
from surefill_infra.db import store_migration
from surefill_infra.errors import SetupError


class MoveReport(Report):
    service: ServiceName
    rows: dict[str, int]
    """The row count of each table."""

    def print_text(self) -> None:
        terminal.print_line(
            f"Moved the {self.service}'s store, and checked all {sum(self.rows.values()):,} rows."
        )
        terminal.print_line(
            f"Set DATABASE_URL to the new store and start the {self.service}. The old one is retired."
        )


async def move_store(connections: Connections, service: ServiceName, target_url: str) -> MoveReport:
    if not (source_url := connections.find_store_url(service)) or not await connections.open_store(service):
        raise SetupError(f"DATABASE_URL: names no {service} store of this release")
    try:
        with terminal.show_progress("Copying"):
            rows = await store_migration.migrate_store(source_url, target_url, SCHEMAS[service])
    except store_migration.MoveError as error:
        raise CommandError(str(error)) from None
    return MoveReport(service=service, rows=rows)
