"""Determines which blocks are finalized. No result depends on a single reply from a node."""

import itertools
from collections.abc import Collection

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.block_cache import BlockCache
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.development import is_development_node
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.evm.profile import Depth
from surefill_infra.evm.reads import fetch_block_at_or_below, is_canonical_block
from surefill_infra.evm.rpc import Nodes, RpcError

ASSUMED_FINAL_DEPTH = 1024
ASSUMED_FINAL_AGE_S = 1800
"""Without a `finalized` tag, a block is considered final once it has both this depth and this age."""
DEVELOPMENT_FINAL_DEPTH = 64
"""Anvil's depth. Hardhat reports its latest block as finalized, although `evm_revert` can remove it."""
MAX_BLOCKS_READ_TO_LINK = 128


async def fetch_tagged_block(nodes: Nodes, tag: str, known: Block | None = None) -> Block | None:
    """Return the `safe` or `finalized` block, or None if the node does not support `tag`.

    Unless the block equals `known`, the tag is read twice and the lower block is verified by number.
    """
    first, second = await fetch_twice(
        lambda: _fetch_tag_once(nodes, tag), unless=lambda block: block and block == known
    )
    if first == second and first in (None, known):
        return first
    if first and second and (first == second or first.number != second.number):
        lower = min(first, second, key=lambda block: block.number)
        if await is_canonical_block(nodes, lower):
            return lower
    nodes.rotate_endpoint()
    raise Unavailable(
        f"replies for the {tag} block disagree: {first and first.hash}, {second and second.hash}"
    )


async def _fetch_tag_once(nodes: Nodes, tag: str) -> Block | None:
    [reply] = await nodes.rpc_batch([("eth_getBlockByNumber", (tag, False))])
    if isinstance(reply, RpcError) and (reply.bad_parameter or (tag in str(reply) and not reply.limit)):
        return None
    return replies.parse_optional_block(reply)


async def fetch_finalized_block(nodes: Nodes, head: Block, known: Block | None = None) -> Block:
    """Return the finalized block. `known`, an earlier result, saves two RPC calls while it is current."""
    if block := await fetch_tagged_block(nodes, "finalized", known):
        if block.number >= head.number > 0 and await is_development_node(nodes):
            return await fetch_block_at_or_below(nodes, max(0, head.number - DEVELOPMENT_FINAL_DEPTH))
        return block
    depth = ASSUMED_FINAL_DEPTH
    while True:
        block = await fetch_block_at_or_below(nodes, max(0, head.number - depth))
        if not block.number or head.timestamp - block.timestamp >= ASSUMED_FINAL_AGE_S:
            break
        depth *= 2
    if block != known and not await is_canonical_block(nodes, block):
        raise Unavailable(f"replies for block {block.number} disagree: expected hash {block.hash}")
    return block


async def fetch_confirmed_number(nodes: Nodes, head: Block, depth: Depth) -> int:
    """Return the number of the newest block that is confirmed at `depth`."""
    if isinstance(depth, int):
        return head.number - depth + 1
    if (block := await fetch_tagged_block(nodes, depth)) is None:
        raise Unavailable(f"no node names a {depth} block; set CONFIRMATIONS to a number")
    return block.number


async def fetch_final_hashes(
    nodes: Nodes, cache: BlockCache, finalized: Block, numbers: Collection[int]
) -> set[str]:
    """Return hashes of final blocks, including those of the blocks at `numbers` that a node returns.

    A node may be on an orphaned fork, so each block must be an ancestor of `finalized` by parent hashes,
    which also validates old cache entries. A block too old to link is fetched again instead.
    """
    lowest_number = min(numbers, default=finalized.number)
    uncached = (n for n in reversed(range(lowest_number, finalized.number)) if n not in cache.links)
    missing = list(itertools.islice(uncached, MAX_BLOCKS_READ_TO_LINK))
    if len(missing) == MAX_BLOCKS_READ_TO_LINK:
        lowest_number = missing[-1]
    fetched = await cache.fetch_blocks([*missing, *(n for n in numbers if n < lowest_number)], fresh=True)
    hashes = {finalized.hash, *(block.hash for n, block in fetched.items() if block and n < lowest_number)}
    expected = finalized.parent_hash
    for number in reversed(range(lowest_number, finalized.number)):
        if number in fetched and fetched[number] is None and number not in numbers:
            continue  # If the height has a block after all, the next link fails.
        block_hash, parent_hash = cache.links.get(number, ("", ""))
        if block_hash != expected:
            cache.invalidate_blocks()
            nodes.rotate_endpoint()
            raise Unavailable(
                f"block {number} does not link to the finalized block:"
                f" hash {block_hash or 'unknown'}, expected {expected}"
            )
        hashes.add(block_hash)
        expected = parent_hash
    return hashes
