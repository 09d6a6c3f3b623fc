"""An operator's release is a request, which takes effect only with evidence or after a timeout."""

import pytest

from tests.faults.scenario import list_event_types
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import ANY, SEND
from tests.support.proxy import drop_connection
from tests.support.service import OPERATOR
from tests.support.waiting import assert_stays_true, wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores]


def list_releases(record):
    return [(e["operator"], e["reference"]) for e in record["history"] if e["type"] == "release_accepted"]


@pytest.mark.settings(API_TOKEN="the-token-of-the-matcher")
async def test_a_release_needs_an_operator_and_a_reference_and_waits_for_the_drop(scenario, chain, executor):
    trade, sent = await scenario.submit_until_pooled()
    assert (await executor.release(trade.id, headers={})).status == 403
    for reference in ("", " \n ", "x" * 1025):
        assert (await executor.release(trade.id, reference)).status in (400, 422)
    before = await scenario.assert_unresolved(trade)
    assert not list_releases(before)

    assert (await executor.release(trade.id, "  ticket 7\n"))["state"] == "pending"
    await wait_until(lambda: not chain.has_transaction(sent.hash))
    await scenario.assert_unresolved(trade)
    chain.mine()
    record = await scenario.assert_fails(trade, "dropped", reason="operator")
    assert list_releases(record) == [(OPERATOR, "ticket 7")]
    assert record["history"][: len(before["history"])] == before["history"]


async def test_a_receipt_overrides_a_release_and_the_release_stays_in_the_history(
    scenario, node, chain, executor
):
    trade, _ = await scenario.submit_until_pooled()
    node.on(SEND, faults.drop_transaction)
    await executor.release(trade.id, "the explorer has nothing")
    chain.mine()
    record = await scenario.assert_settles(trade)
    assert list_releases(record) == [(OPERATOR, "the explorer has nothing")]
    await executor.release(trade.id, "once more")
    assert (await scenario.assert_settles(trade))["history"][: len(record["history"])] == record["history"]


@pytest.mark.settings(FORCE_RELEASE_AFTER_S=2)
async def test_a_release_is_forced_when_no_node_responds_and_a_late_receipt_corrects_it(
    scenario, node, chain, executor
):
    trade, _ = await scenario.submit_until_pooled()
    unreleased, _ = await scenario.submit_until_pooled()
    with node.on(ANY, drop_connection()):
        await executor.release(trade.id)
        await scenario.assert_fails(trade, "released")
        assert (await executor.execute(trade.body)).caller_action is CallerAction.RELEASE
        await scenario.assert_unresolved(unreleased)
        chain.mine()
    record = await scenario.assert_settles(trade, corrected=True)
    assert [event["corrects"] for event in record["history"] if event["type"] == "corrected"] == ["released"]


@pytest.mark.settings(FORCE_RELEASE_AFTER_S=2, UNCERTAIN_AFTER_S=1)
async def test_a_release_is_forced_when_the_nonces_transaction_cannot_be_found(
    scenario, node, chain, executor
):
    with node.on(SEND, faults.drop_transaction):
        trade, sent = await scenario.submit_until_broadcast()
        chain.rpc("anvil_setNonce", scenario.sender, hex(sent.nonce + 1))
        chain.mine()
    await executor.wait_for_state(trade.id, "uncertain")
    await executor.release(trade.id)
    assert "dropped" not in list_event_types(await scenario.assert_fails(trade, "released"))
    await scenario.assert_still_settles()


@pytest.mark.settings(FORCE_RELEASE_AFTER_S=1)
async def test_a_release_is_not_forced_while_a_node_shows_that_the_fill_could_still_mine(
    scenario, node, executor
):
    node.on(SEND, faults.drop_transaction)
    trade, _ = await scenario.submit_until_broadcast()
    await executor.release(trade.id)
    await assert_stays_true(lambda: scenario.assert_unresolved(trade), duration_s=3)
