"""Fetches the latest block, and accepts an implausible one only if a second read matches."""

import time

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.reads import is_canonical_block
from surefill_infra.evm.rpc import Nodes, RpcReply

LATEST = "eth_getBlockByNumber", "latest", False
TIMESTAMP_TOLERANCE_S = 15
MAX_BLOCKS_PER_S = 8
"""On a faster chain, each head costs a second read."""


def is_plausible(head: Block, previous: Block, elapsed_s: float) -> bool:
    """Return whether `head` can follow `previous`, which was first seen `elapsed_s` ago."""
    block_delta, time_delta_s = head.number - previous.number, head.timestamp - previous.timestamp
    if block_delta <= 0 or head.hash == previous.hash:
        return head == previous
    return (
        (head.parent_hash == previous.hash) == (block_delta == 1)
        and 0 <= time_delta_s <= elapsed_s + TIMESTAMP_TOLERANCE_S
        and block_delta <= MAX_BLOCKS_PER_S * (time_delta_s + 1)
        and _is_within_factor_of_two(head.gas_limit, previous.gas_limit)
        and _is_within_factor_of_two(head.base_fee_wei, previous.base_fee_wei)
    )


def _is_within_factor_of_two(new: int | None, old: int | None) -> bool:
    return new is old if new is None or old is None else new <= 2 * old + 1 and old <= 2 * new + 1


class HeadReader:
    """Validates each head against the previous one, so one instance should be reused."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._verified_head: Block | None = None
        self._verified_at = 0.0

    async def fetch_head(self) -> Block:
        """Fetch the head. After a reorg, node lag or a devnet's time jump, this costs one more RPC call."""
        return await self.verify_head(await self._nodes.rpc_call(*LATEST))

    async def verify_head(self, reply: RpcReply) -> Block:
        """Return the block in `reply`, a result of `LATEST`. If it is invalid, retry once on another node."""
        head = replies.parse_block(reply)
        if not await self._accept_if_valid(head):
            self._nodes.rotate_endpoint()
            if not await self._accept_if_valid(
                head := replies.parse_block(await self._nodes.rpc_call(*LATEST))
            ):
                raise Unavailable(f"head {head.hash} differs from block {head.number} fetched by number")
        return head

    async def _accept_if_valid(self, head: Block) -> bool:
        previous, now = self._verified_head, time.monotonic()
        is_expected = previous is not None and is_plausible(head, previous, now - self._verified_at)
        if not is_expected and not await is_canonical_block(self._nodes, head):
            return False
        if head != previous:
            self._verified_head, self._verified_at = head, now
        return True
