"""Reads a key's nonce and balance."""

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.rpc import Nodes, RpcCall, RpcReply

MAX_NONCE = 10**9
"""No key has sent this many transactions. Private relays return more, to make wallets stop polling."""


def build_nonce_rpc_call(address: str, block: int | str) -> RpcCall:
    return "eth_getTransactionCount", (address, hex(block) if isinstance(block, int) else block)


def build_balance_rpc_call(address: str) -> RpcCall:
    return "eth_getBalance", (address, "latest")


def parse_nonce(reply: RpcReply) -> int:
    if (count := replies.parse_quantity(reply)) >= MAX_NONCE:
        raise Unavailable(f"a node returned nonce {count}, which is not below MAX_NONCE {MAX_NONCE}")
    return count


async def fetch_nonce(nodes: Nodes, address: str, block: int | str) -> int:
    [reply] = await nodes.rpc_batch([build_nonce_rpc_call(address, block)])
    return parse_nonce(reply)
