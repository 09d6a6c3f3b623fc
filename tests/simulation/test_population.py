"""Honest traders among dishonest ones, on spot and margined markets."""

import pytest

from tests.simulation.population.conditions import CONDITIONS
from tests.simulation.test_simulation import run_module

EXPECTED_EVENTS = (
    *("spot", "margined", "halted", "unfunded_orders", "unfunded_sweep", "refused"),
    *("failed_insufficient_funds", "failed_key_revoked", "failed_signature_invalid", "failed_gas_burned"),
    *("failed_backed_off", "out_of_band_order", *CONDITIONS),
)


@pytest.mark.slow
def test_no_honest_trader_is_rejected_or_blamed_and_95_percent_of_those_who_could_fill_do():
    report = run_module("tests.simulation.population", "--seeds", "0:8")
    assert "8 seeds, 0 failed" in report
    assert not [kind for kind in EXPECTED_EVENTS if f" {kind} " not in report], "these were never reached"
