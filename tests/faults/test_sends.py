"""A node's reply to a broadcast is not evidence of the outcome."""

import asyncio
import itertools
import json

import pytest

from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import ANY, SEND, RpcCall, RpcErrorReply
from tests.support.proxy import apply_after_forwarding, drop_connection, return_status
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores, pytest.mark.one_case]


async def test_a_delivered_broadcast_settles_once_regardless_of_its_reply(scenario, node, executor):
    for fault in (
        drop_connection(),
        return_status(502, "<html>Bad Gateway</html>"),
        return_status(200, '{"jsonrpc": "2.0", "resu'),
        faults.return_result("0x" + "ab" * 32),
        faults.return_error("nonce too low"),
        faults.return_error("execution reverted", 3, "0xfea8fa6f"),
        faults.return_error("words that no node has used before"),
    ):
        trade = scenario.create_request()
        with node.on(SEND, apply_after_forwarding(fault)):
            assert (await executor.execute(trade.body)).caller_action is CallerAction.FINALIZE
        await scenario.assert_settles(trade)


async def test_a_broadcast_rejected_by_a_gateway_stays_pending_and_is_resent(scenario, node, executor):
    with node.on(SEND, return_status(403, "Forbidden")):
        trade, _ = await scenario.submit_until_broadcast()
        assert (await executor.execute(trade.body, wait_ms=100)).caller_action is CallerAction.KEEP
        await scenario.assert_unresolved(trade)
        assert trade.count_fills() == 0
    await scenario.assert_settles(trade)
    assert len(scenario.list_broadcasts(trade)) > len(scenario.list_attempts(trade)) == 1


async def test_dropped_transactions_are_resent_from_the_lowest_nonce(scenario, node):
    with node.on(SEND, faults.drop_transaction):
        first, lowest = await scenario.submit_until_broadcast()
        others = [(await scenario.submit_until_broadcast())[0] for _ in range(3)]
        await scenario.assert_unresolved(first)
    await scenario.assert_all_settle([first, *others])
    assert scenario.list_attempts(first) == [lowest]


async def test_nonce_too_low_for_our_own_transaction_leads_to_its_receipt(scenario, node, chain):
    with (
        node.on(faults.RECEIPTS, faults.return_result(None)),
        node.on(SEND, apply_after_forwarding(faults.return_error("nonce too low"))),
    ):
        trade, sent = await scenario.submit_until_broadcast()
        await wait_until(lambda: chain.fetch_receipt(sent.hash))
        await scenario.wait_for_chain_head()
        await scenario.assert_unresolved(trade)
    await scenario.assert_settles(trade)


@pytest.mark.send_modes("direct")
@pytest.mark.stores("sqlite")
@pytest.mark.slow
async def test_no_recorded_node_error_terminates_a_settlement(shared_data, scenario, node, chain):
    errors = json.loads((shared_data / "node-errors.json").read_text())
    upcoming = itertools.cycle(errors)

    async def return_next_error(call, forward):
        if call.sent.nonce <= 16:  # These reserve the nonces of the others.
            return await forward(call)
        error = next(upcoming)
        raise RpcErrorReply(error["message"], error["code"] or -32000)

    async with chain.mine_in_background():
        with node.on(SEND, return_next_error) as rejecting:
            trades = await scenario.submit(16 + len(errors))
            await wait_until(lambda: rejecting.hits >= 16 + len(errors))
        await scenario.assert_all_settle(trades)


async def test_a_rejection_with_the_code_of_an_outage_leaves_the_node_healthy(scenario, node, executor):
    with node.on(SEND, faults.return_error("max fee per gas less than block base fee", -32603)):
        trade, _ = await scenario.submit_until_broadcast()
        await scenario.assert_unresolved(trade)
        assert [
            (endpoint["healthy"], endpoint["failure"]) for endpoint in (await executor.get_status())["nodes"]
        ] == [(True, None)]
    await scenario.assert_settles(trade)


@pytest.mark.no_autostart
async def test_a_url_echoed_by_a_node_reaches_no_log_reply_or_metric(scenario, node, executor):
    secret = "k3yOfTheProvider0123456789"
    url = f"{node.url}/v2/{secret}"
    await executor.start(RPC_URL=url, LOG_LEVEL="debug")
    echo_url = faults.return_error(f"request to {url} failed: the key {secret} is over its quota")
    with node.on(SEND, echo_url):
        trade, _ = await scenario.submit_until_broadcast()
        with node.on(ANY, echo_url):
            replies = [
                await executor.post("/v1/resolve", {"id": trade.id}, headers=OPERATOR_HEADERS),
                await executor.execute(scenario.create_request().body, wait_ms=500),
            ]
            for path in (f"/v1/settlements/{trade.id}", "/v1/status", "/healthz", "/readyz", "/metrics"):
                replies.append(await executor.request("GET", path, headers=OPERATOR_HEADERS))
    await scenario.assert_settles(trade)
    for text in (executor.log, *(reply.text for reply in replies)):
        assert secret not in text
        assert scenario.key[2:] not in text


async def reject_nonce_gaps(call, forward):
    """Reject a nonce above the next one, as Arbitrum does, since it has no pool."""
    if call.sent.nonce > int(
        await forward(RpcCall("eth_getTransactionCount", [call.sent.sender, "pending"])), 16
    ):
        raise RpcErrorReply("nonce too high")
    return await forward(call)


@pytest.mark.parametrize("silent", [False, True], ids=["loud", "silent"])
@pytest.mark.slow
async def test_more_transactions_than_a_node_will_pool_all_settle(scenario, node, chain, silent):
    node.on(SEND, faults.limit_pool_size(2, silent=silent))
    chain.pause_automine()
    trades = []
    for _ in range(7):
        trades += await scenario.submit(1)
        await asyncio.sleep(0.05)  # So that they do not all fit in one batch.
    async with chain.mine_in_background(interval_s=0.3):
        await scenario.assert_all_settle(trades)


@pytest.mark.slow
async def test_the_window_shrinks_only_after_a_pool_limit_is_observed(scenario, node, executor):
    async def fetch_window():
        return (await executor.get_status())["keys"][0]["window"]

    # The calls in flight raise the nonce limit, so that more than 16 can be signed afterwards.
    first_trades = [(await scenario.submit_until_pooled())[0] for _ in range(12)]
    scenario.chain.mine()
    await scenario.assert_all_settle(first_trades)
    for _ in range(20):
        await scenario.submit_until_pooled()
    assert await fetch_window() > 1000
    node.on(SEND, faults.limit_pool_size(20))
    await scenario.submit_until_broadcast()

    async def has_narrowed():
        return await fetch_window() <= 20

    await wait_until(has_narrowed)


async def test_a_sequencer_that_rejects_gaps_gets_the_lost_transaction_first(scenario, node):
    node.on(SEND, reject_nonce_gaps)
    with node.on(SEND, drop_connection()):
        first, _ = await scenario.submit_until_broadcast()
    await scenario.assert_all_settle([first, *await scenario.submit(5)])


@pytest.mark.slow
async def test_a_slow_block_causes_no_resend_of_a_pooled_transaction(scenario, node):
    def count_pool_checks():
        return sum(
            call.method == "eth_getTransactionCount" and "pending" in call.params for call in node.calls
        )

    trade, _ = await scenario.submit_until_pooled()
    before = count_pool_checks()
    await wait_until(lambda: count_pool_checks() > before)
    scenario.chain.mine()
    await scenario.assert_settles(trade)
    assert len(node.sent) == 1


@pytest.mark.settings(RESEND_AFTER_S=600)
async def test_a_transaction_evicted_after_a_block_is_rebroadcast_immediately(scenario, chain):
    pooled = [await scenario.submit_until_pooled() for _ in range(3)]
    _, evicted = pooled[-1]
    chain.rpc("anvil_dropTransaction", evicted.hash)
    chain.mine()
    await wait_until(lambda: chain.has_transaction(evicted.hash))
    chain.mine()
    await scenario.assert_all_settle([trade for trade, _ in pooled])


@pytest.mark.slow
async def test_a_transaction_stuck_in_the_pools_queue_is_replaced_without_a_new_block(scenario, node):
    async def treat_as_gapped(call, forward):
        """Emulate a block that arrives between the node's nonce check and its pool insert."""
        sent = call.sent
        await node.call_upstream("anvil_setNonce", sent.sender, hex(sent.nonce - 1))
        try:
            return await forward(call)
        finally:
            await node.call_upstream("anvil_setNonce", sent.sender, hex(sent.nonce))

    await scenario.assert_all_settle(await scenario.submit(1))
    node.on(SEND, treat_as_gapped, times=1)
    first, held = await scenario.submit_until_broadcast()
    later, _ = await scenario.submit_until_broadcast()
    await scenario.assert_all_settle([first, later])
    assert [sent.nonce for sent in scenario.list_attempts(first)] == [held.nonce] * 2
    assert len(scenario.list_attempts(later)) == 1


@pytest.mark.settings(RESEND_AFTER_S=1)
@pytest.mark.slow
async def test_a_halted_sequencer_with_a_hidden_pool_causes_one_reprice(scenario, node, chain):
    async def hide_pool(call, forward):
        block = "latest" if call.params[1] == "pending" else call.params[1]
        return await forward(RpcCall(call.method, [call.params[0], block]))

    node.on("eth_getTransactionCount", hide_pool)
    trade, first = await scenario.submit_until_pooled()
    await wait_until(lambda: len([sent for sent in scenario.list_broadcasts(trade) if sent != first]) >= 3)
    chain.mine()
    await scenario.assert_settles(trade)
    assert len(scenario.list_attempts(trade)) == 2


@pytest.mark.slow
async def test_an_automining_anvil_with_a_stuck_pool_is_told_to_mine(scenario, node):
    trade, sent = await scenario.submit_until_pooled()
    node.on("anvil_getAutomine", faults.return_result(True))
    await scenario.assert_settles(trade)
    assert scenario.list_attempts(trade) == [sent]
