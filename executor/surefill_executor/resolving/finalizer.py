"""Tracks every outcome until its block is finalized, and reopens those that a reorg removes."""

import time

from surefill_executor.journal import outcomes
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_infra.alerts import Alerts
from surefill_infra.db import StoreError
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.finality import fetch_final_hashes, fetch_finalized_block
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.rpc import Nodes
from surefill_infra.tasks import Wakeup

HEAD_IDLE_S = 4
MAX_FINALITY_INTERVAL_S = 60
MIN_BLOCKS_BETWEEN_READS = 15


class Finalizer:
    def __init__(
        self,
        *,
        journal: Journal,
        gate: SigningGate,
        nodes: Nodes,
        follower: Follower,
        alerts: Alerts,
        lower_head_s: float,
    ) -> None:
        self._journal, self._gate, self._nodes, self._follower = journal, gate, nodes, follower
        self._alerts, self._lower_head_s = alerts, lower_head_s
        self._finalized: Block | None = None
        self._verified: set[str] = set()
        """Blocks seen to be canonical since the follower last saw a fork."""
        self._fork_count = -1
        self._above_head_since: dict[str, float] = {}
        self._finalized_at, self._head_since = 0.0, ("", 0.0)
        self._finalized_for: Block | None = None
        """The head at which all that was due was last finalized."""
        self._wakeup = Wakeup()
        self._follower.on_head.append(
            lambda: self._wakeup.set() if self._fork_count != self._follower.fork_count else None
        )

    async def step(self) -> None:
        await self._wakeup.wait(1)
        if view := self._follower.view:
            blocks = await self.verify_blocks(view)
            if self._finalized and any(number <= self._finalized.number for number in blocks.values()):
                self._finalized_for = None  # An outcome was recorded in a block that is finalized already.
            if self._is_finality_check_due(view.head) and blocks:
                await self._finalize_blocks(blocks, view)

    def _is_finality_check_due(self, head: Block) -> bool:
        """Return whether the head has advanced by an eighth of the finality lag, or has been idle."""
        now = time.monotonic()
        if head.hash != self._head_since[0]:
            self._head_since = head.hash, now
        if not (checked_head := self._finalized_for) or not self._finalized:
            return now - self._finalized_at > HEAD_IDLE_S
        lag = checked_head.number - self._finalized.number
        has_moved = head.number - checked_head.number > max(lag // 8, MIN_BLOCKS_BETWEEN_READS)
        is_late = (
            now - self._head_since[1] > HEAD_IDLE_S or now - self._finalized_at > MAX_FINALITY_INTERVAL_S
        )
        return head != checked_head and (has_moved or is_late)

    async def verify_blocks(self, view: ChainHead, *, fresh: bool = False) -> dict[str, int]:
        """Reopen the outcomes whose block was reorged out. Return the remaining blocks' numbers by hash."""
        now = time.monotonic()
        blocks = await self._journal.read(outcomes.read_unfinalized_blocks)
        fork_count = self._follower.fork_count
        self._verified = set() if fresh or fork_count != self._fork_count else self._verified & blocks.keys()
        self._fork_count = fork_count
        # A lower head counts as a reorg only if it persists, since the node may lag.
        above = (block_hash for block_hash, number in blocks.items() if number > view.head.number)
        self._above_head_since = {h: self._above_head_since.get(h, now) for h in above}
        overdue = {h for h, since in self._above_head_since.items() if now - since > self._lower_head_s}
        unverified = blocks.keys() - self._verified - self._above_head_since.keys()
        canonical = await self._follower.fetch_blocks((blocks[h] for h in unverified), fresh=fresh)
        canonical |= await self._follower.fetch_blocks((blocks[h] for h in overdue), fresh=True)
        reorged = []
        for block_hash in sorted(unverified | overdue):
            block = canonical.get(blocks[block_hash])
            if block and block.hash == block_hash:
                self._verified.add(block_hash)
                self._above_head_since.pop(block_hash, None)
            elif block or (block_hash in overdue and blocks[block_hash] in canonical):
                reorged.append(block_hash)
        if reorged and fork_count == self._follower.fork_count:
            try:
                count = await self._journal.write(outcomes.reopen_reorged_transactions, reorged, view.head)
            except StoreError:
                self._gate.set_unwritten("finalizer", True)
                raise
            self._alerts.raise_alert(
                "reorg", "chain", f"a reorg removed {count} transactions that had an outcome"
            )
        self._gate.set_unwritten("finalizer", False)
        return {block_hash: number for block_hash, number in blocks.items() if block_hash not in reorged}

    async def _finalize_blocks(self, blocks: dict[str, int], view: ChainHead) -> None:
        finalized = self._finalized = await fetch_finalized_block(self._nodes, view.head, self._finalized)
        due = {block_hash: number for block_hash, number in blocks.items() if number <= finalized.number}
        final = await fetch_final_hashes(self._nodes, self._follower, finalized, due.values())
        hashes = sorted(due.keys() & final)
        self._verified -= due.keys()
        is_done = not hashes and finalized.number <= self._follower.anchor[0]
        while not is_done:
            is_done = await self._journal.write(outcomes.finalize_outcomes, hashes, finalized)
        self._follower.anchor = max(self._follower.anchor, (finalized.number, finalized.hash))
        self._finalized_at = time.monotonic()
        self._finalized_for = view.head if len(hashes) == len(due) else None
