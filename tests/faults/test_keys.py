"""Multiple keys send concurrently."""

import pytest

from tests.support.chain import derive_address
from tests.support.node_proxy import SEND
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.send_modes, pytest.mark.stores, pytest.mark.no_autostart]


@pytest.mark.slow
async def test_a_stuck_key_and_an_empty_key_do_not_block_the_others(scenario, node, chain, net, executor):
    empty = derive_address(net.executor_keys[0])

    async def drop_first_senders_transactions(call, forward):
        return call.sent.hash if call.sent.sender == node.sent[0].sender else await forward(call)

    await executor.start(PRIVATE_KEY=",".join(net.executor_keys))
    await wait_until(executor.has_read_history)
    chain.rpc("anvil_setBalance", empty, "0x0")
    with node.on(SEND, drop_first_senders_transactions):
        stuck, _ = await scenario.submit_until_broadcast()
        await wait_until(lambda: len(scenario.list_broadcasts(stuck)) > 1)
        await scenario.assert_unresolved(stuck)
        for _ in range(8):
            await scenario.assert_still_settles()
    await scenario.assert_settles(stuck)
    assert empty not in {sent.sender for sent in node.sent}


@pytest.mark.slow
async def test_a_removed_keys_transactions_are_watched_and_resent_until_resolved(
    scenario, chain, net, executor
):
    await executor.start()
    await wait_until(executor.has_read_history)
    lost, _ = await scenario.submit_until_pooled()
    displaced, sent = await scenario.submit_until_pooled()
    assert await executor.terminate() == 0
    chain.rpc("anvil_dropAllTransactions")
    await executor.start(PRIVATE_KEY=net.executor_keys[1])
    competing_tx = chain.send(chain.sign(scenario.key, sent.nonce))
    await wait_until(lambda: chain.has_transaction(scenario.list_broadcasts(lost)[0].hash))
    chain.mine()
    await scenario.assert_settles(lost)
    async with chain.mine_in_background():
        await scenario.assert_fails(displaced, "dropped", replaced_by=competing_tx.hash)
    await scenario.assert_still_settles()
    assert chain.fetch_nonce(derive_address(net.executor_keys[1])) == 2


async def test_a_transaction_that_no_key_can_cancel_alerts_and_is_still_resolved(
    scenario, chain, net, executor
):
    await executor.start()
    await wait_until(executor.has_read_history)
    trade, _ = await scenario.submit_until_pooled()
    executor.kill()
    chain.rpc("anvil_dropAllTransactions")
    await executor.start(PRIVATE_KEY=net.executor_keys[1], PENDING_DEADLINE_S=0.1)
    await scenario.wait_for_alert("key_missing")
    async with chain.mine_in_background():
        await scenario.assert_settles(trade)
