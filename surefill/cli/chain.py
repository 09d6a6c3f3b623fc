"""The commands that start a development chain or deploy contracts."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from surefill.cli.options import DEVELOPMENT_PANEL, SERVICES_PANEL, Json, Yes
from surefill_infra.errors import Unavailable

app = Typer()

Node = Annotated[
    Literal["anvil", "geth"], Option(help="The node to run. geth is built with Go the first time.")
]
Traders = Annotated[int, Option(min=0, max=100_000, help="How many funded traders.")]
Directory = Annotated[Path, Option(help="Where to write .env, devnet.json and the services' other files.")]


@app.command(rich_help_panel=DEVELOPMENT_PANEL)
def demo(
    keep: Annotated[bool, Option("--keep", help="Leave it trading until Ctrl-C.")] = False,
    node: Node = "anvil",
) -> None:
    """Show a fill, a mined revert, a timeout and a payout, on a chain of its own."""
    from surefill.devnet.demo import run_demo

    with _run_in_foreground(until_stopped=keep):
        run_demo(keep=keep, node=node)


@app.command(rich_help_panel=DEVELOPMENT_PANEL)
def devnet(
    port: Annotated[int, Option(min=0, max=65535, help="The node's port; 0 takes a free one.")] = 8545,
    node: Node = "anvil",
    traders: Traders = 8,
    dir: Directory = Path("devnet"),
    block_time: Annotated[
        float, Option(min=0, max=86400, help="Seconds between blocks; 0 mines at once.")
    ] = 0,
) -> None:
    """Run a node with the reference venue deployed and traders funded, until Ctrl-C."""
    from surefill.devnet.workspace import run_devnet

    with _run_in_foreground(until_stopped=True):
        run_devnet(dir, node=node, port=port, traders=traders, block_time=block_time)


@app.command(rich_help_panel=DEVELOPMENT_PANEL)
def deploy_venue(
    rpc_url: Annotated[str, Option(help="Your Anvil, Hardhat or `geth --dev`.")] = "http://127.0.0.1:8545",
    traders: Traders = 8,
    dir: Directory = Path("devnet"),
) -> None:
    """Deploy the reference venue on your own development node, with new funded keys."""
    from surefill.devnet.workspace import deploy_to_node

    with _run_in_foreground(until_stopped=False):
        deploy_to_node(rpc_url.strip(), dir, traders=traders)


@app.command(rich_help_panel=SERVICES_PANEL)
def deploy_batcher(
    sender: Annotated[list[str] | None, Option(help="May call it. By default, each PRIVATE_KEY.")] = None,
    owner: Annotated[str | None, Option(help="May change its lists. By default, the first key.")] = None,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Deploy a Batcher for the venue and the batched contracts. The first PRIVATE_KEY pays."""
    from surefill.operations import batcher, runner

    runner.run(lambda: batcher.deploy(sender or [], owner, yes=yes), as_json=json)


@contextlib.contextmanager
def _run_in_foreground(*, until_stopped: bool) -> Iterator[None]:
    """Handle SIGTERM and SIGHUP like Ctrl-C, so that children are stopped and temporary files removed."""
    from surefill.devnet import DevnetError
    from surefill.node import NodeError
    from surefill.operations.report import CommandError

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: sys.exit(0 if until_stopped else 130))
    try:
        yield
    except (DevnetError, NodeError, CommandError, Unavailable) as error:
        sys.exit(f"surefill: {error}")
