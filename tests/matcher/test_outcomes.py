"""Settlement updates in sequences that are hard to produce with a real executor."""

from hypothesis import given
from hypothesis import strategies as st

from surefill_matcher.domain import cancellation, outcomes, trading
from surefill_matcher.domain.orders import CancelReason
from surefill_matcher.domain.reservations import Stage
from surefill_matcher.read_model import views
from tests.matcher.offline import SYMBOL, OfflineMatcher, build_insufficient_funds
from tests.matcher.test_book import QUICK


def create_match(maker_size=10, taker_size=4):
    engine = OfflineMatcher()
    maker, taker = engine.place_order(1, False, 100, maker_size), engine.place_order(2, True, 100, taker_size)
    return engine, maker, taker, engine.newest.id


@QUICK
@given(st.lists(st.sampled_from(["pending", "success", "reverted", "dropped"]), min_size=1), st.data())
def test_the_newest_outcome_wins_regardless_of_order_and_duplicates(states, data):
    engine, maker, _, id = create_match()
    updates = list(enumerate([*states, "success" if data.draw(st.booleans()) else "dropped"], 1))
    for seq, state in data.draw(st.permutations(updates * 2)):
        engine.apply_status(id, state, seq=seq, block=seq)
    filled = 4 if updates[-1][1] == "success" else 0
    assert engine.get_amounts(maker) == (filled, 4 - filled, 6, 0)


def test_a_late_fill_of_a_rematched_amount_never_exceeds_the_order_size():
    engine, maker, taker, first = create_match(maker_size=4)
    engine.fail_reservation(first, build_insufficient_funds(taker))
    other = engine.place_order(3, True, 100, 4)
    second = engine.newest.id
    engine.apply_status(first, "success")
    assert engine.get_amounts(maker) == engine.get_amounts(taker) == (4, 0, 0, 0)
    engine.fail_reservation(second)
    assert (engine.get_amounts(maker), engine.get_amounts(other)) == ((4, 0, 0, 0), (0, 0, 4, 0))


def test_a_forced_release_cancels_its_quantity_but_books_a_late_receipt():
    engine, maker, taker, id = create_match()
    for state, expected in (("released", (0, 0, 6, 4)), ("success", (4, 0, 6, 0)), ("dropped", (0, 0, 6, 4))):
        engine.apply_status(id, state)
        assert engine.get_amounts(maker) == expected
    assert views.build_order(engine.ledger.orders[taker]).cancel_reason == "forced_release"
    assert [entry.kind for entry in engine.ledger.changes.audit] == [
        "forced_release",
        "booked_late",
        "taken_back",
    ]


def test_a_reversed_fill_does_not_reopen_a_cancelled_order():
    engine, _, taker, id = create_match()
    engine.apply_status(id, "success")
    cancellation.cancel_all(engine.ledger, engine.ledger.orders[taker].owner, "digest", 1)
    engine.fail_reservation(id, state="dropped")
    assert engine.get_amounts(taker) == (0, 0, 0, 4)


def test_a_new_journal_is_trusted_about_an_orphan_only_with_the_lost_journals_keys():
    engine, maker, _, id = create_match()
    ledger = engine.ledger
    ledger.unsent.clear()
    outcomes.adopt_orphans(ledger, frozenset("ab"))
    engine.apply_status(id, "pending", seq=9)
    outcomes.mark_journal_lost(ledger, 0)
    outcomes.adopt_orphans(ledger, frozenset("bc"))
    engine.apply_status(id, "rejected", tx_hash=None)
    assert (ledger.reservations[id].stage, ledger.reposts) == (Stage.RESERVED, set())
    outcomes.adopt_orphans(ledger, frozenset("abc"))
    assert ledger.reposts == {id}
    engine.fail_reservation(id)
    assert engine.get_amounts(maker) == (0, 0, 10, 0)


def test_a_suspended_order_leaves_the_book_and_keeps_its_priority_its_expiry_and_its_cancel():
    engine = OfflineMatcher()
    ledger = engine.ledger
    first, cancelled, expiring = (
        engine.place_order(0, False, 100, 1, expiry=expiry) for expiry in (99, 99, 5)
    )
    for id in (first, cancelled, expiring):
        ledger.put_order(ledger.orders[id]._replace(is_suspended=True))
    assert ledger.books[SYMBOL].asks.list_levels() == [] and engine.get_amounts(first) == (0, 0, 1, 0)
    engine.place_order(2, False, 100, 1)
    cancellation.cancel_order(ledger, cancelled, CancelReason.REQUESTED)
    engine.advance_clock(6)
    assert list(ledger.suspended_ids) == [first]
    trading.place_order(ledger, ledger.orders[first].signed)
    assert ledger.books[SYMBOL].asks.list_levels() == [(100, 2)]
    engine.place_order(1, True, 100, 1)
    assert engine.newest.fills[0].maker_id == first


def test_attribution_does_not_wait_for_the_block_of_a_reversed_fill():
    engine, _, _, first = create_match()
    engine.apply_status(first, "success", block=5)
    engine.place_order(3, True, 100, 1)
    engine.apply_status(engine.newest.id, "success", block=9)
    engine.apply_status(engine.newest.id, "dropped")
    assert engine.ledger.last_fill_block == 5


def test_an_order_that_would_expire_before_it_could_mine_is_not_matched():
    engine = OfflineMatcher()
    engine.ledger.clock = engine.ledger.clock._replace(lead_s=6)
    resting, short_lived = (
        engine.place_order(1, False, 100, 1, expiry=10),
        engine.place_order(2, True, 100, 1, expiry=5),
    )
    engine.advance_clock(4)
    assert [engine.ledger.orders[id].cancel_reason for id in (resting, short_lived)] == ["expired", "expired"]
    assert not engine.ledger.reservations


def test_final_reservations_are_evicted_from_memory():
    engine, maker, taker, id = create_match()
    engine.apply_status(id, "success")
    engine.ledger.mark_committed()
    assert set(engine.ledger.orders) == {maker, taker}
    engine.apply_status(id, "success", final=True)
    engine.ledger.mark_committed()
    assert (set(engine.ledger.orders), engine.ledger.reservations) == ({maker}, {})
