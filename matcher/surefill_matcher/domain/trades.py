"""The trades of a filled reservation: one for each maker."""

from typing import Literal, NamedTuple

from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.reservations import Reservation


class Trade(NamedTuple):
    trade_id: int
    symbol: str
    price: int
    size: int
    aggressor_side: Literal["buy", "sell"]
    taker_order_id: str
    maker_order_id: str
    taker_fee: int
    maker_fee: int
    settlement_id: str
    tx_hash: str
    block_number: int
    final: bool
    matched_at: float


def build_trades(reservation: Reservation, taker: Order) -> list[Trade]:
    """Return an empty list unless `reservation` is filled."""
    first_id, tx_hash, block = reservation.first_trade_id, reservation.tx_hash, reservation.block_number
    if first_id is None or tx_hash is None or block is None:
        return []
    return [
        Trade(
            trade_id=trade_id,
            symbol=reservation.symbol,
            price=fill.price,
            size=fill.amount,
            aggressor_side="buy" if taker.signed.terms.is_bid else "sell",
            taker_order_id=taker.id,
            maker_order_id=fill.maker_id,
            taker_fee=fill.taker_fee,
            maker_fee=fill.maker_fee,
            settlement_id=reservation.id,
            tx_hash=tx_hash,
            block_number=block,
            final=reservation.final,
            matched_at=reservation.created_at,
        )
        for trade_id, fill in enumerate(reservation.fills, first_id)
    ]
