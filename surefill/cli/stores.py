"""The commands that copy a store."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from surefill.cli.options import CONTROL_PANEL, Json

app = Typer()

Matcher = Annotated[bool, Option("--matcher", help="The matcher's store, not the executor's.")]


@app.command(rich_help_panel=CONTROL_PANEL)
def backup(
    path: Annotated[Path, Argument(help="A new file, or a directory.")],
    matcher: Matcher = False,
    json: Json = False,
) -> None:
    """Copy a SQLite store, while its service runs."""
    from surefill.operations import backup, runner

    runner.run_connected(json, backup.back_up_store, "matcher" if matcher else "executor", path)


@app.command(rich_help_panel=CONTROL_PANEL)
def move_store(
    url: Annotated[
        str, Argument(envvar="NEW_DATABASE_URL", help="The new store: sqlite:///file or postgresql://...")
    ],
    matcher: Matcher = False,
    json: Json = False,
) -> None:
    """Move a stopped service's store between SQLite and PostgreSQL, and retire the old one."""
    from surefill.operations import move, runner

    runner.run_connected(json, move.move_store, "matcher" if matcher else "executor", url.strip())
