"""A transaction as read from the chain alone, in the form that `resolve --json` prints."""

from typing import Literal, TypeAlias

from pydantic import BaseModel

from surefill_executor.interface import wire
from surefill_infra.evm.values import HexData, Int256, Uint256

ChainResult: TypeAlias = Literal[
    "settled", "already_settled", "reverted", "not_run", "unconfirmed", "not_mined", "unknown"
]
"""`unconfirmed` means that the call succeeded without logging the event that proves it."""


class _CallOutcome(BaseModel):
    result: ChainResult
    revert: wire.Revert | None
    tag: HexData | None
    """A short hash of its settlement's id, if an executor sent it."""


class ChainCall(_CallOutcome):
    kind: Literal["action", "call"] | None
    """None if no known ABI has the function."""
    to: str | None
    function: str | None
    module: str | None
    value: Uint256


class ChainOrder(BaseModel):
    role: Literal["taker", "maker"]
    owner: str
    subaccount_id: Uint256
    nonce: Uint256
    side: Literal["buy", "sell"]
    amount: Uint256
    """The amount that this match fills."""
    price: Int256 | None
    size: Int256
    filled: Uint256 | None
    """The total that all transactions have filled so far."""


class ChainMatch(_CallOutcome):
    module: str
    orders: list[ChainOrder]


class LoggedFill(BaseModel, frozen=True):
    module: str
    taker_account: Uint256
    maker_account: Uint256
    amount: Uint256


class ChainTransaction(BaseModel):
    tx_hash: str
    status: Literal["success", "reverted", "pending", "not_found"]
    sender: str | None = None
    nonce: int | None = None
    to: str | None = None
    is_transfer: bool = False
    """It has no input and logged nothing, as a cancel does."""
    block_number: int | None = None
    confirmations: int = 0
    required: str
    deep: bool = False
    final: bool = False
    gas_used: Uint256 | None = None
    fee_wei: Uint256 | None = None
    matches: list[ChainMatch] = []
    calls: list[ChainCall] = []
    """The calls that are not trades."""
    other_fills: list[LoggedFill] = []
    """Fills that a trade module logged, and that no match in the input accounts for."""

    @property
    def results(self) -> list[ChainResult]:
        return [each.result for each in (*self.matches, *self.calls)]
