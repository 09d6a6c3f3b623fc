"""An outcome waits for its confirmations, is watched until it is final, and is corrected if it changes."""

import asyncio
from dataclasses import replace

import pytest

from surefill.devnet import devnet
from tests.faults.scenario import list_event_types
from tests.support import node_faults as faults
from tests.support.chain import FINALITY_BLOCKS
from tests.support.node_proxy import SEND
from tests.support.service import EarlyExitError
from tests.support.waiting import assert_stays_true, wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


def list_corrections(record):
    return [
        (event["corrects"], event["state"]) for event in record["history"] if event["type"] == "corrected"
    ]


async def wait_until_final(scenario, trade, state):
    await scenario.mine_until_fenced()
    scenario.chain.mine(FINALITY_BLOCKS)
    record = await scenario.executor.wait_for_state(trade.id, state, final=True)
    assert list_event_types(record)[-1] == "final"
    return record


@pytest.mark.settings(CONFIRMATIONS=3)
async def test_every_verdict_waits_for_the_required_confirmations(scenario, chain, net):
    filled, _ = await scenario.submit_until_pooled()
    reverted, _ = await scenario.submit_until_pooled(buyer=2)
    displaced, sent = await scenario.submit_until_pooled()
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    competing_tx = chain.send(chain.sign(scenario.key, sent.nonce))
    chain.mine(2)
    await scenario.wait_for_chain_head()
    for trade in (filled, reverted, displaced):
        await scenario.assert_unresolved(trade)
    chain.mine()
    assert not (await scenario.assert_settles(filled))["final"]
    await scenario.assert_fails(reverted, "reverted")
    await scenario.assert_fails(displaced, "dropped", replaced_by=competing_tx.hash)


@pytest.mark.settings(CONFIRMATIONS="finalized")
async def test_a_reorg_of_unconfirmed_blocks_is_invisible_to_the_caller(scenario, node, chain):
    trade, _ = await scenario.submit_until_pooled()
    block = chain.head + 1
    chain.mine(5)
    await scenario.wait_for_chain_head()
    await scenario.assert_unresolved(trade)
    call_count = node.count(*faults.RECEIPTS), node.count("eth_getTransactionCount")
    await wait_until(lambda: node.count("eth_getTransactionCount") > call_count[1] + 1)
    assert node.count(*faults.RECEIPTS) == call_count[0]
    chain.reorg(block)
    async with chain.mine_in_background(interval_s=0.02):
        record = await scenario.assert_settles(trade)
    assert int(record["block_number"]) > block
    assert "reorged" not in list_event_types(record)


async def test_a_reorged_success_is_rebroadcast_as_the_same_bytes(scenario, chain):
    trade, before = await scenario.submit_until_mined()
    chain.reorg(int(before["block_number"]))
    assert trade.count_fills() == 0
    await wait_until(lambda: chain.has_transaction(before["tx_hash"]))
    chain.mine()
    record = await wait_until_final(scenario, trade, "success")
    await scenario.assert_settles(trade)
    assert "reorged" in list_event_types(record) and not list_corrections(record)
    assert record["tx_hash"] == before["tx_hash"]


async def test_a_success_that_moves_to_another_block_is_reported_there(scenario, chain):
    trade, before = await scenario.submit_until_mined()
    chain.reorg(int(before["block_number"]))
    chain.mine_only(scenario.list_broadcasts(trade)[0])
    record = await wait_until_final(scenario, trade, "success")
    await scenario.assert_settles(trade)
    assert record["block_hash"] != before["block_hash"]


@pytest.mark.parametrize("downtime", [False, True], ids=["running", "down"])
async def test_a_success_whose_nonce_is_taken_in_a_reorg_is_corrected(scenario, chain, executor, downtime):
    trade, before = await scenario.submit_until_mined()
    competing_tx = chain.sign(scenario.key, scenario.list_broadcasts(trade)[0].nonce)
    if downtime:
        executor.kill()
    chain.reorg(int(before["block_number"]), competing_tx)
    if downtime:
        chain.mine(FINALITY_BLOCKS)
        await executor.start()
    async with chain.mine_in_background():
        await scenario.assert_fails(trade, "dropped", replaced_by=competing_tx.hash)
    assert list_corrections(await wait_until_final(scenario, trade, "dropped")) == [("success", "dropped")]


async def test_a_reorged_revert_is_cancelled_and_never_resent(scenario, node, chain, net, executor):
    trade, sent = await scenario.submit_until_pooled(buyer=2)
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    chain.mine()
    before = await scenario.assert_fails(trade, "reverted")
    broadcasts = scenario.list_broadcasts(trade)
    chain.reorg(int(before["block_number"]))
    net.set_balance(net.traders[2].subaccount_id, "quote", 10**30)
    await executor.start()
    async with chain.mine_in_background():
        await wait_until(lambda: chain.fetch_nonce(scenario.sender) > sent.nonce)
        await scenario.assert_still_settles()
    assert scenario.list_broadcasts(trade) == broadcasts
    assert trade.count_fills() == 0
    assert (await executor.get_settlement(trade.id))["state"] in ("reverted", "dropped")


async def test_a_drop_that_a_reorg_turns_into_a_fill_is_corrected(scenario, chain):
    trade, sent = await scenario.submit_until_pooled()
    chain.mine_only(chain.sign(scenario.key, sent.nonce))
    await scenario.assert_fails(trade, "dropped")
    chain.reorg(chain.head, sent)
    await scenario.assert_settles(trade, corrected=True)
    assert list_corrections(await wait_until_final(scenario, trade, "success")) == [("dropped", "success")]


@pytest.mark.send_modes("batched")
@pytest.mark.stores("sqlite")
async def test_a_reorged_batch_is_not_resent_with_an_item_that_was_released(
    scenario, node, chain, net, executor
):
    chain.pause_automine()
    funded, unfunded = scenario.create_request(), scenario.create_trade(buyer=2)
    await executor.submit(funded.body, unfunded.body)
    [sent, *_] = await wait_until(lambda: scenario.list_broadcasts(unfunded))
    await wait_until(lambda: chain.has_transaction(sent.hash))
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    chain.mine()
    await scenario.assert_fails(unfunded, "reverted")
    await scenario.assert_settles(funded)
    chain.reorg(chain.head)
    net.set_balance(net.traders[2].subaccount_id, "quote", 10**30)
    async with chain.mine_in_background():
        await wait_until(funded.count_fills)
    await wait_until_final(scenario, funded, "success")
    await scenario.assert_settles(funded, nonces=2)
    assert unfunded.count_fills() == 0


async def test_a_caller_without_an_id_is_not_released_by_a_reorged_earlier_attempt(
    scenario, node, chain, net, executor
):
    async def submit_until_signed():
        nonces = {sent.nonce for sent in node.sent}
        waiting = asyncio.create_task(executor.execute(trade.anonymous))
        await wait_until(lambda: {sent.nonce for sent in node.sent} > nonces)
        waiting.cancel()
        return await executor.execute(trade.anonymous, wait_ms=100)

    chain.pause_automine()
    trade = scenario.create_trade(buyer=2)
    old = await submit_until_signed()
    await wait_until(lambda: chain.has_transaction(old["tx_hash"]))
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    chain.mine()
    block = int((await executor.wait_for_state(old["id"], "reverted"))["block_number"])
    net.set_balance(net.traders[2].subaccount_id, "quote", 10**30)
    with node.on(SEND, faults.drop_transaction):
        new = await submit_until_signed()
        chain.reorg(block)
        await executor.wait_for_state(old["id"], "pending")
        assert (await executor.execute(trade.anonymous, wait_ms=100))["id"] == new["id"] != old["id"]


@pytest.mark.settings(CONFIRMATIONS=3)
async def test_a_block_on_an_abandoned_fork_is_not_confirmed_by_the_canonical_head(scenario, node, chain):
    trade, sent = await scenario.submit_until_pooled()
    chain.mine()
    number, receipt = chain.head, chain.fetch_receipt(sent.hash)
    orphan = chain.rpc("eth_getBlockByNumber", hex(number), False)

    async def serve_old_fork(call, forward):
        if call.params[0] == sent.hash:
            return receipt
        return orphan if call.params == [hex(number), False] else await forward(call)

    with (
        node.on(SEND, faults.drop_transaction),
        node.on((*faults.BLOCKS, *faults.RECEIPTS), serve_old_fork),
    ):
        chain.reorg(number)
        chain.mine(3)
        await scenario.wait_for_chain_head()
        await scenario.assert_unresolved(trade)
    async with chain.mine_in_background():
        await scenario.assert_settles(trade)


async def test_a_block_that_is_not_an_ancestor_of_the_finalized_block_is_never_final(
    scenario, node, chain, executor
):
    trade, before = await scenario.submit_until_mined()
    number = int(before["block_number"])
    orphan = chain.rpc("eth_getBlockByNumber", hex(number), False)
    executor.kill()
    chain.reorg(number, chain.sign(scenario.key, scenario.list_broadcasts(trade)[0].nonce))
    chain.mine(FINALITY_BLOCKS + 2)

    async def serve_old_fork(call, forward):
        return orphan if call.params == [hex(number), False] else await forward(call)

    with node.on(faults.BLOCKS, serve_old_fork):
        await executor.start()
        await wait_until(lambda: "does not link to the finalized block" in executor.log)
        assert not (await executor.get_settlement(trade.id))["final"]
    assert list_corrections(await wait_until_final(scenario, trade, "dropped")) == [("success", "dropped")]


@pytest.mark.send_modes("direct")
@pytest.mark.stores("sqlite")
async def test_a_block_that_was_read_once_is_final_without_being_read_again(scenario, node):
    trade, record = await scenario.submit_until_mined()
    node.calls.clear()
    await wait_until_final(scenario, trade, "success")
    reads = [call.params[0] for call in node.calls if call.method in faults.BLOCKS]
    # One read verifies that it is still an ancestor of the head.
    assert reads.count(hex(int(record["block_number"]))) <= 1


@pytest.mark.settings(LOWER_HEAD_AFTER_S=1)
async def test_a_head_that_stays_lower_counts_as_a_reorg(scenario, chain, executor):
    snapshot = chain.rpc("evm_snapshot")
    chain.mine(3)
    trade, before = await scenario.submit_until_mined()
    chain.rpc("evm_revert", snapshot)
    await wait_until(lambda: chain.has_transaction(before["tx_hash"]))
    chain.mine()
    await executor.wait_for_state(trade.id, "success", block_number=str(chain.head))
    assert "reorged" in list_event_types(await scenario.assert_settles(trade))


@pytest.mark.parametrize("blocks", [0, 200], ids=["shorter", "longer"])
@pytest.mark.trades_only
async def test_a_store_rejects_a_chain_that_lacks_its_finalized_block(
    scenario, chain, executor, tmp_path, blocks
):
    trade, _ = await scenario.submit_until_mined()
    await wait_until_final(scenario, trade, "success")
    with devnet(tmp_path / "restarted") as restarted:
        restarted.rpc("anvil_mine", blocks)
        with pytest.raises(EarlyExitError, match="finalized"):
            await executor.start(RPC_URL=restarted.rpc_url)
        assert restarted.rpc("eth_getTransactionCount", scenario.sender, "pending") == "0x0"


@pytest.mark.send_modes("direct")
@pytest.mark.stores("sqlite")
@pytest.mark.no_autostart
async def test_a_development_node_that_reports_its_head_as_finalized_can_still_reorg(
    scenario, node, chain, executor
):
    async def serve_head_as_finalized(call, forward):
        params = ["latest" if param == "finalized" else param for param in call.params]
        return await forward(replace(call, params=params))

    node.on(faults.BLOCKS, serve_head_as_finalized)
    await executor.start()
    call_count = len(node.calls)
    trade, record = await scenario.submit_until_mined()
    await wait_until(lambda: any("finalized" in call.params for call in node.calls[call_count:]))
    await scenario.assert_still_settles()
    assert not (await executor.get_settlement(trade.id))["final"]
    chain.reorg(int(record["block_number"]))
    await scenario.wait_for_alert("reorg")


@pytest.mark.send_modes("direct")
@pytest.mark.stores("sqlite")
@pytest.mark.slow
async def test_without_a_finalized_tag_finality_requires_both_age_and_confirmations(
    scenario, node, chain, executor
):
    async def reject_finalized_tag(call, forward):
        return await (
            faults.return_error("unknown block")(call, forward)
            if "finalized" in call.params
            else forward(call)
        )

    trade, _ = await scenario.submit_until_mined()
    node.on(faults.BLOCKS, reject_finalized_tag)
    chain.rpc("anvil_mine", 1100)
    await scenario.wait_for_chain_head()
    await assert_stays_true(lambda: executor.wait_for_state(trade.id, "success", final=False), duration_s=5)
    chain.rpc("evm_increaseTime", 3600)
    chain.mine()
    await executor.wait_for_state(trade.id, "success", final=True)
