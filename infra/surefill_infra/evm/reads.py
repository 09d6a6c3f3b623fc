"""Single reads of the chain. Each raises `Unavailable` if no node replies."""

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block, TransactionReceipt
from surefill_infra.evm.rpc import Nodes

MAX_SKIPPED_HEIGHTS = 64


async def fetch_block(nodes: Nodes, number: int) -> Block | None:
    """Return block `number`, or None if the node has no block at that height."""
    [reply] = await nodes.rpc_batch([("eth_getBlockByNumber", (hex(number), False))])
    block = replies.parse_optional_block(reply)
    if block and block.number != number:
        raise Unavailable(f"a node returned block {block.number}, expected {number}")
    return block


async def is_canonical_block(nodes: Nodes, block: Block) -> bool:
    """Return whether a second read, by number, returns the same block."""
    return block == await fetch_block(nodes, block.number)


async def fetch_block_at_or_below(nodes: Nodes, number: int) -> Block:
    """Return the highest block at or below `number`, since some chains skip heights."""
    for height in range(number, max(-1, number - MAX_SKIPPED_HEIGHTS), -1):
        if block := await fetch_block(nodes, height):
            return block
    raise Unavailable(f"no node has block {number}")


async def fetch_canonical_receipt(nodes: Nodes, tx_hash: str) -> TransactionReceipt | None:
    """Return the receipt, or None if there is none or the canonical block lacks the transaction."""
    if (reply := await nodes.rpc_call("eth_getTransactionReceipt", tx_hash)) is None:
        return None
    with replies.guard_parsing("receipt"):
        if reply["blockNumber"] is None:
            return None
    receipt = replies.parse_receipt(reply)
    if receipt.tx_hash != tx_hash.lower():
        raise Unavailable(f"a node returned the receipt of {receipt.tx_hash}, expected {tx_hash}")
    return receipt if receipt.is_in_block(await fetch_block(nodes, receipt.block_number)) else None
