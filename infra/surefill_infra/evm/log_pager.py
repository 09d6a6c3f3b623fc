"""Reads the logs of a long range of blocks, in pages as large as the node allows."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Log
from surefill_infra.evm.rpc import Limit, Nodes, RpcError

FIRST_PAGE_BLOCKS = 1000
MAX_PAGE_BLOCKS = 10_000
FULL_PAGE_LOGS = 5000
RATE_LIMIT_DELAYS_S = (1, 2, 4, 8, 15, 30)


@dataclass(frozen=True, slots=True)
class LogPage:
    first: int
    last: int
    logs: list[Log]


class LogPager:
    """Caches the largest block range that the node accepts, so one instance should be reused."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._span, self._max_span = FIRST_PAGE_BLOCKS, MAX_PAGE_BLOCKS

    async def fetch_pages(self, query: Mapping[str, Any], first: int, last: int) -> AsyncIterator[LogPage]:
        """Yield the logs of blocks `first` to `last`, inclusive. `query` has `address` and `topics`.

        Providers limit the range, log count, size or duration, each with its own error message. Any error
        other than a rate limit therefore shrinks the page, and each success grows it.
        """
        delays_s = iter(RATE_LIMIT_DELAYS_S)
        while first <= last:
            page_end = min(first + self._span - 1, last)
            block_range = {"fromBlock": hex(first), "toBlock": hex(page_end)}
            try:
                logs = replies.parse_logs(await self._nodes.rpc_call("eth_getLogs", {**query, **block_range}))
            except Unavailable as error:
                is_rate_limited = isinstance(error, RpcError) and error.limit is Limit.RATE
                if is_rate_limited and (delay_s := next(delays_s, None)):
                    await asyncio.sleep(delay_s)
                elif is_rate_limited or page_end == first:
                    raise Unavailable(f"no node returned the logs of block {first} ({error})") from None
                else:
                    self._span = self._max_span = max(1, (page_end - first + 1) // 4)
                continue
            yield LogPage(first, page_end, logs)
            first, delays_s = page_end + 1, iter(RATE_LIMIT_DELAYS_S)
            self._max_span = min(self._max_span + self._max_span // 16 + 1, MAX_PAGE_BLOCKS)
            if len(logs) < FULL_PAGE_LOGS:
                self._span = min(2 * self._span, self._max_span)
