"""Find or install Anvil, and run it on loopback."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from surefill.devnet.binaries import ensure_cached_binary, wait_for_url
from surefill.devnet.chain import KEY_COUNT, DevChain, DevnetError
from surefill.devnet.child import run_child
from surefill.node import Node

VERSION = "1.7.1"

_DEFAULT_FLAGS = {
    "--gas-limit": "400000000",  # As on Base.
    # Anvil copies its whole state for each block, and would keep thousands of the copies, most on disk.
    # This reaches twice as far back as the finalized block.
    "--prune-history": "128",
    "--transaction-block-keeper": "20000",
    # With automine, Anvil mines thousands of empty blocks if its pool exceeds this (default 1,000).
    "--max-transactions": "1000000",
}


def find_anvil() -> Path:
    """Return the `anvil` on PATH, or else the pinned one, which npm installs into the user's cache once."""
    on_path = shutil.which("anvil")
    return Path(on_path) if on_path else ensure_cached_binary(f"anvil-{VERSION}", _install_anvil)


@contextmanager
def run_anvil(
    *, port: int = 0, block_time: float | None = None, args: Sequence[str] = ()
) -> Iterator[DevChain]:
    """Run Anvil. Port 0 selects a free port, and `args` override the default flags."""
    binary, overridden = find_anvil(), {arg.partition("=")[0] for arg in args}
    options = _DEFAULT_FLAGS | ({"--block-time": str(block_time)} if block_time else {})
    flags = [
        f"{flag}={value}"
        for flag, value in options.items()
        if flag in _list_supported_flags(binary) - overridden
    ]
    with tempfile.TemporaryDirectory(prefix="anvil-") as temp_directory:
        log, config = Path(temp_directory, "log"), Path(temp_directory, "config.json")
        command = [str(binary), "--host=127.0.0.1", f"--port={port}", f"--config-out={config}"]
        with (
            log.open("wb") as output,
            run_child([*command, *flags, *args], grace_s=2, stdout=output, stderr=output) as process,
        ):
            node = Node(wait_for_url("Anvil", process, log, r"Listening on (127\.0\.0\.1:\d+)\s"))
            node.rpc_call("anvil_setLoggingEnabled", False)
            owner_key, *executor_keys = json.loads(config.read_bytes())["private_keys"][:KEY_COUNT]
            shutil.rmtree(temp_directory)  # Removed early, since a SIGKILL would skip the cleanup.
            chain_id = int(node.rpc_call("eth_chainId"), 16)
            yield DevChain(
                rpc_url=node.url, chain_id=chain_id, owner_key=owner_key, executor_keys=tuple(executor_keys)
            )


@cache
def _list_supported_flags(binary: Path) -> frozenset[str]:
    """List the flags in the help of `binary`, which may be too old for some of the defaults."""
    return frozenset(subprocess.run([binary, "--help"], capture_output=True, text=True).stdout.split())


def _install_anvil(prefix: Path) -> Path:
    advice = "install Foundry (https://getfoundry.sh), or Node.js with npm, and try again"
    if not shutil.which("npm"):
        raise DevnetError(f"neither anvil nor npm is on PATH: {advice}")
    command = ["npm", "install", "--prefix", str(prefix), "--ignore-scripts", f"@foundry-rs/anvil@{VERSION}"]
    npm = subprocess.run(command, capture_output=True, text=True)
    installed = next(prefix.glob("node_modules/@foundry-rs/anvil-*/bin/anvil"), None)
    if npm.returncode or not installed:
        raise DevnetError(f"npm could not install Anvil: {advice}\n{npm.stderr.strip()}")
    return installed
