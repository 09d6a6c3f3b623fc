"""Nodes with missing methods, node outages, and failover between nodes."""

import json

import pytest

from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import ANY, BATCH, SEND
from tests.support.proxy import HttpFault, RequestGate, drop_connection, return_status
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores, pytest.mark.one_case, pytest.mark.no_autostart]


async def fetch_node_health(executor):
    return {node["name"]: node["healthy"] for node in (await executor.get_status())["nodes"]}


async def test_a_node_with_only_basic_methods_suffices(scenario, node, executor, net):
    node.on(BATCH, faults.reject_batches)
    node.on(
        ("eth_getBlockReceipts", "eth_simulateV1", "eth_maxPriorityFeePerGas", "txpool_content"),
        faults.reject_as_unsupported(),
    )
    await executor.start()
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    reply = await executor.execute(scenario.create_trade(buyer=2).body)
    assert reply["error"] == "Error: TM_InsufficientBalance()"
    await scenario.assert_all_settle(await scenario.submit(12))


@pytest.mark.slow
async def test_our_transactions_are_identified_among_foreign_ones(scenario, node, chain, executor):
    node.on((*faults.BLOCKS, "eth_getBlockReceipts"), faults.add_foreign_transactions(300))
    await executor.start()
    await scenario.assert_all_settle(await scenario.submit(30))
    trade, sent = await scenario.submit_until_pooled()
    competing_tx = chain.mine_only(chain.sign(scenario.key, sent.nonce))
    await scenario.assert_fails(trade, "dropped", replaced_by=competing_tx.hash)


async def test_reads_and_sends_fail_over_to_the_next_node_and_back(cluster, scenario, node, executor):
    fallback_node = await cluster.start_node_proxy()
    await executor.start(RPC_URL=f"{node.url},{fallback_node.url}")
    with node.on(ANY, return_status(503)):
        await scenario.assert_all_settle(await scenario.submit(3))
        assert await fetch_node_health(executor) == {"RPC_URL[0]": False, "RPC_URL[1]": True}
    with fallback_node.on(ANY, drop_connection()):
        await scenario.assert_all_settle(await scenario.submit(3))


@pytest.mark.slow
async def test_a_failed_node_is_marked_healthy_again_while_idle(cluster, scenario, node, executor):
    async def has_first_node_health(healthy):
        return (await fetch_node_health(executor))["RPC_URL[0]"] == healthy

    fallback_node = await cluster.start_node_proxy()
    await executor.start(RPC_URL=f"{node.url},{fallback_node.url}")
    with node.on(ANY, return_status(503)):
        await wait_until(lambda: has_first_node_health(False))
    await wait_until(lambda: has_first_node_health(True))


@pytest.mark.settings(LOWER_HEAD_AFTER_S=3600)
@pytest.mark.slow
async def test_a_node_with_a_stalled_head_is_replaced_by_a_current_one(
    cluster, scenario, node, chain, executor
):
    fallback_node = await cluster.start_node_proxy()
    await executor.start(RPC_URL=f"{node.url},{fallback_node.url}")
    node.on(ANY, faults.freeze_head(chain.head))
    await scenario.assert_still_settles()


async def test_a_send_goes_to_every_endpoint_and_the_first_acceptance_suffices(
    cluster, scenario, node, executor
):
    silent, rejecting, accepting = endpoints = [await cluster.start_node_proxy() for _ in range(3)]
    silent.on(SEND, RequestGate())
    rejecting.on(SEND, faults.return_error("txpool is full"))
    await executor.start(SEND_RPC_URL=",".join(endpoint.url for endpoint in endpoints))
    trade = scenario.create_request()
    assert (await executor.execute(trade.body)).caller_action is CallerAction.FINALIZE
    await wait_until(lambda: silent.sent and rejecting.sent)
    assert silent.sent[0] == rejecting.sent[0] == accepting.sent[0]
    assert not node.sent
    assert all((await fetch_node_health(executor)).values())
    assert trade.count_fills() == 1


@pytest.mark.settings(UNCERTAIN_AFTER_S=1)
async def test_an_outage_decides_no_outcome_and_all_resolves_afterwards(scenario, node, chain, executor):
    await executor.start()
    trade, _ = await scenario.submit_until_pooled()
    with node.on(ANY, drop_connection()):
        chain.mine()
        [queued] = await scenario.submit(1)
        await executor.wait_for_state(trade.id, "uncertain")
        assert (await executor.resolve(id=trade.id))["evidence"] is None
        assert (await executor.execute(trade.body, wait_ms=100)).caller_action is CallerAction.KEEP
        assert (await executor.request("GET", "/readyz")).status == 503
    async with chain.mine_in_background():
        await scenario.assert_all_settle([trade, queued])


async def test_a_block_mined_while_the_websocket_was_down_is_not_missed(scenario, node, chain, executor):
    await executor.start(RPC_URL=node.ws_url)
    trade, _ = await scenario.submit_until_pooled()
    with node.on(ANY, drop_connection()):
        await node.close_sockets()
        chain.mine()
    await scenario.assert_settles(trade)
    await scenario.assert_still_settles()


async def test_a_gateways_403_for_a_method_is_treated_as_unsupported(cluster, scenario, node, executor):
    error = {"code": -32601, "message": "rpc method is not whitelisted"}

    async def reject_method(call, forward):
        raise HttpFault(403, json.dumps({"jsonrpc": "2.0", "id": call.id, "error": error}))

    sequencer = await cluster.start_node_proxy()
    sequencer.on("eth_chainId", reject_method)
    node.on("eth_simulateV1", reject_method)
    await executor.start(SEND_RPC_URL=sequencer.url)
    await scenario.assert_still_settles()


async def test_one_rejected_batch_does_not_disable_batching(scenario, node, executor):
    async def forward_batch(requests, forward):
        return await forward(requests)

    await executor.start()
    batches = node.on(BATCH, forward_batch)
    node.on(BATCH, faults.reject_batches, times=1)
    await scenario.assert_still_settles()
    assert batches.hits


async def test_a_silent_subscription_falls_back_to_polling(scenario, node, executor):
    await executor.start(RPC_URL=node.ws_url)
    await scenario.submit_until_mined()
    node.sends_notifications = False
    await scenario.submit_until_mined()


@pytest.mark.slow
@pytest.mark.settings(CONFIRMATIONS=12, STALLED_AFTER_S=1)
async def test_missing_confirmations_raise_an_alert_that_names_the_setting(scenario, executor):
    async def list_alert_causes():
        return [a["cause"] for a in (await executor.get_status())["alerts"] if "CONFIRMATIONS" in a["cause"]]

    await executor.start()
    await scenario.submit(1)
    await wait_until(list_alert_causes)
