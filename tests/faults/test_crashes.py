"""The process may be killed at any point."""

import asyncio
import time

import aiohttp
import pytest

from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import SEND
from tests.support.proxy import RequestGate, apply_after_forwarding
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


@pytest.mark.parametrize(
    ("methods", "arrives"),
    [(faults.SIMULATIONS, False), (SEND, False), (SEND, True)],
    ids=["before-commit", "before-send", "after-send"],
)
async def test_sigkill_results_in_exactly_one_fill_and_no_nonce_gap(
    scenario, node, chain, executor, methods, arrives
):
    gate = RequestGate()
    with (
        node.on(methods, apply_after_forwarding(gate) if arrives else gate),
        node.on(faults.RECEIPTS, faults.return_result(None)),
    ):
        [trade] = await scenario.submit(1)
        await wait_until(lambda: gate.held)
        executor.kill()
    gate.discard()
    await executor.start()
    record = await scenario.assert_settles(trade)
    assert {sent.hash for sent in node.sent} == {attempt["tx_hash"] for attempt in record["attempts"]}
    await scenario.assert_still_settles()
    assert {sent.nonce for sent in node.all_sent} == set(range(chain.fetch_nonce(scenario.sender)))


async def test_a_send_from_before_a_crash_that_arrives_late_settles_nothing_twice(scenario, node, executor):
    gate, trade = RequestGate(), scenario.create_trade()
    node.on(SEND, gate, times=1)
    waiting = asyncio.create_task(executor.execute(trade.anonymous))
    await wait_until(lambda: gate.held)
    await executor.start()
    with pytest.raises(aiohttp.ClientError):
        await waiting
    assert (await executor.execute(trade.anonymous)).caller_action is CallerAction.FINALIZE
    gate.deliver()
    await scenario.assert_still_settles()
    assert trade.count_fills() == 1


async def test_an_attempt_is_in_the_store_before_any_node_sees_it(scenario, node, chain, executor):
    stored = []

    async def check_stored(call, forward):
        page = await executor.get("/v1/settlements", tx_hash=call.sent.hash)
        stored.append(bool(page["settlements"]))
        return call.sent.hash

    node.on(SEND, check_stored)
    trade, _ = await scenario.submit_until_broadcast()
    async with chain.mine_in_background():
        await wait_until(lambda: len(scenario.list_attempts(trade)) >= 2)
    await executor.cancel(trade.id)
    await wait_until(lambda: not node.sent[-1].data and len(stored) == len(node.sent))
    assert all(stored)


@pytest.mark.slow
async def test_sigterm_replies_correctly_to_waiting_callers_and_exits(scenario, node, chain, executor):
    chain.pause_automine()
    signed, unsigned, simulation = scenario.create_request(), scenario.create_request(), RequestGate()
    replies = [asyncio.create_task(executor.execute(signed.body))]
    await wait_until(lambda: scenario.list_broadcasts(signed))
    with node.on(faults.SIMULATIONS, simulation):
        replies.append(asyncio.create_task(executor.execute(unsigned.body)))
        await wait_until(lambda: simulation.held)
        terminated_at = time.monotonic()
        assert await executor.terminate() == 0
        assert time.monotonic() - terminated_at < 10  # An orchestrator's grace period before SIGKILL.
    assert [reply.caller_action for reply in await asyncio.gather(*replies)] == [
        CallerAction.KEEP,
        CallerAction.RELEASE,
    ]
    await executor.start()
    await scenario.assert_still_settles()
    await scenario.assert_settles(signed)
    await scenario.assert_fails(unsigned, "rejected")


async def test_the_feed_resumes_after_a_crash_with_no_gap_and_no_repeat(scenario, executor):
    async def read_events(after, until):
        events = []
        async for event in executor.stream_events(after):
            events.append(event)
            if (event["id"], event["type"]) == (until.id, "success"):
                break
        return events

    [first] = await scenario.submit(1)
    before = await read_events(0, first)
    [second] = await scenario.submit(1)
    await executor.start()
    feed = before + await read_events(before[-1]["seq"], second)
    assert feed == [
        event for record in await scenario.assert_all_settle([first, second]) for event in record["history"]
    ]
