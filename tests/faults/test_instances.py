"""Any number of executors share one journal on PostgreSQL."""

import asyncio
from dataclasses import replace

import pytest

from tests.faults.scenario import apply_to_fills
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import SEND
from tests.support.proxy import RequestGate
from tests.support.waiting import assert_stays_true, wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores("postgres")]

REJECT_BLOCK_INSERTS = (
    "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$",
    "CREATE TRIGGER refuse BEFORE INSERT ON blocks FOR EACH ROW EXECUTE FUNCTION refuse()",
)


async def is_key_owner(scenario):
    return (await scenario.executor.get_status())["keys"][0]["owned_here"]


@pytest.fixture
async def standby(cluster, scenario, store_url):
    """A second instance with the same key, behind its own proxy."""
    await wait_until(lambda: is_key_owner(scenario))
    node = await cluster.start_node_proxy()
    return replace(
        scenario, node=node, executor=await cluster.add_executor(RPC_URL=node.url, DATABASE_URL=store_url)
    )


async def test_any_instance_accepts_a_request_and_reports_its_outcome(scenario, standby):
    trade = scenario.create_trade()
    replies = await asyncio.gather(
        *(instance.executor.execute(trade.anonymous) for instance in (scenario, standby) * 10)
    )
    assert {(reply.caller_action, reply["id"]) for reply in replies} == {
        (CallerAction.FINALIZE, replies[0]["id"])
    }
    assert trade.count_fills() == 1

    cancelled, sent = await scenario.submit_until_pooled()
    await standby.executor.cancel(cancelled.id)
    await wait_until(lambda: not scenario.chain.has_transaction(sent.hash))
    scenario.chain.mine()
    await standby.executor.resolve(id=cancelled.id)
    await standby.assert_fails(cancelled, "dropped")
    assert not standby.node.sent


async def test_callers_on_two_instances_never_get_different_outcomes(scenario, standby, node):
    simulation, trade = RequestGate(), scenario.create_trade()
    node.on(faults.SIMULATIONS, simulation)
    long_wait = asyncio.create_task(scenario.executor.execute(trade.body))
    await wait_until(lambda: simulation.held)
    short_wait = await standby.executor.execute(trade.body, wait_ms=200)
    simulation.deliver()
    actions = {short_wait.caller_action, (await long_wait).caller_action} - {CallerAction.KEEP}
    await scenario.assert_still_settles()
    assert (actions, trade.count_fills()) in (({CallerAction.FINALIZE}, 1), ({CallerAction.RELEASE}, 0))


@pytest.mark.slow
async def test_another_instance_takes_over_after_a_sigkill(scenario, standby, node):
    node.on(SEND, faults.drop_transaction)
    trade, sent = await scenario.submit_until_broadcast()
    scenario.executor.kill()
    await wait_until(lambda: is_key_owner(standby))
    assert (await standby.assert_settles(trade))["tx_hash"] == sent.hash
    await standby.assert_still_settles()


@pytest.mark.slow
async def test_a_suspended_owner_sends_nothing_new_after_it_resumes(scenario, standby, node, chain):
    simulation = RequestGate()
    node.on(faults.SIMULATIONS, simulation)
    [trade] = await scenario.submit(1)
    await wait_until(lambda: simulation.held)
    scenario.executor.suspend_process()
    simulation.deliver()
    standby.node.on(SEND, apply_to_fills(faults.drop_transaction), times=2)
    await wait_until(lambda: standby.list_broadcasts(trade))
    chain.pause_automine()
    later = await standby.submit(1)
    scenario.executor.resume_process()

    async def has_released_key():
        return not await is_key_owner(scenario)

    await wait_until(has_released_key)
    async with chain.mine_in_background():
        await standby.assert_all_settle([trade, *later])
    await scenario.assert_still_settles()
    assert set(node.sent) <= set(standby.node.sent)


@pytest.mark.no_autostart
@pytest.mark.slow
async def test_instances_that_start_together_share_keys_and_one_gapless_feed(
    cluster, scenario, node, net, store_url
):
    keys = ",".join(net.executor_keys)
    others = [
        await cluster.add_executor(start=False, RPC_URL=node.url, DATABASE_URL=store_url) for _ in range(2)
    ]
    executors = await asyncio.gather(
        *(instance.start(PRIVATE_KEY=keys) for instance in (scenario.executor, *others))
    )
    trades = [scenario.create_trade() for _ in range(60)]

    async def read_feed(executor):
        feed, waiting = [], {trade.id for trade in trades}
        async for event in executor.stream_events():
            feed.append(event)
            waiting -= {event["id"]} if event["type"] == "success" else set()
            if not waiting:
                break
        return feed

    followers = asyncio.gather(*map(read_feed, executors))
    await asyncio.gather(*(executors[index % 3].submit(trade.body) for index, trade in enumerate(trades)))
    records = await scenario.assert_all_settle(trades)
    first, *other_feeds = await followers
    assert other_feeds == [first, first]
    written = sorted((event for record in records for event in record["history"]), key=lambda e: e["seq"])
    assert first == written[: len(first)]


@pytest.mark.send_modes("direct")
async def test_an_observation_that_one_instance_cannot_write_stops_the_others(
    cluster, scenario, net, chain, postgres, store_url
):
    node = await cluster.start_node_proxy()
    other = await cluster.add_executor(
        RPC_URL=node.url, DATABASE_URL=store_url, PRIVATE_KEY=net.executor_keys[1]
    )
    other.suspend_process()
    mined, _ = await scenario.submit_until_pooled()
    other.resume_process()
    for statement in REJECT_BLOCK_INSERTS:
        postgres.run_sql(store_url, statement)
    chain.mine()
    await wait_until(lambda: postgres.run_sql(store_url, "SELECT 1 FROM leases WHERE name LIKE 'unwritten%'"))
    queued = scenario.create_trade()
    await other.submit(queued.body)
    await assert_stays_true(lambda: not node.sent, duration_s=1.5)
    postgres.run_sql(store_url, "DROP TRIGGER refuse ON blocks")
    async with chain.mine_in_background():
        await scenario.assert_all_settle([mined, queued])
