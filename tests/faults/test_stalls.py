"""Stalled work alerts with its cause, and resolves once the cause is gone."""

import pytest

from tests.support import node_faults as faults
from tests.support.clock import SteppedClock
from tests.support.node_proxy import SEND
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until


async def wait_for_stall_alert(executor, cause):
    async def has_alerted():
        alerts = (await executor.get_status())["alerts"]
        assert any(alert["name"] == "stalled" and cause in alert["cause"] for alert in alerts), alerts
        return True

    await wait_until(has_alerted)


@pytest.mark.settings(STALLED_AFTER_S=1, CONFIRMATIONS=3)
async def test_stalled_work_alerts_with_its_cause(scenario, node, chain, executor):
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [trade] = await scenario.submit(1)
    await wait_for_stall_alert(executor, "has paused signing")
    with node.on(SEND, faults.return_error("sender is not on the allow list")):
        await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
        await wait_for_stall_alert(executor, "sender is not on the allow list")
    await wait_for_stall_alert(executor, "CONFIRMATIONS")
    chain.mine(2)
    await scenario.assert_settles(trade)
    await scenario.wait_for_alert("stalled", active=False)


@pytest.mark.send_modes("batched")
async def test_a_batch_whose_receipt_lacks_logs_is_resolved_from_batcher_state(scenario, node, chain):
    without_logs = {"logs": [], "logsBloom": "0x" + "00" * 256}
    node.on(faults.RECEIPTS, faults.rewrite_result(lambda receipt: receipt | without_logs))
    node.on("eth_getLogs", faults.return_result([]))
    chain.pause_automine()
    [trade, unfunded] = trades = [scenario.create_trade(), scenario.create_trade(buyer=2, seller=3)]
    await scenario.executor.submit(*(item.body for item in trades))
    await wait_until(
        lambda: (
            scenario.list_broadcasts(unfunded)
            and chain.has_transaction(scenario.list_broadcasts(unfunded)[0].hash)
        )
    )
    chain.net.set_balance(unfunded.taker.subaccount_id, "quote", 0)
    chain.mine()
    await scenario.assert_settles(trade)
    await scenario.assert_fails(unfunded, "rejected", reason="simulation")


@pytest.mark.no_autostart
@pytest.mark.slow
async def test_a_clock_step_neither_stalls_nor_terminates_a_settlement(scenario, node, executor, tmp_path):
    clock = SteppedClock(tmp_path)
    await executor.start(**clock.settings)

    async def wait_for_simulations():
        before = node.count(*faults.SIMULATIONS)
        await wait_until(lambda: node.count(*faults.SIMULATIONS) > before + 1)

    pooled, _ = await scenario.submit_until_pooled()
    with node.on(faults.SIMULATIONS, faults.return_error("upstream unavailable", -32603)):
        [deferred] = await scenario.submit(1)
        for step_s in (3600, -3600):
            clock.step(step_s)
            await wait_for_simulations()
            await scenario.assert_unresolved(pooled)
    async with scenario.chain.mine_in_background():
        await scenario.assert_all_settle([pooled, deferred])
    assert all(sent.data for sent in node.sent), "nothing was cancelled"
