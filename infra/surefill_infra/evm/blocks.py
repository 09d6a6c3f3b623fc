"""Blocks, receipts and logs, as far as settlement needs them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Block:
    number: int
    hash: str
    parent_hash: str
    timestamp: int
    gas_limit: int
    base_fee_wei: int | None
    transactions: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class TransactionReceipt:
    tx_hash: str
    block_number: int
    block_hash: str
    """Zero while the block is not sealed, as for a preconfirmation."""
    succeeded: bool
    gas_used: int
    fee_wei: int
    """The total fee, including a rollup's L1 fee."""
    logs: list[dict[str, Any]] = field(repr=False)

    def is_in_block(self, block: Block | None) -> bool:
        return block is not None and block.hash == self.block_hash and self.tx_hash in block.transactions


@dataclass(frozen=True, slots=True, kw_only=True)
class Log:
    tx_hash: str
    block_number: int
    fields: dict[str, Any] = field(repr=False)
    """The raw JSON-RPC log, as decoders expect it."""
