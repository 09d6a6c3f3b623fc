"""The effect of a proven failure on the owner at fault, and on the opposite taker."""

import pytest

from surefill_matcher.domain import cancellation, failures, trading, wallets
from surefill_matcher.domain.backoffs import Backoff, Kind, Scope
from surefill_matcher.domain.errors import ConflictError
from surefill_matcher.domain.failures import Cause
from surefill_matcher.domain.gas import WALLET_GAS
from surefill_matcher.domain.orders import CancelReason
from tests.matcher.offline import SYMBOL, OfflineMatcher, build_insufficient_funds, format_address

SELLER, BUYER, BACKUP = 1, 2, 3


def list_fills(engine):
    return [(fill.maker_id, fill.amount, fill.price) for r in engine.in_flight for fill in r.fills]


def test_insufficient_funds_cancel_only_that_side_of_the_subaccount():
    engine = OfflineMatcher()
    asks = [engine.place_order(SELLER, False, price, 1) for price in (100, 105)]
    others = engine.place_order(SELLER, True, 90, 1), engine.place_order(BACKUP, False, 110, 1)
    engine.place_order(BUYER, True, 100, 1, kind="ioc")
    engine.fail_reservation(engine.newest.id, build_insufficient_funds(asks[0]))
    reasons = [engine.ledger.orders[id].cancel_reason for id in (*asks, *others)]
    assert reasons == ["insufficient_funds"] * 2 + [None] * 2


def test_an_immediate_taker_is_rematched_for_the_failed_amount_at_the_makers_price():
    engine = OfflineMatcher()
    underfunded, taker = (
        engine.place_order(SELLER, False, 100, 2),
        engine.place_order(BUYER, True, 110, 5, kind="ioc"),
    )
    later = engine.place_order(BACKUP, False, 101, 10)
    engine.fail_reservation(engine.newest.id, build_insufficient_funds(underfunded))
    assert list_fills(engine) == [(later, 2, 101)]
    assert engine.get_amounts(taker) == (0, 2, 0, 3)


@pytest.mark.parametrize(
    "condition", ["cancelled", "too late", "at fault", "dropped", "beyond its limit", "restored"]
)
def test_an_immediate_taker_is_not_rematched_when_ineligible(condition):
    engine = OfflineMatcher()
    underfunded, taker = (
        engine.place_order(SELLER, False, 100, 2),
        engine.place_order(BUYER, True, 110, 5, kind="ioc"),
    )
    engine.place_order(BACKUP, False, 111 if condition == "beyond its limit" else 101, 10)
    if condition == "cancelled":
        cancellation.cancel_order(engine.ledger, taker, CancelReason.REQUESTED)
    if condition == "restored":
        engine.ledger.reservations[engine.newest.id] = engine.newest._replace(restored=True)
    engine.advance_clock(trading.RETRY_WINDOW_S + 1 if condition == "too late" else 1)
    engine.fail_reservation(
        engine.newest.id,
        {"at fault": build_insufficient_funds(taker), "dropped": Cause.EXECUTOR}.get(
            condition, build_insufficient_funds(underfunded)
        ),
    )
    assert engine.get_amounts(taker) == (0, 0, 0, 5)


@pytest.mark.parametrize(("remaining_size", "amounts"), [(4, (0, 0, 0, 5)), (5, (0, 5, 0, 0))])
def test_fill_or_kill_stays_all_or_nothing_when_it_is_matched_again(remaining_size, amounts):
    engine = OfflineMatcher()
    underfunded, _ = (
        engine.place_order(SELLER, False, 100, 2),
        engine.place_order(BACKUP, False, 101, remaining_size),
    )
    taker = engine.place_order(BUYER, True, 101, 5, kind="fok")
    engine.fail_reservation(engine.newest.id, build_insufficient_funds(underfunded))
    assert engine.get_amounts(taker) == amounts


def test_fill_or_kill_is_killed_if_it_would_need_two_matches():
    engine = OfflineMatcher(max_makers=2)
    for owner in (3, 4, 5):
        engine.place_order(owner, False, 100, 1)
    assert engine.get_amounts(engine.place_order(BUYER, True, 100, 3, kind="fok")) == (0, 0, 0, 3)
    assert engine.get_amounts(engine.place_order(BUYER, True, 100, 2, kind="fok")) == (0, 2, 0, 0)


def get_suspension_s(engine, owner):
    return engine.ledger.owners.records[format_address(owner)].suspended_until - engine.ledger.clock.wall


def test_suspensions_escalate_state_their_reason_and_expire():
    engine, durations_s = OfflineMatcher(), []
    engine.place_order(BUYER, True, 100, 100)
    for pause_s in (1, 1, 1, 5, 20, 4000):
        engine.advance_clock(pause_s)
        underfunded = engine.place_order(SELLER, False, 100, 1)
        engine.fail_reservation(engine.newest.id, build_insufficient_funds(underfunded), state="rejected")
        durations_s.append(get_suspension_s(engine, SELLER))
        if durations_s[-1]:
            with pytest.raises(
                ConflictError, match=f"suspended for another {durations_s[-1]} s.*insufficient_funds"
            ):
                engine.place_order(SELLER, False, 100, 1)
    assert durations_s == [0, 0, 5, 20, 60, 0]


def test_matches_that_reverted_together_suspend_once_and_all_their_gas_is_counted():
    engine = OfflineMatcher()
    underfunded = engine.place_order(SELLER, False, 100, 10)
    for _ in range(10):
        engine.place_order(BUYER, True, 100, 1, kind="ioc")
    engine.advance_clock(1)
    for reservation in engine.in_flight:
        engine.fail_reservation(reservation.id, build_insufficient_funds(underfunded), gas_used=1000)
    record = engine.ledger.owners.records[format_address(SELLER)]
    assert (record.failures, record.wasted_gas, get_suspension_s(engine, SELLER)) == (10, 10_000, 5)


def test_a_wallets_mined_failure_resets_its_record_and_uses_the_budget_for_a_day():
    engine = OfflineMatcher()
    records = engine.ledger.wallets
    records.settled[format_address(SELLER)] = 5
    ask, _ = engine.place_order(SELLER, False, 100, 1), engine.place_order(BUYER, True, 101, 1)
    engine.fail_reservation(
        engine.newest.id, [failures.Fault(ask, CancelReason.GAS_BURNED, "")], gas_used=1_300_000
    )
    assert records.is_new(format_address(SELLER))
    assert records.has_budget(1_700_000, now=0) and not records.has_budget(1_700_001, now=0)
    assert records.has_budget(wallets.BUDGET_GAS, now=wallets.BUDGET_PERIOD_S + 1)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("SLOAD", 100, 1), ("GAS", 90, 1), ("DELEGATECALL", 90, 1), ("CHAINID", 80, 2)], True),
        ([("GAS", 100, 1), ("STATICCALL", 100, 1), ("TIMESTAMP", 90, 2)], False),
        ([("GAS", 100, 1), ("GT", 100, 1)], False),
        ([("GAS", 400, 1), ("STATICCALL", 400, 1)], False),
        ([("PUSH0", 100, 11)], False),
    ],
)
def test_a_signature_check_is_predictable_if_it_reads_neither_the_block_nor_its_gas(steps, expected):
    assert (
        wallets.is_predictable([wallets.TraceStep(*step) for step in (*steps, ("RETURN", 70, 1))]) is expected
    )


def test_the_gas_cap_follows_plain_fills_and_no_wallet_can_raise_it():
    engine = OfflineMatcher()
    engine.ledger.wallets.settled[format_address(BACKUP)] = 5
    engine.place_order(BUYER, True, 100, 100)
    for owner, gas_used in ((SELLER, 200_000), (BACKUP, 1_200_000), (SELLER, None)):
        engine.place_order(owner, False, 100, 1)
        engine.apply_status(engine.newest.id, "success", gas_used=gas_used)
    assert engine.newest.max_gas == 300_000 + WALLET_GAS


def test_a_halted_market_keeps_its_orders_and_matches_them_when_it_resumes():
    engine = OfflineMatcher()
    ask, _ = engine.place_order(SELLER, False, 100, 5), engine.place_order(BUYER, True, 100, 1)
    halt = {Scope(SYMBOL, Kind.MARKET): Backoff()}
    engine.fail_reservation(engine.newest.id, halt)
    engine.place_order(BACKUP, True, 101, 2)
    assert (
        engine.ledger.orders[engine.place_order(BACKUP, True, 101, 2, kind="ioc")].cancel_reason
        == "market_halted"
    )
    assert not engine.in_flight
    failures.end_backoffs(engine.ledger, halt)
    assert list_fills(engine) == [(ask, 2, 100), (ask, 1, 100)]
