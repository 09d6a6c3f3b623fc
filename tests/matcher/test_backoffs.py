"""Failures that are attributed to no trader: which orders are skipped, and for how long."""

import pytest

from surefill_matcher.domain import failures
from surefill_matcher.domain.backoffs import Backoff, Backoffs, Kind, Scope
from surefill_matcher.domain.failures import Cause
from surefill_matcher.domain.probes import Leg, Probe
from tests.matcher.offline import SYMBOL, OfflineMatcher


@pytest.mark.parametrize(("cause", "attempt_count"), [(Cause.UNKNOWN, 6), (Cause.EXECUTOR, 20)])
def test_a_pair_is_parked_only_for_failures_that_it_may_have_caused(cause, attempt_count):
    engine = OfflineMatcher()
    failing, _ = engine.place_order(1, False, 100, 1), engine.place_order(2, True, 100, 1)
    for _ in range(20):
        engine.advance_clock(30)
        engine.settle([failing], cause)
    assert len(engine.ledger.reservations) == attempt_count


def test_an_unattributed_failure_retries_each_maker_separately_at_once():
    engine = OfflineMatcher()
    makers = [engine.place_order(owner, False, 100, 1) for owner in (1, 2, 3)]
    engine.place_order(4, True, 100, 3)
    engine.fail_reservation(engine.newest.id)
    assert [[fill.maker_id for fill in retry.fills] for retry in engine.in_flight] == [[id] for id in makers]


def test_while_a_pair_backs_off_its_taker_gets_the_next_best_price():
    engine = OfflineMatcher()
    (
        engine.place_order(1, False, 100, 1),
        engine.place_order(2, False, 101, 1),
        engine.place_order(3, True, 110, 1),
    )
    engine.fail_reservation(engine.newest.id, Cause.EXECUTOR, state="dropped")
    engine.place_order(4, False, 110, 1)
    assert [fill.price for reservation in engine.in_flight for fill in reservation.fills] == [101]


@pytest.mark.parametrize("owners", [range(10, 40), [10] * 30], ids=["many owners", "one owner"])
def test_an_order_that_always_fails_blocks_no_takers_fill(owners):
    engine = OfflineMatcher()
    failing, valid = engine.place_order(1, False, 100, 1), engine.place_order(2, False, 101, 100)
    for owner in owners:
        engine.place_order(owner, True, 101, 2, kind="ioc")
        engine.settle([failing])
        engine.advance_clock(2)
    assert engine.ledger.orders[valid].filled == 60


@pytest.mark.parametrize("owners", [range(10, 40), [10] * 30], ids=["many owners", "one owner"])
def test_orders_that_always_fail_cannot_monopolize_a_maker(owners):
    engine = OfflineMatcher()
    maker = engine.place_order(1, False, 100, 100)
    for owner in owners:
        engine.settle([engine.place_order(owner, True, 100, 1, kind="ioc")])
        engine.advance_clock(1)
    assert len(engine.ledger.reservations) <= len(owners)
    engine.place_order(3, True, 100, 1)
    engine.settle()
    assert engine.ledger.orders[maker].filled == 1


def test_one_incident_that_reverts_all_of_a_makers_matches_causes_one_short_backoff():
    engine = OfflineMatcher()
    maker = engine.place_order(1, False, 100, 100)
    for _ in range(20):
        engine.place_order(2, True, 100, 1)
    failing = engine.in_flight
    engine.advance_clock(1)
    for reservation in failing:
        engine.fail_reservation(reservation.id)
    engine.advance_clock(failures.RETRY_DELAYS_S[0])
    engine.settle()
    assert (engine.ledger.orders[maker].filled, engine.ledger.backoffs) == (20, {})


def start_backoff(engine, kind, key=None, price=0):
    backoff = Backoff(probe=Probe(Leg(None, 1, price), None))
    failures.start_backoffs(engine.ledger, {Scope(SYMBOL, kind, key): backoff})


def list_fill_prices(engine):
    return [fill.price for reservation in engine.in_flight for fill in reservation.fills]


@pytest.mark.parametrize("kind", [Kind.LOW_PRICES, Kind.PRICE, Kind.ACCOUNT, Kind.ORDER])
def test_a_backoff_skips_only_its_scope_and_expires(kind):
    engine = OfflineMatcher()
    skipped, _ = engine.place_order(1, False, 90, 1), engine.place_order(2, False, 91, 1)
    keys = {Kind.PRICE: 90, Kind.ACCOUNT: engine.ledger.orders[skipped].signed.party, Kind.ORDER: skipped}
    start_backoff(engine, kind, keys.get(kind), price=90)
    engine.place_order(3, True, 100, 2)
    assert list_fill_prices(engine) == [91]
    engine.advance_clock(Backoff().duration_s)
    assert list_fill_prices(engine) == [91, 90]


def test_an_order_with_an_out_of_band_limit_still_takes_at_a_valid_price_after_a_halt():
    engine = OfflineMatcher()
    engine.place_order(1, True, 99, 1)
    start_backoff(engine, Kind.MARKET)
    start_backoff(engine, Kind.LOW_PRICES, price=90)
    engine.place_order(2, False, 90, 1)
    failures.end_backoffs(engine.ledger, [Scope(SYMBOL, Kind.MARKET)])
    assert list_fill_prices(engine) == [99]


def test_capped_orders_skip_each_other_and_match_any_other_order():
    engine = OfflineMatcher()
    ask, bid = engine.place_order(1, False, 100, 5), engine.place_order(2, True, 100, 5)
    engine.fail_reservation(
        engine.newest.id, {Scope(SYMBOL, Kind.CAPPED_ORDER, id): Backoff() for id in (ask, bid)}
    )
    assert not engine.in_flight
    engine.place_order(3, True, 100, 1), engine.place_order(4, False, 100, 1)
    assert [reservation.fills[0].maker_id for reservation in engine.in_flight] == [ask, bid]


def test_orders_outside_the_band_are_not_iterated(monkeypatch):
    engine = OfflineMatcher()
    for price in range(1, 91):
        engine.place_order(1, False, price, 1)
    engine.place_order(2, False, 100, 1)
    start_backoff(engine, Kind.LOW_PRICES, price=90)
    checked_prices = set()
    monkeypatch.setattr(
        Backoffs, "is_blocked", lambda _, t, maker: checked_prices.add(maker.signed.terms.limit_price)
    )
    engine.place_order(3, True, 100, 1)
    assert checked_prices == {100}
