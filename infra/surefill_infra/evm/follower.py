"""Tracks the head by hash on behalf of all consumers, and detects forks."""

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.block_cache import BlockCache
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.evm.finality import fetch_tagged_block
from surefill_infra.evm.heads import LATEST, HeadReader
from surefill_infra.evm.polling import PollScheduler
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.reads import fetch_block
from surefill_infra.evm.rpc import Nodes, RpcCall
from surefill_infra.tasks import RequestCoalescer, Wakeup

STALE_AFTER_S = 15
FULL_READ_INTERVAL_S = 1
MAX_LINKED_BLOCKS = 32


@dataclass(frozen=True, slots=True)
class ChainHead:
    head: Block
    confirmed_number: int
    """The number of the newest confirmed block."""


class ForeignChainError(Unavailable):
    """The chain lacks a block that the journal has seen finalized."""


class Follower(BlockCache):
    def __init__(self, nodes: Nodes, profile: Profile, anchor: tuple[int, str], alerts: Alerts) -> None:
        super().__init__(nodes)
        self._depth, self._alerts = profile.confirmations, alerts
        self.anchor = anchor
        """The number and hash of the newest block known to be finalized."""
        self.view: ChainHead | None = None
        """None while the head cannot be read."""
        self.on_head: list[Callable[[], None]] = []
        self.watchers: set[str] = set()
        """The keys that have pending transactions."""
        self._heads, self.polling = HeadReader(nodes), PollScheduler(local=profile.local)
        self.polling.blocks_on_demand = profile.local or profile.stack == "arbitrum"
        self._tip: Block | None = None
        self._tagged: Block | None = None
        self._coalesced_refresh = RequestCoalescer(self._refresh_for_batch)
        self._wakeup = Wakeup()
        self._read_at = self._advanced_at = time.monotonic()
        self._blocks_per_s = 0.0
        nodes.on_head = self._on_announcement

    async def refresh_view(self) -> ChainHead:
        """Return a view that was fetched after this call began."""
        return await self._coalesced_refresh(None)

    def is_current(self) -> bool:
        """Return whether, by the chain's block schedule, no block is due since `view` was fetched.

        A block can arrive early, so no terminal state may depend on this.
        """
        return self.view is not None and self.polling.is_current(subscribed=self._nodes.has_head_subscription)

    def expect_block(self) -> None:
        """Poll sooner, since a transaction was broadcast."""
        self.polling.record_send()
        self._wakeup.set()

    async def step(self) -> None:
        polling, watching = self.polling, bool(self.watchers)
        if watching:
            polling.record_watch()
        await self._nodes.set_head_subscription(polling.needs_subscription)
        read_at = polling.get_next_read_time(watching=watching, subscribed=self._nodes.has_head_subscription)
        if self.view and (delay_s := read_at - time.monotonic()) > 0:
            await self._wakeup.wait(min(delay_s, 1))
        elif not await self._is_height_unchanged():
            await self.refresh_view()

    async def find_orphaned_hashes(self, blocks: Iterable[Block | None], view: ChainHead) -> set[str]:
        """Return the hashes of `blocks` that are confirmed by number, but are not ancestors of later blocks.

        Behind a load balancer, the head can come from one fork, and a block with its receipts from another.
        """
        span = min(self._depth - 1, MAX_LINKED_BLOCKS) if isinstance(self._depth, int) else MAX_LINKED_BLOCKS
        confirmed = {block for block in blocks if block and block.number <= view.confirmed_number}
        descendant_numbers = {
            b: range(b.number + 1, min(b.number + span, view.head.number) + 1) for b in confirmed
        }
        found = await self.fetch_blocks(n for numbers in descendant_numbers.values() for n in numbers)
        unlinked = [
            b
            for b in confirmed
            if not await self._has_descendants(b, descendant_numbers[b], found, view.head.number)
        ]
        await self.fetch_blocks(
            (n for block in unlinked for n in (block.number, *descendant_numbers[block])), fresh=True
        )
        return {block.hash for block in unlinked}

    async def _has_descendants(
        self, block: Block, descendant_numbers: range, found: dict[int, Block | None], head_number: int
    ) -> bool:
        """Verify parent hashes up to the last of `descendant_numbers`, or beyond if that one has no block."""
        for number in range(
            descendant_numbers.start, min(descendant_numbers.stop + MAX_LINKED_BLOCKS, head_number + 1)
        ):
            if block.number >= descendant_numbers.stop - 1:
                break
            if child := (found if number in descendant_numbers else await self.fetch_blocks([number])).get(
                number
            ):
                if child.parent_hash != block.hash:
                    return False
                block = child
        return block.number >= descendant_numbers.stop - 1

    def _on_announcement(self, block_hash: str | None) -> None:
        self.polling.record_announcement(block_hash)
        self._wakeup.set()

    async def _is_height_unchanged(self) -> bool:
        """Compare only the block number between full reads, since a block with its transaction hashes is
        large.
        """
        view = self.view
        if not view or self.polling.expects_block or time.monotonic() - self._read_at > FULL_READ_INTERVAL_S:
            return False
        read_start = self.polling.begin_read()
        with contextlib.suppress(Unavailable):
            if replies.parse_quantity(await self._nodes.rpc_call("eth_blockNumber")) == view.head.number:
                if self.view is view:
                    self.polling.end_read(view.head, read_start, watching=bool(self.watchers))
                return True
        return False

    async def _refresh_for_batch(self, callers: list[None]) -> list[ChainHead | Exception]:
        read_start = self.polling.begin_read()
        try:
            view = await self._fetch_view()
        except Unavailable:
            self.view = None
            raise
        self.polling.end_read(view.head, read_start, watching=bool(self.watchers))
        previous, self.view, self._read_at = self.view, view, time.monotonic()
        if view != previous:
            for listener in self.on_head:
                listener()
        return [view] * len(callers)

    async def _fetch_view(self) -> ChainHead:
        confirmed = None
        if not isinstance(self._depth, int):
            confirmed = self._tagged = await fetch_tagged_block(self._nodes, self._depth, self._tagged)
            if confirmed is None:
                raise Unavailable(f"no node names a {self._depth} block; set CONFIRMATIONS to a number")
        head, refetched_tip = await self._fetch_head()
        tip, now = self._tip, time.monotonic()
        if refetched_tip:
            self._blocks_per_s = 0  # Unless the head has moved, the chain is idle.
        if tip and head.number > tip.number:
            self._blocks_per_s = (head.number - tip.number) / max(1, head.timestamp - tip.timestamp)
            self._advanced_at = now
        elif tip and (head.number < tip.number or now - self._advanced_at > STALE_AFTER_S):
            self._advanced_at = now
            self._nodes.rotate_endpoint()
        if not (tip and await self._is_same_chain(head, tip, refetched_tip)):
            await self._check_anchor()
            self.invalidate_blocks()
            self.polling.schedule.reset_head()
            self._tip = head
        elif head.number > tip.number:
            self._tip = head
        self._cache_block(head)
        if confirmed is None:
            return ChainHead(head, head.number - int(self._depth) + 1)
        # Only its number is returned, which would not identify the block if the head were on another fork.
        fork_count = self.fork_count
        self._cache_block(confirmed)
        if confirmed.number > head.number or fork_count != self.fork_count:
            raise Unavailable(
                f"{self._depth} block {confirmed.number} is not an ancestor of head {head.number}"
            )
        return ChainHead(head, confirmed.number)

    async def _fetch_head(self) -> tuple[Block, Block | None]:
        """Fetch the head. If blocks were probably skipped, refetch the previous tip in the same batch."""
        calls: list[RpcCall] = [(LATEST[0], LATEST[1:])]
        if self._tip and (time.monotonic() - self._advanced_at) * self._blocks_per_s > 1.5:
            calls.append(("eth_getBlockByNumber", (hex(self._tip.number), False)))
        latest, *earlier = await self._nodes.rpc_batch(calls)
        head = await self._heads.verify_head(latest)
        with contextlib.suppress(Unavailable):
            if earlier and head == replies.parse_block(latest):
                return head, replies.parse_block(earlier[0])
        return head, None

    async def _is_same_chain(self, head: Block, tip: Block, refetched_tip: Block | None) -> bool:
        if head.number <= tip.number:
            known = tip if head.number == tip.number else self._canonical.get(head.number)
            return known is not None and known.hash == head.hash and head.number >= self.anchor[0]
        if head.number == tip.number + 1 or head.parent_hash == tip.hash:
            return head.parent_hash == tip.hash
        refetched = refetched_tip or await fetch_block(self._nodes, tip.number)
        return refetched is not None and refetched.hash == tip.hash

    async def _check_anchor(self) -> None:
        number, block_hash = self.anchor

        async def has_anchor() -> bool:
            if (block := await fetch_block(self._nodes, number)) and block.hash == block_hash:
                return True
            self._nodes.rotate_endpoint()
            return False

        # At startup a mismatch stops the service, which a single reply must not cause.
        if any(await fetch_twice(has_anchor, unless=bool)):
            self._alerts.clear_alert("foreign_chain", "store")
            return
        cause = f"the chain lacks block {number} ({block_hash}), which the store has seen finalized"
        self._alerts.raise_alert("foreign_chain", "store", cause)
        raise ForeignChainError(cause)
