"""A minimal consensus client for geth: it triggers blocks, and sets the safe and finalized ones."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from surefill.node import NodeError
from surefill_infra.evm.values import to_hex

SAFE_DEPTH, FINALIZED_DEPTH = 32, 64
"""As on Anvil, and about as on Ethereum."""

_POLL_INTERVAL_S = 0.05
_MAX_LEAD_S = 30
"""How far timestamps may run ahead of the clock, since each must exceed its parent's by a second."""
_TIMEOUT_S = 120


class BlockProducer:
    """Mines a block every `block_time` seconds or, if that is None, whenever the pool has a transaction."""

    def __init__(self, ipc_path: Path, block_time: float | None) -> None:
        self._ipc_path, self._block_time = ipc_path, block_time
        self._lock = threading.RLock()
        self._pause_count = self._max_height = 0

    @contextmanager
    def run(self) -> Iterator[None]:
        from web3 import IPCProvider  # Slow to import.

        # Over IPC the Engine API needs no token, and is closed to other users.
        self._provider = IPCProvider(self._ipc_path, timeout=_TIMEOUT_S)
        self.mine([])
        self._wait_for_index()
        stopped = threading.Event()
        thread = threading.Thread(target=self._produce_blocks, args=[stopped], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    @contextmanager
    def pause_mining(self) -> Iterator[None]:
        """Stop producing blocks, except by `mine`. On exit, mine one."""
        with self._lock:
            self._pause_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._pause_count -= 1
        self.mine()

    def mine(self, transactions: Sequence[str] | None = None) -> None:
        """Mine one block of the raw `transactions`, or else of those that geth selects from its pool."""
        with self._lock:
            attributes = {
                "timestamp": hex(max(int(self._fetch_block()["timestamp"], 16) + 1, int(time.time()))),
                "prevRandao": to_hex(secrets.token_bytes(32)),
                "suggestedFeeRecipient": to_hex(b"\xfe" * 20),
                "withdrawals": [],
                "parentBeaconBlockRoot": to_hex(bytes(32)),
            }
            self._rpc_call("testing_commitBlockV1", attributes, transactions, None)
            self._set_head(self._fetch_block())

    def reorg(self, depth: int) -> None:
        """Replace the last `depth` blocks with empty ones. geth returns their transactions to its pool."""
        with self._lock:
            self._set_head(self._fetch_block(int(self._fetch_block()["number"], 16) - depth))
            for _ in range(depth):
                self.mine([])

    def _produce_blocks(self, stopped: threading.Event) -> None:
        interval_s = self._block_time or _POLL_INTERVAL_S
        while not stopped.wait(interval_s):
            interval_s = self._block_time or _POLL_INTERVAL_S
            with suppress(NodeError), self._lock:  # The owner of the process reports its exit.
                if self._pause_count or not (
                    self._block_time or int(self._rpc_call("txpool_status")["pending"], 16)
                ):
                    continue
                self.mine()
                head = self._fetch_block()
                if not head["transactions"] or int(head["timestamp"], 16) > time.time() + _MAX_LEAD_S:
                    interval_s = max(interval_s, 1)

    def _set_head(self, head: dict[str, Any]) -> None:
        height = int(head["number"], 16)
        safe, finalized = (
            self._fetch_block(max(height - depth, 0)) for depth in (SAFE_DEPTH, FINALIZED_DEPTH)
        )
        state = {"headBlockHash": head["hash"], "safeBlockHash": safe["hash"]}
        # After a reorg the head is lower for a moment, and the finalized block must not move back.
        if height >= self._max_height:
            self._max_height, self._finalized_hash = height, finalized["hash"]
        self._rpc_call(
            "engine_forkchoiceUpdatedV3", state | {"finalizedBlockHash": self._finalized_hash}, None
        )

    def _wait_for_index(self) -> None:
        """Wait for geth to index its first block. Until then, looking up an unknown hash is an error."""
        deadline = time.monotonic() + _TIMEOUT_S
        while self._rpc_call("eth_syncing"):
            if time.monotonic() > deadline:
                raise NodeError(f"geth did not finish indexing in {_TIMEOUT_S} s")
            time.sleep(_POLL_INTERVAL_S)

    def _fetch_block(self, height: int | None = None) -> dict[str, Any]:
        return dict(
            self._rpc_call("eth_getBlockByNumber", "latest" if height is None else hex(height), False)
        )

    def _rpc_call(self, method: str, *params: object) -> Any:
        try:
            reply: Any = self._provider.make_request(method, params)
        except OSError as error:
            raise NodeError(f"geth did not respond ({type(error).__name__})") from None
        if "error" in reply:
            raise NodeError(f"{method} failed: {reply['error']['message']}")
        return reply["result"]
