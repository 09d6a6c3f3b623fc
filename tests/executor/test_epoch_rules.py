"""Nonce reservation in an epoch, and the bound on what a crash loop spends."""

from surefill_executor.domain.epochs import Epoch, EpochProgress, EpochRecord, get_open_delay_s
from surefill_executor.domain.tags import MAX_RESERVED_NONCES


def test_idle_traffic_reserves_few_nonces_and_a_backlog_many():
    epoch = Epoch(id=1, confirmed_nonce=99)
    assert epoch.reserve_for_calls(range(100, 101)) == [(1, 117)]
    assert epoch.reserve_for_calls(range(101, 103), backlog_count=500) == [(1, 620), (1, 620)]
    assert epoch.reserve_for_calls(range(103, 104)) == [(1, 620)], "a limit never falls"
    limits = [limit for _, limit in epoch.reserve_for_calls(range(104, 106), backlog_count=10**6)]
    assert limits == [104 + MAX_RESERVED_NONCES, 105 + MAX_RESERVED_NONCES]


def test_a_crash_loop_under_a_backlog_fences_a_bounded_number_of_nonces():
    def count_fenced_nonces(crash_count):
        [(_, limit)] = Epoch(id=1, recent_crash_count=crash_count).reserve_for_calls(
            range(1, 2), backlog_count=10**6
        )
        return limit - 2

    assert sum(map(count_fenced_nonces, range(100))) <= 2 * MAX_RESERVED_NONCES + 100 * 16


def test_an_idle_crash_loop_opens_at_most_six_epochs_an_hour():
    records, now = [], 0
    while now < 86_400:
        now += 1 + get_open_delay_s(records[:256], now)
        records.insert(0, EpochRecord(now, is_closed=False, has_calls=False))
    assert len(records) <= 6 * 24 + 15
    assert get_open_delay_s([records[0]._replace(has_calls=True), *records], now) == 0
    assert get_open_delay_s([record._replace(is_closed=True) for record in records[:50]], now) == 0


def test_no_ops_are_due_for_a_fence_and_for_an_exhausted_limit_unless_they_are_in_flight():
    opening = EpochProgress(
        next_nonce=5,
        fence_limit=9,
        confirmed_nonce=-1,
        confirmed_limit=0,
        unconfirmed_nonce=None,
        lowest_unread_nonce=5,
    )
    assert opening.get_no_op_nonces() == range(5, 9)
    assert opening._replace(fence_limit=0).get_no_op_nonces() == range(5, 6)
    assert not opening._replace(next_nonce=9, unconfirmed_nonce=8).get_no_op_nonces()
    assert opening._replace(next_nonce=9, unconfirmed_nonce=8, fence_limit=12).get_no_op_nonces() == range(
        9, 12
    )

    confirmed = opening._replace(next_nonce=9, confirmed_nonce=8, confirmed_limit=25)
    assert not confirmed.is_fenced and not confirmed.get_no_op_nonces()
    assert confirmed._replace(lowest_unread_nonce=9).is_fenced
    assert confirmed._replace(next_nonce=25).get_no_op_nonces() == range(25, 26)
