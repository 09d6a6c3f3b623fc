"""The `surefill` command. Each command imports its dependencies when it runs, so that help is fast."""

import gc
import io
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from surefill.cli import chain, operator, services, stores
from surefill.pasted_secrets import find_secret_setting
from surefill_infra.errors import SetupError

MAX_QUOTED_ARGUMENT_LENGTH = 20


class _RedactingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Hide long arguments in a usage error, since one may be a key or a URL with a password."""
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            for value in (arg.partition("=")[2] if arg.startswith("-") else arg for arg in sys.argv[1:]):
                if len(value) > MAX_QUOTED_ARGUMENT_LENGTH:
                    error.message = error.message.replace(value, "[hidden]")
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    help="Settles off-chain matches on an EVM chain exactly once.",
    epilog="Exit codes: 0 fine, 1 a problem or a refusal, 2 bad input or setting, 3 did not settle,"
    " 4 still open, 5 no answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (chain, services, operator, stores):
    app.add_typer(group.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"surefill {version('surefill')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(50_000)  # Imports and long reports make many objects, and little garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for index, argument in enumerate(sys.argv[1:], 1):
            if setting := find_secret_setting(argument):
                raise SetupError(f"argument {index} holds the value of {setting}, so nothing was done")
        app(prog_name="surefill")
    except SetupError as error:
        print(f"surefill: {error}", file=sys.stderr)
        sys.exit(2)
