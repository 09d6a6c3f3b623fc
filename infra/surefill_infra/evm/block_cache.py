"""A cache of canonical blocks by number, invalidated when the chain forks."""

import contextlib
from collections.abc import Iterable

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.rpc import Nodes

MAX_CACHED_BLOCKS = 128
MAX_CACHED_LINKS = 8192


class BlockCache:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self.fork_count = 0
        """Incremented whenever a cached block may no longer be canonical."""
        self.links: dict[int, tuple[str, str]] = {}
        """Hash and parent hash by block number, retained long enough for the block to be finalized."""
        self._canonical: dict[int, Block] = {}

    def get_cached_blocks(self) -> dict[int, Block]:
        return dict(self._canonical)

    def invalidate_blocks(self) -> None:
        """Clear the cache, since one of its blocks is not canonical."""
        self._canonical.clear()
        self.links.clear()
        self.fork_count += 1

    async def fetch_blocks(self, numbers: Iterable[int], *, fresh: bool = False) -> dict[int, Block | None]:
        """Return canonical blocks by number: None if the node has none, and no entry if the read failed.

        `fresh` bypasses the cache.
        """
        numbers, fork_count = set(numbers), self.fork_count
        blocks: dict[int, Block | None] = {n: self._canonical[n] for n in numbers & self._canonical.keys()}
        missing = sorted(numbers if fresh else numbers - blocks.keys())
        if fresh:
            blocks.clear()
        calls = [("eth_getBlockByNumber", (hex(number), False)) for number in missing]
        for number, reply in zip(missing, await self._nodes.rpc_batch(calls) if calls else (), strict=True):
            with contextlib.suppress(Unavailable):
                block = replies.parse_optional_block(reply)
                if block and block.number != number:
                    continue
                blocks[number] = block
                if block and fork_count == self.fork_count:
                    self._cache_block(block)
        return blocks

    def _cache_block(self, block: Block) -> None:
        link = block.hash, block.parent_hash
        if self.links.get(block.number, link) != link:
            self.invalidate_blocks()
        self._canonical.setdefault(block.number, block)
        self.links[block.number] = link
        if len(self.links) > MAX_CACHED_LINKS:
            oldest = next(iter(self.links))
            del self.links[oldest]
            self._canonical.pop(oldest, None)
        if len(self._canonical) > MAX_CACHED_BLOCKS:
            del self._canonical[min(self._canonical)]
