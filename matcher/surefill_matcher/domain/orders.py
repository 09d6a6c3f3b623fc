"""An order, and the four parts of its size: filled + reserved + free + cancelled."""

import enum
from typing import Literal, NamedTuple

from surefill_contracts.derive.match import Action, TradeData

TimeInForce = Literal["gtc", "ioc", "fok"]
Status = Literal["open", "filled", "cancelled"]


class CancelReason(enum.StrEnum):
    REQUESTED = "requested"
    REPLACED = "replaced"
    DISCONNECTED = "disconnected"
    IOC = "ioc"
    FOK = "fok"
    POST_ONLY = "post_only"
    SELF_TRADE = "self_trade"
    EXPIRED = "expired"
    MARKET_CLOSED = "market_closed"
    KEY_REVOKED = "key_revoked"
    SIGNATURE_INVALID = "signature_invalid"
    SUBACCOUNT_MOVED = "subaccount_moved"
    NONCE_USED = "nonce_used"
    OVERFILLED = "overfilled"
    INSUFFICIENT_FUNDS = "insufficient_funds"
    GAS_BURNED = "gas_burned"
    MARKET_HALTED = "market_halted"
    STALE_STORE = "stale_store"
    """Only in orders that release 0.2.0 cancelled."""
    FORCED_RELEASE = "forced_release"


REMAINDER_REASONS = (CancelReason.IOC, CancelReason.FOK)
"""These cancel only the part of an immediate order that did not match."""


def build_order_key(owner: str, nonce: int) -> str:
    """Return the key by which the chain counts fills. No two orders may share it."""
    return f"{owner}:{nonce}"


class Party(NamedTuple):
    """One side of a market as one subaccount trades it. All orders of a party draw on the same funds."""

    symbol: str
    is_bid: bool
    owner: str
    subaccount_id: int
    recipient_id: int


class SignedOrder(NamedTuple):
    """The immutable terms of an order, as submitted."""

    id: str
    key: str
    symbol: str
    action: Action
    signature: bytes
    terms: TradeData
    post_only: bool
    time_in_force: TimeInForce

    @property
    def party(self) -> Party:
        action, terms = self.action, self.terms
        return Party(self.symbol, terms.is_bid, action.owner, action.subaccount_id, terms.recipient_id)


class Order(NamedTuple):
    signed: SignedOrder
    seq: int
    """Its time priority, which never changes."""
    created_at: float
    filled_before: int
    """The part of `filled` that no trade in the books accounts for."""
    filled: int
    reserved: int = 0
    """After a late fill this may exceed the unfilled amount, until the chain rejects the excess."""
    written_off: int = 0
    """Released without proof. It counts as cancelled, since it may yet fill."""
    cancel_reason: CancelReason | None = None
    is_suspended: bool = False
    """It is out of the book, since a rollback of the store may have lost its cancel."""

    @property
    def id(self) -> str:
        return self.signed.id

    @property
    def owner(self) -> str:
        return self.signed.action.owner

    @property
    def size(self) -> int:
        return self.signed.terms.desired_amount

    @property
    def free(self) -> int:
        if self.cancel_reason:
            return 0
        return max(0, self.signed.terms.desired_amount - self.filled - self.reserved - self.written_off)

    @property
    def is_live(self) -> bool:
        return bool(self.reserved or self.free)

    @property
    def status(self) -> Status:
        if self.filled >= self.size:
            return "filled"
        return "open" if self.is_live and not self.cancel_reason else "cancelled"


def assign_roles(order: Order, other: Order) -> tuple[Order, Order]:
    """Return the taker and the maker.

    The later order takes, unless it alone is post-only or the earlier one is an immediate order.
    """
    later, earlier = (order, other) if order.seq > other.seq else (other, order)
    if earlier.signed.time_in_force != "gtc" or (later.signed.post_only and not earlier.signed.post_only):
        return earlier, later
    return later, earlier
