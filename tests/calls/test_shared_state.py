"""Calls that share state: none reverts or is rejected because of another in-flight call."""

import time

import pytest

from tests.support import node_faults as faults
from tests.support.waiting import wait_until


@pytest.mark.send_modes
async def test_sequential_spends_within_one_block_cause_no_revert(probes):
    executor = await probes.start_executor()
    probes.transact("pool", "setBalance", 50)
    spends = [probes.build_request("pool", "spend", 10) for _ in range(20)]
    for spend in spends[:5]:
        await probes.submit_to_pool(spend)
    for spend in spends[5:]:
        await executor.submit(spend)
    await probes.wait_for_simulations(spends[-1], 4)
    assert {(await executor.get_settlement(spend["id"]))["state"] for spend in spends[5:]} == {"queued"}
    assert await probes.count_outcomes(spends) == {"success": 5, "rejected": 15}
    assert (await executor.get_settlement(spends[-1]["id"]))["detail"] == "InsufficientFunds(0, 10)"


@pytest.mark.send_modes
@pytest.mark.stores
async def test_three_keys_do_not_overspend_one_balance(probes):
    executor = await probes.start_executor(key_count=3)
    probes.transact("pool", "setBalance", 50)
    probes.chain.pause_automine()
    spends = [probes.build_request("pool", "spend", 1) for _ in range(100)]
    await executor.submit(*spends)
    assert await probes.count_outcomes(spends) == {"success": 50, "rejected": 50}


@pytest.mark.stores("postgres")
async def test_two_instances_do_not_overspend_one_balance(probes, cluster, net, store_url):
    first = await probes.start_executor(DATABASE_URL=store_url)
    shared = {name: first.settings[name] for name in ("CONTRACTS_FILE", "DATABASE_URL")}
    second = await cluster.add_executor(PRIVATE_KEY=net.executor_keys[1], **shared)
    await wait_until(second.has_read_history)
    probes.transact("pool", "setBalance", 20)
    probes.chain.pause_automine()
    spends = [probes.build_request("pool", "spend", 1) for _ in range(40)]
    for executor, spend in zip([first, second] * 20, spends, strict=True):
        await executor.submit(spend)
    assert await probes.count_outcomes(spends) == {"success": 20, "rejected": 20}


@pytest.mark.slow
@pytest.mark.send_modes
@pytest.mark.one_case
@pytest.mark.parametrize(
    ("contract", "missing_methods", "max_reverts"),
    [("token", ("eth_simulateV1",), 0), ("oddToken", (), 0), ("pool", ("eth_simulateV1",), 29)],
)
async def test_600_payouts_with_funds_for_300(probes, node, contract, missing_methods, max_reverts):
    node.on(missing_methods, faults.reject_as_unsupported())
    executor = await probes.start_executor()
    probes.transact("token", "mint", [probes.caller], 300)
    probes.transact("oddToken", "setHolding", probes.caller, 300)
    probes.transact("pool", "setBalance", 300)
    probes.chain.pause_automine()
    payouts = [
        probes.build_request(contract, "spend" if contract == "pool" else "transfer", 1) for _ in range(600)
    ]
    await executor.submit(*payouts)
    counts = await probes.count_outcomes(payouts)
    assert counts["success"] == counts["rejected"] + counts["reverted"] == 300
    assert counts["reverted"] <= max_reverts


@pytest.mark.send_modes
async def test_a_call_settles_when_a_competing_call_fails(probes):
    executor = await probes.start_executor()
    for cause, expected_state in (("revert", "reverted"), ("cancel", "dropped"), ("expiry", "dropped")):
        probes.net.rpc("evm_setAutomine", True)
        probes.transact("pool", "setBalance", 10)
        expiry = int(probes.net.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16) + 100
        first = probes.build_request("pool", "spend", 10, expiry=expiry)
        second = probes.build_request("pool", "spend", 10)
        sent = await probes.submit_to_pool(first)
        await executor.submit(second)
        await probes.wait_for_simulations(second, 6)
        assert not probes.find_sent(second)
        if cause == "revert":
            probes.send_first("pool", "setBlocked", int(first["id"]))
        else:
            with probes.node.on("eth_sendRawTransaction", faults.drop_transaction):
                probes.net.rpc("anvil_dropTransaction", sent.hash)
                if cause == "cancel":
                    await executor.cancel(first["id"])
                else:
                    probes.net.rpc("evm_mine", max(expiry, int(time.time())) + 1)
                await wait_until(
                    lambda s=sent: any(t.nonce == s.nonce and t.to == t.sender for t in probes.node.sent)
                )
        records = await probes.wait_for_outcomes([first, second])
        assert (cause, [record["state"] for record in records]) == (cause, [expected_state, "success"])


@pytest.mark.send_modes
async def test_a_call_may_spend_funds_from_an_in_flight_or_concurrently_submitted_call(probes):
    executor = await probes.start_executor(key_count=3)
    deposit = probes.build_request("pool", "deposit", 30)
    supplier = await probes.submit_to_pool(deposit)
    spends = [probes.build_request("pool", "spend", 10) for _ in range(3)]
    for spend in spends:
        await executor.submit(spend)
        [sent] = await wait_until(lambda s=spend: probes.find_sent(s))
        assert sent.sender == supplier.sender and sent.nonce > supplier.nonce
    assert await probes.count_outcomes([deposit, *spends]) == {"success": 4}

    reversed_order = [probes.build_request("pool", "spend", 7), probes.build_request("pool", "deposit", 7)]
    await executor.submit(*reversed_order)
    assert await probes.count_outcomes(reversed_order) == {"success": 2}


async def test_a_call_that_no_in_flight_call_can_fund_is_rejected_immediately(probes):
    executor = await probes.start_executor()
    await probes.submit_to_pool(probes.build_request("pool", "deposit", 5))
    reply = await executor.execute(probes.build_request("pool", "spend", 6))
    assert (reply["state"], reply["error"]) == ("rejected", "Error: InsufficientFunds(0, 6)")


async def test_dependent_calls_use_one_key(probes):
    executor = await probes.start_executor(key_count=3)
    groups = []
    for parent_count in (1, 1, 1, 1, 2, 2, 3):
        approvals = [probes.build_request("pool", "approve") for _ in range(parent_count)]
        ids = [approval["id"] for approval in approvals]
        groups.append([*approvals, probes.build_request("pool", "useApprovals", ids, depends_on=ids)])
    requests = [request for group in groups for request in group]
    await executor.submit(*requests)
    assert await probes.count_outcomes(requests) == {"success": len(requests)}
    assert [len({probes.find_sent(request)[0].sender for request in group}) for group in groups] == [1] * 7
    assert "key_unauthorized" not in await executor.get_alerts()


async def test_another_key_takes_over_the_calls_of_a_key_whose_role_is_revoked(probes):
    executor, revoked = await probes.start_executor(key_count=2), probes.keys[0]
    probes.transact("sensitive", "setRevoked", revoked, True)
    requests = [probes.build_request("sensitive", "requireRole") for _ in range(20)]
    await executor.submit(*requests[:15])
    for request in requests[15:]:
        await executor.execute(request)
    assert await probes.count_outcomes(requests) == {"success": 20}
    [alert] = [
        alert for alert in (await executor.get_status())["alerts"] if alert["name"] == "key_unauthorized"
    ]
    assert alert["subject"].startswith(revoked) and "Revoked(" in alert["cause"]
