import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from urllib.request import Request, urlopen

import pytest

from examples.follow_events import SCHEMA
from surefill.devnet import devnet
from surefill.devnet.child import run_child
from tests.commands.deployment import EXAMPLES, poll_until
from tests.support.chain import Chain
from tests.support.service import build_environment
from tests.support.trades import Trade

ATTACHED = """
import pytest
from test_my_engine import settle_match

@pytest.fixture
def surefill_settings():
    return {settings!r}

def test_attached(surefill_executor):
    with surefill_executor.force_revert():
        assert settle_match(surefill_executor, {match!r}, "a")["receipt_status"] == "reverted"
    assert settle_match(surefill_executor, {match!r}, "b")["receipt_status"] == "success"
    with pytest.raises(AssertionError, match="no transaction"), surefill_executor.force_revert():
        pass
"""


def run_python(*args, cwd, **settings):
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=build_environment(settings), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_trading_example_prints_a_mined_fill(deployment):
    stdout = run_python(
        EXAMPLES / "trade.py", cwd=deployment.directory, MATCHER_URL=deployment.get_url("matcher")
    )
    assert stdout.startswith("Bought 2 at 100.5 in ")
    assert deployment.net.rpc("eth_getTransactionReceipt", stdout.split()[-1])["status"] == "0x1"


def test_the_request_example_prints_a_match_that_settles(deployment):
    body = run_python(EXAMPLES / "request.py", cwd=deployment.directory).encode()
    request = Request(f"{deployment.get_url('executor')}/execute", body, {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        assert json.load(reply)["receipt_status"] == "success"


@pytest.mark.slow
def test_user_tests_get_a_devnet_or_attach_to_an_existing_anvil(tmp_path):
    (tmp_path / "test_my_engine.py").write_bytes((EXAMPLES / "test_my_engine.py").read_bytes())
    with devnet(tmp_path / "theirs", block_time=1) as net:
        trade, settings = Trade.create_signed(net), net.settings() | {"BATCHER_ADDRESS": net.batcher}
        (tmp_path / "test_attached.py").write_text(ATTACHED.format(settings=settings, match=trade.anonymous))
        plugin = "-p", "surefill.pytest_plugin", f"--basetemp={tmp_path / 'scratch'}"
        assert "3 passed" in run_python(
            "-m", "pytest", *plugin, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
        )
        assert trade.count_fills() == 1
        assert net.rpc("anvil_getIntervalMining") == 1


def test_the_feed_example_applies_outcomes_across_a_kill_and_a_correction(isolated_deployment, tmp_path):
    deployment, chain = isolated_deployment.start("executor"), Chain(isolated_deployment.net)
    late, rejected = Trade.create_signed(deployment.net), Trade.create_signed(deployment.net, expiry=1)
    command = [sys.executable, EXAMPLES / "follow_events.py", tmp_path / "engine.db"]
    options = {"env": build_environment({"EXECUTOR_URL": deployment.get_url("executor")})}
    with closing(sqlite3.connect(tmp_path / "engine.db", isolation_level=None)) as connection:

        def read_status(trade):
            return connection.execute("SELECT status FROM pairs WHERE id = ?", [trade.id]).fetchall()[0][0]

        connection.executescript(SCHEMA)
        connection.executemany("INSERT INTO pairs VALUES (?, 'held', NULL)", [[late.id], [rejected.id]])
        with deployment.pause_mining(), run_child(command, **options) as follower:
            assert deployment.send_request("/execute?wait_ms=2000", late.body)["receipt_status"] == "timeout"
            deployment.send_request("/execute", rejected.body)
            poll_until(lambda: read_status(rejected) == "released")
            assert read_status(late) == "held"
            follower.kill()
        record = deployment.wait_for_state(late.id, "success")
        assert record["unclaimed"]
        with run_child(command, **options):
            poll_until(
                lambda: read_status(late) == "filled" and not deployment.get_settlement(late.id)["unclaimed"]
            )
            competing_tx = chain.sign(deployment.net.executor_keys[0], record["attempts"][0]["nonce"])
            chain.reorg(int(record["block_number"]), competing_tx)
            poll_until(lambda: read_status(late) == "released")
    assert late.count_fills() == 0
