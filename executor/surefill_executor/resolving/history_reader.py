"""Accounts for every nonce that the keys have used, so that a rolled-back journal repeats no call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from surefill_executor.chain import accounts
from surefill_executor.chain.history_search import HistorySearch
from surefill_executor.chain.nonce_users import BLOCKS_PER_REQUEST, fetch_nonce_uses
from surefill_executor.domain.evidence import NonceUse
from surefill_executor.domain.history import (
    MAX_UNBOUNDED_SEARCH_BLOCKS,
    CallDescriber,
    KeyHistory,
    is_accounted,
)
from surefill_executor.journal import epoch_records, key_histories, recovery, rows
from surefill_executor.journal.store import Journal
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.rpc import Nodes
from surefill_infra.tasks import Wakeup

log = structlog.get_logger()

PASS_TIMEOUT_S = 2
"""After this long a pass ends, to report its progress and to check that the key's nonce is unchanged."""
RETRY_AFTER_S = 30
_RECOVERY_HINT = (
    "`surefill recover --first-start`, or `surefill recover --from-block N` if a journal was lost"
)


@dataclass(slots=True)
class SearchState:
    """One key's search."""

    search: HistorySearch
    from_block: int
    started_at: float
    failed_at: float | None = None


class HistoryReader:
    def __init__(
        self,
        *,
        journal: Journal,
        nodes: Nodes,
        follower: Follower,
        alerts: Alerts,
        chain_id: int,
        describe: CallDescriber,
    ) -> None:
        self._journal, self._nodes, self._follower, self._alerts = journal, nodes, follower, alerts
        self._chain_id, self._describe_call = chain_id, describe
        self.searches: dict[str, SearchState] = {}
        self.on_progress: Callable[[str], None] = lambda address: None
        """Called with a key of which more nonces have been accounted for."""
        self._suspected: set[str] = set()
        self._previously_due: set[str] = set()
        self._wakeup, self._pause_s = Wakeup(), 0.0
        follower.on_head.append(lambda: self._wakeup.set() if self.searches else None)

    def report_unknown_nonce(self, address: str) -> None:
        """Schedule a search: a node reports a used nonce of `address` that the journal has not signed."""
        self._suspected.add(address)
        self._wakeup.set()

    async def set_history_start(self, block_number: int | None) -> None:
        """Set the first block of the keys' history, as given by an operator.

        None means that they have none.
        """
        head = await self._fetch_head()
        first = head.number + 1 if block_number is None else min(block_number, head.number + 1)
        await self._journal.write(key_histories.set_history_start, first, list(self.searches))
        self._wakeup.set()

    async def step(self) -> None:
        await self._wakeup.wait(self._pause_s)
        self._pause_s = 1
        due: list[KeyHistory] = []
        if self._suspected or (await self._journal.read(rows.read_header)).history_unread:
            histories = await self._journal.read(key_histories.read_histories)
            due = [key for key in histories if key.unread or key.address in self._suspected]
        due_addresses = {key.address for key in due}
        for address in self._previously_due - due_addresses:
            self._discard_search(address)
            self._alerts.clear_alert("key_missing", f"{address} epoch")
        self._previously_due = due_addresses
        if due:
            head = await self._fetch_head()
            unowned = await self._journal.read(key_histories.list_unowned, self._journal.now())
            for key in due:
                chain_nonce = await accounts.fetch_nonce(self._nodes, key.address, head.number)
                if unknown := await self._journal.read(
                    key_histories.find_unknown_nonces, key.address, chain_nonce
                ):
                    await self._search_nonces(key, unknown)
                    continue
                self._discard_search(key.address)
                self._suspected.discard(key.address)
                if key.unread and key.address in unowned and all(k.address in unowned for k in due):
                    await self._check_unowned(key, head)

    async def _fetch_head(self) -> Block:
        return (await self._follower.refresh_view()).head

    async def _check_unowned(self, key: KeyHistory, head: Block) -> None:
        """Handle a key that no instance can fence.

        Fetch its nonce again: one low value would hide its history.
        """
        if await accounts.fetch_nonce(self._nodes, key.address, head.number) > key.nonce:
            return
        is_read = await self._journal.write(epoch_records.mark_unowned_read, key.address, head.number)
        problem = (
            "it was not stopped cleanly and no instance has it, so no key signs. Start an instance with this"
            " key, or run `surefill recover --no-data-loss` if the journal was not restored"
        )
        self._alerts.update_alert("key_missing", f"{key.address} epoch", None if is_read else problem)

    async def _search_nonces(self, key: KeyHistory, unknown: range) -> None:
        state, now = self.searches.get(key.address), time.monotonic()
        is_retry = bool(state and state.failed_at and now - state.failed_at > RETRY_AFTER_S)
        if is_new := not state or is_retry or not _is_search_valid(state, key, unknown):
            if not (view := self._follower.view):
                raise Unavailable("the head cannot be read")
            search = HistorySearch(
                self._nodes, self._chain_id, key.address, unknown, view.head.number, may_jump=not is_retry
            )
            state = self.searches[key.address] = SearchState(search, key.from_block, now)
        assert state
        search, max_blocks = state.search, MAX_UNBOUNDED_SEARCH_BLOCKS if not key.from_block else float("inf")
        try:
            while not search.is_finished(key.from_block) and search.scanned_block_count < max_blocks:
                await search.scan_page(key.from_block)
                if time.monotonic() > now + PASS_TIMEOUT_S:
                    self._pause_s = 0
                    return
        finally:
            self._report_progress(
                key, state, is_stopped=search.scanned_block_count >= max_blocks or bool(state.failed_at)
            )
        if not is_accounted(key, search.target_nonces, search.block_by_nonce) or not search.is_finished(
            key.from_block
        ):
            if search.is_finished(key.from_block):
                state.failed_at = state.failed_at or now
                self._nodes.rotate_endpoint()
            return
        # A nonce that was not found is skipped only if a second read of the key's nonce confirms the first.
        if not is_new or len(search.block_by_nonce) == len(search.target_nonces):
            await self._record_found_uses(key, search, unknown.start)
        else:
            self._pause_s = 0

    async def _record_found_uses(
        self, key: KeyHistory, search: HistorySearch, first_unknown_nonce: int
    ) -> None:
        """Fetch the blocks again, oldest first, so that each commit completes the journal up to a nonce.

        It stops at the first block that is not confirmed, where a reorg could still swap in a lost call.
        """
        view = await self._follower.refresh_view()
        numbers = sorted(
            {number for nonce, number in search.block_by_nonce.items() if nonce >= first_unknown_nonce}
        )
        confirmed = [number for number in numbers if number <= view.confirmed_number]
        for start in range(0, len(confirmed), BLOCKS_PER_REQUEST // 4):
            page = confirmed[start : start + BLOCKS_PER_REQUEST // 4]
            uses = await fetch_nonce_uses(self._nodes, page, {key.address}, self._chain_id)
            uses = [
                use for use in uses if use.nonce >= first_unknown_nonce and use.nonce in search.block_by_nonce
            ]
            expected_nonces = {
                n
                for n, number in search.block_by_nonce.items()
                if n >= first_unknown_nonce and number in page
            }
            if {use.nonce for use in uses} != expected_nonces or not await self._are_canonical(uses, view):
                self._discard_search(key.address)
                raise Unavailable(f"one of blocks {page} has changed since it was scanned")
            await self._journal.write(self._store_uses, key, uses)
            if key.nonce and (use := next((use for use in uses if not use.extract_tag()[1]), None)):
                problem = (
                    f"its nonce {use.nonce} was used by {use.inclusion.tx_hash}, which the journal lacks"
                )
                self._alerts.raise_alert("foreign_transaction", key.address, problem)
        if len(confirmed) == len(numbers):
            await self._journal.write(key_histories.advance_nonce, key.address, search.target_nonces.stop)
            self._discard_search(key.address)
            self._pause_s = 0
        self.on_progress(key.address)

    async def _are_canonical(self, uses: Sequence[NonceUse], view: ChainHead) -> bool:
        """Check the blocks of `uses`. Behind a load balancer, a block can come from an abandoned fork."""
        hashes = {use.inclusion.block_number: use.inclusion.block_hash for use in uses}
        hashes = {number: hashes[number] for number in hashes if number > self._follower.anchor[0]}
        blocks = await self._follower.fetch_blocks(hashes, fresh=True)
        abandoned = await self._follower.find_orphaned_hashes(blocks.values(), view)
        return not abandoned and hashes == {number: block.hash for number, block in blocks.items() if block}

    def _store_uses(self, unit: UnitOfWork, key: KeyHistory, uses: Sequence[NonceUse]) -> None:
        recovery.record_lost_transactions(unit, uses, self._describe_call)
        key_histories.advance_nonce(unit, key.address, max(use.nonce for use in uses) + 1, uses)

    def _report_progress(self, key: KeyHistory, state: SearchState, *, is_stopped: bool) -> None:
        is_complete = len(state.search.block_by_nonce) == len(state.search.target_nonces)
        if not is_stopped and (is_complete or time.monotonic() - state.started_at < PASS_TIMEOUT_S):
            return
        search, impact = state.search, "no key signs" if key.unread else "it signs nothing"
        found_count, target_count = len(search.block_by_nonce), len(search.target_nonces)
        if not is_stopped:
            log.info(
                "reading_history",
                key=key.address,
                found=found_count,
                sought=target_count,
                block=search.block_number,
            )
        progress = (
            f"{found_count} of the {target_count} unknown nonces are found,"
            f" back to block {search.block_number}"
        )
        status = "the rest cannot be read" if is_stopped else "the search continues"
        self._alerts.raise_alert(
            "unread_history", key.address, f"{impact} yet: {progress}, and {status}. See {_RECOVERY_HINT}"
        )

    def _discard_search(self, address: str) -> None:
        if self.searches.pop(address, None):
            self._alerts.clear_alert("unread_history", address)


def _is_search_valid(state: SearchState, key: KeyHistory, unknown: range) -> bool:
    """Return False if the search began with a wrong nonce, or an operator has set another start block."""
    target_count = state.search.target_nonces
    return (
        unknown.start in target_count
        and target_count.stop <= unknown.stop
        and state.from_block == key.from_block
    )
