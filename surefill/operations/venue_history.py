"""Fetch the venue's fills and filled amounts in bulk."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from itertools import groupby

from surefill.operations.call_decoding import decode_input
from surefill.operations.reconciliation import Entry
from surefill.operations.web3_reads import Web3Reads
from surefill_contracts import lens
from surefill_contracts.derive import calldata
from surefill_contracts.derive.decoding import (
    FEE_CHARGED_TOPIC,
    ORDER_MATCHED_TOPIC,
    decode_fee_charged,
    decode_order_matches,
)
from surefill_executor.adapters.abi.allow_list import AllowList
from surefill_infra.evm.blocks import Log
from surefill_infra.evm.log_pager import LogPager
from surefill_infra.evm.rpc import Nodes

OrderKey = tuple[str, str, int]
"""The module, the owner and the nonce."""

MatchFingerprint = tuple[tuple[tuple[str, int], ...], tuple[tuple[int, int], ...]]
"""A match's owners and nonces, and its amounts and prices."""


async def fetch_logged_fills(
    nodes: Nodes, modules: Sequence[str], first: int, last: int
) -> AsyncIterator[tuple[int, list[Entry]]]:
    """Yield the fills of blocks `first` to `last` in pages, each with its last block number."""
    if not modules:
        return
    query = {"address": list(modules), "topics": [[ORDER_MATCHED_TOPIC, FEE_CHARGED_TOPIC]]}
    async for page in LogPager(nodes).fetch_pages(query, first, last):
        by_transaction = groupby(page.logs, lambda log: log.tx_hash)
        yield page.last, [fill for _, logs in by_transaction for fill in _decode_fills(logs, modules)]


def _decode_fills(logs: Iterable[Log], modules: Sequence[str]) -> list[Entry]:
    """Decode one transaction's `logs`. A maker's fee follows each fill, and a taker's its match's last."""
    fills: list[Entry] = []
    indexes_by_maker: dict[int, list[int]] = {}
    last_index_by_taker: dict[int, int] = {}
    for log in logs:
        for fill in (fill for module in modules for fill in decode_order_matches([log.fields], module)):
            indexes_by_maker.setdefault(fill.maker, []).append(len(fills))
            last_index_by_taker[fill.taker] = len(fills)
            fills.append(Entry(log.tx_hash, fill.maker, fill.base_amount, b"", log.block_number))
        if fee_log := decode_fee_charged(log.fields):
            account, fee = fee_log
            if indexes_by_maker.get(account):
                index = indexes_by_maker[account].pop(0)
                fills[index] = fills[index]._replace(maker_fee=fee)
            elif account in last_index_by_taker:
                index = last_index_by_taker.pop(account)
                fills[index] = fills[index]._replace(taker_fee=fee)
    return fills


async def fetch_filled_amounts(nodes: Nodes, orders: Sequence[OrderKey]) -> list[int | None]:
    """Return the filled amount of each of `orders`, or None where the call failed."""
    return await lens.fetch_words(
        nodes, [(module, calldata.encode_filled(owner, nonce)) for module, owner, nonce in orders]
    )


async def fetch_match_fingerprints(nodes: Nodes, hashes: Collection[str]) -> dict[str, set[MatchFingerprint]]:
    transactions = await asyncio.gather(*map(Web3Reads(nodes).fetch_transaction, hashes))
    return {
        tx_hash: {
            (
                tuple((action.owner, action.nonce) for action in call.match.actions),
                tuple((fill.amount_filled, fill.price) for fill in call.match.order_data.fill_details),
            )
            for call in (decode_input(sent, AllowList())[1] if sent else ())
            if call.match
        }
        for tx_hash, sent in zip(hashes, transactions, strict=True)
    }
