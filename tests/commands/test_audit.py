import asyncio
import csv
import shutil
import sqlite3
from contextlib import closing

import pytest

from surefill_contracts.derive.match import Match
from surefill_infra.evm.values import ONE, from_hex
from tests.commands.deployment import poll_until, start_deployment
from tests.support.node_faults import return_error
from tests.support.node_proxy import NodeProxy
from tests.support.trades import Trade

FORMULA = '=HYPERLINK("x")'


@pytest.fixture(scope="module")
def traded_deployment(tmp_path_factory):
    """A deployment with three equal fills of one maker's order, and its services stopped."""
    with start_deployment(tmp_path_factory.mktemp("audit"), "executor", "matcher") as deployment:
        deployment.place_order(0, is_bid=False, nonce=1, price=ONE, amount=10 * ONE)
        for nonce in range(3):
            deployment.place_order(1, is_bid=True, nonce=nonce, price=ONE, amount=ONE)
        poll_until(lambda: len(deployment.send_request("/v1/trades", service="matcher")["trades"]) == 3)
        deployment.kill("executor", "matcher")
        yield deployment


@pytest.fixture
def audit(traded_deployment, tmp_path):
    """A function that applies SQL scripts to copies of the stores, and audits the copies."""
    for file in (*traded_deployment.directory.glob("*.db*"), traded_deployment.directory / ".env"):
        shutil.copy(file, tmp_path)
    snapshot = traded_deployment.net.rpc("evm_snapshot")

    def run_audit(*args, **scripts):
        for service, script in scripts.items():
            with closing(sqlite3.connect(tmp_path / f"{service}.db")) as store:
                store.executescript(script)
        return traded_deployment.run("audit", *args, cwd=tmp_path)

    yield run_audit
    traded_deployment.net.rpc("evm_revert", snapshot)


def list_findings(result):
    assert result.code == 1
    return sorted(
        (f["status"], f["in_books"], f["in_journal"], f["on_chain"]) for f in result.json["findings"]
    )


def build_trade_copy_sql(change):
    return f"""
        CREATE TEMP TABLE planted AS SELECT * FROM matcher_trades WHERE trade_id = 1;
        UPDATE planted SET trade_id = 99, {change};
        INSERT INTO matcher_trades SELECT * FROM planted;
    """


def test_consistent_books_pass_and_the_csv_escapes_formulas(audit, tmp_path):
    result = audit("--csv", "fills.csv", matcher=f"UPDATE matcher_trades SET symbol = '{FORMULA}'")
    assert result.code == 0 and "They agree" in result.out
    rows = list(csv.DictReader((tmp_path / "fills.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["status"], row["size"], row["market"]) for row in rows if row["kind"] != "no_op"] == [
        ("ok", "1", f"'{FORMULA}")
    ] * 3


def test_a_phantom_in_the_books_is_found(audit):
    result = audit("--json", matcher=build_trade_copy_sql(f"settlement_id = 'x', tx_hash = '0x{'ab' * 32}'"))
    assert list_findings(result) == [("phantom", True, False, False)]


def test_a_fill_booked_twice_is_found(audit):
    result = audit("--json", matcher=build_trade_copy_sql("settlement_id = 'x'"))
    assert list_findings(result) == [("duplicate", True, False, False)]


def test_a_fill_missing_from_the_books_and_another_from_the_journal_are_found(audit):
    delete_trade = {"matcher": "DELETE FROM matcher_trades WHERE trade_id = 1"}
    result = audit(
        "--json", **delete_trade, executor="UPDATE settlements SET state = 'dropped' WHERE seq = 3"
    )
    assert list_findings(result) == [("missing", False, True, True), ("missing", True, False, True)]


def test_a_foreign_fill_is_missing_and_a_replayed_match_is_a_duplicate(isolated_deployment):
    net = isolated_deployment.net
    _, record = isolated_deployment.start("executor", "matcher").settle_trade()
    for calldata in (
        from_hex(net.rpc("eth_getTransactionByHash", record["tx_hash"])["input"]),
        Match.model_validate(Trade.create_signed(net).body).calldata(),
    ):
        net.transact(net.matching, calldata, key=net.executor_keys[3])
    result = isolated_deployment.run("audit", "--json")
    foreign_findings = [finding for finding in result.json["findings"] if not finding["in_journal"]]
    assert [finding["status"] for finding in foreign_findings] == ["duplicate", "missing"]
    assert record["tx_hash"] in foreign_findings[0]["detail"]


def test_an_order_mismatch_is_found_outside_the_block_range(traded_deployment, audit):
    net, terms = traded_deployment.net, {"price": ONE, "amount": 10 * ONE}
    maker = net.sign_order(net.traders[0], is_bid=False, nonce=1, **terms)
    taker = net.sign_order(net.traders[2], is_bid=True, nonce=1, **terms)
    net.transact(net.matching, net.match(taker, [maker], ONE).calldata(), key=net.executor_keys[3])
    result = audit("--from-block=1000")
    assert result.code == 1 and "the books have filled 3, and the venue 4" in result.out


async def test_a_log_range_limit_is_handled_with_smaller_queries(traded_deployment, audit):
    async def limit_block_range(message, forward):
        [query] = message.params
        is_too_wide = int(query["toBlock"], 16) - int(query["fromBlock"], 16) > 4
        return await (
            return_error("block range is too wide")(message, forward) if is_too_wide else forward(message)
        )

    async with NodeProxy.run_for_upstream(traded_deployment.net.rpc_url) as node:
        node.on("eth_getLogs", limit_block_range)
        result = await asyncio.to_thread(traded_deployment.run, "audit", "--json", RPC_URL=node.url)
    assert (result.code, result.json["fills"]) == (0, {"books": 3, "journal": 3, "chain": 3})


def test_recovered_fills_match_the_books(traded_deployment, tmp_path):
    url = f"sqlite:///{tmp_path}/new.db"
    traded_deployment.start("executor", DATABASE_URL=url)
    try:
        poll_until(
            lambda: len(traded_deployment.send_request("/v1/settlements?state=success")["settlements"]) == 3
        )
        result = traded_deployment.run("audit", "--json")
    finally:
        traded_deployment.kill("executor")
    assert (result.json["findings"], result.json["fills"]) == ([], {"books": 3, "journal": 3, "chain": 3})
