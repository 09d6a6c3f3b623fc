"""The commands that query or control the services."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from surefill.cli.options import CONTROL_PANEL, QUERY_PANEL, Json, Yes

app = Typer()

Settlement = Annotated[str, Argument(metavar="ID", help="A settlement's id, or its transaction's hash.")]


@app.command(rich_help_panel=QUERY_PANEL)
def resolve(
    subjects: Annotated[
        list[str] | None,
        Argument(metavar="[HASH_OR_ID]...", help="Any attempt's hash, a settlement id or an order id."),
    ] = None,
    file: Annotated[
        Path | None, Option("--file", "-f", help="A file of hashes; - is standard input.")
    ] = None,
    json: Json = False,
) -> None:
    """Did it settle, and what do I do? A hash needs only RPC_URL.

    Exits with 0 if it settled, 3 if it did not, 4 if it is still open, and 5 if nothing can tell.
    """
    from surefill.operations import resolve, runner

    runner.run_connected(json, resolve.resolve_subjects, subjects or [], file)


@app.command(rich_help_panel=QUERY_PANEL)
def pending(
    limit: Annotated[int, Option(min=1, help="Rows in each table. JSON has them all.")] = 50,
    json: Json = False,
) -> None:
    """List open settlements, unclaimed successes and reservations, with age and reason."""
    from surefill.operations import pending, runner

    runner.run_connected(json, pending.list_pending, limit, read_all=json)


@app.command(rich_help_panel=QUERY_PANEL)
def audit(
    since: Annotated[
        str | None, Option(metavar="DATE", help="The first day, such as 2027-01-01, in UTC.")
    ] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="The last day, which is included.")] = None,
    from_block: Annotated[
        int | None, Option(min=0, help="By default, that of the first transaction on record.")
    ] = None,
    csv: Annotated[
        Path | None, Option(help="Also write every success, cost and finding to this file.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare the books, the journal and the chain, and sum up the costs. Exits with 1 if they differ."""
    from surefill.operations import audit, runner

    runner.run_connected(json, audit.run_audit, from_block=from_block, since=since, until=until, csv=csv)


@app.command(rich_help_panel=QUERY_PANEL)
def doctor(json: Json = False) -> None:
    """Check nodes, contracts, keys, store and timeouts, and say how to fix each."""
    from surefill.operations import doctor, runner

    runner.run_connected(json, doctor.run_checks)


@app.command(rich_help_panel=CONTROL_PANEL)
def cancel(id: Settlement, yes: Yes = False, json: Json = False) -> None:
    """Cancel a settlement. One that is signed may still mine first."""
    from surefill.operations import control, runner

    runner.run_connected(json, control.cancel_settlement, id, yes=yes)


@app.command(rich_help_panel=CONTROL_PANEL)
def release(
    id: Settlement,
    reference: Annotated[str, Option("--reference", "-r", help="What you checked. It stays on record.")],
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Cancel in an operator's name, and force it if the chain is inconclusive for an hour."""
    from surefill.operations import control, runner

    runner.run_connected(json, control.release_settlement, id, reference, yes=yes)


@app.command(rich_help_panel=CONTROL_PANEL)
def acknowledge(id: Settlement, json: Json = False) -> None:
    """Record that an unclaimed success has been booked."""
    from surefill.operations import control, runner

    runner.run_connected(json, control.acknowledge_settlement, id)


@app.command(rich_help_panel=CONTROL_PANEL)
def pause(json: Json = False) -> None:
    """Sign no new settlement until resumed."""
    from surefill.operations import control, runner

    runner.run_connected(json, control.set_paused, True)


@app.command(rich_help_panel=CONTROL_PANEL)
def resume(
    market: Annotated[
        str | None, Option(metavar="SYMBOL", help="End this market's halt at the matcher instead.")
    ] = None,
    json: Json = False,
) -> None:
    """End a pause, or a market's halt."""
    from surefill.operations import control, runner

    if market is None:
        runner.run_connected(json, control.set_paused, False)
    else:
        runner.run_connected(json, control.resume_market, market)


@app.command(rich_help_panel=CONTROL_PANEL)
def recover(
    no_data_loss: Annotated[
        bool, Option("--no-data-loss", help="The store lost no commit: release what it holds.")
    ] = False,
    matcher: Annotated[bool, Option("--matcher", help="With --no-data-loss: the matcher's store.")] = False,
    force: Annotated[
        bool, Option("--force", help="With --no-data-loss: even if a rollback is proven.")
    ] = False,
    first_start: Annotated[
        bool, Option("--first-start", help="No Surefill executor has used these keys before.")
    ] = False,
    from_block: Annotated[
        int | None, Option(min=0, max=2**53, help="A journal was lost, and began at this block or later.")
    ] = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Release what is held after a crash, or say where the keys' history starts."""
    from surefill.operations import control, runner

    if no_data_loss and (first_start or from_block is not None):
        raise BadParameter(
            "cannot be combined with --first-start or --from-block", param_hint="--no-data-loss"
        )
    if (matcher or force) and not no_data_loss:
        raise BadParameter("requires --no-data-loss", param_hint="--matcher" if matcher else "--force")
    if no_data_loss:
        runner.run_connected(json, control.confirm_no_data_loss, matcher=matcher, force=force, yes=yes)
    runner.run_connected(json, control.set_history_start, from_block, first_start=first_start, yes=yes)


@app.command(rich_help_panel=CONTROL_PANEL)
def prune(
    older_than: Annotated[float, Option(min=0, max=36500, metavar="DAYS", help="How old they must be.")],
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Delete the details of old, final settlements. No id is forgotten."""
    from surefill.operations import control, runner

    runner.run_connected(json, control.prune_settlements, older_than, yes=yes)
