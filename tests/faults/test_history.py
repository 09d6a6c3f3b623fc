"""Before a key signs, every nonce that it has used is accounted for."""

import pytest

from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import SEND, RpcErrorReply
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

NONCES = "eth_getTransactionCount"


async def reject_full_blocks(call, forward):
    if call.params[1]:
        raise RpcErrorReply("rate limit exceeded", -32005)
    return await forward(call)


@pytest.mark.parametrize("nonce", ["0x3b9aca01", "0x40"])
async def test_a_wrong_nonce_is_never_signed_at_or_filled_up_to(scenario, node, executor, nonce):
    await scenario.assert_still_settles()
    node.on(NONCES, faults.return_result(nonce), times=4)
    await scenario.assert_still_settles()
    node.on(NONCES, faults.return_result(nonce), times=4)
    await executor.start()
    await scenario.assert_still_settles()
    assert {sent.nonce for sent in node.all_sent} == set(range(scenario.chain.fetch_nonce(scenario.sender)))
    assert scenario.chain.fetch_nonce(scenario.sender) < 0x40


@pytest.mark.parametrize("low_response_count", [2, 4], ids=["one-reading", "all-through-the-start"])
async def test_a_node_that_reports_a_used_key_as_unused_releases_nothing(
    scenario, cluster, node, executor, low_response_count
):
    trade = scenario.create_request()
    original = await executor.execute(trade.body)
    executor.kill()
    node.on(NONCES, faults.return_result("0x0"), times=low_response_count)
    with node.on("eth_getBlockByNumber", reject_full_blocks):
        await executor.start(DATABASE_URL=cluster.create_store())
        await scenario.wait_for_alert("unread_history")
        assert (await executor.execute(trade.body, wait_ms=50)).caller_action is CallerAction.KEEP
    await executor.wait_for_state(trade.id, "success", tx_hash=original["tx_hash"])
    assert trade.count_fills() == 1


@pytest.mark.slow
async def test_the_history_is_read_under_a_rate_limit_while_callers_get_timeouts(
    scenario, cluster, node, chain, executor
):
    originals = {}
    for trade in (scenario.create_request(), scenario.create_request(), scenario.create_request()):
        originals[trade.id] = trade, (await executor.execute(trade.body))["tx_hash"]
        chain.rpc("anvil_mine", 30)
    read_count, max_reads = 0, 0

    async def limit_rate(call, forward):
        nonlocal read_count
        read_count += call.params[1]
        if call.params[1] and (read_count > max_reads or read_count % 25 == 0):
            raise RpcErrorReply("rate limit exceeded", -32005)
        return await forward(call)

    node.on("eth_getBlockByNumber", limit_rate)
    await executor.start(DATABASE_URL=cluster.create_store())
    for trade, _ in originals.values():
        assert (await executor.execute(trade.body, wait_ms=50)).caller_action is CallerAction.KEEP
    assert (await executor.cancel("one-that-may-have-filled")).status == 503
    await scenario.wait_for_alert("unread_history")
    max_reads = float("inf")
    for trade, tx_hash in originals.values():
        await executor.wait_for_state(trade.id, "success", tx_hash=tx_hash)
        assert trade.count_fills() == 1
    await scenario.assert_still_settles()


@pytest.mark.no_autostart
@pytest.mark.parametrize("is_first_start", [True, False], ids=["first-start", "from-block"])
async def test_a_history_that_cannot_be_read_waits_for_an_operator(
    scenario, cluster, chain, executor, is_first_start
):
    chain.rpc("anvil_setNonce", scenario.sender, hex(7))
    chain.mine()
    from_block, trade = None if is_first_start else chain.head + 1, scenario.create_request()

    async def recover_history():
        await scenario.wait_for_alert("unread_history")
        assert "surefill recover" in str(await executor.get_status())
        assert (await executor.execute(trade.body, wait_ms=50)).caller_action is CallerAction.KEEP
        reply = await executor.post("/v1/recover", {"from_block": from_block}, headers=OPERATOR_HEADERS)
        assert reply.status == 200
        return await scenario.assert_settles(trade)

    await executor.start()
    original = await recover_history()
    assert scenario.list_broadcasts(trade)[0].nonce == 8, "it follows the opening no-op"
    if not is_first_start:
        await executor.start(DATABASE_URL=cluster.create_store())
        assert (await recover_history())["tx_hash"] == original["tx_hash"]
    await wait_until(executor.has_read_history)
    assert (await executor.post("/v1/recover", {"from_block": None}, headers=OPERATOR_HEADERS)).status == 409


async def test_a_lost_transaction_that_waits_behind_a_gap_is_not_sent_again(
    scenario, cluster, node, executor
):
    async def drop_first_transaction(call, forward):
        return call.sent.hash if call.sent.nonce == 1 and call.sent.data else await forward(call)

    with node.on(SEND, drop_first_transaction):
        await scenario.submit_until_broadcast()
        trade, sent = await scenario.submit_until_broadcast()
        await wait_until(lambda: scenario.chain.has_transaction(sent.hash))
        executor.kill()
    await executor.start(DATABASE_URL=cluster.create_store())
    await executor.submit(trade.body)
    await scenario.assert_still_settles()
    assert (await scenario.assert_settles(trade))["tx_hash"] == sent.hash


async def test_a_settlement_that_is_known_only_from_the_chain_cannot_be_released(
    scenario, cluster, node, executor
):
    trade, _ = await scenario.submit_until_mined()
    executor.kill()
    with node.on(faults.RECEIPTS, faults.return_result(None)):
        await executor.start(DATABASE_URL=cluster.create_store())
        await scenario.wait_for_alert("store_went_back")
        reply = await executor.release(trade.id)
        assert reply.status == 409 and "found on chain" in reply["error"]
    await executor.submit(trade.body)
    await scenario.assert_settles(trade)


async def test_a_pause_does_not_stop_a_gap_from_being_filled(scenario, chain, executor):
    chain.mine_only(chain.sign(scenario.key, 1))
    trade, _ = await scenario.submit_until_pooled()
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    chain.rpc("anvil_dropAllTransactions")
    chain.reorg(chain.head)
    async with chain.mine_in_background():
        await scenario.assert_settles(trade)


async def test_a_gap_is_filled_while_an_earlier_transaction_stays_open(scenario, node, chain, executor):
    node.on(faults.RECEIPTS, faults.return_result(None))
    unresolved, _ = await scenario.submit_until_pooled()
    chain.mine()
    chain.mine_only(chain.sign(scenario.key, 2))
    trade, _ = await scenario.submit_until_pooled()
    chain.rpc("anvil_dropAllTransactions")
    chain.reorg(chain.head)
    async with chain.mine_in_background():
        await wait_until(trade.count_fills)
        node.clear_rules()
        await scenario.assert_all_settle([unresolved, trade])


async def test_a_foreign_transaction_is_named_by_its_nonce_and_hash(scenario, chain, executor):
    await scenario.submit_until_mined()
    foreign = chain.mine_only(chain.sign(scenario.key, 2))
    await scenario.assert_still_settles()

    async def find_alert():
        alerts = (await executor.get_status())["alerts"]
        return next((str(alert) for alert in alerts if alert["name"] == "foreign_transaction"), None)

    assert f"nonce 2 was used by {foreign.hash}" in await wait_until(find_alert)
