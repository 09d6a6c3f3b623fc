"""A market: its price and size steps, and its fees."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, StringConstraints

from surefill_infra.evm.values import ONE, Address, Uint256
from surefill_matcher.domain.amounts import Amount

WHOLE_BPS = 10_000 * ONE


def _check_positive(amount: int) -> int:
    if not amount:
        raise ValueError("must be above zero")
    return amount


def _check_bps(bps: int) -> int:
    if bps > WHOLE_BPS:
        raise ValueError("must be at most 10000")
    return bps


Symbol = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$"),
]
Step = Annotated[Amount, AfterValidator(_check_positive)]
MarketKey = tuple[str | None, str, int]
"""The signed fields that identify a market: module, asset and sub id."""
Bps = Annotated[Amount, AfterValidator(_check_bps)]


class Market(BaseModel, frozen=True, extra="forbid"):
    symbol: Symbol
    asset: Address
    sub_id: Uint256 = 0
    module: Address | None = None
    """The trade module that its orders are signed for. It defaults to the first `TRADE_MODULE_ADDRESS`."""
    tick: Step
    lot: Step
    min_size: Amount = 0
    maker_fee_bps: Bps = 0
    taker_fee_bps: Bps = 0
    closed: bool = False
    """A closed market rejects new orders, and cancels the open ones."""

    @property
    def key(self) -> MarketKey:
        return self.module, self.asset, self.sub_id

    @property
    def min_order_amount(self) -> int:
        """The smallest valid order size."""
        return max(1, -(-self.min_size // self.lot)) * self.lot


def compute_fee(bps: int, *, price: int, amount: int, worst_fee: int) -> int:
    """Return `bps` of the quote amount, rounded as the contract does, and capped by `worst_fee`."""
    return min(price * amount // ONE * bps // WHOLE_BPS, worst_fee * amount // ONE)
