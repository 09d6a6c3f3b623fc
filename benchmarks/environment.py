"""A fresh chain, the proxy in front of it, and one relay, each a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from surefill.devnet import Devnet, deploy_venue
from surefill.devnet.anvil import run_anvil
from surefill.devnet.chain import derive_address
from surefill.devnet.child import run_child
from surefill.devnet.files import write_files
from surefill.devnet.geth import Geth
from surefill_contracts.compiled import load_artifact
from surefill_infra.evm.values import keccak, to_hex
from tests.support.ports import reserve_port

BENCHMARKS_DIRECTORY = Path(__file__).parent
SUREFILL = Path(sys.executable).with_name("surefill")
START_TIMEOUT_S = 120
INSTANT_KEY = to_hex(keccak(b"surefill benchmarks"))
"""Surefill takes Anvil's own keys only on a development node."""

_install_lock = threading.Lock()

RelayKind = Literal["viem serial", "viem direct", "viem batched", "direct", "batched"]
"""Three relays in viem, and Surefill's two send modes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ChainConfig:
    node: Literal["anvil", "geth", "instant"] = "anvil"
    delay_ms: int = 0
    """The round trip to the node."""
    block_time_s: float | None = None
    block_gas: int = 10_000_000_000
    pool_limit: int = 0
    burn_gas: int = 0
    padding: int = 0
    """On the instant node: the number of foreign transactions in each block."""
    finality_blocks: int = 10**9
    """On the instant node: how many blocks are finalized at a time, that far behind the head."""


LOCAL = ChainConfig()
HOSTED = ChainConfig(delay_ms=50, block_time_s=2)
INSTANT = ChainConfig(node="instant", block_time_s=0.1)


@dataclass(frozen=True, slots=True)
class Service:
    url: str
    pid: int
    startup_s: float

    def get(self, path: str) -> Any:
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=START_TIMEOUT_S)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(f"GET {path} returned {response.status}")
            return json.load(response)
        finally:
            connection.close()

    def read_peak_mb(self) -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024

    def read_cpu_s(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def start_service(
    command: Sequence[str | Path], directory: Path, settings: Mapping[str, str]
) -> Iterator[Service]:
    """Run `command` with only `settings`, and yield once `/healthz` responds on its `PORT`."""
    with ExitStack() as stack:
        port = stack.enter_context(reserve_port())
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(BENCHMARKS_DIRECTORY.parent),
            "PORT": str(port),
            **settings,
        }
        log, started_at = directory / f"{port}.log", time.perf_counter()
        out = stack.enter_context(log.open("wb"))
        process = stack.enter_context(run_child(command, cwd=directory, env=env, stdout=out, stderr=out))
        url = f"http://127.0.0.1:{port}"
        try:
            while not _is_healthy(Service(url, process.pid, 0)):
                if process.poll() is not None or time.perf_counter() - started_at > START_TIMEOUT_S:
                    raise RuntimeError(f"{command[-1]} did not start")
                time.sleep(0.01)
            yield Service(url, process.pid, time.perf_counter() - started_at)
        except Exception as error:
            error.add_note(f"The log of {command[-1]} ends:\n{log.read_text()[-1500:]}")
            raise


def _is_healthy(candidate: Service) -> bool:
    with suppress(OSError):
        candidate.get("/healthz")
        return True
    return False


@dataclass(frozen=True, slots=True)
class Environment:
    chain: ChainConfig
    directory: Path
    net: Devnet
    """With the instant node, this chain only holds the contracts, and no fill reaches it."""
    proxy: Service
    instant: Service | None

    def fetch_rpc_totals(self) -> tuple[Counter[str], int]:
        """Return the RPC calls by method, and the bytes, that have passed through the proxy."""
        totals = self.proxy.get("/totals")
        return Counter(totals["calls"]), totals["bytes"]

    @contextmanager
    def start_relay(
        self, relay_kind: RelayKind, *, keys: int = 1, sampled: bool = False, **overrides: str
    ) -> Iterator[Service]:
        settings = {
            "RPC_URL": self.proxy.url,
            "CHAIN_ID": str(self.net.chain_id),
            "MATCHING_ADDRESS": self.net.matching,
            "TRADE_MODULE_ADDRESS": self.net.trade_module,
            "PRIVATE_KEY": ",".join(self.net.executor_keys[:keys]),
            "BATCHER_ADDRESS": self.net.batcher if relay_kind.endswith("batched") else "",
            "RECEIPT_TIMEOUT_MS": "300000",  # The viem relays wait without bound.
        }
        module = ["benchmarks.sampler"] if sampled else ["surefill", "executor"]
        command: list[str | Path] = [sys.executable, "-m", *module]
        if relay_kind.startswith("viem"):
            command = ["node", _install_node_programs() / f"{relay_kind.removeprefix('viem ')}.js"]
            settings["POOL_LIMIT"] = str(self.chain.pool_limit or "")
        if self.chain.node != "anvil":
            settings |= {"CONFIRMATIONS": "1", "DATABASE_URL": f"sqlite:///{self.directory}/executor.db"}
        if self.instant:
            # Surefill treats it as it would treat Base, and not as a development node.
            settings |= {"PRIVATE_KEY": INSTANT_KEY, "CHAIN_STACK": "op"}
        with start_service(command, self.directory, settings | overrides) as relay:
            yield relay


@contextmanager
def start_environment(chain: ChainConfig, *, extras: bool = False) -> Iterator[Environment]:
    """`extras` also deploys a token and a withdrawal module."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="surefill-bench-")))
        is_instant = chain.node == "instant"
        if chain.node == "geth":
            node = stack.enter_context(Geth(block_time=chain.block_time_s, block_gas=chain.block_gas)).start()
        else:
            block_time_s, args = (
                None if is_instant else chain.block_time_s,
                [f"--gas-limit={chain.block_gas}"],
            )
            node = stack.enter_context(run_anvil(block_time=block_time_s, args=args))
        net = deploy_venue(node, traders=32, extras=extras)
        write_files(directory, net)
        if chain.burn_gas:
            net.set_burn(chain.burn_gas)
        instant = stack.enter_context(_start_instant_node(chain, net, directory)) if is_instant else None
        settings = {
            "NODE_URL": instant.url if instant else net.rpc_url,
            "DELAY_MS": str(chain.delay_ms),
            "POOL_LIMIT": str(chain.pool_limit),
        }
        proxy = stack.enter_context(
            start_service([sys.executable, "-m", "benchmarks.proxy"], directory, settings)
        )
        yield Environment(chain, directory, net, proxy, instant)


def _start_instant_node(chain: ChainConfig, net: Devnet, directory: Path) -> AbstractContextManager[Service]:
    sender = derive_address(INSTANT_KEY)
    net.set_trade_executor(sender, True)
    net.transact(net.batcher, load_artifact("Batcher").encode_call("setSender", sender, True))
    settings = {
        "NODE_URL": net.rpc_url,
        "BATCHER_ADDRESS": net.batcher,
        "SENDER": sender,
        "BLOCK_MS": 1000 * (chain.block_time_s or 0),
        "PADDING": chain.padding,
        "FINALITY_BLOCKS": chain.finality_blocks,
    }
    return start_service(
        ["node", _install_node_programs() / "instant.js"], directory, {k: str(v) for k, v in settings.items()}
    )


@cache
def _install_node_programs() -> Path:
    install = ["npm", "install", "--ignore-scripts", "--no-package-lock", "--no-audit", "--loglevel=error"]
    with _install_lock:
        subprocess.run(install, cwd=BENCHMARKS_DIRECTORY / "node", check=True, stdout=subprocess.DEVNULL)
    return BENCHMARKS_DIRECTORY / "node"
