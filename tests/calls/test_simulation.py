"""The simulated transaction is the signed one, and the reply reports only observed outcomes."""

import json

import pytest

from surefill_infra.evm.values import keccak
from tests.support import node_faults as faults
from tests.support.contracts import load_test_artifact
from tests.support.node_proxy import SEND, RpcCall
from tests.support.waiting import wait_until


@pytest.mark.send_modes
@pytest.mark.parametrize("missing_methods", [(), ("eth_simulateV1",)], ids=["simulateV1", "eth_call"])
async def test_a_contract_that_reads_its_gas_fees_or_calldata_runs_once(probes, node, missing_methods):
    node.on(missing_methods, faults.reject_as_unsupported())
    executor, payee = await probes.start_executor(), "0x" + "77" * 20
    for _ in ("unmeasured", "remembered"):
        for function, *args in [
            ["requireGas"],
            ["skipWithoutGas"],
            ["divideByFees", 10**18],
            ["credit", payee],
        ]:
            request = probes.build_request("sensitive", function, *args)
            reply = await executor.execute(request)
            assert (function, reply["state"], probes.count_runs(request)) == (function, "success", 1)
    assert probes.read("sensitive", "credits", payee) == 2

    vote = probes.build_request("sensitive", "vote")
    assert (await executor.execute(vote))["state"] == "success"
    calldata = load_test_artifact("sensitive").encode_call("vote", int(vote["id"]))
    assert probes.read("sensitive", "votes", keccak(calldata)) == 1

    concurrent = [probes.build_request("sensitive", name) for name in ("vote", "skipWithoutGas") * 5]
    await executor.submit(*concurrent)
    assert await probes.count_outcomes(concurrent) == {"success": 10}
    assert list(map(probes.count_runs, concurrent)) == [1] * 10


async def test_a_measured_function_is_simulated_once_with_the_fields_that_get_signed(probes, node):
    executor = await probes.start_executor()
    await executor.execute(probes.build_request("sensitive", "skipWithoutGas"))
    first_index, request = len(node.calls), probes.build_request("sensitive", "skipWithoutGas")
    await executor.execute(request)

    [sent] = probes.find_sent(request)
    simulations = [call.params[0] for call in node.calls[first_index:] if call.method == "eth_simulateV1"]
    [signed], [high_gas] = sorted((item["blockStateCalls"][0]["calls"] for item in simulations), key=read_gas)
    assert (signed["from"], signed["data"], int(signed["gas"], 16)) == (
        sent.sender,
        "0x" + sent.data.hex(),
        sent.gas,
    )
    assert int(high_gas["gas"], 16) > 10_000_000 and int(signed["maxFeePerGas"], 16) > 0


def read_gas(calls):
    return int(calls[0]["gas"], 16)


@pytest.mark.send_modes
async def test_gas_is_a_floor_and_max_gas_is_a_cap(probes):
    executor = await probes.start_executor()
    floored = probes.build_request("sensitive", "vote", gas=2_000_000)
    assert (await executor.execute(floored))["state"] == "success"
    assert probes.find_sent(floored)[0].gas >= 2_000_000

    probes.transact("sensitive", "setBurnGas", 500_000)
    for function in ("burn", "skipWithoutGas", "requireGas"):
        capped = probes.build_request("sensitive", function, max_gas=250_000)
        reply = await executor.execute(capped)
        assert (reply["state"], reply["reason"], probes.find_sent(capped)) == ("rejected", "too_large", [])


@pytest.mark.send_modes
async def test_a_call_that_runs_out_of_gas_is_requeued(probes):
    await probes.start_executor()
    request = probes.build_request("sensitive", "burn")
    first = await probes.submit_to_pool(request)
    probes.send_first("sensitive", "setBurnGas", 200_000)
    [record] = await probes.wait_for_outcomes([request])
    assert (record["state"], probes.count_runs(request)) == ("success", 1)
    assert record["tx_hash"] != first.hash
    assert "reverted" not in [event["state"] for event in record["history"]]


async def test_a_mined_revert_is_replayed_with_its_own_position_and_fees(probes, node):
    await probes.start_executor()
    for is_undone_in_block in (True, False):
        if not is_undone_in_block:
            node.on("eth_simulateV1", faults.reject_as_unsupported())
        request = probes.build_request("sensitive", "requireRole")
        sent = await probes.submit_to_pool(request)
        probes.send_first("sensitive", "setClosed", True)
        if is_undone_in_block:
            probes.send_first("sensitive", "setClosed", False, fee_wei=sent.max_fee - 1)
        [record] = await probes.wait_for_outcomes([request])
        gas_price = int(probes.chain.fetch_receipt(record["tx_hash"])["effectiveGasPrice"], 16)
        assert (record["state"], record["detail"]) == ("reverted", f"Closed({gas_price})")


@pytest.mark.send_modes
async def test_an_explicit_proof_decides_the_outcome_and_matches_event_overloads(probes):
    executor = await probes.start_executor(contract_settings={"sensitive": 'proof = { vote = "Skipped" }'})
    probes.transact("pool", "setBalance", 10)
    paid = probes.build_request("pool", "spendAndReturnFalse", 10)
    assert ((await executor.execute(paid))["state"], probes.count_runs(paid)) == ("success", 1)

    misdeclared = probes.build_request("sensitive", "vote")
    reply = await executor.execute(misdeclared)
    assert (reply["state"], reply["reason"], probes.find_sent(misdeclared)) == ("rejected", "no_proof", [])

    probes.transact("oddToken", "setHolding", probes.caller, 100)
    transfers = [probes.build_request("oddToken", "transfer", 30) for _ in range(10)]
    probes.chain.pause_automine()
    for transfer in transfers:
        await executor.submit(transfer)
    records = await probes.wait_for_outcomes(transfers)
    received = [probes.read("oddToken", "holdings", transfer["args"][0]) for transfer in transfers]
    assert [record["state"] for record in records] == [
        "success" if amount else "rejected" for amount in received
    ]
    assert sum(received) == 90


async def test_a_missing_proof_is_uncertain_until_the_event_has_been_observed(probes, node):
    node.on("eth_simulateV1", faults.reject_as_unsupported())
    executor = await probes.start_executor()
    probes.transact("pool", "setBalance", 10)
    unpaid = probes.build_request("pool", "trySpend", 10)
    await probes.submit_to_pool(unpaid)
    probes.send_first("pool", "setBalance", 5)
    probes.chain.mine()
    await executor.wait_for_state(unpaid["id"], "uncertain")
    await wait_until(lambda: has_alert(executor, "uncertain"))

    await executor.start()
    paid = probes.build_request("pool", "trySpend", 5)
    await executor.submit(paid)
    records = await probes.wait_for_outcomes([paid, unpaid])
    assert [(r["state"], r["reason"]) for r in records] == [("success", None), ("reverted", "no_proof")]


async def test_a_false_return_value_is_rejected_without_simulation_logs(probes, node):
    node.on("eth_simulateV1", faults.reject_as_unsupported())
    executor = await probes.start_executor()
    reply = await executor.execute(request := probes.build_request("oddToken", "transfer", 1))
    assert (reply["state"], reply["reason"], probes.find_sent(request)) == ("rejected", "returned_false", [])


async def has_alert(executor, name):
    return name in await executor.get_alerts()


@pytest.mark.send_modes
async def test_a_chain_that_bills_the_gas_limit_charges_at_most_50_percent_extra(probes, node):
    async def bill_gas_limit(call, forward):
        found, limits = await forward(call), {sent.hash: hex(sent.gas) for sent in node.all_sent}
        for receipt in found if isinstance(found, list) else filter(None, [found]):
            receipt["gasUsed"] = limits.get(receipt["transactionHash"], receipt["gasUsed"])
        return found

    node.on(faults.RECEIPTS, bill_gas_limit)
    executor = await probes.start_executor()
    probes.transact("token", "mint", [probes.caller], 100)
    for request in [
        probes.build_request("token", "transfer", 1),
        probes.build_request("sensitive", "vote"),
    ] * 2:
        reply = await executor.execute(request)
        assert reply["state"] == "success"
        assert int(reply["gas_used"]) <= 1.5 * int(
            probes.chain.fetch_receipt(reply["tx_hash"])["gasUsed"], 16
        )

    await probes.submit_to_pool(closed := probes.build_request("sensitive", "requireRole"))
    probes.send_first("sensitive", "setClosed", True)
    [record] = await probes.wait_for_outcomes([closed])
    assert (record["state"], record["revert"]["name"]) == ("reverted", "Closed")


async def test_a_limit_below_the_cost_of_the_calldata_blocks_no_call(probes):
    executor = await probes.start_executor()
    assert (await executor.execute(probes.build_request("sensitive", "ignoreBytes", "0x01")))["accepted"]
    large = probes.build_request("sensitive", "ignoreBytes", "0x" + "ff" * 20_000)
    capped = probes.build_request("sensitive", "ignoreBytes", "0x01", max_gas=21_000)
    await executor.submit(large, capped, small := probes.build_request("sensitive", "vote"))
    records = await probes.wait_for_outcomes([large, capped, small])
    assert [record["reason"] or record["state"] for record in records] == ["success", "too_large", "success"]


async def test_a_call_that_a_private_relay_withholds_is_cancelled_once_it_reverts(probes, node):
    async def withhold_reverts(call, forward):
        sent = call.sent
        message = {"from": sent.sender, "to": sent.to, "data": "0x" + sent.data.hex()}
        [block] = await forward(
            RpcCall("eth_simulateV1", [{"blockStateCalls": [{"calls": [message]}]}, "latest"])
        )
        return await forward(call) if block["calls"][0]["status"] == "0x1" else sent.hash

    executor = await probes.start_executor(RESEND_AFTER_S=0.5)
    failing, following = (
        probes.build_request("sensitive", "requireRole"),
        probes.build_request("sensitive", "vote"),
    )
    with node.on(SEND, faults.drop_transaction):
        await executor.submit(failing, following)
        await wait_until(lambda: probes.find_sent(failing))
        probes.transact("sensitive", "setClosed", True)
        node.on(SEND, withhold_reverts)
    records = await probes.wait_for_outcomes([failing, following])
    assert [(r["state"], r["reason"]) for r in records] == [("dropped", "simulation"), ("success", None)], (
        json.dumps(records)
    )
