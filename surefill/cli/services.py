"""The commands that run the two services."""

from typer import Typer

from surefill.cli.options import SERVICES_PANEL

app = Typer()


@app.command(rich_help_panel=SERVICES_PANEL)
def executor() -> None:
    """Run the executor, set up from the environment or .env."""
    from surefill_executor.service import main

    main()


@app.command(rich_help_panel=SERVICES_PANEL)
def matcher() -> None:
    """Run the matcher, set up from the environment or .env."""
    from surefill_matcher.service import main

    main()
