"""An executor for the tests of your own code. The node must be Anvil or Hardhat."""

import json
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.request import ProxyHandler, Request, build_opener

from surefill.devnet import mining
from surefill.devnet.services import run_service
from surefill.node import Node

if TYPE_CHECKING:
    from web3 import Web3

TIMEOUT_S = 60
EPOCH_TIMEOUT_S = 15
"""A key whose history cannot be read never opens its epoch, and the test then sees the alert."""
_FILE_SETTINGS = ("CONTRACTS_FILE", "ERROR_ABI_FILES", "KEYSTORE_FILE", "KEYSTORE_PASSWORD_FILE")


@dataclass(frozen=True, kw_only=True)
class RunningExecutor:
    url: str
    operator_token: str
    log_file: Path
    node: Node
    process: subprocess.Popen[bytes]

    @property
    def w3(self) -> "Web3":
        """A connection to the executor's node."""
        return self.node.w3

    def force_timeout(self) -> AbstractContextManager[None]:
        """Pause mining, so that a wait ends as `timeout`. On exit, mine the pending transactions."""
        return mining.pause_mining(self.node)

    @contextmanager
    def force_revert(self, reason: str = "forced by a test") -> Iterator[None]:
        """Make the next transaction pass simulation, mine and revert. Wait for its outcome in the block."""
        exited = threading.Event()

        def revert_next_transaction() -> None:
            with pause:
                while not (pending := mining.fetch_pending_transactions(self.node)):
                    if exited.wait(0.01):
                        raise AssertionError("no transaction was sent inside force_revert()")
                mining.mine_with_revert(self.node, pending, reason)

        with ExitStack() as pause, ThreadPoolExecutor(1) as pool:
            pause.enter_context(mining.pause_mining(self.node))
            reverted = pool.submit(revert_next_transaction)
            try:
                yield
            finally:
                exited.set()
            reverted.result()

    @contextmanager
    def force_correction(self, reason: str = "forced by a test") -> Iterator[None]:
        """On exit, correct each settlement that succeeded in the block to `reverted`.

        A reorg replaces the blocks mined meanwhile, and their transactions revert when they mine again.
        The exit returns once the `corrected` events are in the feed.
        """
        start_number, snapshot = self._fetch_head_number(), self.node.rpc_call("evm_snapshot")
        yield
        with mining.pause_mining(self.node):
            heights = range(start_number + 1, self._fetch_head_number() + 1)
            blocks = (self.node.rpc_call("eth_getBlockByNumber", hex(height), False) for height in heights)
            mined = [tx_hash for block in blocks for tx_hash in block["transactions"]]
            hashes = {tx_hash for tx_hash in mined if self._has_success(tx_hash)}
            if not hashes:
                raise AssertionError("no settlement succeeded inside force_correction()")
            with self._suspend_process():  # A rebroadcast could succeed in one of these blocks.
                self.node.rpc_call("evm_revert", snapshot)
                for _ in range(len(heights) + 1):
                    self.node.rpc_call("evm_mine")
            _wait_until(
                lambda: hashes <= {item["hash"] for item in mining.fetch_pending_transactions(self.node)},
                "the executor did not send its transactions again",
            )
            mining.mine_with_revert(self.node, mining.fetch_pending_transactions(self.node), reason)
        _wait_until(
            lambda: all(
                item["state"] != "pending" for tx_hash in hashes for item in self._fetch_settlements(tx_hash)
            ),
            "the executor did not report a correction",
        )

    @contextmanager
    def _suspend_process(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _fetch_head_number(self) -> int:
        return int(self.node.rpc_call("eth_blockNumber"), 16)

    def _has_success(self, tx_hash: str) -> bool:
        return any(settlement["state"] == "success" for settlement in self._fetch_settlements(tx_hash))

    def _confirm_epochs(self) -> None:
        """Mine the opening no-ops, so that the next transaction is the test's own."""
        deadline = time.monotonic() + EPOCH_TIMEOUT_S
        while self._fetch_json("/v1/status")["history_unread"] and time.monotonic() < deadline:
            self.node.rpc_call("evm_mine")
            time.sleep(0.1)

    def _fetch_settlements(self, tx_hash: str) -> list[dict[str, Any]]:
        return list(self._fetch_json(f"/v1/settlements?tx_hash={tx_hash}&limit=1000")["settlements"])

    def _fetch_json(self, path: str) -> Any:
        request = Request(self.url + path, headers={"Authorization": f"Bearer {self.operator_token}"})
        with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_S) as reply:
            return json.load(reply)


@contextmanager
def run_executor(directory: Path, settings: Mapping[str, object]) -> Iterator[RunningExecutor]:
    """Run an executor. `settings` has environment names, and None unsets one. `CHAIN_ID` is optional."""
    node, token = Node(str(settings["RPC_URL"])), secrets.token_urlsafe()
    overrides = {name: value for name, value in settings.items() if value is not None}
    # The executor runs in `directory`, and the caller's relative paths are relative to this process.
    for name in overrides.keys() & _FILE_SETTINGS:
        overrides[name] = ",".join(
            str(Path(file.strip()).resolve()) for file in str(overrides[name]).split(",")
        )
    operators = ",".join(map(str, filter(None, (overrides.get("OPERATOR_TOKENS"), f"test:{token}"))))
    defaults = {"RECEIPT_TIMEOUT_MS": 3000, "CHAIN_ID": int(node.rpc_call("eth_chainId"), 16)}
    with run_service(
        "executor", directory, {**defaults, **overrides, "OPERATOR_TOKENS": operators}
    ) as executor:
        executor.wait_until_serving()
        running = RunningExecutor(
            url=executor.url,
            operator_token=token,
            log_file=executor.log_file,
            node=node,
            process=executor.process,
        )
        running._confirm_epochs()
        yield running


def _wait_until(condition: Callable[[], bool], message: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"{message} in {TIMEOUT_S} s")
        time.sleep(0.02)
