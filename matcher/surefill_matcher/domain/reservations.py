"""A reservation: the amounts reserved for one settlement, and its stage after each outcome."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from surefill_contracts.derive.match import FillDetail, Match, OrderData
from surefill_matcher.domain.orders import Order


class Stage(enum.StrEnum):
    RESERVED = "reserved"
    FAILED = "failed"
    """Proven not to have settled, and still reserved until the failure is diagnosed."""
    FILLED = "filled"
    RELEASED = "released"
    WRITTEN_OFF = "written_off"


RESERVING = frozenset({Stage.RESERVED, Stage.FAILED})


class Fill(NamedTuple):
    maker_id: str
    amount: int
    price: int
    maker_fee: int
    taker_fee: int


class Reservation(NamedTuple):
    id: str
    """Also the id of its settlement."""
    symbol: str
    taker_id: str
    fills: tuple[Fill, ...]
    manager_data: bytes
    created_at: float
    created_block: int
    epoch: int
    """The epoch of the journal that it is posted to. In any other epoch it is an orphan."""
    max_gas: int | None = None
    """None in a reservation that release 0.1.0 made."""
    stage: Stage = Stage.RESERVED
    forced: bool = False
    seq: int = 0
    """The journal sequence number at which the fields below were reported."""
    state: str | None = None
    reason: str | None = None
    revert: bytes | None = None
    tx_hash: str | None = None
    block_number: int | None = None
    final: bool = False
    first_trade_id: int | None = None
    gas_used: int = 0
    restored: bool = False
    """It predates a rollback of the store, so it may since have failed, and its orders been cancelled."""

    @property
    def amounts(self) -> dict[str, int]:
        """By order id, the taker's first."""
        makers = {fill.maker_id: fill.amount for fill in self.fills}
        return {self.taker_id: sum(makers.values()), **makers}

    @property
    def is_live(self) -> bool:
        return not self.final or self.stage is Stage.FAILED


class Outcome(enum.Enum):
    SETTLED = enum.auto()
    FAILED = enum.auto()
    RELEASED_BY_OPERATOR = enum.auto()


class SettlementUpdate(NamedTuple):
    """A settlement's status at sequence number `seq` of the executor's journal."""

    id: str
    seq: int
    outcome: Outcome | None
    """None while the settlement is open."""
    state: str
    reason: str | None
    revert: bytes | None
    tx_hash: str | None
    block_number: int | None
    final: bool
    gas_used: int
    awaits_repost: bool
    """The executor's store was rolled back, and it will sign this only if it is posted again."""


def compute_next_stage(reservation: Reservation, outcome: Outcome | None) -> Stage:
    if outcome is None:
        # This includes a reorg: the stage stays until the settlement has a new outcome.
        return reservation.stage
    if outcome is Outcome.SETTLED:
        return Stage.FILLED
    if outcome is Outcome.RELEASED_BY_OPERATOR or reservation.forced:
        return Stage.WRITTEN_OFF
    return Stage.RELEASED if reservation.stage is Stage.RELEASED else Stage.FAILED


def build_match(
    taker: Order, fills: Sequence[Fill], orders: Mapping[str, Order], manager_data: bytes
) -> Match:
    signed_orders = [taker.signed, *(orders[fill.maker_id].signed for fill in fills)]
    details = tuple(
        FillDetail(
            filled_account=maker.action.subaccount_id,
            amount_filled=fill.amount,
            price=fill.price,
            fee=fill.maker_fee,
        )
        for maker, fill in zip(signed_orders[1:], fills, strict=True)
    )
    return Match(
        actions=tuple(signed.action for signed in signed_orders),
        signatures=tuple(signed.signature for signed in signed_orders),
        order_data=OrderData(
            taker_account=taker.signed.action.subaccount_id,
            taker_fee=sum(fill.taker_fee for fill in fills),
            fill_details=details,
            manager_data=manager_data,
        ),
    )
