"""The costs that the executor's keys paid, compared with the change in their balances."""

import asyncio
import contextlib
from collections.abc import Sequence

from pydantic import BaseModel

from surefill.operations.reconciliation import Entry
from surefill.operations.web3_reads import Web3Reads
from surefill_executor.interface.wire import MinedTransaction
from surefill_infra.errors import Unavailable
from surefill_infra.evm.values import Int256, Uint256


class Accounts(BaseModel):
    coin: str
    transactions: int
    cancels: int
    gas_used: Uint256
    gas_fee_wei: Uint256
    """Includes cancels, reverts and L1 fees."""
    value_wei: Uint256
    """The total value of the successful calls."""
    balance_change_wei: Int256 | None
    """From before the first transaction to after the last. None if no node has that state."""
    trading_fees: Uint256
    """The fees that the venue charged traders, with 18 decimals."""


async def summarize_costs(
    reads: Web3Reads, coin: str, transactions: Sequence[MinedTransaction], fills: Sequence[Entry]
) -> Accounts:
    return Accounts(
        coin=coin,
        transactions=len(transactions),
        cancels=sum(transaction.kind == "cancel" for transaction in transactions),
        gas_used=sum(transaction.gas_used for transaction in transactions),
        gas_fee_wei=sum(transaction.fee_wei for transaction in transactions),
        value_wei=sum(transaction.value for transaction in transactions),
        balance_change_wei=await _fetch_balance_change(reads, transactions),
        trading_fees=sum((fill.taker_fee or 0) + (fill.maker_fee or 0) for fill in fills),
    )


async def _fetch_balance_change(reads: Web3Reads, transactions: Sequence[MinedTransaction]) -> int | None:
    senders = {transaction.sender for transaction in transactions}
    block_numbers = [transaction.block_number for transaction in transactions]

    async def fetch_total_wei(number: int) -> int:
        return sum(await asyncio.gather(*(reads.fetch_balance_wei(key, number) for key in senders)))

    if block_numbers:
        with contextlib.suppress(Unavailable):
            return await fetch_total_wei(max(block_numbers)) - await fetch_total_wei(min(block_numbers) - 1)
    return None
