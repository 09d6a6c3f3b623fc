"""Deploy a Batcher."""

from collections.abc import Sequence
from typing import NamedTuple

from surefill.node import Node, NodeError
from surefill_contracts.compiled import load_artifact

Function = tuple[str, bytes]
"""A contract's address and a selector."""


class Deployment(NamedTuple):
    address: str
    tx_hash: str


def build_batcher_code(owner: str, senders: Sequence[str], functions: Sequence[Function]) -> bytes:
    return load_artifact("Batcher").encode_deployment(owner, senders, functions)


def deploy_batcher(
    rpc_url: str, key: str, functions: Sequence[Function], senders: Sequence[str], *, owner: str
) -> Deployment:
    """`key` pays. `owner` can change the senders and the functions later. Raises `NodeError`."""
    node = Node(rpc_url)
    for contract in dict(functions):
        if node.rpc_call("eth_getCode", contract, "latest") == "0x":
            raise NodeError(f"there is no contract at {contract} on this chain")
    receipt = node.wait_for_receipt(
        node.send_transaction(key, None, build_batcher_code(owner, senders, functions))
    )
    return Deployment(receipt["contractAddress"].lower(), receipt["transactionHash"])
