"""Converts domain values to wire models. The values are trusted, and so not validated again."""

from collections.abc import Iterable

from surefill_executor.interface.wire import RollbackStatus
from surefill_matcher.domain.candles import Candle
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import CancelReason, Order
from surefill_matcher.domain.reservations import Reservation
from surefill_matcher.domain.rollbacks import count_suspended_orders
from surefill_matcher.domain.trades import build_trades
from surefill_matcher.interface import wire


def build_order(order: Order) -> wire.Order:
    signed, size, status, free = order.signed, order.size, order.status, order.free
    # While a correction is being applied, the sums may briefly exceed the size.
    filled = min(order.filled, size)
    reserved = min(order.reserved, size - filled)
    return wire.construct_trusted(
        wire.Order,
        order_id=signed.id,
        symbol=signed.symbol,
        owner_address=order.owner,
        subaccount_id=signed.action.subaccount_id,
        nonce=signed.action.nonce,
        side="buy" if signed.terms.is_bid else "sell",
        price=signed.terms.limit_price,
        size=size,
        post_only=signed.post_only,
        time_in_force=signed.time_in_force,
        expiry=signed.action.expiry,
        status=status,
        filled_amount=filled,
        reserved_amount=reserved,
        remaining_amount=free,
        cancelled_amount=size - filled - reserved - free,
        cancel_reason=(order.cancel_reason or CancelReason.FORCED_RELEASE) if status == "cancelled" else None,
        suspended=order.is_suspended and status == "open",
        created_at=order.created_at,
    )


def get_rollback_status(ledger: Ledger) -> RollbackStatus | None:
    if not ledger.rollbacks or not (order_count := count_suspended_orders(ledger)):
        return None
    rollback = ledger.rollbacks[-1]
    return RollbackStatus(cause=rollback.cause, is_proven=rollback.is_proven, held_count=order_count)


def build_levels(sizes: Iterable[tuple[int, int]]) -> list[wire.Level]:
    return [wire.construct_trusted(wire.Level, price=price, size=size) for price, size in sizes]


def build_ticker(book: wire.Book, day: Candle | None, last_price: int | None, *, halted: bool) -> wire.Ticker:
    return wire.construct_trusted(
        wire.Ticker,
        symbol=book.symbol,
        halted=halted,
        best_bid=next(iter(book.bids), None),
        best_ask=next(iter(book.asks), None),
        last_price=last_price,
        open_24h=day.open if day else None,
        high_24h=day.high if day else None,
        low_24h=day.low if day else None,
        volume_24h=day.volume if day else 0,
        quote_volume_24h=day.quote_volume if day else 0,
        trades_24h=day.trades if day else 0,
    )


def build_wire_trades(reservation: Reservation, taker: Order) -> list[wire.Trade]:
    return [
        wire.construct_trusted(wire.Trade, **trade._asdict()) for trade in build_trades(reservation, taker)
    ]
