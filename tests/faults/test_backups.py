"""After a journal rollback, nothing settles twice, no cancelled work resumes, and no fill is released."""

import asyncio

import pytest

from surefill_executor.interface.wire import POSITION_HEADER
from tests.faults.scenario import collect_terminal_states
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import SEND
from tests.support.proxy import RequestGate
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


async def test_a_backup_from_before_a_replacement_adopts_it(scenario, node, chain, executor, store_faults):
    node.on(SEND, faults.drop_transaction)
    trade, _ = await scenario.submit_until_broadcast()
    backup = store_faults.back_up()
    async with chain.mine_in_background():
        await wait_until(lambda: len(scenario.list_attempts(trade)) > 1)
    executor.kill()
    replacement = chain.mine_only(scenario.list_attempts(trade)[-1])
    store_faults.restore(backup)
    node.clear_rules()
    await executor.start()
    assert (await scenario.assert_settles(trade))["tx_hash"] == replacement.hash


@pytest.mark.parametrize("mined", [True, False], ids=["mined", "still-pooled"])
async def test_a_backup_from_before_signing_does_not_settle_twice(
    scenario, chain, executor, store_faults, mined
):
    await scenario.submit_until_mined()
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [trade] = await scenario.submit(1)
    backup = store_faults.back_up()
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    [original] = await wait_until(lambda: scenario.list_attempts(trade))
    await wait_until(lambda: chain.has_transaction(original.hash))
    executor.kill()
    chain.mine(mined)
    store_faults.restore(backup)
    await executor.start()
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    await scenario.assert_still_settles()
    async with chain.mine_in_background():
        assert (await scenario.assert_settles(trade, nonces=2))["tx_hash"] == original.hash


@pytest.mark.parametrize("loss", ["older-copy", "empty-store"])
async def test_an_id_lost_from_the_journal_returns_its_first_outcome(
    scenario, cluster, chain, executor, store_faults, loss
):
    await scenario.submit_until_mined()
    backup = store_faults.back_up()
    trade, original = await scenario.submit_until_mined()
    executor.kill()
    if loss == "older-copy":
        store_faults.restore(backup)
    await executor.start(**({"DATABASE_URL": cluster.create_store()} if loss == "empty-store" else {}))
    async with chain.mine_in_background():
        reply = await executor.execute(trade.body)
    assert (reply.caller_action, reply["tx_hash"]) == (CallerAction.FINALIZE, original["tx_hash"])
    await scenario.assert_still_settles()
    await scenario.wait_for_alert("store_went_back")
    assert trade.count_fills() == 1
    assert (await executor.execute(scenario.create_trade().anonymous | {"id": trade.id})).status == 409
    position_header = {POSITION_HEADER: original["position"]}
    assert (await executor.post(f"/v1/settlements/{trade.id}/cancel", headers=position_header)).status == 412


async def test_a_match_with_no_id_is_not_filled_again_by_an_empty_store(scenario, cluster, executor):
    trade = scenario.create_trade()
    original = await executor.execute(trade.anonymous)
    await executor.start(DATABASE_URL=cluster.create_store())
    assert (await executor.execute(trade.anonymous))["tx_hash"] == original["tx_hash"]
    assert trade.count_fills() == 1


async def test_a_restart_or_a_crash_holds_no_settlement(scenario, executor):
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [trade] = await scenario.submit(1)
    await executor.start()
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    await scenario.assert_settles(trade)
    assert "store_went_back" not in await executor.get_alerts()


@pytest.mark.send_modes("batched")
@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("batcher", ["none", "another"])
@pytest.mark.trades_only
@pytest.mark.slow
async def test_what_settled_through_the_batcher_is_not_sent_again_by_another_route(
    scenario, net, executor, store_faults, batcher
):
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [trade] = await scenario.submit(1)
    backup = store_faults.back_up()
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    original = await scenario.assert_settles(trade)
    executor.kill()
    store_faults.restore(backup)
    await executor.start(BATCHER_ADDRESS=net.add_batcher() if batcher == "another" else None)
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    assert (await executor.execute(trade.body))["tx_hash"] == original["tx_hash"]
    await scenario.assert_still_settles()
    assert trade.count_fills() == 1


@pytest.mark.slow
@pytest.mark.stores("postgres")
async def test_a_failover_to_a_lagging_replica_under_a_running_executor_repeats_nothing(
    scenario, executor, postgres
):
    await scenario.assert_still_settles()
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [cancelled] = await scenario.submit(1)
    with postgres.run_replica() as replica:
        await asyncio.to_thread(replica.stop_replication)
        await executor.cancel(cancelled.id)
        await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
        lost = scenario.create_request()
        original = await executor.execute(lost.body)
        await asyncio.to_thread(replica.fail_over)

    async def repeat_request():
        reply = await executor.execute(lost.body, wait_ms=1000)
        assert reply.caller_action is CallerAction.FINALIZE
        return reply

    await scenario.wait_for_alert("store_went_back")
    assert (await wait_until(repeat_request))["tx_hash"] == original["tx_hash"]
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    await scenario.assert_still_settles()
    assert (lost.count_fills(), scenario.list_broadcasts(cancelled)) == (1, [])
    assert collect_terminal_states(await executor.get_settlement(lost.id)) == {"success"}


async def test_a_fill_whose_caller_disconnected_before_the_restore_is_not_withdrawn(
    scenario, node, chain, executor, store_faults
):
    simulation, trade = RequestGate(), scenario.create_trade()
    with node.on(faults.SIMULATIONS, simulation):
        waiting = asyncio.create_task(executor.execute(trade.anonymous))
        await wait_until(lambda: simulation.held)
    backup = store_faults.back_up()
    simulation.deliver()
    original = await waiting
    executor.kill()
    store_faults.restore(backup)
    await executor.start()
    await executor.wait_for_state(original["id"], "success", tx_hash=original["tx_hash"])
    assert trade.count_fills() == 1


@pytest.mark.send_modes("batched")
@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("mined", [True, False], ids=["mined", "still-pooled"])
@pytest.mark.slow
async def test_other_items_of_a_cancelled_batch_that_settled_later_are_not_dropped(
    scenario, chain, executor, store_faults, mined
):
    chain.pause_automine()
    cancelled, other_item = await scenario.submit(2)
    [first] = await wait_until(lambda: scenario.list_attempts(other_item))
    await wait_until(lambda: chain.has_transaction(first.hash))
    backup = store_faults.back_up()
    await executor.cancel(cancelled.id)
    await wait_until(lambda: not chain.has_transaction(first.hash))
    chain.mine()
    [second] = await wait_until(lambda: scenario.list_attempts(other_item)[1:])
    await wait_until(lambda: chain.has_transaction(second.hash))
    executor.kill()
    chain.mine(mined)
    store_faults.restore(backup)
    await executor.start()
    await executor.resolve(id=other_item.id)
    chain.mine()
    assert (await scenario.assert_settles(other_item, nonces=2))["tx_hash"] == second.hash
    await scenario.mine_until_fenced()
    await scenario.assert_fails(cancelled, "dropped")


@pytest.mark.send_modes("direct")
@pytest.mark.stores("postgres")
@pytest.mark.slow
async def test_a_settlement_sent_by_another_instances_key_after_the_backup_is_not_resent(
    scenario, net, executor, store_faults
):
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [trade] = await scenario.submit(1)
    backup = store_faults.back_up()
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    await scenario.assert_settles(trade)
    executor.kill()
    store_faults.restore(backup)
    await executor.start(PRIVATE_KEY=net.executor_keys[1])
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    await scenario.assert_settles(trade)
    await scenario.wait_for_alert("key_missing")
    await executor.start(PRIVATE_KEY=",".join(net.executor_keys[:2]))
    await scenario.assert_still_settles()
    assert trade.count_fills() == 1
