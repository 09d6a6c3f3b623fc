"""A missing, stale or malformed response is not evidence."""

import pytest

from surefill_infra.evm.values import ONE
from tests.faults.scenario import list_event_types
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import ANY, BATCH, SEND
from tests.support.proxy import apply_after_forwarding, drop_connection, return_status
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores, pytest.mark.one_case]


@pytest.mark.settings(UNCERTAIN_AFTER_S=1)
async def test_a_used_nonce_without_a_receipt_is_uncertain_and_never_dropped(scenario, node, chain, executor):
    trade, _ = await scenario.submit_until_pooled()
    with node.on((*faults.RECEIPTS, "eth_getTransactionByHash"), faults.return_result(None)):
        chain.mine(3)
        await executor.wait_for_state(trade.id, "uncertain")
        await scenario.wait_for_alert("uncertain")
        await scenario.assert_unresolved(trade)
        assert (await executor.execute(trade.body, wait_ms=100)).caller_action is CallerAction.KEEP
    await scenario.assert_settles(trade)
    await scenario.wait_for_alert("uncertain", active=False)


@pytest.mark.slow
async def test_a_failed_lookup_is_not_treated_as_a_missing_receipt(scenario, node, chain):
    trade, _ = await scenario.submit_until_pooled()
    for fault in (
        faults.return_error("transaction indexing is in progress"),
        return_status(429, "Too Many Requests"),
        return_status(200, '[{"jsonrpc": "2.0", "id'),
        return_status(200, "<html>Maintenance</html>"),
        drop_connection(),
    ):
        failing = node.on(faults.RECEIPTS, fault)
        chain.mine()
        await scenario.assert_unresolved(trade)
        assert failing.hits
    node.clear_rules()
    await scenario.assert_settles(trade)


async def test_a_malformed_result_is_not_evidence(scenario, node, chain):
    trade, _ = await scenario.submit_until_pooled()
    for malformed in ("0x", {}, [], {"status": "0x1"}):
        node.on(faults.RECEIPTS, faults.return_result(malformed))
        chain.mine()
        await scenario.assert_unresolved(trade)
    node.clear_rules()
    await scenario.assert_settles(trade)


async def test_a_receipt_that_is_unsealed_or_off_the_canonical_chain_is_not_mined(scenario, node, chain):
    trade, _ = await scenario.submit_until_pooled()
    for block_hash in ("0x" + "00" * 32, "0x" + "5e" * 32):
        node.on(
            faults.RECEIPTS,
            faults.rewrite_result(lambda receipt, hash=block_hash: receipt | {"blockHash": hash}),
        )
        chain.mine()
        await scenario.wait_for_chain_head()
        await scenario.assert_unresolved(trade)
    node.clear_rules()
    await scenario.assert_settles(trade)


async def test_batch_replies_are_matched_by_id(scenario, node, chain, net):
    async def reverse_replies(requests, forward):
        return (await forward(requests))[::-1]

    async def omit_first_reply(requests, forward):
        return (await forward(requests))[1:]

    async def return_single_error(requests, forward):
        await forward(requests)
        return {"jsonrpc": "2.0", "id": None, "error": {"code": -32005, "message": "rate limit exceeded"}}

    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    async with chain.mine_in_background():
        for fault in (reverse_replies, omit_first_reply, return_single_error):
            funded, unfunded = [scenario.create_request() for _ in range(4)], scenario.create_trade(buyer=2)
            with node.on(BATCH, fault) as installed:
                await scenario.executor.submit(unfunded.body, *(trade.body for trade in funded))
                await scenario.assert_all_settle(funded)
                await scenario.assert_fails(unfunded, "rejected", reason="simulation")
            assert installed.hits


@pytest.mark.settings(LOWER_HEAD_AFTER_S=3600)
async def test_a_lagging_node_causes_neither_a_reorg_nor_a_reused_nonce(scenario, node, chain, executor):
    before = chain.head
    first, record = await scenario.submit_until_mined()
    with node.on(ANY, faults.freeze_head(before)):
        [second] = await scenario.submit(1)
        await executor.resolve(id=first.id)
        call_count = len(node.calls)
        await wait_until(lambda: len(node.calls) > call_count + 5)
    async with chain.mine_in_background():
        await scenario.assert_settles(second)
    assert scenario.list_broadcasts(second)[0].nonce == scenario.list_broadcasts(first)[0].nonce + 1
    assert list_event_types(await scenario.assert_settles(first)) == list_event_types(record)


@pytest.mark.settings(LOWER_HEAD_AFTER_S=3600)
@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
@pytest.mark.slow
async def test_a_fill_that_needs_our_last_one_is_not_rejected_by_a_lagging_node(
    scenario, node, chain, net, restart
):
    net.set_balance(net.traders[2].subaccount_id, "base", 0)
    chain.mine()
    before = chain.head
    await scenario.submit_until_mined(buyer=2)
    with node.on(ANY, faults.freeze_head(before)):
        if restart:
            await scenario.executor.start()
        resale = scenario.create_trade(seller=2)
        await scenario.executor.submit(resale.body)
        call_count = len(node.calls)
        await wait_until(lambda: len(node.calls) > call_count + 10)
    async with chain.mine_in_background():
        await scenario.assert_settles(resale)


async def test_a_just_mined_full_fill_is_not_simulated_again(scenario, node, chain, executor):
    trade = scenario.create_trade(amount=ONE)
    with (
        node.on(faults.RECEIPTS, faults.return_result(None)),
        node.on(SEND, apply_after_forwarding(drop_connection())),
    ):
        await executor.submit(trade.body)
        await wait_until(trade.count_fills)
        await executor.start()
        assert (await executor.execute(trade.body, wait_ms=300)).caller_action is CallerAction.KEEP
    assert (await executor.execute(trade.body)).caller_action is CallerAction.FINALIZE
    await scenario.assert_settles(trade)


async def test_a_simulation_that_the_node_cannot_run_rejects_nothing(scenario, node):
    [trade] = trades = [scenario.create_request()]
    for fault in (
        faults.return_error("header not found"),
        faults.return_error("internal error", -32603),
        return_status(503),
    ):
        failing = node.on(faults.SIMULATIONS, fault)
        await scenario.executor.submit(trade.body)
        await wait_until(lambda failing=failing: failing.hits >= 2)
    node.clear_rules()
    await scenario.assert_all_settle(trades)


async def test_a_nonce_briefly_ahead_of_the_head_starts_no_search(scenario, node, chain):
    async def return_next_nonce(call, forward):
        chain.mine()
        return "0x1"

    trade, _ = await scenario.submit_until_pooled()
    await scenario.wait_for_chain_head()
    node.on("eth_getTransactionCount", return_next_nonce, times=1)
    await scenario.assert_settles(trade)
    assert not [call for call in node.calls if call.method in faults.BLOCKS and call.params[1]]


@pytest.mark.send_modes("direct")
@pytest.mark.stores("sqlite")
@pytest.mark.settings(CONFIRMATIONS="safe")
async def test_a_safe_block_above_the_last_read_head_is_not_a_fork(scenario, node, chain):
    async def mine_after_head_read(call, forward):
        found = await forward(call)
        if call.params[0] == "latest":
            await node.call_upstream("anvil_mine", 33)
        return found

    trade, _ = await scenario.submit_until_pooled()
    with node.on(faults.BLOCKS, mine_after_head_read):
        await scenario.assert_settles(trade)
