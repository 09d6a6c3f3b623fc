"""Checks the epoch protocol's model exhaustively with spin, and that it fails without each rule."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.operations.support import require_program

pytestmark = pytest.mark.slow

MODEL = Path(__file__).with_name("epochs.pml")
BOUND_NAMES = ("KEYS", "WINDOW", "NONCES", "DEPTH", "EPOCHS", "STOPS", "ROLLBACKS")
BOUNDS = {
    "two_keys_with_reorgs": (2, 3, 4, 1, 2, 0, 1),
    "two_keys_with_a_stop": (2, 2, 3, 0, 2, 1, 1),
    "two_rollbacks": (1, 3, 5, 0, 3, 1, 2),
}
# For each rule, bounds within which the protocol is correct with it and incorrect without it.
RULES = {
    "RESERVATION": "two_keys_with_reorgs",
    "FENCE": "two_keys_with_reorgs",
    "OTHER_KEYS": "two_keys_with_reorgs",
    "DEPTH": "two_keys_with_reorgs",
    "CLOSE_CHECK": "two_keys_with_reorgs",
    "COMMIT_CHECK": "two_keys_with_reorgs",
    "MARK_AT_START": "two_keys_with_reorgs",
    "MARK_AT_FAILOVER": "two_keys_with_a_stop",
    "NO_OP_AT_FAILOVER": "two_keys_with_a_stop",
    "REOPENING": "two_rollbacks",
}


def run_verifier(directory, bounds, *macros, optimization="-O1"):
    definitions = [f"-D{name}={value}" for name, value in zip(BOUND_NAMES, BOUNDS[bounds], strict=True)]
    for command in (
        [require_program("spin"), *definitions, *(f"-D{macro}" for macro in macros), "-a", MODEL],
        [
            require_program("gcc"),
            optimization,
            "-w",
            "-DSAFETY",
            "-DNOREDUCE",
            "-DMEMLIM=4096",
            "-o",
            "pan",
            "pan.c",
        ],
    ):
        subprocess.run(command, cwd=directory, check=True)
    # -E: a run ends wherever a bound stops it. -b: a search that is cut short counts as an error.
    return subprocess.run(["./pan", "-E", "-b", "-w23"], cwd=directory, capture_output=True, text=True).stdout


@pytest.mark.parametrize("bounds", BOUNDS)
def test_no_id_runs_twice(tmp_path, bounds):
    report = run_verifier(tmp_path, bounds)
    print(report)
    assert "errors: 0" in report and "Search not completed" not in report
    # A model that could not sign or confirm the call would pass too.
    assert not re.search(r"state \d+, .*(settlement = SIGNED|assert)", report)
    assert int(re.search(r"(\d+) states, stored", report)[1]) > 100_000


@pytest.mark.parametrize("rule", RULES)
def test_an_id_runs_twice_without_each_rule(tmp_path, rule):
    report = run_verifier(tmp_path, RULES[rule], f"WITHOUT_{rule}", optimization="-O0")
    assert "assertion violated (run_count<=1)" in report, report


def test_every_removable_rule_is_checked():
    assert set(re.findall(r"def WITHOUT_(\w+)", MODEL.read_text())) == set(RULES)
