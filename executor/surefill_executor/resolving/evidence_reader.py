"""Collects the evidence about one key's transactions."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

from surefill_executor.chain import accounts
from surefill_executor.chain.nonce_users import NonceUseSearch
from surefill_executor.chain.receipts import ReceiptFinder
from surefill_executor.domain.evidence import Evidence, NonceUser, Receipt
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.transaction import Transaction
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.rpc import Nodes

SEARCH_DELAY_S = 0.5
"""A node's nonce can run ahead of its head while it builds a block. Searching for that block is costly."""

ItemReader: TypeAlias = Callable[[list[int]], Awaitable[dict[int, list[BatchItem]]]]
"""Reads the items of transactions from the journal, by transaction id."""


class EvidenceReader:
    def __init__(
        self,
        sender: str,
        chain_id: int,
        nodes: Nodes,
        follower: Follower,
        receipts: ReceiptFinder,
        read_items: ItemReader,
    ) -> None:
        self._sender, self._nodes, self._follower = sender, nodes, follower
        self._receipts, self._read_items = receipts, read_items
        self.nonce_search = NonceUseSearch(nodes, sender, chain_id)
        self._search_at: dict[int, float] = {}
        self._unconfirmed_receipts: dict[int, Receipt] = {}
        self._cached_fork_count = -1

    async def fetch_nonce(self, view: ChainHead) -> int:
        return await accounts.fetch_nonce(self._nodes, self._sender, view.head.number)

    async def has_receipt(self, transaction: Transaction, view: ChainHead) -> bool:
        return bool(await self._receipts.find_receipts([transaction], view))

    async def collect_evidence(
        self, transactions: Sequence[Transaction], view: ChainHead, chain_nonce: int, *, thorough: bool
    ) -> list[Evidence]:
        """Return evidence for each transaction.

        `thorough` also checks unused nonces, since a node may lag.
        """
        head, now = view.head, time.monotonic()
        candidates = [
            t for t in transactions if thorough or t.nonce < chain_nonce or t.offer in head.transactions
        ]
        delayed_ids = {t.id for t in candidates if not thorough and now < self._search_at.get(t.id, math.inf)}
        absent = await self._receipts.find_absent_transactions(
            [t for t in candidates if t.id in delayed_ids], view
        )
        absent_ids = {t.id for t in absent}
        receipts = await self._find_receipts(
            [t for t in candidates if t.id not in absent_ids], view, thorough
        )
        unexplained = [
            t
            for t in candidates
            if t.nonce < chain_nonce and not any(r.canonical for r in receipts.get(t.id, ()))
        ]
        self._search_at = {t.id: self._search_at.get(t.id, now + SEARCH_DELAY_S) for t in unexplained}
        users = await self._find_nonce_users([t for t in unexplained if t.id not in delayed_ids], view)
        return [
            Evidence(
                head=head,
                nonce_used=t.nonce < chain_nonce,
                receipts=receipts.get(t.id, ()),
                user=users.get(t.id),
            )
            for t in transactions
        ]

    async def _find_receipts(
        self, transactions: Sequence[Transaction], view: ChainHead, thorough: bool
    ) -> dict[int, tuple[Receipt, ...]]:
        """Return receipts by transaction id.

        An unconfirmed one is cached until it is confirmed or a fork occurs.
        """
        fork_count = self._follower.fork_count
        unconfirmed_blocks = range(view.confirmed_number + 1, view.head.number + 1)
        cached = {} if thorough or fork_count != self._cached_fork_count else self._unconfirmed_receipts
        receipts: dict[int, tuple[Receipt, ...]] = {
            id: (r,) for id, r in cached.items() if r.inclusion.block_number in unconfirmed_blocks
        }
        uncached = [t for t in transactions if t.id not in receipts]
        found = await self._receipts.find_receipts(uncached, view)
        receipts |= {t.id: tuple(found[a.hash] for a in t.attempts if a.hash in found) for t in uncached}
        self._unconfirmed_receipts = {
            id: r for id, seen in receipts.items() for r in seen if r.canonical and not r.is_confirmed
        }
        self._cached_fork_count = fork_count
        return receipts

    async def _find_nonce_users(
        self, transactions: Sequence[Transaction], view: ChainHead
    ) -> dict[int, NonceUser]:
        since_block = min((t.since_block for t in transactions), default=0)
        uses = await self.nonce_search.find_uses(
            [t.nonce for t in transactions], since_block, view.head.number
        )
        if transactions:
            self._nodes.rotate_endpoint()
        if not uses:
            return {}
        blocks = await self._follower.fetch_blocks(use.inclusion.block_number for use in uses.values())
        abandoned = await self._follower.find_orphaned_hashes(blocks.values(), view)
        items_by_id = await self._read_items([t.id for t in transactions])
        users = {}
        for transaction in transactions:
            use = uses.get(transaction.nonce)
            if not use or not (block := blocks.get(use.inclusion.block_number)):
                continue
            if block.hash != use.inclusion.block_hash or block.hash in abandoned:
                self.nonce_search.discard_use(use.nonce)
                await self._follower.fetch_blocks([block.number], fresh=True)
                continue
            has_same_call = transaction.has_same_call(use, items_by_id[transaction.id])
            users[transaction.id] = NonceUser(
                use=use, is_confirmed=block.number <= view.confirmed_number, has_same_call=has_same_call
            )
        return users
