import socket
import sqlite3
from contextlib import closing

import pytest

from surefill_infra.evm.values import ONE
from tests.commands.deployment import poll_until
from tests.support.chain import derive_address
from tests.support.service import OPERATOR
from tests.support.trades import Trade


def test_a_paused_settlement_is_rejected_by_a_confirmed_cancel(deployment):
    assert deployment.run("pause", "--json").json["paused_by"] == OPERATOR
    try:
        trade = Trade.create_signed(deployment.net)
        deployment.send_request("/v1/settlements", {"settlements": [trade.body]})
        assert "signing is paused" in deployment.run("pending").out
        assert deployment.run("cancel", trade.id).code == 1
        assert deployment.get_settlement(trade.id)["state"] == "queued"
        cancelled = deployment.run("cancel", trade.id, "--json", typed="y\n")
        assert (cancelled.code, cancelled.json["settlement"]["state"]) == (0, "rejected")
    finally:
        assert deployment.run("resume").code == 0
    deployment.settle_trade()
    assert trade.count_fills() == 0


def test_an_id_with_braces_can_be_resolved_and_cancelled(deployment):
    id = "-{3F2504E0-4F89-11D3-9A0C-0305E82C3301}"
    deployment.send_request("/v1/pause", {})
    try:
        deployment.send_request(
            "/v1/settlements", {"settlements": [Trade.create_signed(deployment.net).body | {"id": id}]}
        )
        assert deployment.run("resolve", "--", id).code == 4
        assert deployment.run("cancel", "--yes", "--json", "--", id).json["settlement"]["state"] == "rejected"
    finally:
        deployment.send_request("/v1/resume", {})


def test_pending_counts_a_queue_longer_than_one_page(isolated_deployment):
    deployment, body = (
        isolated_deployment.start("executor"),
        Trade.create_signed(isolated_deployment.net).body,
    )
    deployment.send_request("/v1/pause", {})
    deployment.send_request("/v1/settlements", {"settlements": [body | {"id": f"q{n}"} for n in range(1002)]})
    deployment.send_request(
        "/v1/settlements", {"settlements": [body | {"id": "child", "depends_on": ["q0"]}]}
    )
    assert deployment.send_request("/v1/status")["open"] == {
        "queued": 1002,
        "held": 1,
        "pending": 0,
        "uncertain": 0,
    }
    stdout = deployment.run("pending", "--limit=2").out
    assert "1,003 open settlements" in stdout and "q1 " in stdout and "and 1,001 newer" in stdout
    assert len(deployment.run("pending", "--json").json["settlements"]) == 1003


def test_a_late_or_mistyped_cancel_fails(deployment):
    trade, record = deployment.settle_trade()
    late = deployment.run("cancel", record["tx_hash"], "--yes")
    assert late.code == 1 and "Too late" in late.out
    assert deployment.run("cancel", f"{trade.id}x", "--yes").code == 1
    deployment.settle_trade(id=f"{trade.id}x")  # The mistyped cancel left no tombstone.


def test_a_release_requires_an_operator_token_and_is_recorded(deployment):
    with deployment.pause_mining():
        trade, _ = deployment.submit_trade()
        rejected = deployment.run(
            "release", trade.id, "-r", "checked", "--yes", OPERATOR_TOKEN="a-wrong-token"
        )
        assert rejected.code == 1 and "OPERATOR_TOKEN" in rejected.err and "a-wrong-token" not in rejected.err
        accepted = deployment.run("release", trade.id, "-r", "checked the pool", "--yes")
        assert accepted.code == 0 and "Keep the pair" in accepted.out
        cancel = poll_until(
            lambda: [a for a in deployment.get_settlement(trade.id)["attempts"] if a["kind"] == "cancel"]
        )[0]
        poll_until(lambda: deployment.net.rpc("eth_getTransactionByHash", cancel["tx_hash"]))
    history = deployment.wait_for_state(trade.id, "dropped")["history"]
    assert (OPERATOR, "checked the pool") in [(event["operator"], event["reference"]) for event in history]


def test_an_unclaimed_fill_is_pending_until_it_is_acknowledged(deployment):
    trade = Trade.create_signed(deployment.net)
    with deployment.pause_mining():
        assert deployment.send_request("/execute?wait_ms=2000", trade.body)["receipt_status"] == "timeout"
    deployment.wait_for_state(trade.id, "success")
    assert [waiting["id"] for waiting in deployment.run("pending", "--json").json["unclaimed"]] == [trade.id]
    assert deployment.run("acknowledge", trade.id).code == 0
    assert not deployment.get_settlement(trade.id)["unclaimed"]


def test_commands_read_the_stores_without_modifying_them_when_both_services_are_down(isolated_deployment):
    deployment = isolated_deployment.start("executor", "matcher")
    with deployment.pause_mining():
        for trader in (0, 1):
            deployment.place_order(trader, is_bid=bool(trader), nonce=1, price=ONE, amount=ONE)
        [settlement] = poll_until(
            lambda: deployment.send_request("/v1/settlements?state=pending")["settlements"]
        )
        poll_until(lambda: deployment.net.rpc("eth_getTransactionByHash", settlement["tx_hash"]))
        deployment.kill("executor", "matcher")
    files = [
        deployment.directory / f"{name}.db{part}" for name in ("executor", "matcher") for part in ("", "-wal")
    ]
    before = [file.read_bytes() for file in files]
    report = deployment.run("pending", "--json").json
    assert report["sources"] == {"executor": "store", "matcher": "store"}
    assert report["settlements"][0]["id"] == report["reservations"][0]["settlement_id"] == settlement["id"]
    resolved = deployment.run("resolve", settlement["id"])
    assert resolved.code == 0 and "the journal has 1 pending" in resolved.out
    audited = deployment.run("audit", "--json").json
    assert (audited["in_flight"], audited["findings"]) == (1, [])
    assert [file.read_bytes() for file in files] == before


@pytest.mark.slow
@pytest.mark.stores("postgres")
def test_one_postgresql_database_holds_both_stores_and_an_orphan_can_be_released(
    isolated_deployment, store_url
):
    deployment = isolated_deployment.start("executor", "matcher", DATABASE_URL=store_url)
    poll_until(lambda: not deployment.send_request("/v1/status")["history_unread"])
    with deployment.pause_mining():
        orders = [
            deployment.place_order(trader, is_bid=bool(trader), nonce=1, price=ONE, amount=ONE)
            for trader in (0, 1)
        ]
        [reservation] = poll_until(lambda: [r for r in deployment.get_reservations() if r["tx_hash"]])
        deployment.kill("executor")
        deployment.services.pop("matcher").process.terminate()
        deployment.net.rpc("anvil_dropAllTransactions")
    report = deployment.run("pending", "--json", DATABASE_URL=store_url).json
    assert report["settlements"][0]["id"] == report["reservations"][0]["settlement_id"]

    deployment.start("executor", PRIVATE_KEY=deployment.net.executor_keys[1])  # With a new journal, too.
    deployment.start("matcher", DATABASE_URL=store_url)
    poll_until(lambda: deployment.get_reservations()[0]["orphaned"])
    assert deployment.run("resolve", reservation["settlement_id"]).code == 5
    assert (
        "Written off"
        in deployment.run("release", reservation["settlement_id"], "-r", "not in the pool", "--yes").out
    )
    assert (
        deployment.send_request(f"/v1/orders/{orders[0]['order_id']}", service="matcher")["cancelled_amount"]
        == "1"
    )


def test_pending_exits_with_5_when_no_source_is_readable(isolated_deployment):
    result = isolated_deployment.run("pending")
    assert (result.code, result.out) == (5, "")
    assert "no executor answers" in result.err


@pytest.mark.slow
def test_output_omits_the_matcher_in_an_executor_only_deployment(isolated_deployment):
    with socket.socket() as default_port:
        try:
            default_port.bind(("127.0.0.1", 8080))
        except OSError:
            pytest.skip("the matcher's default port is another program's")
        isolated_deployment.start("executor").settle_trade()
        for command in ("pending", "audit", "doctor"):
            result = isolated_deployment.run(command, MATCHER_URL=None)
            assert result.code == 0 and "matcher" not in (result.out + result.err).lower(), result


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--first-start", "--from-block={}"])
def test_a_key_with_an_unreadable_history_signs_after_recover(isolated_deployment, option):
    net = isolated_deployment.net
    net.rpc("anvil_setNonce", derive_address(net.executor_keys[0]), "0x5")
    net.mine()
    deployment, trade = isolated_deployment.start("executor"), Trade.create_signed(net)
    deployment.send_request("/v1/settlements", {"settlements": [trade.body]})
    poll_until(lambda: "surefill recover" in str(deployment.send_request("/v1/status")["alerts"]))
    assert "history has not been read" in deployment.run("pending").out
    assert "0 of 5 nonces found" in deployment.run("doctor").out
    for invalid_options in ((), ("--first-start", "--from-block=1"), ("--from-block=1000000",)):
        assert deployment.run("recover", "--yes", *invalid_options).code == 2
    option = option.format(int(net.rpc("eth_blockNumber"), 16))
    assert deployment.run("recover", option, typed="n\n").code == 1
    assert deployment.get_settlement(trade.id)["state"] == "queued"
    assert deployment.run("recover", option, "--yes").code == 0
    assert deployment.wait_for_state(trade.id, "success")["attempts"][0]["nonce"] == 6, "5 is the no-op"
    assert "nothing to recover" in deployment.run("recover", "--from-block=0", "--yes").err


def test_a_live_backup_is_complete_and_overwrites_nothing(deployment, tmp_path):
    trade, _ = deployment.settle_trade()
    assert deployment.run("backup", tmp_path).code == 0
    assert deployment.run("backup", tmp_path / "executor.db").code == 1
    assert [file.name for file in tmp_path.iterdir()] == ["executor.db"]
    with closing(sqlite3.connect(tmp_path / "executor.db")) as copy:
        assert copy.execute("SELECT state FROM settlements WHERE id = ?", [trade.id]).fetchall() == [
            ("success",)
        ]
    postgres_result = deployment.run(
        "backup", "x", DATABASE_URL=deployment.unreachable_url.replace("http", "postgres")
    )
    assert postgres_result.code == 1 and "pg_dump" in postgres_result.err


@pytest.mark.slow
def test_a_deployed_batcher_settles_once_the_owner_has_sent_the_printed_call(isolated_deployment):
    deployed = isolated_deployment.run("deploy-batcher", "--yes", "--json").json
    assert deployed["senders"] == [derive_address(isolated_deployment.net.executor_keys[0])]
    isolated_deployment.net.transact(deployed["venue"], bytes.fromhex(deployed["owner_call"][2:]))
    trade, record = isolated_deployment.start(
        "executor", BATCHER_ADDRESS=deployed["batcher_address"]
    ).settle_trade()
    assert trade.count_fills() == 1

    isolated_deployment.net.rpc("anvil_mine", 70)
    poll_until(lambda: isolated_deployment.get_settlement(trade.id)["final"])
    assert isolated_deployment.run("prune", "--older-than=0", "--yes", "--json").json["settlements"] == 1
    assert isolated_deployment.run("resolve", record["tx_hash"]).code == 0
