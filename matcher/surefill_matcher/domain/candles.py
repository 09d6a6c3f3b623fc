"""A candle aggregates a market's trades over an interval, by match time."""

from typing import Literal, NamedTuple, Self

from surefill_infra.evm.values import ONE

Interval = Literal["1m", "5m", "15m", "1h", "4h", "1d"]

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86400
INTERVALS_S: dict[Interval, int] = {
    "1m": MINUTE_S,
    "5m": 5 * MINUTE_S,
    "15m": 15 * MINUTE_S,
    "1h": HOUR_S,
    "4h": 4 * HOUR_S,
    "1d": DAY_S,
}
"""Each interval is a multiple of the previous one."""


class Candle(NamedTuple):
    open: int
    high: int
    low: int
    close: int
    volume: int
    quote_volume: int
    trades: int
    opened_at: float
    closed_at: float

    @classmethod
    def from_trade(cls, price: int, size: int, matched_at: float) -> Self:
        return cls(price, price, price, price, size, price * size // ONE, 1, matched_at, matched_at)


def merge_candles(candle: Candle, other: Candle) -> Candle:
    """Trades may be booked out of order. For equal match times, those of `other` count as later."""
    first = other if other.opened_at < candle.opened_at else candle
    last = other if other.closed_at >= candle.closed_at else candle
    return Candle(
        open=first.open,
        high=max(candle.high, other.high),
        low=min(candle.low, other.low),
        close=last.close,
        volume=candle.volume + other.volume,
        quote_volume=candle.quote_volume + other.quote_volume,
        trades=candle.trades + other.trades,
        opened_at=first.opened_at,
        closed_at=last.closed_at,
    )


def floor_to_interval(time: float, interval_s: int) -> int:
    return int(time // interval_s) * interval_s
