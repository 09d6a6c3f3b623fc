"""The benchmarks still run. Their results are not checked."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_both_batching_relays_fill_each_match_once_on_anvil_and_on_the_instant_node():
    command = [sys.executable, "-m", "benchmarks", "instant", "anvil", "--scale=0.01", "--repeats=1"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for node in ("Instant node", "Anvil"):
        for relay in ("viem batched", "batched"):
            assert f"| {node} | {relay} | 100 |" in result.stdout
