"""The simulation runs in a process of its own, since it replaces the clocks and needs a fixed hash seed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.faults import WEIGHTS
from tests.simulation.mutants import MUTANTS
from tests.simulation.plan import RANDOM_FAULTS

ROOT = Path(__file__).resolve().parents[2]

EXPECTED_EVENTS = (
    *("held", "success", "reverted", "dropped", "rejected", "uncertain", "released", "replaced", "reorged"),
    *(
        "corrected",
        "crash",
        "caller_disconnected",
        "late_request",
        "commit_reply_lost",
        "deep_reorg",
        "shallow_reorg",
    ),
    *("multi_maker", "order_requested", "reservation_released", "recovered", "claimed", "order_suspended"),
    *("reason_stale_store", "executor_store_lost", "matcher_store_lost", "clock_stepped"),
    *("call_increment", "call_pay", "call_matchOrders", "call_deposit"),
)


def run_module(*arguments):
    completed = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def test_the_promises_hold_and_all_work_finishes():
    assert "30 seeds, 0 failed" in run_module("tests.simulation", "--seeds", "0:30")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_seeds_reach_every_fault_and_terminal_state():
    report = run_module("tests.simulation", "--seeds", "60:382")
    assert "322 seeds, 0 failed" in report
    expected = (*EXPECTED_EVENTS, *RANDOM_FAULTS, *(f"fault_{name}" for name in WEIGHTS))
    assert not [kind for kind in expected if f" {kind} " not in report], "these were never reached"


@pytest.mark.slow
def test_the_promises_hold_on_postgres(postgres):
    url = postgres.create_database()
    assert "15 seeds, 0 failed" in run_module("tests.simulation", "--seeds", "260:275", "--postgres", url)
    assert int(postgres.run_sql(url, "SELECT count(*) FROM journal")) == 1
    postgres.drop_database(url)


@pytest.mark.slow
def test_a_seed_runs_the_same_alone_and_after_others():
    def collect_traces(seeds):
        output = run_module("tests.simulation", "--seeds", seeds, "--trace").partition("seeds that reached")[
            0
        ]
        return output.split("0.0000 plan")[1:]

    assert collect_traces("6:12") == collect_traces("0:12")[6:]


def test_every_mutant_applies_to_the_code():
    for mutant in MUTANTS.values():
        with mutant.apply() as count:
            assert count


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("group", range(3))
def test_every_removed_guard_is_detected(group):
    names = list(MUTANTS)[group::3]
    assert run_module("tests.simulation.mutants", *names).count(": seed ") == len(names)
