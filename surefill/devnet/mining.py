"""Pause mining, or force reverts, on Anvil or Hardhat. Anvil also supports Hardhat's method names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from surefill.node import Node, NodeError
from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector
from surefill_infra.evm import words
from surefill_infra.evm.values import from_hex, to_hex


@contextmanager
def pause_mining(node: Node) -> Iterator[None]:
    """Pause mining. On exit, restore the previous mining mode and mine one block."""
    automine = node.rpc_call("hardhat_getAutomine")
    interval = None if automine else _fetch_mining_interval(node)
    node.rpc_call("evm_setAutomine", False)
    node.rpc_call("evm_setIntervalMining", 0)
    try:
        yield
    finally:
        if automine:
            node.rpc_call("evm_setAutomine", True)
        elif interval:
            node.rpc_call("evm_setIntervalMining", interval)
        node.rpc_call("evm_mine")


def fetch_pending_transactions(node: Node) -> list[dict[str, Any]]:
    return list(node.rpc_call("eth_getBlockByNumber", "pending", True)["transactions"])


def mine_with_revert(node: Node, transactions: Iterable[dict[str, Any]], reason: str) -> None:
    """Mine the pool while each contract that `transactions` call reverts with `Error(reason)`."""
    data = compute_selector("Error(string)") + words.encode_uint(32) + words.encode_bytes(reason.encode())
    size = f"61{len(data):04x}"
    # codecopy(0, 14, size); revert(0, size)
    revert_code = to_hex(bytes.fromhex(f"{size}600e600039{size}6000fd") + data)
    contracts = {
        contract for transaction in transactions for contract in _find_called_contracts(node, transaction)
    }
    original_codes = {contract: node.rpc_call("eth_getCode", contract, "latest") for contract in contracts}
    try:
        for contract in contracts:
            node.rpc_call("hardhat_setCode", contract, revert_code)
        # The second block fixes the state of the first, where the executor replays the call for a reason.
        for _ in range(2):
            node.rpc_call("evm_mine")
    finally:
        for contract, code in original_codes.items():
            node.rpc_call("hardhat_setCode", contract, code)


def _find_called_contracts(node: Node, transaction: dict[str, Any]) -> set[str]:
    """Return the target of `transaction` or, for a batch, the targets of its items."""
    try:
        version, items = batcher.decode_settle(from_hex(transaction["input"]))
    except ValueError:
        return {transaction["to"].lower()} if transaction["to"] else set()
    if version is batcher.Version.FIRST:
        return {to_hex(node.call_uint(transaction["to"], batcher.encode_venue()).to_bytes(20))}
    return {item.to for item in items}


def _fetch_mining_interval(node: Node) -> int | None:
    """Return the interval in the unit of `evm_setIntervalMining`: seconds on Anvil, ms on Hardhat."""
    try:
        interval: int | None = node.rpc_call("anvil_getIntervalMining")
    except NodeError:
        # Hardhat has no such method, so the time between its last two blocks is used.
        head = int(node.rpc_call("eth_blockNumber"), 16)
        blocks = (node.rpc_call("eth_getBlockByNumber", hex(n), False) for n in (max(head - 1, 0), head))
        earlier, later = (int(block["timestamp"], 16) for block in blocks)
        return 1000 * min(max(later - earlier, 1), 12)
    return interval
