"""Commands against an executor that has user contracts and no venue."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from surefill_executor.domain import tags
from surefill_infra.evm.values import from_hex
from tests.commands.deployment import run_surefill, start_deployment
from tests.support.contracts import SampleContracts


@pytest.fixture(scope="module")
def calls_deployment(tmp_path_factory):
    with start_deployment(tmp_path_factory.mktemp("calls")) as deployment:
        net = deployment.net
        deployment.own = SampleContracts.deploy(net)
        deployment.own.write(deployment.directory / "contracts.toml")
        settings = f"RPC_URL={net.rpc_url}\nCHAIN_ID={net.chain_id}\nPRIVATE_KEY={net.executor_keys[0]}\n"
        (deployment.directory / ".env").write_text(settings)
        yield deployment.start("executor")


def settle_call(deployment, call):
    return deployment.wait_for_state(deployment.submit_settlement(call.body)["id"], "success")


@pytest.mark.slow
def test_pending_and_resolve_describe_a_call_by_its_function_and_logs(calls_deployment, tmp_path):
    payout = calls_deployment.own.build_payout()
    with calls_deployment.pause_mining():
        tx_hash = calls_deployment.submit_settlement(payout.body)["tx_hash"]
        assert "payouts.pay" in calls_deployment.run("pending").out
    calls_deployment.wait_for_state(payout.id, "success")
    result = calls_deployment.run("resolve", payout.id)
    assert (
        result.code == 0
        and "Paid(to: 0x" in result.out
        and "wei for" in result.out
        and "pair" not in result.out
    )

    chain_only_options = {
        "cwd": tmp_path,
        "RPC_URL": calls_deployment.net.rpc_url,
        "EXECUTOR_URL": calls_deployment.unreachable_url,
    }
    result = run_surefill("resolve", tx_hash, **chain_only_options)
    assert result.code == 5 and "CONTRACTS_FILE" in result.out
    result = run_surefill(
        "resolve", tx_hash, CONTRACTS_FILE=calls_deployment.directory / "contracts.toml", **chain_only_options
    )
    assert result.code == 0 and "payouts.pay  settled" in result.out


def test_doctor_checks_the_contracts_file(calls_deployment, tmp_path):
    result = calls_deployment.run("doctor")
    assert result.code == 0 and "calls of counter, token, payouts, exchange" in result.out
    file_text = (calls_deployment.directory / "contracts.toml").read_text()
    (invalid_file := tmp_path / "wrong.toml").write_text(
        file_text.replace(calls_deployment.own.token, "0x" + "11" * 20)
    )
    result = calls_deployment.run("doctor", CONTRACTS_FILE=invalid_file)
    assert result.code == 1 and "contracts.token.address: there is no contract" in result.out


def test_audit_finds_a_phantom_a_missing_and_a_repeated_call(calls_deployment, tmp_path):
    net, contracts = calls_deployment.net, calls_deployment.own
    phantom, misreported, deleted, repeated = (
        settle_call(calls_deployment, contracts.build_increment()) for _ in range(4)
    )
    result = calls_deployment.run("audit")
    assert result.code == 0 and "calls in blocks" in result.out

    calls_deployment.run("backup", tmp_path)
    for name in (".env", "contracts.toml"):
        shutil.copy(calls_deployment.directory / name, tmp_path)
    with closing(sqlite3.connect(tmp_path / "executor.db")) as store, store:
        store.execute("UPDATE settlements SET id = 'never-sent' WHERE id = ?", [phantom["id"]])
        store.execute("UPDATE settlements SET state = 'reverted' WHERE id = ?", [misreported["id"]])
        store.execute("DELETE FROM settlements WHERE id = ?", [deleted["id"]])
        store.execute("DELETE FROM transactions WHERE offer = ?", [deleted["tx_hash"]])
    calldata = from_hex(net.rpc("eth_getTransactionByHash", repeated["tx_hash"])["input"])
    calldata += tags.encode_trailer(tags.Tag([tags.hash_id(repeated["id"])], None), nonce=0)
    duplicate_hash = net.transact(contracts.counter, calldata, key=net.executor_keys[0])["transactionHash"]

    result = calls_deployment.run(
        "audit", "--json", cwd=tmp_path, EXECUTOR_URL=calls_deployment.unreachable_url
    )
    assert result.code == 1
    assert sorted((finding["status"], finding["tx_hash"]) for finding in result.json["findings"]) == sorted(
        [
            ("phantom", phantom["tx_hash"]),
            *(("missing", record["tx_hash"]) for record in (phantom, misreported, deleted)),
            ("duplicate", duplicate_hash),
        ]
    )
