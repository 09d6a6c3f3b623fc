"""How the rate of RPC calls recovers from HTTP 429, on a simulated clock."""

from types import SimpleNamespace

import pytest

from surefill_infra.evm.rpc import throttle as throttle_module
from surefill_infra.evm.rpc.throttle import MAX_BATCH_CALLS, Throttle


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(throttle_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def run_episode(throttle, clock, rejection_count):
    for _ in range(rejection_count):
        throttle.reduce_rate(1)
        throttle.record_success()  # The reply to a request that was already in flight.
        clock.now += 1.01
    throttle.record_success()


def test_the_rate_recovers_within_five_seconds_of_an_isolated_episode(clock):
    throttle = Throttle()
    for _ in range(8):
        run_episode(throttle, clock, rejection_count=7)
        assert throttle.batch_calls == 1
        clock.now += 4
        assert throttle.batch_calls == MAX_BATCH_CALLS
        clock.now += 10


def test_the_rate_recovers_slowly_when_episodes_recur(clock):
    throttle = Throttle()
    for _ in range(7):
        run_episode(throttle, clock, rejection_count=1)
        clock.now += 5
    assert throttle.batch_calls < 15
