"""Finds the blocks in which a key used a range of nonces, scanning backwards from the head."""

import contextlib
from functools import partial

from surefill_executor.chain import accounts
from surefill_executor.chain.nonce_users import BLOCKS_PER_REQUEST, fetch_nonce_uses
from surefill_infra.errors import Unavailable
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.evm.rpc import Nodes


class HistorySearch:
    """Keeps its cursor between pages, so an outage or a rate limit loses no progress."""

    def __init__(
        self,
        nodes: Nodes,
        chain_id: int,
        sender: str,
        target_nonces: range,
        head_number: int,
        *,
        may_jump: bool,
    ) -> None:
        self._nodes = nodes
        self._chain_id = chain_id
        self._sender = sender
        self._may_skip_blocks = may_jump
        self._page_size = BLOCKS_PER_REQUEST
        self.target_nonces = target_nonces
        self.block_by_nonce: dict[int, int] = {}
        """The block that used each nonce."""
        self.block_number = head_number
        """The next block to read."""
        self.scanned_block_count = 0

    def is_finished(self, first_block: int) -> bool:
        return len(self.block_by_nonce) == len(self.target_nonces) or self.block_number < max(1, first_block)

    async def scan_page(self, first_block: int) -> None:
        """Scan one page of blocks, none of them before `first_block`."""
        floor = max(1, first_block) - 1
        if self._may_skip_blocks and self.scanned_block_count:
            await self._skip_idle_blocks(floor)
        if not (numbers := range(self.block_number, max(floor, self.block_number - self._page_size), -1)):
            return
        try:
            uses = await fetch_nonce_uses(self._nodes, numbers, {self._sender}, self._chain_id)
        except Unavailable:
            self._page_size = max(1, self._page_size // 2)
            raise
        for use in uses:
            # A block also holds authorisations that were skipped, so a transaction has precedence over one.
            if use.nonce in self.target_nonces and not (
                use.by_authorization and use.nonce in self.block_by_nonce
            ):
                self.block_by_nonce[use.nonce] = use.inclusion.block_number
        self._page_size = min(BLOCKS_PER_REQUEST, self._page_size + 1)
        self.block_number, self.scanned_block_count = numbers.stop, self.scanned_block_count + len(numbers)

    async def _skip_idle_blocks(self, floor: int) -> None:
        """Skip blocks in which the key's nonce did not change, as far back as the node keeps state."""
        lowest = min(self.block_by_nonce, default=self.target_nonces.stop)
        stride = BLOCKS_PER_REQUEST
        is_growing = True
        while stride >= BLOCKS_PER_REQUEST and self.block_number > floor:
            probe = max(floor, self.block_number - stride)
            self._may_skip_blocks = stride > BLOCKS_PER_REQUEST
            with contextlib.suppress(Unavailable):
                # Fetched twice, since one wrong reply would hide every transaction in those blocks.
                if await fetch_twice(partial(self._probe_nonce, probe)) == (lowest, lowest):
                    self.block_number, stride = probe, stride * 2 if is_growing else stride // 2
                    continue
            stride, is_growing = stride // 2, False

    async def _probe_nonce(self, block_number: int) -> int:
        nonce = await accounts.fetch_nonce(self._nodes, self._sender, block_number)
        self._may_skip_blocks = True  # The node has state for this block.
        return nonce
