"""`depends_on`, fills that compete for one order, and a full queue."""

import pytest

from surefill_infra.evm.values import ONE
from tests.executor.queries import count_pooled, list_settlements
from tests.support.callers import CallerAction
from tests.support.chain import Chain
from tests.support.service import OPERATOR_HEADERS
from tests.support.trades import Trade
from tests.support.waiting import wait_until


def add_dependencies(trade, *parents):
    return trade.body | {"depends_on": [parent.id for parent in parents]}


@pytest.mark.send_modes
@pytest.mark.stores
async def test_a_child_is_held_until_all_its_parents_succeed_and_blocks_nothing_else(net, executor):
    chain = Chain(net)
    settled, first_parent, second_parent, child, grandchild, unrelated = (
        Trade.create_signed(net) for _ in range(6)
    )
    await executor.execute(settled.body)
    chain.pause_automine()
    results = await executor.submit(
        add_dependencies(grandchild, child),
        add_dependencies(child, first_parent, second_parent),
        add_dependencies(second_parent, first_parent),
        add_dependencies(first_parent, settled),
    )
    assert [result["state"] for result in results] == ["held", "held", "held", "queued"]
    await executor.submit(unrelated.body)
    await executor.wait_for_state(unrelated.id, "pending")
    await executor.start()
    assert {s["id"] for s in await list_settlements(executor, state="held")} == {
        second_parent.id,
        child.id,
        grandchild.id,
    }

    async with chain.mine_in_background():
        await executor.wait_for_state(grandchild.id, "success")
    lineage = (first_parent, second_parent, child, grandchild)
    blocks = [int((await executor.get_settlement(trade.id))["block_number"]) for trade in lineage]
    assert blocks == sorted(set(blocks))
    assert {trade.count_fills() for trade in lineage} == {1}


@pytest.mark.stores
@pytest.mark.slow
async def test_a_failure_rejects_a_chain_of_ten_thousand_and_names_the_cause(net, executor):
    root, trade, late = Trade.create_signed(net, expiry=1), Trade.create_signed(net), Trade.create_signed(net)
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    await executor.submit(root.body)
    descendants = [
        trade.anonymous | {"id": str(n), "depends_on": [str(n - 1) if n else root.id]} for n in range(10_000)
    ]
    await executor.submit(*reversed(descendants))
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    last = await executor.wait_for_state("9999", "rejected", reason="parent_failed")
    [orphan] = await executor.submit(late.body | {"depends_on": ["9999"]})
    assert last["detail"] == orphan["detail"] == f"it depends on {root.id}, which was rejected"
    assert (await list_settlements(executor, state="open"), trade.count_fills()) == ([], 0)


@pytest.mark.slow
async def test_a_thousand_failures_above_one_chain_reject_each_descendant_once(net, executor):
    expired, trade = Trade.create_signed(net, expiry=1), Trade.create_signed(net)
    roots = [f"root-{n}" for n in range(1000)]
    descendants = [
        trade.anonymous | {"id": str(n), "depends_on": [str(n - 1)] if n else roots} for n in range(9000)
    ]
    await executor.submit(*(expired.anonymous | {"id": id} for id in roots), *descendants)
    last = await executor.wait_for_state("8999", "rejected", reason="parent_failed")
    assert [event["type"] for event in last["history"]] == ["held", "rejected"]
    assert last["detail"] == "it depends on root-0, which was rejected"


async def test_an_unknown_parent_or_a_cycle_is_rejected(net, executor):
    a, b = Trade.create_signed(net), Trade.create_signed(net)
    for items, cause in (
        ([add_dependencies(a, b)], f"no settlement has the id {b.id}"),
        ([add_dependencies(a, a)], "forms a cycle"),
        ([add_dependencies(a, b), add_dependencies(b, a)], "forms a cycle"),
    ):
        reply = await executor.post("/v1/settlements", {"settlements": items})
        assert reply.status == 400 and f".depends_on: {cause}" in reply["error"]
    assert await list_settlements(executor) == []


async def test_cancelling_a_held_settlement_rejects_its_children_but_not_its_parent(net, executor):
    chain = Chain(net)
    parent, child, grandchild = (Trade.create_signed(net) for _ in range(3))
    chain.pause_automine()
    await executor.submit(parent.body, add_dependencies(child, parent), add_dependencies(grandchild, child))
    assert (await executor.cancel(child.id))["state"] == "rejected"
    async with chain.mine_in_background():
        await executor.wait_for_state(parent.id, "success")
    await executor.wait_for_state(grandchild.id, "rejected", reason="parent_failed")
    assert (await executor.get_settlement(child.id))["state"] == "rejected"


@pytest.mark.send_modes
async def test_fills_in_flight_that_would_overfill_an_order_cost_no_gas(net, executor):
    chain, trade = Chain(net), Trade.create_signed(net)
    trade.anonymous["order_data"]["fill_details"][0]["amount_filled"] = str(4 * ONE)
    await executor.execute(trade.anonymous | {"id": "mined"})
    chain.pause_automine()
    await executor.submit(trade.anonymous | {"id": "in-flight"})
    await wait_until(lambda: count_pooled(net))
    unrelated = Trade.create_signed(net)
    await executor.submit(trade.anonymous | {"id": "too-much"}, unrelated.body)
    await executor.wait_for_state(unrelated.id, "pending")
    async with chain.mine_in_background():
        rejected = await executor.wait_for_state("too-much", "rejected", "reverted")
    assert (rejected["revert"]["name"], rejected["attempts"], trade.count_fills()) == (
        "TM_FillLimitCrossed",
        [],
        8,
    )


async def test_a_full_queue_rejects_only_new_work(net, cluster):
    executor = await cluster.add_executor(MAX_QUEUED=2)
    first, second, third = (Trade.create_signed(net) for _ in range(3))
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    await executor.submit(first.body, second.body)
    rejected = await executor.execute(third.body)
    assert (rejected.status, rejected.headers["Retry-After"]) == (503, "1")
    assert (await executor.execute(first.body, wait_ms=20)).caller_action is CallerAction.KEEP
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    await executor.wait_for_state(second.id, "success")
    assert (await executor.execute(third.body)).caller_action is CallerAction.FINALIZE
