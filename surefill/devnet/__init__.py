"""A local chain with the reference venue and a Batcher deployed, and traders funded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from surefill.devnet.anvil import run_anvil
from surefill.devnet.chain import DevChain, DevnetError
from surefill.devnet.deployment import deploy_venue
from surefill.devnet.files import write_files
from surefill.devnet.geth import run_geth
from surefill.devnet.venue import ASSET, Devnet, SignedOrder, Trader
from surefill_contracts.batcher import Version

__all__ = [
    "ASSET",
    "DevChain",
    "Devnet",
    "DevnetError",
    "NodeName",
    "SignedOrder",
    "Trader",
    "deploy_venue",
    "devnet",
]

NodeName = Literal["anvil", "geth"]


@contextmanager
def devnet(
    directory: Path | str,
    *,
    node: NodeName = "anvil",
    port: int = 0,
    traders: int = 8,
    extras: bool = False,
    block_time: float | None = None,
    anvil_args: Sequence[str] = (),
    batcher_version: Version = Version.SECOND,
) -> Iterator[Devnet]:
    """Run a devnet, and write its files to `directory`. On Anvil, keys and addresses never change."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    run_node = run_geth if node == "geth" else partial(run_anvil, args=anvil_args)
    with run_node(port=port, block_time=block_time) as chain:
        # Scripts wait for this file, and must not see that of an earlier run.
        (directory / "devnet.json").unlink(missing_ok=True)
        net = deploy_venue(chain, traders=traders, extras=extras, batcher_version=batcher_version)
        write_files(directory, net)
        yield net
