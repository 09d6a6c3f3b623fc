"""A match results in exactly one fill, even if its request, its reply or the process is lost."""

import asyncio
import json

import aiohttp
import pytest

from tests.matcher.running import RunningMatcher
from tests.support.proxy import RequestGate, apply_after_forwarding, drop_connection, return_status
from tests.support.waiting import wait_until

POST, EVENTS = "POST /v1/settlements", "GET /v1/events"


def list_posted_ids(proxy):
    bodies = [json.loads(r.body) for r in proxy.requests if (r.method, r.path) == ("POST", "/v1/settlements")]
    return [settlement["id"] for body in bodies for settlement in body["settlements"]]


async def test_only_a_typed_outcome_resolves_a_reservation(exchange):
    misleading_body = json.dumps({"error": "TM_FillLimitCrossed 0xfea8fa6f"})
    faults = [
        drop_connection(),
        return_status(500, misleading_body),
        return_status(400, misleading_body),
        return_status(200, ""),
        return_status(202, "{}"),
        return_status(502, "<html>"),
    ]
    exchange.chain.pause_automine()
    installed_rule = exchange.executor_proxy.on(
        POST, lambda *call: apply_after_forwarding(faults[installed_rule.hits - 1])(*call), times=len(faults)
    )
    maker, taker = await exchange.place_pair()
    await wait_until(lambda: len(list_posted_ids(exchange.executor_proxy)) > len(faults))
    await exchange.wait_for_order(taker, filled=0, reserved=1)
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(maker, taker, trades=1)
    assert len(set(list_posted_ids(exchange.executor_proxy))) == 1


async def test_the_sweep_finds_an_outcome_without_events_during_trading(exchange):
    exchange.executor_proxy.on(EVENTS, return_status(410, '{"error": "pruned"}'))
    exchange.executor_proxy.close_streams()
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair()
    id = (await exchange.wait_for_pooled_reservation())["settlement_id"]

    async def has_reposted_twice():
        await exchange.place_order(2, "buy", 100, "0.001")
        await asyncio.sleep(0.5)
        return list_posted_ids(exchange.executor_proxy).count(id) >= 3

    await wait_until(has_reposted_twice)
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(maker, taker, trades=len(await exchange.get_reservations()))


async def test_sigkill_around_the_commit_and_the_send_results_in_one_fill(exchange):
    maker, takers = await exchange.place_order(0, "sell", 100, 10), []
    for fault in (
        "the request is lost",
        "the request comes late",
        "the reply is lost",
        "it mines meanwhile",
    ):
        exchange.chain.pause_automine()
        gate = RequestGate()
        with exchange.executor_proxy.on(POST, gate if "request" in fault else apply_after_forwarding(gate)):
            takers.append(await exchange.place_order(1, "buy", 100, 1))
            await wait_until(lambda gate=gate: gate.held)
            exchange.matcher.kill()
        async with exchange.chain.mine_in_background():
            if fault == "it mines meanwhile":
                await wait_until(lambda: exchange.fetch_filled_amount(takers[-1]))
            await exchange.matcher.start()
            await exchange.assert_matches_chain(maker, *takers, trades=len(takers))
            gate.deliver() if "late" in fault else gate.discard()
    await exchange.wait_for_order(maker, filled=4)
    await exchange.assert_matches_chain(maker, trades=4)


async def test_an_order_interrupted_before_its_commit_is_absent_and_can_be_reposted(exchange):
    maker, body, gate = (
        await exchange.place_order(0, "sell", 100, 10),
        exchange.build_order_body(1, "buy", 100, 1),
        RequestGate(),
    )
    with exchange.node.on("eth_call", gate):
        posting = asyncio.create_task(exchange.post(body))
        await wait_until(lambda: gate.held)
        exchange.matcher.kill()
    with pytest.raises(aiohttp.ClientError):
        await posting
    gate.discard()
    await exchange.matcher.start()
    assert await exchange.get_book() == [[], [("100", "10")]]
    await exchange.assert_matches_chain(maker, await exchange.post(body), trades=1)


async def test_matches_wait_for_an_executor_and_keep_their_body_when_settings_change(cluster):
    exchange = await RunningMatcher.open(
        cluster, with_executor=False, EXECUTOR_MANAGER_DATA="0x1234", EXECUTOR_TIMEOUT="5s"
    )
    maker, taker = await exchange.place_pair()
    assert "not acknowledged" in (await exchange.get_reservations())[0]["reason"]
    await asyncio.gather(exchange.matcher.start(EXECUTOR_MANAGER_DATA=None), exchange.executor.start())
    await exchange.assert_matches_chain(maker, taker, trades=1)
    assert any(b'"manager_data":"0x1234"' in request.body for request in exchange.executor_proxy.requests)


async def test_a_match_that_the_executor_rejects_is_tombstoned_and_blocks_no_other(matcher_only, net):
    allowed_owners = ",".join(trader.address for trader in net.traders[:2])
    maker, rejected = (
        await matcher_only.place_order(0, "sell", 100, 10),
        await matcher_only.place_order(2, "buy", 100, 1),
    )
    taker = await matcher_only.place_order(1, "buy", 100, 1)
    first = (await matcher_only.get_reservations())[0]["settlement_id"]
    await matcher_only.executor.start(EXPECTED_ACTION_OWNER=allowed_owners)
    await matcher_only.assert_matches_chain(maker, taker, rejected, trades=1)
    await matcher_only.executor.wait_for_state(first, "rejected", reason="tombstone")
    await matcher_only.wait_for_alert("match_refused")
