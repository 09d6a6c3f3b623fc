import csv
from datetime import UTC, datetime

import pytest

from surefill.operations.period import Period
from surefill_infra.errors import SetupError
from surefill_infra.evm.values import ONE
from tests.commands.deployment import poll_until
from tests.support.chain import Chain, derive_address
from tests.support.contracts import SampleContracts, load_test_artifact

DAY_S = 86_400


def read_csv_rows(file):
    return list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))


def build_trade_with_fees(net):
    terms = {"nonce": 1, "price": 100 * ONE, "amount": 10 * ONE, "worst_fee": ONE}
    taker, *makers = (net.sign_order(net.traders[n], is_bid=not n, **terms) for n in range(3))
    return net.request(taker, makers, ONE, taker_fee=ONE // 2, maker_fee=ONE // 10) | {"id": "with-fees"}


@pytest.mark.send_modes()
@pytest.mark.stores()
def test_total_costs_equal_the_keys_balance_change_to_the_wei(isolated_deployment, send_mode, store_url):
    deployment, net, chain = isolated_deployment, isolated_deployment.net, Chain(isolated_deployment.net)
    contracts, keys, module = SampleContracts.deploy(net), net.executor_keys[:2], net.add_withdrawal_module()
    contracts.write(deployment.directory / "contracts.toml", batched=send_mode == "batched")

    def fetch_total_balance():
        return sum(int(net.rpc("eth_getBalance", derive_address(key), "latest"), 16) for key in keys)

    before = fetch_total_balance()
    batcher = net.batcher if send_mode == "batched" else ""
    deployment.start(
        "executor",
        PRIVATE_KEY=",".join(keys),
        BATCHER_ADDRESS=batcher,
        ACTION_MODULES=module,
        DATABASE_URL=store_url,
    )
    withdrawal = net.withdrawal(net.traders[0], module, ONE, nonce=1)
    first_day = [build_trade_with_fees(net), contracts.build_deposit(12_345).body, withdrawal]
    for admitted in deployment.send_request("/v1/settlements", {"settlements": first_day})["settlements"]:
        deployment.wait_for_state(admitted["id"], "success")
    after_first_day = fetch_total_balance()

    midnight = (int(net.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16) // DAY_S + 2) * DAY_S
    net.rpc("evm_setNextBlockTimestamp", midnight)
    chain.pause_automine()
    chain.mine()
    reverted, cancelled = (
        deployment.submit_settlement(contracts.build_increment().body)["id"],
        deployment.submit_trade()[0].id,
    )
    deployment.send_request(f"/v1/settlements/{cancelled}/cancel", {})
    [cancel] = poll_until(
        lambda: [a for a in deployment.get_settlement(cancelled)["attempts"] if a["kind"] == "cancel"]
    )
    poll_until(lambda: chain.has_transaction(cancel["tx_hash"]))
    deployment.front_run(contracts.counter, load_test_artifact("counter").encode_call("setPaused", True))
    chain.mine()
    terminal_records = [
        deployment.wait_for_state(reverted, "reverted"),
        deployment.wait_for_state(cancelled, "dropped"),
    ]

    result = deployment.run("audit", "--json", "--csv=all.csv")
    accounts, rows = result.json["accounts"], read_csv_rows(deployment.directory / "all.csv")
    assert (result.code, result.json["calls"], accounts["cancels"]) == (0, {"journal": 2, "chain": 2}, 1)
    paid = int(accounts["gas_fee_wei"]) + int(accounts["value_wei"])
    assert paid == before - fetch_total_balance() == -int(accounts["balance_change_wei"])
    assert paid == sum(int(row[column] or 0) for row in rows for column in ("gas_fee_wei", "value_wei"))
    assert sorted(row["kind"] for row in rows) == [
        "action",
        "call",
        "cancel",
        "failure",
        "no_op",
        "no_op",
        "trade",
        "trade",
    ]
    fees = [(row["taker_fee"], row["maker_fee"]) for row in rows if row["kind"] == "trade"]
    assert fees == [("", "0.1"), ("0.5", "0.1")] and int(accounts["trading_fees"]) == 7 * ONE // 10

    deployment.kill("executor")
    day, day_before = (
        f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d}" for timestamp in (midnight, midnight - 1)
    )
    result = deployment.run("audit", "--since", day, "--until", day, "--csv=day.csv", DATABASE_URL=store_url)
    rows = read_csv_rows(deployment.directory / "day.csv")
    assert result.code == 0 and "that is what was paid" in result.out
    assert {row["settlement_id"]: row["gas_fee_wei"] for row in rows} == {
        s["id"]: s["fee_wei"] for s in terminal_records
    }
    assert all(row["time"].startswith(f"{day}T00:") for row in rows)
    earlier = deployment.run("audit", "--until", day_before, "--json", DATABASE_URL=store_url).json
    assert int(earlier["accounts"]["gas_fee_wei"]) + 12_345 == before - after_first_day
    assert earlier["findings"] == []


def test_common_date_formats_are_parsed_and_the_until_day_is_inclusive():
    midnight = int(datetime(2027, 1, 31, tzinfo=UTC).timestamp())
    for day in ("2027-01-31", " 2027/01/31 ", "20270131"):
        assert Period.parse(day, day) == Period(midnight, midnight + DAY_S)
    for time_text in (
        "2027-01-31 09:30",
        "2027-01-31t09:30z",
        "2027-01-31 09:30 UTC",
        "2027-01-31T10:30+01:00",
    ):
        assert Period.parse(None, time_text) == Period(None, midnight + 34_200)
    for since, until in (
        ("01/02/2027", None),
        ("2027-02-30", None),
        ("", None),
        ("2027-02-01", "2027-01-31"),
    ):
        with pytest.raises(SetupError, match="--since"):
            Period.parse(since, until)
