"""A match without an id is accepted only if its retry cannot be mistaken for a new fill."""

import pytest

from surefill_infra.evm.values import ONE
from tests.executor.queries import list_settlements
from tests.support.callers import CallerAction
from tests.support.chain import Chain
from tests.support.trades import Trade


@pytest.fixture
async def executor(cluster):
    return await cluster.add_executor(FILLS_NEVER_REPEAT=None)


def sign_order(net, nonce, units, *, is_bid):
    trader = net.traders[0 if is_bid else 1]
    return net.sign_order(trader, is_bid=is_bid, nonce=nonce, price=100 * ONE, amount=units * ONE)


async def test_a_fill_that_would_fit_twice_needs_an_id(net, executor):
    trade = Trade.create_signed(net)
    rejected = await executor.execute(trade.anonymous)
    assert (rejected.status, rejected["field"], trade.count_fills()) == (400, "id", 0)
    assert "needs an id" in rejected["error"]
    for id in ("first", "second"):
        assert (await executor.execute(trade.anonymous | {"id": id})).caller_action is CallerAction.FINALIZE
    assert trade.count_fills() == 2


@pytest.mark.send_modes
async def test_fills_that_each_exhaust_an_order_need_no_id(net, executor):
    bid, ask = sign_order(net, 1, 10, is_bid=True), sign_order(net, 2, 10, is_bid=False)
    fills = [
        net.request(bid, [sign_order(net, 3, 8, is_bid=False)], 8 * ONE),
        # Neither order is small here. This fill exhausts the remainder of the bid.
        net.request(bid, [ask], 2 * ONE),
    ]
    first = [await executor.execute(fill) for fill in fills]
    repeats = [await executor.execute(fill) for fill in fills]
    assert [reply.caller_action for reply in first] == [CallerAction.FINALIZE] * 2
    assert [reply.body for reply in repeats] == [reply.body for reply in first]
    assert net.filled(bid[0].owner, 1) == 10 * ONE


async def test_a_fill_that_exhausts_an_order_waits_for_the_previous_fill(net, executor):
    chain, bid = Chain(net), sign_order(net, 1, 10, is_bid=True)
    chain.pause_automine()
    [first] = await executor.submit(net.request(bid, [sign_order(net, 2, 8, is_bid=False)], 8 * ONE))
    await executor.wait_for_state(first["id"], "pending")
    [last] = await executor.submit(net.request(bid, [sign_order(net, 3, 10, is_bid=False)], 2 * ONE))
    async with chain.mine_in_background():
        await executor.wait_for_state(last["id"], "success")


async def test_a_repeat_of_a_stored_match_attaches_although_it_would_fit_twice(net, executor):
    trade = Trade.create_signed(net)
    await executor.start(FILLS_NEVER_REPEAT="true")
    first = await executor.execute(trade.anonymous)
    await executor.start(FILLS_NEVER_REPEAT=None)
    assert ((await executor.execute(trade.anonymous)).body, trade.count_fills()) == (first.body, 1)


async def test_a_misspelt_id_or_dependency_is_rejected(net, executor):
    full_fill = net.request(sign_order(net, 1, 1, is_bid=True), [sign_order(net, 2, 1, is_bid=False)], ONE)
    for name, suggestion in {"idempotency_key": "id", "ID": "id", "dependsOn": "depends_on"}.items():
        reply = await executor.execute(full_fill | {name: "x"})
        assert (reply.status, reply["field"]) == (400, name) and f"did you mean {suggestion}?" in reply[
            "error"
        ]
    assert await list_settlements(executor) == []
    assert (await executor.execute(full_fill | {"trace_id": "x"})).caller_action is CallerAction.FINALIZE
    assert (await executor.execute(full_fill | {"dependsOn": ["x"]})).caller_action is CallerAction.FINALIZE
