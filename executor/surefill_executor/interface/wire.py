"""The executor's HTTP request, reply and event models."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, model_validator

from surefill_contracts.derive.match import Match
from surefill_executor.domain.states import OPEN as OPEN
from surefill_executor.domain.states import SIGNED as SIGNED
from surefill_executor.domain.states import UNSETTLED as UNSETTLED
from surefill_executor.domain.states import UNSIGNED as UNSIGNED
from surefill_executor.domain.states import EventType as EventType
from surefill_executor.domain.states import Position as Position
from surefill_executor.domain.states import Reason as Reason
from surefill_executor.domain.states import State as State
from surefill_infra.evm.values import Address, Hash, HexData, Int256, Uint256

MAX_ITEMS = 10_000
MAX_PARENTS = 1_000
MAX_LOOKUP_IDS = 1_000
MAX_WAIT_MS = 3_600_000

POSITION_HEADER = "Surefill-Position"
"""A `position` seen earlier. A journal whose history does not contain it returns 412 and does nothing."""

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def _reject_control_characters(text: str) -> str:
    if _CONTROL_CHARACTER.search(text):
        raise ValueError("must not contain control characters")
    return text


def _reject_dot_segments(text: str) -> str:
    if text in (".", ".."):
        raise ValueError("cannot be written in a URL")
    return text


def _reject_nul(text: str) -> str:
    if "\x00" in text:
        raise ValueError("must not contain a NUL character")
    return text


Label = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=256),
    AfterValidator(_reject_control_characters),
]
Id = Annotated[Label, AfterValidator(_reject_dot_segments)]
Reference = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024), AfterValidator(_reject_nul)
]
Cursor = Annotated[int, Field(ge=0, le=2**53)]


class SettlementRequest(Match, frozen=True):
    """A match to settle."""

    market: Label
    asset_address: Address
    module_address: Address
    taker_order_id: Label
    maker_order_id: Label
    id: Id | None = None
    depends_on: Annotated[tuple[Id, ...], Field(max_length=MAX_PARENTS)] = ()
    max_gas: Uint256 | None = None
    """The most gas that the match may use, in simulation and when mined."""


class ExecuteRequest(SettlementRequest, frozen=True, extra="allow"):
    """Unknown fields are ignored, except for those that look like a misspelt `id` or `depends_on`."""


class Fill(BaseModel, frozen=True):
    filled_account: Uint256
    amount_filled: Uint256
    price: Int256


class Revert(BaseModel, frozen=True):
    name: str | None
    """Null for an unknown selector."""
    args: tuple[str, ...]
    data: HexData


class Log(BaseModel, frozen=True):
    address: str
    name: str | None
    """Null for an event that no known ABI has."""
    args: dict[str, Any] | None
    topics: tuple[str, ...]
    data: str


class Summary(BaseModel, frozen=True):
    """What a settlement does. A tombstone does nothing, so all of its fields are empty."""

    kind: Literal["trade", "action", "call"] | None = None
    to: str | None = None
    contract: str | None = None
    function: str | None = None
    module: str | None = None
    """The module of an action."""
    value: Uint256 | None = None
    market: str | None = None
    taker_order_id: str | None = None
    maker_order_id: str | None = None
    fills: tuple[Fill, ...] = ()
    recovered: bool = False
    """The journal lost its transaction, and read it from the chain. Its caller may have booked it already."""


class SettlementStatus(Summary, frozen=True):
    """What a settlement does, and its current state."""

    id: str
    state: State
    final: bool
    """No reorg can change this outcome."""
    tx_hash: str | None
    """The transaction that mined; until then the newest attempt. For `dropped`, see `replaced_by`."""
    block_number: Uint256 | None
    block_hash: str | None
    replaced_by: str | None
    """The transaction that took the nonce."""
    reason: Reason | None
    detail: str | None
    revert: Revert | None
    logs: tuple[Log, ...] | None = None
    """The logs of this call, once it has succeeded. A trade has none."""
    gas_used: Uint256 | None = None
    fee_wei: Uint256 | None = None
    """Its share of what its transactions cost, with cancels, reverts and L1 fees. Null until one mines."""


class Event(SettlementStatus, frozen=True):
    """A change, and the settlement just after it. `type` is the new state, or a more specific type."""

    seq: int
    type: EventType
    at: float
    position: str
    corrects: State | None
    """On `corrected`: the outcome that was reported before."""
    operator: str | None
    reference: str | None


class Attempt(BaseModel, frozen=True):
    tx_hash: str
    kind: Literal["settle", "cancel", "adopted"]
    sender: str
    nonce: int
    max_fee_wei: Uint256
    tip_wei: Uint256 | None
    signed_at: float


class Settlement(SettlementStatus, frozen=True):
    seq: int
    depends_on: tuple[str, ...]
    unclaimed: bool
    """It succeeded, and the result was not delivered to any caller of `/execute`."""
    created_at: float
    updated_at: float


class SettlementRecord(Settlement, frozen=True):
    attempts: tuple[Attempt, ...]
    history: tuple[Event, ...]
    position: str


class Submitted(BaseModel, frozen=True):
    settlements: list[Settlement]
    position: str


class ListQuery(BaseModel, frozen=True):
    state: (
        Literal[
            "queued",
            "held",
            "pending",
            "uncertain",
            "success",
            "reverted",
            "dropped",
            "rejected",
            "released",
            "open",
            "unclaimed",
        ]
        | None
    ) = None
    order_id: Label | None = None
    tx_hash: Hash | None = None
    cursor: Cursor | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    order: Literal["oldest", "newest"] = "oldest"


class Page(BaseModel, frozen=True):
    settlements: list[Settlement]
    next_cursor: int | None


class LookupRequest(BaseModel, frozen=True, extra="forbid"):
    ids: Annotated[tuple[Id, ...], Field(max_length=MAX_LOOKUP_IDS)]


class Lookup(BaseModel, frozen=True):
    settlements: list[Settlement]
    unknown_ids: list[str]
    """An unknown id proves nothing, since its request may be in transit. Cancel the id to make sure."""
    history_unread: bool
    """While true, an id that is unknown or unsigned may still be found on chain."""
    position: str


class ExecuteReply(SettlementStatus, frozen=True):
    """`accepted` is true only for a success. `error` is present only when the call cannot mine."""

    accepted: bool
    receipt_status: Literal["success", "reverted", "timeout", "dropped"] | None
    position: str | None
    """Null when the store could not be reached."""
    error: str | None = Field(default=None, exclude_if=lambda error: error is None)


class Release(BaseModel, frozen=True):
    reference: Reference
    """What the operator checked."""


class ResolveRequest(BaseModel, frozen=True):
    tx_hash: Hash | None = None
    id: Id | None = None

    @model_validator(mode="after")
    def _require_one_selector(self) -> Self:
        if (self.tx_hash is None) == (self.id is None):
            raise ValueError("give either tx_hash or id")
        return self


class ReceiptSeen(BaseModel, frozen=True):
    tx_hash: str
    succeeded: bool
    block_number: int
    canonical: bool
    deep: bool


class EvidenceSeen(BaseModel, frozen=True):
    sender: str
    nonce: int
    head: int
    nonce_used: bool
    hashes: tuple[str, ...]
    """Every hash signed for the nonce, newest first."""
    receipts: tuple[ReceiptSeen, ...]
    nonce_user: str | None


class Resolution(BaseModel, frozen=True):
    settlements: list[SettlementRecord]
    evidence: EvidenceSeen | None
    """Null when nothing was signed, or no node responded."""
    verdict: str
    action: str
    """What the executor did about it."""


class Recover(BaseModel, frozen=True, extra="forbid"):
    from_block: Cursor | None = None
    """The first block that may hold a settlement of the lost journal. Null means a first start."""
    no_data_loss: Annotated[bool, Field(strict=True)] = False
    """The journal was not restored, so what is held may be signed."""
    force: Annotated[bool, Field(strict=True)] = False
    """Accept `no_data_loss` even though the rollback is proven."""

    @model_validator(mode="after")
    def _require_one_action(self) -> Self:
        if ("from_block" in self.model_fields_set) == self.no_data_loss:
            raise ValueError("give either from_block or no_data_loss")
        if self.force and not self.no_data_loss:
            raise ValueError("force applies only to no_data_loss")
        return self


class NewMatcherStart(BaseModel, frozen=True, extra="forbid"):
    id: Id


class MatcherStart(BaseModel, frozen=True):
    id: str
    at: float
    is_gap: bool
    """True if this entry marks a rollback of the journal, which may have lost starts."""


class MatcherStarts(BaseModel, frozen=True):
    starts: list[MatcherStart]
    """Newest first."""
    is_complete: bool
    """False until the journal has been compared with the chain, which may add a gap."""


class TransactionsQuery(BaseModel, frozen=True, extra="forbid"):
    since: Cursor | None = None
    """In seconds of chain time, inclusive."""
    until: Cursor | None = None
    """Exclusive."""
    cursor: Cursor | None = None
    limit: Annotated[int, Field(ge=1, le=1000)] = 1000


class Share(BaseModel, frozen=True):
    id: str
    gas_used: Uint256
    fee_wei: Uint256


class MinedTransaction(BaseModel, frozen=True):
    """One of the executor's transactions, and what it cost. It may be a cancel, or have reverted."""

    sender: str
    nonce: int
    tx_hash: str
    kind: Literal["settle", "cancel", "adopted", "no_op"]
    """A `no_op` opens or fences an epoch, fills a gap in the nonces, or funds another key."""
    block_number: int
    time: int
    gas_used: Uint256
    fee_wei: Uint256
    value: Uint256
    """The wei that its successful calls carried."""
    settlements: tuple[Share, ...]


class TransactionPage(BaseModel, frozen=True):
    transactions: list[MinedTransaction]
    next_cursor: int | None


class Prune(BaseModel, frozen=True):
    older_than_days: Annotated[float, Field(ge=0, le=36_500, strict=True)]


class Pruned(BaseModel, frozen=True):
    settlements: int


class Health(BaseModel, frozen=True):
    status: Literal["ok"] = "ok"
    service: Literal["executor"] = "executor"


class KeyStatus(BaseModel, frozen=True):
    address: str
    owned_here: bool
    can_sign: bool
    chain_nonce: int | None
    open_transactions: int
    balance_wei: Uint256 | None
    window: int | None
    blocked_by: str | None


class NodeStatus(BaseModel, frozen=True):
    name: str
    healthy: bool
    failure: str | None
    calls: int


class HistoryProgress(BaseModel, frozen=True):
    """The search for a key's nonces that the journal lacks."""

    key: str
    nonces_read: int
    nonces_total: int
    block: int
    """The lowest block searched so far."""


class AlertStatus(BaseModel, frozen=True):
    name: str
    subject: str
    cause: str


class RollbackStatus(BaseModel, frozen=True):
    cause: str
    is_proven: bool
    """False if a crash that lost nothing would look the same."""
    held_count: int


class Status(BaseModel, frozen=True):
    position: str
    chain_id: int
    head: int | None
    finalized: int
    confirmations: str
    batcher: str | None
    dry_run: bool
    paused_by: str | None
    receipt_timeout_ms: int
    open: dict[State, int]
    unclaimed: int
    oldest_open_s: float
    keys: list[KeyStatus]
    nodes: list[NodeStatus]
    alerts: list[AlertStatus]
    history_unread: bool = False
    """Until each key's history is read and its opening no-op is confirmed, nothing is signed or rejected."""
    rollback: RollbackStatus | None = None
    """Set while the journal is or may be rolled back, and that affects an open settlement."""
    reading_history: list[HistoryProgress] = Field(default_factory=list)
