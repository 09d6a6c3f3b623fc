"""Prediction of block arrival times, on a simulated clock."""

import bisect
import random

from surefill_infra.evm.blocks import Block
from surefill_infra.evm.polling import DEFAULT_POLL_S
from surefill_infra.evm.schedule import BlockSchedule


def simulate_polling(arrivals):
    """Poll as the schedule dictates. Return the read times, and the detection delay of each block."""
    schedule, now, reads, delays = BlockSchedule(), arrivals[0], [], []
    while now < arrivals[-1]:
        number = bisect.bisect(arrivals, now) - 1
        delays += [now - arrived for arrived in arrivals[len(delays) : number + 1]]
        timestamp = round(arrivals[number] - arrivals[0])
        head = Block(number=number, hash="", parent_hash="", timestamp=timestamp, gas_limit=1, base_fee_wei=1)
        schedule.record_head(head, now)
        reads.append(now)
        now = max(now + 0.002, schedule.next_read_at) if schedule.interval_s else now + DEFAULT_POLL_S
    return reads, delays


def test_regular_blocks_are_detected_promptly_with_few_reads():
    jitter = random.Random(1)
    for interval_s in (2, 2.002, 1.998, 12, 2.125, 0.73, 1):
        reads, delays = simulate_polling([n * interval_s + jitter.uniform(0, 0.02) for n in range(300)])
        assert len([read_at for read_at in reads if read_at > 10 * interval_s]) < 2 * 290
        assert max(delays) <= 0.1


def test_the_schedule_adapts_to_a_missed_slot_a_shift_and_a_halt():
    for change_s in (2, 0.7, -0.7, 61.3):
        reads, delays = simulate_polling([2 * n + (change_s if n >= 50 else 0) for n in range(100)])
        assert max(delays) < 1
        assert max(delays[70:]) <= 0.1
        assert len([read_at for read_at in reads if read_at > 140 + change_s]) < 2 * 30


def test_randomly_timed_blocks_are_detected_with_bounded_delay():
    gaps, arrivals = random.Random(2), [0]
    for _ in range(300):
        arrivals.append(arrivals[-1] + gaps.expovariate(1 / 2))
    _, delays = simulate_polling(arrivals)
    assert sorted(delays)[len(delays) * 9 // 10] <= 0.1 and max(delays) < 3
