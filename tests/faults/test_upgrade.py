"""A journal from an earlier release opens with all its data, and its open work completes."""

import contextlib
import itertools

import pytest

from surefill_contracts.batcher import Version
from surefill_executor.interface.wire import POSITION_HEADER
from tests.support import node_faults as faults
from tests.support.chain import FINALITY_BLOCKS
from tests.support.node_proxy import SEND
from tests.support.releases import extract_release
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores, pytest.mark.no_autostart]


async def read_events_up_to(executor, last_seq):
    events = []
    async with contextlib.aclosing(executor.stream_events()) as feed:
        async for event in feed:
            events.append(event)
            if event["seq"] >= last_seq:
                break
    return events


def contains_fields(new, old):
    """Return whether `new` equals `old`, ignoring the fields that `new` adds."""
    if isinstance(old, dict):
        return all(contains_fields(new.get(name), value) for name, value in old.items())
    if isinstance(old, list):
        return all(itertools.starmap(contains_fields, zip(new, old, strict=True)))
    assert new == old
    return True


@pytest.mark.trades_only
@pytest.mark.devnet(batcher_version=Version.FIRST)
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
async def test_every_kind_of_settlement_survives_the_upgrade(
    scenario, node, chain, executor, tmp_path, release
):
    await executor.start(PYTHONPATH=extract_release(release, tmp_path))
    final, keyless, expired = (
        scenario.create_trade(),
        scenario.create_trade(),
        scenario.create_trade(expiry=1),
    )
    await executor.execute(final.body)
    chain.mine(FINALITY_BLOCKS)
    await executor.wait_for_state(final.id, "success", final=True)
    derived_id = (await executor.execute(keyless.anonymous))["id"]
    await executor.execute(expired.body)
    await executor.cancel("tombstone")
    pooled, _ = await scenario.submit_until_pooled()
    with node.on(SEND, faults.drop_transaction):
        unsent, _ = await scenario.submit_until_broadcast()
        await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
        [queued], held = await scenario.submit(1), scenario.create_trade()
        await executor.submit(held.body | {"depends_on": [queued.id]})
        ids = [derived_id, "tombstone", *(t.id for t in (final, expired, pooled, unsent, queued, held))]
        before = [await executor.get_settlement(id) for id in ids]
        events = await read_events_up_to(executor, before[-1]["history"][-1]["seq"])

        await executor.start(PYTHONPATH=None)
        assert contains_fields([await executor.get_settlement(id) for id in ids], before)
        assert contains_fields(await read_events_up_to(executor, events[-1]["seq"]), events)
    position_header = {POSITION_HEADER: before[-1]["position"]}
    assert (await executor.execute(keyless.anonymous, headers=position_header))["id"] == derived_id
    assert (await executor.execute(final.body))["state"] == "success"
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    async with chain.mine_in_background():
        await scenario.assert_all_settle([final, pooled, unsent, queued, held])
    await scenario.assert_still_settles()
    assert (keyless.count_fills(), await executor.get_alerts()) == (1, set())


@pytest.mark.trades_only
@pytest.mark.one_case
async def test_transactions_of_0_2_0_are_repriced_with_their_calldata_and_recovered_by_their_trailer(
    scenario, cluster, node, chain, executor, tmp_path
):
    await executor.start(PYTHONPATH=extract_release("0.2.0", tmp_path))
    with node.on(SEND, faults.drop_transaction):
        trade, first = await scenario.submit_until_broadcast()
        await executor.start(PYTHONPATH=None)
        await wait_until(lambda: len(scenario.list_broadcasts(trade)) > 1)
        assert scenario.list_attempts(trade) == [first], "the stored attempt is resent byte for byte"
    with node.on(SEND, faults.require_minimum_tip(first.tip + 1, "transaction underpriced")):
        async with chain.mine_in_background():
            record = await scenario.assert_settles(trade)
    assert record["tx_hash"] != first.hash
    assert {(sent.data, sent.access_list) for sent in scenario.list_attempts(trade)} == {(first.data, ())}

    await executor.start(DATABASE_URL=cluster.create_store())
    assert (await executor.execute(trade.body))["tx_hash"] == record["tx_hash"]
