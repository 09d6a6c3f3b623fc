"""What matching skips after a failure that is no trader's fault. Each backoff expires, and none is stored."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.probes import Probe

Kind = enum.Enum("Kind", "MARKET LOW_PRICES HIGH_PRICES PRICE ACCOUNT ORDER CAPPED_ORDER PAIR")
"""LOW_PRICES and HIGH_PRICES end at the price of their probe. A CAPPED_ORDER skips only others like it."""


class Scope(NamedTuple):
    symbol: str
    kind: Kind
    key: Hashable = None


class Backoff(NamedTuple):
    duration_s: float = 60
    probe: Probe | None = None
    """The backoff ends early once this probe no longer fails with `revert`."""
    revert: bytes = b""
    control: Probe | None = None
    """It also ends once this probe fails with `revert`, as when the band has moved past a price range."""
    started_at: float = 0


def get_pair_scope(taker: Order, maker: Order) -> Scope:
    return Scope(taker.signed.symbol, Kind.PAIR, frozenset((taker.id, maker.id)))


class Backoffs(dict[Scope, Backoff]):
    def start_backoff(self, scope: Scope, backoff: Backoff) -> None:
        """Add `backoff`. Of two price ranges that concurrent diagnoses found, keep the wider one."""
        sign = {Kind.LOW_PRICES: 1, Kind.HIGH_PRICES: -1}.get(scope.kind, 0)
        bound = self.get_price_bound(scope.symbol, scope.kind)
        if not (bound and backoff.probe and sign * bound > sign * backoff.probe.leg.price):
            self[scope] = backoff

    def is_halted(self, symbol: str) -> bool:
        return Scope(symbol, Kind.MARKET) in self

    def get_price_bound(self, symbol: str, kind: Kind) -> int | None:
        backoff = self.get(Scope(symbol, kind))
        return backoff.probe.leg.price if backoff and backoff.probe else None

    def is_blocked(self, taker: Order, maker: Order) -> bool:
        symbol, price, orders = maker.signed.symbol, maker.signed.terms.limit_price, (taker, maker)
        return bool(self) and (
            self.is_halted(symbol)
            or price <= (self.get_price_bound(symbol, Kind.LOW_PRICES) or 0)
            or price >= (self.get_price_bound(symbol, Kind.HIGH_PRICES) or price + 1)
            or Scope(symbol, Kind.PRICE, price) in self
            or any(Scope(symbol, Kind.ACCOUNT, order.signed.party) in self for order in orders)
            or any(Scope(symbol, Kind.ORDER, order.id) in self for order in orders)
            or all(Scope(symbol, Kind.CAPPED_ORDER, order.id) in self for order in orders)
            or get_pair_scope(taker, maker) in self
        )

    def count_parked_pairs(self) -> int:
        return sum(s.kind is Kind.PAIR and not b.probe and b.duration_s >= 60 for s, b in self.items())
