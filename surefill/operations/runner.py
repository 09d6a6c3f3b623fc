"""Run an operator's command, print its report or error, and exit with its code."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Concatenate, NoReturn, ParamSpec

from pydantic_core import to_json

from surefill import terminal
from surefill.operations.connections import Connections
from surefill.operations.report import CommandError, ExitCode, Report
from surefill.operations.settings import OperatorSettings
from surefill_infra import logs
from surefill_infra.errors import SetupError, Unavailable

P = ParamSpec("P")


def run_connected(
    as_json: bool,
    job: Callable[Concatenate[Connections, P], Awaitable[Report]],
    *args: P.args,
    **kwargs: P.kwargs,
) -> NoReturn:
    """Run `job(connections, *args, **kwargs)` as a command."""

    async def run_job() -> Report:
        async with Connections(OperatorSettings.load()) as connections:
            return await job(connections, *args, **kwargs)

    # With asyncio's handler, Ctrl-C would not interrupt a confirmation prompt.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(128 + signal.SIGINT))
    run(lambda: asyncio.run(run_job()), as_json=as_json)


def run(job: Callable[[], Report], *, as_json: bool) -> NoReturn:
    logs.configure_logging("warning", ())  # To standard error, so that `--json` stays one document.
    try:
        report = job()
    except (SetupError, CommandError, Unavailable) as error:
        terminal.print_note(f"surefill: {error}")
        if as_json:
            _print_json({"error": str(error)})
        if isinstance(error, SetupError):
            sys.exit(ExitCode.BAD_INPUT)
        sys.exit(ExitCode.PROBLEM if isinstance(error, CommandError) else ExitCode.NO_ANSWER)
    if as_json:
        _print_json(report)
    else:
        report.print_text()
    sys.exit(report.get_exit_code())


def _print_json(document: object) -> None:
    print(to_json(document, indent=2, ensure_ascii=True).decode())
