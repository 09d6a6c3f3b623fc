"""Find the calls that no trade module logs, by fetching the keys' own transactions."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterator, Sequence

from surefill.operations.chain_transaction import ChainTransaction
from surefill.operations.reconciliation import Entry
from surefill.operations.transaction_lookup import TransactionLookup
from surefill.operations.web3_reads import Web3Reads
from surefill_executor.chain.history_search import HistorySearch
from surefill_executor.chain.nonce_users import BLOCKS_PER_REQUEST, fetch_nonce_uses
from surefill_executor.interface.wire import MinedTransaction
from surefill_infra.errors import Unavailable
from surefill_infra.evm.rpc import Nodes

LOOKUP_BATCH_SIZE = 100
MAX_BLOCKS_SEARCHED = 2_000


async def fetch_transactions(lookup: TransactionLookup, hashes: Collection[str]) -> list[ChainTransaction]:
    ordered, transactions = sorted(hashes), []
    for start in range(0, len(ordered), LOOKUP_BATCH_SIZE):
        batch = ordered[start : start + LOOKUP_BATCH_SIZE]
        transactions += await asyncio.gather(*map(lookup.fetch_transaction, batch))
    return transactions


def list_settled_calls(mined: ChainTransaction, recorded: Collection[tuple[str, bytes]]) -> Iterator[Entry]:
    """Yield the settled calls. One with an unknown ABI counts only if its hash and tag are in `recorded`."""
    for call in mined.calls:
        tag = call.tag or b""
        if call.result == "settled" or (call.result == "unknown" and (mined.tx_hash, tag) in recorded):
            name = call.function or call.module or call.to
            yield Entry(
                mined.tx_hash, 0, 0, tag, mined.block_number or 0, kind=call.kind or "call", call=name
            )


async def find_unrecorded_hashes(
    nodes: Nodes, chain_id: int, transactions: Sequence[MinedTransaction], last_block: int
) -> tuple[set[str], int]:
    """Return the hashes that used nonces between and after `transactions`, and the count not found."""
    hashes, missing_count, block_budget = set[str](), 0, MAX_BLOCKS_SEARCHED
    async for previous, nonces, end_block in _find_nonce_gaps(Web3Reads(nodes), transactions, last_block):
        search = HistorySearch(nodes, chain_id, previous.sender, nonces, end_block, may_jump=True)
        while not search.is_finished(previous.block_number) and search.scanned_block_count < block_budget:
            await search.scan_page(previous.block_number)
        block_budget -= search.scanned_block_count
        missing_count += len(nonces) - len(search.block_by_nonce)
        numbers = sorted(set(search.block_by_nonce.values()))
        for start in range(0, len(numbers), BLOCKS_PER_REQUEST):
            batch = numbers[start : start + BLOCKS_PER_REQUEST]
            uses = await fetch_nonce_uses(nodes, batch, {previous.sender}, chain_id)
            hashes |= {use.inclusion.tx_hash for use in uses if use.nonce in nonces and use.data}
    return hashes, missing_count


async def _find_nonce_gaps(
    reads: Web3Reads, transactions: Sequence[MinedTransaction], last_block: int
) -> AsyncIterator[tuple[MinedTransaction, range, int]]:
    """Yield the transaction before each gap, the gap's nonces, and the last block that can contain them."""
    by_sender: defaultdict[str, list[MinedTransaction]] = defaultdict(list)
    for transaction in sorted(transactions, key=lambda transaction: transaction.nonce):
        by_sender[transaction.sender].append(transaction)
    for sender, sent in by_sender.items():
        following = [(transaction.nonce, transaction.block_number) for transaction in sent[1:]]
        with contextlib.suppress(Unavailable):  # A node without an archive lacks an old block's state.
            following.append((await reads.fetch_nonce(sender, last_block), last_block))
        for previous, (next_nonce, end_block) in zip(sent, following, strict=False):
            if nonces := range(previous.nonce + 1, next_nonce):
                yield previous, nonces, end_block
