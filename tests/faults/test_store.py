"""Nothing is signed while the store is unavailable."""

import pytest

from tests.faults.scenario import Scenario
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.proxy import RequestGate
from tests.support.waiting import assert_stays_true, wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


async def test_nothing_is_signed_until_an_observation_can_be_written(
    scenario, node, chain, executor, store_faults
):
    mined, _ = await scenario.submit_until_pooled()
    simulation, rejected = RequestGate(), scenario.create_request()
    node.on(faults.SIMULATIONS, simulation)
    [queued] = await scenario.submit(1)
    await wait_until(lambda: simulation.held)
    with store_faults.block_writes():
        chain.mine()
        await scenario.wait_for_alert("store_down")
        simulation.deliver()
        assert (await executor.execute(mined.body, wait_ms=100)).caller_action is not CallerAction.RELEASE
        reply = await executor.post("/v1/settlements", {"settlements": [rejected.body]})
        assert (reply.status, "Retry-After" in reply.headers) == (503, True)
        await assert_stays_true(lambda: not scenario.list_broadcasts(queued), duration_s=1)
    async with chain.mine_in_background():
        first, second = await scenario.assert_all_settle([mined, queued])
    seq = {(event["id"], event["type"]): event["seq"] for event in first["history"] + second["history"]}
    assert seq[mined.id, "success"] < seq[queued.id, "pending"]
    assert (await executor.request("GET", f"/v1/settlements/{rejected.id}")).status == 404


@pytest.mark.stores("postgres")
async def test_a_store_outage_tells_callers_to_keep_the_pair(scenario, chain, executor, postgres):
    trade, _ = await scenario.submit_until_pooled()
    await executor.start()
    postgres.stop()
    chain.mine()
    assert (await executor.execute(trade.body, wait_ms=100)).caller_action is not CallerAction.RELEASE
    postgres.start()
    await scenario.assert_settles(trade)
    await scenario.assert_still_settles()


@pytest.mark.send_modes("direct")
@pytest.mark.stores("postgres")
async def test_a_corrupt_row_alerts_and_does_not_stop_the_sweep(cluster, node, chain, postgres, store_url):
    executor = await cluster.add_executor(calls=True, RPC_URL=node.url, DATABASE_URL=store_url)
    scenario = Scenario(executor, node, chain, cluster.request_factory.cycle_kinds(0))
    intact, sent = await scenario.submit_until_pooled()
    _, corrupt = await scenario.submit_until_pooled()
    postgres.run_sql(store_url, f"UPDATE transactions SET offer = '0xbad' WHERE nonce = {corrupt.nonce}")
    await scenario.wait_for_alert("unexpected_error")
    chain.mine_only(sent)
    await scenario.assert_settles(intact)
