"""End-to-end calls of user contracts."""

import pytest

from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector
from surefill_infra.evm.values import ONE, to_hex
from tests.support.chain import Chain, derive_address
from tests.support.service import EarlyExitError
from tests.support.waiting import wait_until

NO_VENUE = {"MATCHING_ADDRESS": None, "TRADE_MODULE_ADDRESS": None, "ACTION_MODULES": None}


@pytest.fixture
def contracts(cluster):
    return cluster.request_factory.own


def list_log_names(reply):
    return [log["name"] for log in reply["logs"]]


def remove_id(body):
    return {name: value for name, value in body.items() if name != "id"}


async def mine_after_change(change, call, executor, chain):
    """Submit `call`, apply `change` between its simulation and its inclusion, and return the reply."""
    chain.pause_automine()
    await executor.submit(call.body)
    tx_hash = (await executor.wait_for_state(call.id, "pending"))["tx_hash"]
    raw = await wait_until(lambda: chain.rpc("eth_getRawTransactionByHash", tx_hash))
    chain.rpc("anvil_dropAllTransactions")
    chain.rpc("evm_setAutomine", True)
    change()
    if not chain.has_transaction(tx_hash):
        chain.rpc("eth_sendRawTransaction", raw)
    return await executor.execute(call.body)


@pytest.mark.send_modes
async def test_without_a_venue_each_call_settles_once_or_reports_its_failure(cluster, net, contracts):
    executor, chain = await cluster.add_executor(calls=True, **NO_VENUE), Chain(net)
    count, *_, deposit = calls = contracts.build_all_calls()
    chain.pause_automine()
    await executor.submit(*(call.body for call in calls))
    async with chain.mine_in_background():
        replies = [await executor.execute(call.body) for call in calls]
    chain.rpc("evm_setAutomine", True)
    assert list(map(list_log_names, replies)) == [
        ["Incremented"],
        ["Transfer", "Paid"],
        ["Transfer"],
        ["Filled"] * 3,
        ["Deposited"],
    ]
    assert replies[3]["logs"][0]["args"]["asset"] == {"token": contracts.token, "id": "7"}
    caller = net.batcher if cluster.batched else derive_address(net.executor_keys[0])
    assert replies[2]["logs"][0]["args"]["from"] == caller
    assert [replies[4][name] for name in ("kind", "to", "function", "value")] == [
        "call",
        contracts.exchange,
        "deposit",
        "1000",
    ]
    assert int(net.rpc("eth_getBalance", contracts.exchange, "latest"), 16) == deposit.value

    as_calldata = {"id": count.id, "to": count.to, "data": to_hex(count.data)}
    assert (await executor.execute(as_calldata))["tx_hash"] == replies[0]["tx_hash"]
    by_header = await executor.execute(remove_id(count.body), headers={"Idempotency-Key": count.id})
    assert by_header["tx_hash"] == replies[0]["tx_hash"]
    assert (await executor.execute(deposit.body | {"value": "1001"})).status == 409
    assert [call.count_fills() for call in calls] == [1] * 5
    assert (await executor.execute(count.body | {"id": "meant again"}))[
        "accepted"
    ] and count.count_fills() == 2

    paused = contracts.build_increment()
    reverted = await mine_after_change(
        lambda: contracts.transact("counter", "setPaused", True), paused, executor, chain
    )
    assert (reverted["state"], reverted["error"]) == ("reverted", f"Error: Paused({paused.body['args'][0]})")
    rejected = await executor.execute(paused.body | {"id": "paused"})
    assert (rejected["state"], rejected["revert"]) == ("rejected", reverted["revert"])

    for build_call in (contracts.build_payout, contracts.build_transfer):
        contracts.transact("token", "setReturnsFalse", False)
        unproven, false_call = build_call(), build_call()
        reply = await mine_after_change(
            lambda: contracts.transact("token", "setReturnsFalse", True), unproven, executor, chain
        )
        assert (reply["state"], reply["reason"], unproven.count_fills()) == ("reverted", "no_proof", 0)
        assert chain.fetch_receipt(reply["tx_hash"])["status"] == "0x1"
        reply = await executor.execute(false_call.body)
        assert (reply["state"], reply["reason"], reply["tx_hash"]) == ("rejected", "returned_false", None)


@pytest.mark.send_modes
@pytest.mark.stores
@pytest.mark.slow
async def test_a_recovered_call_keeps_its_logs_and_its_no_proof_outcome(cluster, net, contracts):
    executor, chain = await cluster.add_executor(calls=True), Chain(net)
    paid, unpaid, memo = contracts.build_payout(), contracts.build_payout(), "<b>né</b> \x00 \U0001f4b8"
    body = paid.body | {"args": [*paid.body["args"][:2], memo]}
    first = await executor.execute(body)
    assert first["logs"][-1]["args"]["memo"] == memo
    await mine_after_change(
        lambda: contracts.transact("token", "setReturnsFalse", True), unpaid, executor, chain
    )
    contracts.transact("token", "setReturnsFalse", False)

    await executor.start(DATABASE_URL=cluster.create_store())
    await executor.wait_for_state(paid.id, "success")
    repeat = await executor.execute(body)
    assert (repeat["tx_hash"], repeat["logs"]) == (first["tx_hash"], first["logs"])
    assert (await executor.execute(unpaid.body))["reason"] == "no_proof"
    assert (paid.count_fills(), unpaid.count_fills()) == (1, 0)


async def test_an_invalid_request_names_its_field_and_stores_nothing(cluster, contracts):
    executor = await cluster.add_executor(calls=True, FILLS_NEVER_REPEAT=None)
    count, valid_body = contracts.build_increment().body, cluster.request_factory.create_request("trade").body
    withdrawal = cluster.request_factory.create_request("withdrawal").body
    [action] = withdrawal["actions"]
    other_module = action | {"module": contracts.token}
    for field, status, body in [
        ("id", 400, remove_id(count)),
        ("contract", 400, count | {"contract": "other"}),
        ("function", 400, count | {"function": "setPaused"}),
        ("function", 400, count | {"function": "add"}),
        ("args[0]", 400, count | {"args": [-1]}),
        ("value", 400, contracts.build_deposit(ONE + 1).body),
        ("depends_on", 400, count | {"depends_on": ["nothing"]}),
        ("dependsOn", 400, count | {"dependsOn": []}),
        ("gas", 400, count | {"gas": 2**24 + 1}),
        ("args", 413, contracts.build_payout().body | {"args": [contracts.token, 1, "x" * 140_000]}),
        ("actions[0].module", 400, withdrawal | {"actions": [other_module]}),
        ("actions[1].module", 400, {"actions": [action, other_module], "signatures": ["0x", "0x"]}),
        ("actions[0].nonce", 400, withdrawal | {"actions": [action | {"nonce": "-1"}]}),
        ("signatures", 400, withdrawal | {"signatures": []}),
        ("action_data", 413, withdrawal | {"action_data": "0x" + "00" * 140_000}),
    ]:
        reply = await executor.execute(body)
        assert (reply.status, reply["field"]) == (status, field), reply
        reply = await executor.post("/v1/settlements", {"settlements": [valid_body, body]})
        assert (reply.status, reply["field"]) == (status, f"settlements[1].{field}"), reply
    assert (await executor.get("/v1/settlements"))["settlements"] == []


@pytest.mark.send_modes("batched")
@pytest.mark.slow
async def test_dependencies_span_kinds_and_stored_work_survives_a_removed_adapter(cluster, net, contracts):
    executor, chain = await cluster.add_executor(calls=True), Chain(net)
    chain.pause_automine()
    sequence = [
        cluster.request_factory.create_request(kind) for kind in ("deposit", "trade", "withdrawal", "payout")
    ]
    bodies = [
        item.body | {"depends_on": [p.id for p in sequence[:index][-1:]]}
        for index, item in enumerate(sequence)
    ]
    assert [item["state"] for item in await executor.submit(*bodies)][1:] == ["held"] * 3
    await executor.wait_for_state(sequence[0].id, "pending")

    only_counter = executor.directory / "contracts.toml"
    only_counter.write_text(contracts.write(only_counter).read_text().partition("[contracts.token]")[0])
    await executor.start(CONTRACTS_FILE=None, **NO_VENUE)
    assert len(await executor.submit(*bodies)) == 4
    async with chain.mine_in_background():
        await executor.wait_for_state(sequence[-1].id, "success")
        replies = [await executor.execute(body) for body in bodies]
        assert (await executor.execute(contracts.build_increment().body))["accepted"]
    blocks = [int(reply["block_number"]) for reply in replies]
    assert blocks == sorted(set(blocks)) and [item.count_fills() for item in sequence] == [1] * 4

    as_calldata = {
        "id": sequence[0].id,
        "to": contracts.exchange,
        "data": to_hex(sequence[0].marker),
        "value": 1000,
    }
    assert (await executor.execute(as_calldata))["accepted"]
    for body in (
        as_calldata | {"value": 1001},
        bodies[0] | {"value": 1001},
        bodies[0] | {"function": "other"},
    ):
        assert (await executor.execute(body)).status == 409
    for field, body in [
        ("to", as_calldata | {"id": "new"}),
        ("contract", bodies[0] | {"id": "new"}),
        ("module_address", bodies[1] | {"id": "new"}),
        ("actions[0].module", bodies[2] | {"id": "new"}),
    ]:
        reply = await executor.execute(body)
        assert (reply.status, reply.body.get("field")) == (400, field), reply


@pytest.mark.slow
@pytest.mark.send_modes
async def test_an_hourly_gas_budget_limits_only_its_own_contract(cluster, contracts):
    executor = await cluster.add_executor(calls=True)
    fee_wei = int((await executor.execute(contracts.build_increment().body))["fee_wei"])
    budget_wei = 12 * fee_wei
    limit = f'max_gas_wei_per_hour = "{budget_wei}"'
    contracts.write(executor.settings["CONTRACTS_FILE"], batched=cluster.batched, counter=limit)
    await executor.start()

    calls = [contracts.build_increment() for _ in range(60)]
    await executor.submit(*(call.body for call in calls))
    records = [await executor.wait_for_state(call.id, "success", "rejected") for call in calls]
    assert {record["reason"] for record in records} == {None, "gas_budget"}
    assert sum(int(record["fee_wei"] or 0) for record in records) <= budget_wei
    assert [call.count_fills() for call in calls] == [record["state"] == "success" for record in records]
    assert "gas_budget" in await executor.get_alerts()
    assert (await executor.execute(contracts.build_payout().body))["accepted"]


@pytest.mark.slow
async def test_an_unusable_configuration_fails_startup_with_a_one_line_error(cluster, net, contracts):
    executor = await cluster.add_executor(start=False)
    file, defaults = cluster.directory / "own.toml", dict(executor.settings)

    async def assert_startup_fails(message, **changes):
        executor.settings = dict(defaults)
        with pytest.raises(EarlyExitError, match=message) as error:
            await executor.start(**changes)
        assert len(str(error.value).splitlines()) == 1

    await assert_startup_fails("there is nothing to settle", **NO_VENUE)
    await assert_startup_fails("MATCHING_ADDRESS: must be set", MATCHING_ADDRESS=None)
    await assert_startup_fails(
        f"ACTION_MODULES: the venue does not allow {contracts.token}", ACTION_MODULES=contracts.token
    )
    contracts.write(file, batched=True)
    await assert_startup_fails(
        "own.toml: contracts.counter.batched: needs BATCHER_ADDRESS", CONTRACTS_FILE=file
    )
    net.transact(
        net.batcher,
        batcher.encode_set_allowed(contracts.exchange, compute_selector("deposit(bytes32)"), False),
    )
    await assert_startup_fails(
        "exchange.functions: the Batcher may not call deposit",
        CONTRACTS_FILE=file,
        BATCHER_ADDRESS=net.batcher,
    )
    file.write_text(contracts.write(file).read_text().replace(contracts.payouts, "0x" + "11" * 20))
    await assert_startup_fails("contracts.payouts.address: there is no contract", CONTRACTS_FILE=file)
