"""The matcher's request and response models. An `Amount` is a decimal string in whole units."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from surefill_contracts.derive.match import Action
from surefill_executor.interface.wire import AlertStatus, Cursor, Id, Label, RollbackStatus
from surefill_infra.evm.values import Address, Hash, HexData, Uint256
from surefill_matcher.domain.amounts import Amount
from surefill_matcher.domain.candles import Interval
from surefill_matcher.domain.ledger import AuditKind
from surefill_matcher.domain.markets import Market
from surefill_matcher.domain.orders import CancelReason, Status, TimeInForce

Model = TypeVar("Model", bound=BaseModel)

MAX_SIGNATURE_BYTES = 4096
MAX_BATCH_ITEMS = 500
OWNER_HEADER = "Surefill-Owner"
"""Holds the fields of an `OwnerProof`, joined by colons."""

Side = Literal["buy", "sell"]
MessageType = Literal["snapshot", "resumed", "update", "amendment", "correction"]
Channel = Literal["book", "trades", "orders"]


def construct_trusted(model: type[Model], **values: Any) -> Model:
    """Build `model` from a value for every field, without validation. Faster than `model_construct`."""
    instance = model.__new__(model)
    instance.__setstate__({"__dict__": values, "__pydantic_fields_set__": set(values)})
    return instance


def _check_signature_length(signature: bytes) -> bytes:
    if len(signature) > MAX_SIGNATURE_BYTES:
        raise ValueError(f"is longer than {MAX_SIGNATURE_BYTES} bytes: it has {len(signature)}")
    return signature


def _normalize_keyword(value: object) -> object:
    return value.strip().lower() or None if isinstance(value, str) else value


def _normalize_interval(value: object) -> object:
    """Accept "H" and "D", which charting tools use. "M" is not accepted, since it means a month."""
    return value.strip().replace("H", "h").replace("D", "d") if isinstance(value, str) else value


Signature = Annotated[HexData, AfterValidator(_check_signature_length)]
Limit = Annotated[int, Field(ge=1, le=1000)]


class OrderRequest(BaseModel, frozen=True, extra="forbid"):
    """Unknown fields are rejected, since an order with a misspelled `post_only` would trade."""

    action_json: Action
    signature: Signature
    order_id: Id | None = None
    post_only: bool | None = None
    time_in_force: Annotated[TimeInForce | None, BeforeValidator(_normalize_keyword)] = None


class CancelRequest(BaseModel, frozen=True):
    """Cancels the order with this nonce; or, with `all`, every order, and then the nonce is any new one."""

    owner_address: Address
    nonce: Uint256
    signature: Signature
    all: bool = False
    expiry: Uint256 | None = None
    symbol: Label | None = None
    """With `all`: only this market's orders. The signature is then a `CancelMarket`."""

    @model_validator(mode="after")
    def _require_expiry_for_all(self) -> Self:
        if self.all and self.expiry is None:
            raise ValueError("a request to cancel all needs an expiry")
        return self


class ReplaceRequest(OrderRequest, frozen=True):
    """The new order, and the signed `CancelOrder` of the same owner's order that it replaces."""

    cancel_nonce: Uint256
    cancel_signature: Signature


class BatchRequest(BaseModel, frozen=True, extra="forbid"):
    cancels: Annotated[list[CancelRequest], Field(max_length=MAX_BATCH_ITEMS)] = []
    replaces: Annotated[list[ReplaceRequest], Field(max_length=MAX_BATCH_ITEMS)] = []
    orders: Annotated[list[OrderRequest], Field(max_length=MAX_BATCH_ITEMS)] = []

    @model_validator(mode="after")
    def _check_item_count(self) -> Self:
        if len(self.cancels) + len(self.replaces) + len(self.orders) > MAX_BATCH_ITEMS:
            raise ValueError(f"holds more than {MAX_BATCH_ITEMS} cancels, replaces and orders")
        return self


class OwnerProof(BaseModel, frozen=True):
    """A signed `ReadOrders`."""

    owner_address: Address
    expiry: Uint256
    signature: Signature


class Order(BaseModel, frozen=True):
    """`size` = `filled_amount` + `reserved_amount` + `remaining_amount` + `cancelled_amount`."""

    order_id: str
    symbol: str
    owner_address: str
    subaccount_id: Uint256
    nonce: Uint256
    side: Side
    price: Amount
    size: Amount
    post_only: bool
    time_in_force: TimeInForce
    expiry: Uint256
    status: Status
    filled_amount: Amount
    reserved_amount: Amount
    remaining_amount: Amount
    cancelled_amount: Amount
    cancel_reason: CancelReason | None
    suspended: bool = False
    """It is open but out of the book, since the store may be rolled back. Posting it again resumes it."""
    created_at: float


class Placed(BaseModel, frozen=True):
    order: Order


class Cancelled(BaseModel, frozen=True):
    cancelled: int
    """How many open orders this request cancelled."""
    order: Order | None
    """Null for `all`."""


class Replaced(BaseModel, frozen=True):
    order: Order
    replaced: Order


class ItemRefusal(BaseModel, frozen=True):
    status: int
    """The HTTP status that the item would have had alone. After a 503, send the item again."""
    error: str
    field: str | None


class BatchResult(BaseModel, frozen=True):
    """A result for each item, in the order of the request."""

    cancels: list[Cancelled | ItemRefusal]
    replaces: list[Replaced | ItemRefusal]
    orders: list[Placed | ItemRefusal]


class FillsQuery(BaseModel, frozen=True):
    symbol: Label | None = None
    limit: Limit = 100
    cursor: Cursor | None = None


class OrdersQuery(FillsQuery, frozen=True):
    status: Annotated[Literal["open"] | None, BeforeValidator(_normalize_keyword)] = None


class Orders(BaseModel, frozen=True):
    orders: list[Order]
    next_cursor: int | None


class Fill(BaseModel, frozen=True):
    """One owner's side of a trade."""

    trade_id: int
    order_id: str
    symbol: str
    side: Side
    role: Literal["maker", "taker"]
    price: Amount
    size: Amount
    fee: Amount
    settlement_id: str
    tx_hash: str
    block_number: Uint256
    final: bool
    matched_at: float


class Fills(BaseModel, frozen=True):
    fills: list[Fill]
    next_cursor: int | None


class Level(BaseModel, frozen=True):
    price: Amount
    size: Amount


class BookQuery(BaseModel, frozen=True):
    symbol: Label | None = None
    depth: Annotated[int, Field(ge=1, le=10_000)] = 1000


class Book(BaseModel, frozen=True):
    symbol: str
    bids: list[Level]
    asks: list[Level]


class Trade(BaseModel, frozen=True):
    trade_id: int
    symbol: str
    price: Amount
    size: Amount
    aggressor_side: Side
    taker_order_id: str
    maker_order_id: str
    taker_fee: Amount
    maker_fee: Amount
    settlement_id: str
    tx_hash: str
    block_number: Uint256
    final: bool
    """No reorg can reverse it."""
    matched_at: float


class TradesQuery(BaseModel, frozen=True):
    symbol: Label | None = None
    limit: Limit = 100
    before_trade_id: Cursor | None = None


class Trades(BaseModel, frozen=True):
    trades: list[Trade]
    """Newest first."""
    next_before_trade_id: int | None


class TickerQuery(BaseModel, frozen=True):
    symbol: Label | None = None


class Ticker(BaseModel, frozen=True):
    symbol: str
    halted: bool
    """Every trade fails at the venue for now, so nothing matches."""
    best_bid: Level | None
    best_ask: Level | None
    last_price: Amount | None
    open_24h: Amount | None
    high_24h: Amount | None
    low_24h: Amount | None
    volume_24h: Amount
    quote_volume_24h: Amount
    trades_24h: int


class CandlesQuery(BaseModel, frozen=True):
    symbol: Label | None = None
    interval: Annotated[Interval, BeforeValidator(_normalize_interval)] = "1m"
    limit: Limit = 100
    before: Annotated[int, Field(ge=0, lt=10**10)] | None = None
    """In Unix seconds. Only candles that start earlier are returned."""


class Candle(BaseModel, frozen=True):
    start: int
    """In Unix seconds."""
    open: Amount
    high: Amount
    low: Amount
    close: Amount
    volume: Amount
    quote_volume: Amount
    trades: int


class Candles(BaseModel, frozen=True):
    symbol: str
    interval: Interval
    candles: list[Candle]
    """Newest first."""
    next_before: int | None


class Markets(BaseModel, frozen=True):
    markets: list[Market]
    chain_id: int
    matching_address: str
    trade_module_address: str


class Health(BaseModel, frozen=True):
    status: Literal["ok", "degraded"]
    role: Literal["active", "standby"]
    open_orders: int
    rollback: RollbackStatus | None = None
    """Set while orders are suspended. Its `held_count` counts them."""
    reservations: int
    alerts: list[AlertStatus]


class Recover(BaseModel, frozen=True, extra="forbid"):
    no_data_loss: Literal[True]
    force: bool = False
    """Required where the rollback is proven."""


class Recovered(BaseModel, frozen=True):
    resumed_orders: int


class Command(BaseModel, frozen=True, extra="forbid"):
    """From a client of `/v1/ws`."""

    op: Literal["subscribe", "unsubscribe", "sign_in", "cancel_on_disconnect"]
    channel: Channel | None = None
    symbol: Label | None = None
    since_seq: Cursor | None = None
    owner_address: Address | None = None
    signature: Signature | None = None
    enabled: bool | None = None
    timeout_s: Annotated[int, Field(ge=2, le=300)] | None = None
    """How long the connection may leave pings unanswered before it counts as lost."""


class Notice(BaseModel, frozen=True):
    """From `/v1/ws`, about the connection."""

    type: Literal["hello", "signed_in", "unsubscribed", "armed", "disarmed", "error"]
    challenge: Hash | None = None
    error: str | None = None
    status: int | None = None
    """The HTTP status that the error would have had."""


class Message(BaseModel, frozen=True):
    """From `/v1/ws`, on a channel. After a snapshot or `resumed`, each `seq` is one above the last."""

    type: MessageType
    channel: Channel
    symbol: str | None = None
    seq: int
    bids: list[Level] = []
    asks: list[Level] = []
    trades: list[Trade] = []
    taken_back: list[Trade] = []
    orders: list[Order] = []


class Reserved(BaseModel, frozen=True):
    settlement_id: str
    symbol: str
    taker_order_id: str
    maker_order_ids: list[str]
    size: Amount
    state: str | None
    """The last state that the executor reported, if any."""
    tx_hash: str | None
    orphaned: bool
    reason: str
    created_at: float
    age_s: float


class PageQuery(BaseModel, frozen=True):
    cursor: Cursor = 0
    limit: Limit = 1000


class Reservations(BaseModel, frozen=True):
    reservations: list[Reserved]
    next_cursor: int | None


class Party(BaseModel, frozen=True):
    order_id: str
    module: str
    owner_address: str
    subaccount_id: Uint256
    nonce: Uint256
    filled_before: Amount
    """The amount that the chain had filled on the nonce before this matcher accepted the order."""
    filled_amount: Amount
    reserved_amount: Amount


class Parties(BaseModel, frozen=True):
    orders: list[Party]
    next_cursor: int | None


class BookedFill(Trade, frozen=True):
    taker: Party
    maker: Party


class BookedFills(BaseModel, frozen=True):
    fills: list[BookedFill]
    next_cursor: int | None


class AuditRow(BaseModel, frozen=True):
    at: float
    kind: AuditKind
    settlement_id: str
    detail: str
    tx_hash: str | None
    block_number: Uint256 | None
    first_trade_id: int | None


class AuditRows(BaseModel, frozen=True):
    rows: list[AuditRow]
    next_cursor: int | None


class FailingOwner(BaseModel, frozen=True):
    owner_address: str
    failures: int
    wasted_gas: int
    reason: CancelReason
    detail: str
    """`reason` and `detail` describe its last failure."""
    failed_at: float
    suspended_until: float | None


class FailingOwners(BaseModel, frozen=True):
    owners: list[FailingOwner]
    failures: dict[str, int]
    """By reason. Like `wasted_gas`, it includes failures that are attributed to no owner."""
    wasted_gas: int


class ResumeMarket(BaseModel, frozen=True, extra="forbid"):
    symbol: str


class MarketResumed(BaseModel, frozen=True):
    symbol: str
    was_halted: bool
    ended_backoffs: int
