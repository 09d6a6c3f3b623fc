"""Finds receipts, with a number of RPC calls that grows with blocks rather than with transactions."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from surefill_executor.domain.evidence import Inclusion, Receipt
from surefill_executor.domain.transaction import Transaction
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.block_cache import MAX_CACHED_BLOCKS
from surefill_infra.evm.blocks import Block, TransactionReceipt
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.rpc import Nodes, RpcError


class ReceiptFinder:
    def __init__(self, nodes: Nodes, follower: Follower) -> None:
        self._nodes, self._follower = nodes, follower
        self._has_block_receipts = True

    async def find_receipts(self, transactions: Sequence[Transaction], view: ChainHead) -> dict[str, Receipt]:
        """Return the receipts of all attempts of `transactions`, by hash.

        One that is missing may still exist.
        """
        if not transactions:
            return {}
        attempt_hashes = {attempt.hash for transaction in transactions for attempt in transaction.attempts}
        blocks = await self._get_blocks_since_signing(transactions, view)
        found = await self._fetch_block_receipts(blocks, attempt_hashes)
        # If one attempt of a transaction has a receipt, its other attempts need no lookup.
        unseen = (t for t in transactions if not any(attempt.hash in found for attempt in t.attempts))
        hashes = [attempt.hash for transaction in unseen for attempt in transaction.attempts]
        if hashes:
            responses = await self._nodes.rpc_batch(
                [("eth_getTransactionReceipt", (tx_hash,)) for tx_hash in hashes]
            )
            found |= _parse_receipts(responses, attempt_hashes)

        numbers = {r.block_number for r in found.values() if r.block_number <= view.head.number}
        canonical = await self._follower.fetch_blocks(numbers)
        mismatched = {
            r.block_number for r in found.values() if not _find_canonical_block(r, canonical)
        } & numbers
        canonical |= await self._follower.fetch_blocks(mismatched, fresh=True)
        abandoned = await self._follower.find_orphaned_hashes(canonical.values(), view)
        return {
            tx_hash: Receipt(
                inclusion=Inclusion(tx_hash, receipt.block_number, receipt.block_hash),
                succeeded=receipt.succeeded,
                canonical=block is not None and block.hash not in abandoned,
                is_confirmed=receipt.block_number <= view.confirmed_number,
                logs=receipt.logs,
                gas_used=receipt.gas_used,
                fee_wei=receipt.fee_wei,
                timestamp=block.timestamp if block else 0,
            )
            for tx_hash, receipt in found.items()
            for block in [_find_canonical_block(receipt, canonical)]
        }

    async def find_absent_transactions(
        self, transactions: Sequence[Transaction], view: ChainHead
    ) -> list[Transaction]:
        """Return those that are in no block since their signing. Return none if a block is unavailable."""
        if not transactions:
            return []
        blocks = await self._get_blocks_since_signing(transactions, view)
        if len(blocks) < view.head.number - min(t.since_block for t in transactions):
            return []
        listed = frozenset[str]().union(*(block.transactions for block in blocks))
        return [t for t in transactions if listed.isdisjoint(attempt.hash for attempt in t.attempts)]

    async def _get_blocks_since_signing(
        self, transactions: Sequence[Transaction], view: ChainHead
    ) -> list[Block]:
        """Return the cached blocks, and fetch the others if that takes fewer calls than lookups by hash."""
        first = max(min(t.since_block for t in transactions) + 1, view.head.number - MAX_CACHED_BLOCKS + 1)
        numbers, cached = range(first, view.head.number + 1), self._follower.get_cached_blocks()
        blocks = [cached[number] for number in numbers if number in cached]
        unlocated_count = sum(
            not any(t.offer in block.transactions for block in blocks) for t in transactions
        )
        if unlocated_count > len(numbers) - len(blocks) > 0:
            return [block for block in (await self._follower.fetch_blocks(numbers)).values() if block]
        return blocks

    async def _fetch_block_receipts(
        self, blocks: Iterable[Block], attempt_hashes: set[str]
    ) -> dict[str, TransactionReceipt]:
        # If few of a block's transactions are ours, the other receipts would cost more than the calls saved.
        dense_blocks = [
            b for b in blocks if len(b.transactions & attempt_hashes) >= max(2, len(b.transactions) / 8)
        ]
        if not dense_blocks or not self._has_block_receipts:
            return {}
        responses = await self._nodes.rpc_batch(
            [("eth_getBlockReceipts", (hex(block.number),)) for block in dense_blocks]
        )
        self._has_block_receipts = not any(isinstance(a, RpcError) and a.unsupported for a in responses)
        return _parse_receipts(
            (entry for response in responses if isinstance(response, list) for entry in response),
            attempt_hashes,
        )


def _parse_receipts(
    responses: Iterable[Any], attempt_hashes: Collection[str]
) -> dict[str, TransactionReceipt]:
    found = {}
    for fields in responses:
        with contextlib.suppress(Unavailable), replies.guard_parsing("receipt"):
            if (tx_hash := fields["transactionHash"].lower()) in attempt_hashes:
                found[tx_hash] = replies.parse_receipt(fields)
    return found


def _find_canonical_block(receipt: TransactionReceipt, blocks: dict[int, Block | None]) -> Block | None:
    """Return the block of `blocks` that `receipt` refers to, if it includes the transaction."""
    block = blocks.get(receipt.block_number)
    return (
        block
        if block and block.hash == receipt.block_hash and receipt.tx_hash in block.transactions
        else None
    )
