"""`surefill devnet` and `surefill deploy-venue`, which set up a directory for the services to run in."""

import fcntl
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from surefill.devnet import Devnet, DevnetError, NodeName, deploy_venue, devnet
from surefill.devnet.chain import attach_to_node
from surefill.devnet.files import write_files
from surefill.devnet.venue import ASSET, MARKET
from surefill.terminal import format_count, print_field, print_line, show_progress
from surefill_infra.errors import SetupError

STARTUP_MESSAGES = {
    "anvil": "Starting Anvil",
    "geth": "Starting geth, which takes a few minutes to build the first time",
}

_SETTINGS_FILES = (".env", "markets.toml", "contracts.toml", "Token.json")
_STORE_FILES = tuple(f"{name}.db{part}" for name in ("executor", "matcher") for part in ("", "-wal", "-shm"))


def run_devnet(directory: Path, *, node: NodeName, port: int, traders: int, block_time: float) -> None:
    """Run a devnet in `directory` until a signal arrives or the node exits. It always raises."""
    with ExitStack() as stack:
        stack.enter_context(_lock_directory(directory))
        with show_progress(STARTUP_MESSAGES[node]):
            net = stack.enter_context(
                devnet(directory, node=node, port=port, traders=traders, extras=True, block_time=block_time)
            )
        stack.callback((directory / "devnet.json").unlink, missing_ok=True)
        print_line(("The devnet is up. Ctrl-C stops it.", "bold"))
        _print_summary(
            net, directory, f", a block every {block_time:g} s" if block_time else ", mining at once"
        )
        os.wait()
        raise DevnetError("the node has stopped")


def deploy_to_node(rpc_url: str, directory: Path, *, traders: int) -> None:
    """Deploy the reference venue on the running development node at `rpc_url`."""
    if not rpc_url.lower().startswith(("http://", "https://")):
        raise SetupError("--rpc-url: must start with http:// or https://")
    with show_progress("Deploying the reference venue"):
        chain = attach_to_node(rpc_url)
        with _lock_directory(directory):
            net = deploy_venue(chain, traders=traders, extras=True)
            write_files(directory, net)
    print_line(("The reference venue is deployed.", "bold"))
    _print_summary(net, directory)


def _print_summary(net: Devnet, directory: Path, mining_mode: str = "") -> None:
    node = urlsplit(net.rpc_url)  # The rest of a URL may hold a secret.
    print_field("Chain", f"{node.scheme}://{node.netloc.rpartition('@')[2]}, id {net.chain_id}{mining_mode}")
    print_field("Matching", net.matching)
    print_field("Module", net.trade_module)
    print_field("Batcher", net.batcher)
    print_field("Token", f"{net.token}, listed in {directory / 'contracts.toml'}")
    print_field(
        "Market",
        f"{MARKET}, with {format_count(len(net.traders), 'funded trader')} in {directory / 'devnet.json'}",
    )
    print_line()
    print_line("Then, each in a terminal of its own:")
    for service in ("executor", "matcher"):
        print_line(f"  cd {shlex.quote(str(directory))} && surefill {service}")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _archive_stores(directory)
    except BlockingIOError:
        raise SetupError(f"--dir: a devnet is already running in {directory}") from None
    except OSError as error:
        raise SetupError(f"--dir: cannot use {directory}: {error.strerror}") from None
    try:
        yield
    finally:
        os.close(descriptor)


def _archive_stores(directory: Path) -> None:
    """Move a previous chain's stores, which the services would reject, to `earlier/`, and nothing else."""
    markets = directory / "markets.toml"
    if not (markets.exists() and ASSET.encode() in markets.read_bytes()):
        if foreign_file := next((name for name in _SETTINGS_FILES if (directory / name).exists()), None):
            raise SetupError(f"--dir: {directory / foreign_file} is not a devnet's; choose another directory")
        return
    for service in ("executor", "matcher"):
        try:
            with FileLock(directory / f"{service}.db.lock", timeout=0):
                pass
        except Timeout:
            raise SetupError(f"--dir: the last devnet's {service} is still running; stop it first") from None
    archive = directory / "earlier"
    if stores := [name for name in _STORE_FILES if (directory / name).exists()]:
        archive.mkdir(exist_ok=True)
        for name in _STORE_FILES:
            (archive / name).unlink(missing_ok=True)
        for name in stores:
            (directory / name).rename(archive / name)
        print_line((f"The last devnet's stores are in {archive}.", "dim"))
