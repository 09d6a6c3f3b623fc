"""Programs that follow the docs of release 0.2.0 still run."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ports import reserve_port
from tests.support.service import SUREFILL, build_environment

# Each name that those docs and examples show, by the module or class that has it.
DOCUMENTED_NAMES = {
    "surefill": "ExecutorClient MatcherClient client derive matcher wire",
    "surefill.client": "Dropped ExecutorClient Gap Refused Rejected Released Request Reverted Success "
    "Timeout Unknown verdict_of",
    "surefill.client:ExecutorClient": "acknowledge call cancel execute follow get page submit",
    "surefill.derive": "ONE Action FillDetail Match OrderData TradeData action_digest domain_separator",
    "surefill.derive:Match": "calldata",
    "surefill.devnet": "Devnet devnet",
    "surefill.devnet:Devnet": "add_trade_module balance create_subaccount create_wallet deploy filled "
    "load match mine position register_session_key request rpc set_balance set_burn set_margined_market "
    "set_trade_executor sign_order stalled transact w3 withdrawal",
    "surefill.matcher": "MatcherClient Refused Unknown from_text to_text wire",
    "surefill.matcher:MatcherClient": "batch book cancel cancel_all cancel_on_disconnect candles fills "
    "markets order orders place replace sign stream submit submit_replace ticker trades",
    "surefill.matcher:wire": "ItemRefusal",
    "surefill.pytest_plugin": "surefill_chain surefill_devnet surefill_executor surefill_rpc_url "
    "surefill_settings",
    "surefill.testing:RunningExecutor": "force_correction force_revert force_timeout",
    "surefill.wire": "ActionRequest CallRequest Event SettlementRequest SettlementStatus",
}


@pytest.mark.parametrize("parent", DOCUMENTED_NAMES)
def test_every_documented_name_exists(parent):
    namespace = pkgutil.resolve_name(parent)
    assert [name for name in DOCUMENTED_NAMES[parent].split() if not hasattr(namespace, name)] == []


def test_a_program_written_from_the_docs_runs_unchanged(tmp_path):
    env = build_environment({"PATH": f"{SUREFILL.parent}{os.pathsep}{os.environ['PATH']}"})
    with reserve_port() as executor_port, reserve_port() as matcher_port:
        program = Path(__file__).with_name("program_0_2_0.py")
        command = [sys.executable, program, str(executor_port), str(matcher_port)]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
