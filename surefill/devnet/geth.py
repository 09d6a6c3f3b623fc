"""Build geth, and run it on loopback with no peers.

It is not run with `--dev`, so that its pool, limits and fee rules are those of a production node.
"""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from surefill.devnet.binaries import ensure_cached_binary, wait_for_url
from surefill.devnet.block_producer import BlockProducer
from surefill.devnet.chain import KEY_BALANCE_WEI, DevChain, DevnetError, derive_address, generate_keys
from surefill.devnet.child import run_child

VERSION = "1.17.10"
CHAIN_ID = 1337
BLOCK_GAS = 60_000_000

_PACKAGE = "github.com/ethereum/go-ethereum/cmd/geth"
# No flag stops it from listening for peers on every interface.
_CONFIG = '[Node.P2P]\nListenAddr = ""\nNoDial = true\n'
_APIS = "eth,net,web3,txpool"
_FLAGS = (
    *("--nodiscover", "--maxpeers=0", "--nat=none", "--syncmode=full", "--cache=128"),
    f"--networkid={CHAIN_ID}",
    *("--http", "--http.addr=127.0.0.1", f"--http.api={_APIS}"),
    *("--ws", "--ws.addr=127.0.0.1", f"--ws.api={_APIS}"),
    *("--authrpc.addr=127.0.0.1", "--authrpc.port=0"),
)


def find_geth() -> Path:
    """Return the pinned geth, which Go builds into the cache once. Other versions may lack methods."""
    return ensure_cached_binary(f"geth-{VERSION}", _build_geth)


class Geth(ExitStack):
    """One chain, whose node can be stopped and started again. HTTP and WebSocket share its port."""

    def __init__(
        self,
        *,
        port: int = 0,
        block_time: float | None = None,
        args: Sequence[str] = (),
        block_gas: int = BLOCK_GAS,
    ) -> None:
        super().__init__()
        self._port, self._block_time, self._block_gas = port, block_time, block_gas
        self._args = (f"--miner.gaslimit={block_gas}", *args)
        self._binary, self._keys = find_geth(), generate_keys()

    def __enter__(self) -> Self:
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="geth-")))
        self._process_stack = self.enter_context(ExitStack())
        self._producer = BlockProducer(self._directory / "geth.ipc", self._block_time)
        return self

    def start(self) -> DevChain:
        directory, log = self._directory, self._directory / "log"
        if not (config := directory / "config.toml").exists():
            self._write_genesis()
            config.write_text(_CONFIG)
        ports = (f"--http.port={self._port}", f"--ws.port={self._port}")
        command = [
            str(self._binary),
            f"--config={config}",
            f"--datadir={directory}",
            *_FLAGS,
            *ports,
            *self._args,
        ]
        with log.open("wb") as output:
            process = self._process_stack.enter_context(
                run_child(command, env={}, stdout=output, stderr=output)
            )
        url = wait_for_url("geth", process, log, r"HTTP server started +endpoint=(\S+) auth=false")
        self._port = urlsplit(url).port or 0
        self._process_stack.enter_context(self._producer.run())
        owner_key, *executor_keys = self._keys
        return DevChain(
            rpc_url=url,
            chain_id=CHAIN_ID,
            owner_key=owner_key,
            executor_keys=tuple(executor_keys),
            producer=self._producer,
        )

    def stop(self) -> None:
        self._process_stack.close()

    def _write_genesis(self) -> None:
        """Write the genesis of `--dev`, with funded keys and only the forks that Ethereum has activated."""
        genesis = json.loads(self._run_command("--dev", "dumpgenesis"))
        del genesis["config"]["bogotaTime"]
        genesis["gasLimit"] = hex(self._block_gas)
        genesis["alloc"] |= {derive_address(key): {"balance": hex(KEY_BALANCE_WEI)} for key in self._keys}
        (file := self._directory / "genesis.json").write_text(json.dumps(genesis))
        self._run_command(f"--datadir={self._directory}", "--cache=16", "init", str(file))

    def _run_command(self, *args: str) -> str:
        # geth also reads settings from GETH_* variables, which could be those of the user's real node.
        result = subprocess.run([self._binary, *args], env={}, capture_output=True, text=True)
        if result.returncode:
            raise DevnetError(f"geth did not start: {result.stderr.strip()[-300:]}")
        return result.stdout


@contextmanager
def run_geth(*, port: int = 0, block_time: float | None = None) -> Iterator[DevChain]:
    """Run geth. Port 0 selects a free port."""
    with Geth(port=port, block_time=block_time) as geth:
        yield geth.start()


def _build_geth(directory: Path) -> Path:
    if not shutil.which("go"):
        raise DevnetError("geth is built with Go, which is not on PATH: install Go (https://go.dev/dl)")
    command = ["go", "install", "-trimpath", f"{_PACKAGE}@v{VERSION}"]
    go = subprocess.run(command, env=os.environ | {"GOBIN": str(directory)}, capture_output=True, text=True)
    if go.returncode:
        raise DevnetError(f"Go could not build geth: {go.stderr.strip()[-500:]}")
    return directory / "geth"
