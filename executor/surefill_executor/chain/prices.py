"""Estimates market fees, and learns the minimum tip that a chain accepts."""

import contextlib
import math
import statistics
import time
from collections.abc import Awaitable, Callable

from surefill_executor.domain import fees
from surefill_executor.domain.fees import GWEI
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.transaction import Fees
from surefill_infra.tasks import spawn_task

TIP_REFRESH_INTERVAL_S = 30
TIP_TTL_S = 300
"""A tip up to this old is used while a new one is fetched, so that no fill waits for it."""
MIN_TIP_TTL_S = 300


class FeeEstimator:
    def __init__(self, nodes: Nodes, profile: Profile) -> None:
        self._nodes, self.ceiling_wei = nodes, int(profile.ceiling_gwei * GWEI)
        self._configured_min_tip_wei = int(profile.min_tip_gwei * GWEI)
        self._tip_wei, self._fetched_at, self._requested_at = 0, -math.inf, -math.inf
        self._min_tip_wei, self._min_tip_expires_at = 0, -math.inf

    async def estimate_fees(self, head: Block) -> Fees:
        now = time.monotonic()
        if head.base_fee_wei is None:
            self._tip_wei = await self._fetch_verified_tip_wei(lambda: self._fetch_suggested_tip_wei(head))
        elif now - self._fetched_at > TIP_TTL_S:
            await self._refresh_tip(head)
        elif now - self._requested_at > TIP_REFRESH_INTERVAL_S:
            self._requested_at = now
            spawn_task(self._refresh_tip(head))
        tip_wei = max(self._tip_wei, self._configured_min_tip_wei, self._learned_min_tip_wei)
        return fees.compute_market_fees(head.base_fee_wei, tip_wei, self.ceiling_wei)

    async def raise_min_tip(self, failed_tip_wei: int, reported_wei: int, head: Block) -> None:
        """Record that `failed_tip_wei` was too low.

        `reported_wei` is the minimum from a node's error, or 0.
        """
        min_tip_wei = reported_wei
        if reported_wei <= failed_tip_wei:
            min_tip_wei = fees.estimate_min_tip_wei(failed_tip_wei, head.base_fee_wei, self.ceiling_wei)
            with contextlib.suppress(Unavailable):
                suggested_wei = await self._fetch_verified_tip_wei(
                    lambda: self._fetch_suggested_tip_wei(head)
                )
                min_tip_wei = suggested_wei if suggested_wei > failed_tip_wei else min_tip_wei
        if self._learned_min_tip_wei < min_tip_wei <= self.ceiling_wei:
            self._min_tip_wei, self._min_tip_expires_at = min_tip_wei, time.monotonic() + MIN_TIP_TTL_S

    @property
    def _learned_min_tip_wei(self) -> int:
        return self._min_tip_wei if time.monotonic() < self._min_tip_expires_at else 0

    async def _refresh_tip(self, head: Block) -> None:
        self._requested_at = time.monotonic()
        self._tip_wei = await self._fetch_verified_tip_wei(lambda: self._fetch_median_tip_wei(head))
        self._fetched_at = time.monotonic()

    async def _fetch_verified_tip_wei(self, fetch: Callable[[], Awaitable[int]]) -> int:
        """Call `fetch`. A tip is paid in full, so if it more than doubled, fetch again and use the lower."""
        return min(await fetch_twice(fetch, unless=self._is_plausible))

    def _is_plausible(self, tip_wei: int) -> bool:
        return tip_wei <= 2 * max(self._tip_wei, self._configured_min_tip_wei)

    async def _fetch_median_tip_wei(self, head: Block) -> int:
        """Return the median tip of the last five blocks."""
        try:
            history = await self._nodes.rpc_call("eth_feeHistory", hex(5), "latest", [50])
            return statistics.median_high(replies.parse_rewards(history))
        except Unavailable:
            return await self._fetch_suggested_tip_wei(head)

    async def _fetch_suggested_tip_wei(self, head: Block) -> int:
        if head.base_fee_wei is not None:
            with contextlib.suppress(Unavailable):
                return replies.parse_quantity(await self._nodes.rpc_call("eth_maxPriorityFeePerGas"))
        return max(
            0, replies.parse_quantity(await self._nodes.rpc_call("eth_gasPrice")) - (head.base_fee_wei or 0)
        )
