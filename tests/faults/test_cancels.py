"""A cancel races the settlement at the same nonce. The mined transaction decides the outcome."""

import asyncio

import pytest

from tests.faults.scenario import apply_to_fills, list_event_types
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import SEND
from tests.support.proxy import RequestGate
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


async def test_a_cancel_releases_only_when_it_has_mined(scenario, node, chain, executor):
    trade, first = await scenario.submit_until_pooled()
    assert (await executor.cancel(trade.id))["state"] == "pending"
    await wait_until(lambda: not chain.has_transaction(first.hash))
    await scenario.assert_unresolved(trade)
    chain.mine()
    cancel = node.sent[-1]
    await scenario.assert_fails(trade, "dropped", reason="cancelled", replaced_by=cancel.hash)
    assert (cancel.nonce, node.underpriced) == (first.nonce, [])
    reply = await executor.execute(trade.body)
    assert (reply.caller_action, reply["receipt_status"]) == (CallerAction.RELEASE, "dropped")
    await scenario.assert_still_settles()


async def test_a_cancel_that_loses_the_race_reports_the_fill(scenario, node, chain, executor):
    trade, _ = await scenario.submit_until_pooled()
    with node.on(SEND, faults.drop_transaction):
        await executor.cancel(trade.id)
        await wait_until(lambda: not node.sent[-1].data)
        chain.mine()
        assert "cancel_requested" in list_event_types(await scenario.assert_settles(trade))


async def test_cancelling_one_settlement_does_not_affect_the_others_in_flight(scenario, chain, executor):
    chain.pause_automine()
    preceding, trade, following = trades = await scenario.submit(3)
    await wait_until(lambda: all(map(scenario.list_broadcasts, trades)))
    first = scenario.list_broadcasts(trade)[0]
    await wait_until(lambda: chain.has_transaction(first.hash))
    await executor.cancel(trade.id)
    await wait_until(lambda: not chain.has_transaction(first.hash))
    async with chain.mine_in_background():
        await scenario.assert_all_settle([preceding, following], nonces=2)
        await scenario.assert_fails(trade, "dropped")


async def test_an_expiry_in_chain_time_cancels(scenario, node, chain):
    now = int(chain.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16)
    node.on(SEND, apply_to_fills(faults.drop_transaction))
    trade, _ = await scenario.submit_until_broadcast(expiry=now + 1000)
    chain.rpc("evm_increaseTime", 2000)
    chain.mine()
    await scenario.assert_fails(trade, "dropped", reason="deadline")


@pytest.mark.settings(PENDING_DEADLINE_S=1)
@pytest.mark.slow
async def test_a_transaction_that_never_mines_is_cancelled_at_its_deadline(scenario, node, chain):
    with node.on(SEND, apply_to_fills(faults.drop_transaction)):
        trade, _ = await scenario.submit_until_broadcast()
        async with chain.mine_in_background():
            await scenario.assert_fails(trade, "dropped", reason="deadline")


@pytest.mark.slow
async def test_neither_a_timeout_nor_a_disconnect_cancels_a_signed_settlement(
    scenario, node, chain, executor
):
    chain.pause_automine()
    trade = scenario.create_trade()
    waiting = asyncio.create_task(executor.execute(trade.anonymous))
    await wait_until(lambda: scenario.list_broadcasts(trade))
    waiting.cancel()
    timeout = await executor.execute(trade.anonymous, wait_ms=200)
    assert (timeout.caller_action, timeout["tx_hash"]) == (CallerAction.KEEP, node.sent[0].hash)
    async with chain.mine_in_background():
        assert (await executor.execute(trade.anonymous)).caller_action is CallerAction.FINALIZE
    assert trade.count_fills() == 1
    assert all(sent.data for sent in node.sent)


async def test_a_cancel_during_the_simulation_keeps_it_from_being_sent(scenario, node, executor):
    simulation = RequestGate()
    node.on(faults.SIMULATIONS, simulation)
    [trade] = await scenario.submit(1)
    await wait_until(lambda: simulation.held)
    assert (await executor.cancel(trade.id))["state"] == "rejected"
    simulation.deliver()
    await scenario.assert_still_settles()
    await scenario.assert_fails(trade, "rejected", reason="cancelled")
    assert not scenario.list_broadcasts(trade)


async def test_a_tombstone_rejects_a_late_request_after_a_restart(scenario, executor):
    trade = scenario.create_request()
    assert (await executor.cancel(trade.id))["reason"] == "tombstone"
    await executor.start()
    assert (await executor.execute(trade.body)).caller_action is CallerAction.RELEASE
    assert trade.count_fills() == 0 and not scenario.list_broadcasts(trade)
