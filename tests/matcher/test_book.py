"""The order book, compared with a reference model that sorts every order at each step."""

from collections import Counter
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from surefill_infra.evm.values import ONE
from surefill_matcher.domain import cancellation
from surefill_matcher.domain.amounts import from_text, to_text
from surefill_matcher.domain.orders import CancelReason
from surefill_matcher.domain.owners import Fault
from surefill_matcher.domain.reservations import Stage
from surefill_matcher.read_model import views
from tests.matcher.offline import SYMBOL, OfflineMatcher

MAX_MAKERS = 3
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@dataclass
class ReferenceOrder:
    id: str
    owner: int
    is_bid: bool
    price: int
    kind: str
    expiry: int
    free: int
    reserved: int = 0
    filled: int = 0
    cancelled: int = 0
    closed: bool = False

    def close(self):
        self.closed, self.cancelled, self.free = True, self.cancelled + self.free, 0


class BookStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.engine, self.orders, self.fills, self.now = OfflineMatcher(max_makers=MAX_MAKERS), [], [], 0

    def find_best(self, is_bid):
        side = [order for order in self.orders if order.free and order.is_bid == is_bid]
        return min(side, key=lambda order: -order.price if is_bid else order.price, default=None)

    def find_crossed_pair(self):
        bid, ask = self.find_best(True), self.find_best(False)
        return bid and ask and bid.price >= ask.price and sorted((bid, ask), key=lambda order: int(order.id))

    def match_crossed_orders(self):
        while pair := self.find_crossed_pair():
            maker, taker = pair
            if taker.kind == "post_only" != maker.kind:
                maker, taker = taker, maker
            if taker.owner == maker.owner or taker.kind == "post_only":
                taker.close()
                continue
            amount = min(taker.free, maker.free)
            self.fills.append((taker.id, maker.id, amount, maker.price))
            for order in pair:
                order.free, order.reserved = order.free - amount, order.reserved + amount

    def cancel_ioc_and_expired(self):
        for order in self.orders:
            if order.free and (order.kind == "ioc" or order.expiry <= self.now):
                order.close()

    def list_open_reservations(self):
        return [r for r in self.engine.ledger.reservations.values() if r.stage is Stage.RESERVED]

    @rule(
        owner=st.integers(1, 6),
        is_bid=st.booleans(),
        price=st.integers(1, 4),
        size=st.integers(1, 9),
        kind=st.sampled_from(["gtc", "gtc", "gtc", "ioc", "post_only"]),
        lifetime_s=st.sampled_from([1, 3, 1000]),
    )
    def place_order(self, owner, is_bid, price, size, kind, lifetime_s):
        id = self.engine.place_order(owner, is_bid, price, size, kind=kind, expiry=self.now + lifetime_s)
        self.orders.append(
            order := ReferenceOrder(id, owner, is_bid, price, kind, self.now + lifetime_s, free=size)
        )
        if kind == "post_only" and self.find_crossed_pair():
            order.close()
        self.match_crossed_orders()
        self.cancel_ioc_and_expired()

    @precondition(lambda self: self.orders)
    @rule(data=st.data())
    def cancel_order(self, data):
        order = data.draw(st.sampled_from(self.orders))
        cancellation.cancel_order(self.engine.ledger, order.id, CancelReason.REQUESTED)
        order.close()

    @rule()
    def advance_clock(self):
        self.now += 1
        self.engine.advance_clock(1)
        self.cancel_ioc_and_expired()

    @precondition(list_open_reservations)
    @rule(data=st.data(), outcome=st.sampled_from(["success", "reverted", "released"]))
    def settle_reservation(self, data, outcome):
        reservation = data.draw(st.sampled_from(self.list_open_reservations()))
        amount_field = {"success": "filled", "reverted": "free", "released": "cancelled"}[outcome]
        for id, amount in reservation.amounts.items():
            order = self.orders[int(id)]
            order.reserved -= amount
            setattr(order, amount_field, getattr(order, amount_field) + amount)
            if order.closed:
                order.close()
        if outcome != "reverted":
            self.engine.apply_status(reservation.id, outcome)
            return
        # An immediate taker that is not at fault is matched again, which test_failures.py covers.
        is_immediate = self.orders[int(reservation.taker_id)].kind == "ioc"
        culprit = reservation.taker_id if is_immediate else data.draw(st.sampled_from([*reservation.amounts]))
        self.engine.fail_reservation(reservation.id, [Fault(culprit, CancelReason.EXPIRED, "")])
        # A released amount of an expired order is cancelled by the next expiry pass.
        self.engine.advance_clock(0)
        self.orders[int(culprit)].close()
        self.cancel_ioc_and_expired()
        self.match_crossed_orders()

    @invariant()
    def check_price_time_priority(self):
        reservations = self.engine.ledger.reservations.values()
        assert [(r.taker_id, *fill[:3]) for r in reservations for fill in r.fills] == self.fills
        assert all(len(reservation.fills) <= MAX_MAKERS for reservation in reservations)

    @invariant()
    def check_amounts_sum_to_size(self):
        for reference in self.orders:
            order = views.build_order(self.engine.ledger.orders[reference.id])
            amounts = (
                order.filled_amount,
                order.reserved_amount,
                order.remaining_amount,
                order.cancelled_amount,
            )
            assert amounts == (reference.filled, reference.reserved, reference.free, reference.cancelled)
            assert sum(amounts) == order.size

    @invariant()
    def check_levels_and_counts(self):
        ledger = self.engine.ledger
        assert ledger.live_order_count == sum(bool(order.free or order.reserved) for order in self.orders)
        for is_bid in (True, False):
            sizes = Counter()
            for order in self.orders:
                sizes[order.price] += order.free * (order.is_bid == is_bid)
            assert ledger.books[SYMBOL].get_side(is_bid).list_levels() == sorted(
                (+sizes).items(), reverse=is_bid
            )


TestBookEqualsReference = BookStateMachine.TestCase
TestBookEqualsReference.settings = settings(QUICK, max_examples=60, stateful_step_count=60)


@QUICK
@given(
    prices=st.lists(st.integers(1, 10**24), min_size=1, max_size=5),
    size=st.integers(1, 10**24),
    bps=st.integers(0, 10_000),
    worst_fee=st.integers(0, 10**21),
)
def test_a_fee_never_exceeds_worst_fee(prices, size, bps, worst_fee):
    engine = OfflineMatcher(maker_fee_bps=bps, taker_fee_bps=bps)
    for price in prices:
        engine.place_order(1, True, price, size, worst_fee=worst_fee)
    engine.place_order(2, False, 1, size * len(prices), worst_fee=worst_fee)
    fills = engine.newest.fills
    assert sum(fill.taker_fee for fill in fills) * ONE // (size * len(prices)) <= worst_fee
    for fill in fills:
        assert fill.maker_fee * ONE // size <= worst_fee
        if fill.price * bps // 10_000 < worst_fee:
            assert fill.maker_fee == fill.taker_fee == fill.price * size // ONE * bps // 10_000


@QUICK
@given(st.integers(0, 2**255))
def test_an_amount_round_trips_through_text(amount):
    assert from_text(to_text(amount)) == amount
