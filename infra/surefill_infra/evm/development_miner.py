"""Workarounds for the mining behaviour of Anvil and Hardhat. Runs only against a development node."""

import asyncio
import math
import time

from surefill_infra.evm import replies
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.rpc import Nodes

STALL_TIMEOUT_S = 1.5
AUTOMINE_CHECK_INTERVAL_S = 30


class DevelopmentMiner:
    def __init__(self, nodes: Nodes, follower: Follower) -> None:
        self._nodes, self._follower = nodes, follower
        self._automine_checked_at = -math.inf

    async def step(self) -> None:
        follower = self._follower
        view, had_watchers = follower.view, bool(follower.watchers)
        await asyncio.sleep(STALL_TIMEOUT_S)
        if had_watchers and follower.watchers and view and view == follower.view:
            await self._mine_stalled_pool()
        is_due = time.monotonic() - self._automine_checked_at > AUTOMINE_CHECK_INTERVAL_S
        # With automine, blocks can be periodic only because the transactions are.
        if follower.polling.schedule.interval_s and follower.watchers and is_due:
            self._automine_checked_at = time.monotonic()
            follower.polling.blocks_on_demand = await self._is_automining()

    async def _mine_stalled_pool(self) -> None:
        """After a burst, Anvil in automine mode can leave transactions pending until the next broadcast."""
        if await self._nodes.try_rpc_call("anvil_getAutomine") is True:
            status = await self._nodes.rpc_call("txpool_status")
            with replies.guard_parsing("pool status"):
                pending_count = replies.parse_integer(status["pending"])
            if pending_count:
                await self._nodes.rpc_call("evm_mine")

    async def _is_automining(self) -> bool:
        """Query the node. If it has neither method, infer automine from the absence of empty blocks."""
        for method in ("anvil_getAutomine", "hardhat_getAutomine"):
            if isinstance(reply := await self._nodes.try_rpc_call(method), bool):
                return reply
        return all(
            block.transactions for block in self._follower.get_cached_blocks().values() if block.number
        )
