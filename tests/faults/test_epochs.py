"""On a public chain, a lost journal's transactions run nothing twice, even if no node reports them."""

import asyncio
import contextlib

import pytest

from tests.faults.scenario import apply_to_fills
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.chain import derive_address
from tests.support.node_proxy import ANY, SEND, RpcErrorReply
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import assert_stays_true, wait_until

KEY, SPARE_KEY = "0x" + "ab" * 32, "0x" + "cd" * 32
SENDER, SPARE_SENDER = derive_address(KEY), derive_address(SPARE_KEY)
BOTH_KEYS = f"{KEY},{SPARE_KEY}"

pytestmark = [
    pytest.mark.no_autostart,
    pytest.mark.settings(PRIVATE_KEY=KEY, CONFIRMATIONS=1, RESEND_AFTER_S=1),
]


@pytest.fixture(autouse=True)
def public_chain(scenario, net, node, chain):
    node.on("web3_clientVersion", faults.return_result("Geth/v1.17.0"))
    for sender in (SENDER, SPARE_SENDER):
        chain.rpc("anvil_setBalance", sender, hex(10**20))
        net.set_trade_executor(sender, True)
    scenario.request_stream = iter(lambda: scenario.create_trade(), None)


def get_no_op_nonces(node, sender=SENDER):
    return sorted({sent.nonce for sent in node.all_sent if sent.is_no_op and sent.sender == sender})


async def start_executor(scenario, **settings):
    await scenario.executor.start(**settings)
    await wait_until(scenario.executor.has_read_history)


async def sign_without_broadcast(scenario, requests):
    """Submit `requests`, kill the executor, and return the transactions, which no node has seen."""
    with scenario.node.on(SEND, apply_to_fills(faults.drop_transaction)):
        await scenario.executor.submit(*(request.body for request in requests))
        await wait_until(lambda: all(map(scenario.list_broadcasts, requests)))
        scenario.executor.kill()
    transactions = [scenario.list_broadcasts(request)[0] for request in requests]
    scenario.node.calls.clear()
    return transactions


async def broadcast_transactions(node, transactions):
    for sent in transactions:
        with contextlib.suppress(RpcErrorReply):
            await node.call_upstream(SEND, sent.raw)


async def test_a_start_costs_one_no_op_unless_the_last_epoch_was_not_closed(scenario, node, executor):
    await start_executor(scenario)
    assert get_no_op_nonces(node) == [0]
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    assert await executor.terminate() == 0

    await start_executor(scenario)
    assert get_no_op_nonces(node) == [0, 1], "a pause does not stop the opening no-op"
    await start_executor(scenario)
    assert get_no_op_nonces(node) == list(range(18)), "after a crash, the 16 reserved nonces are fenced"
    assert await executor.get_alerts() == set()


async def test_calls_wait_for_a_confirmed_limit_and_a_backlog_raises_it(scenario, node, chain, executor):
    chain.pause_automine()
    await executor.start(CONFIRMATIONS=2)
    trades = await scenario.submit(60)
    await wait_until(lambda: node.all_sent and chain.has_transaction(node.all_sent[0].hash))
    chain.mine()
    await scenario.wait_for_chain_head()
    await assert_stays_true(lambda: not node.sent, duration_s=0.5)

    chain.mine()
    await wait_until(lambda: len(set(node.sent)) == 16 and chain.has_transaction(node.sent[-1].hash))
    assert (await executor.get_status())["open"]["queued"] == 44
    chain.mine(2)
    await wait_until(lambda: len(set(node.sent)) == 60)
    async with chain.mine_in_background():
        await scenario.assert_all_settle(trades)
    assert get_no_op_nonces(node) == [0]


@pytest.mark.parametrize("delivery_time", ["after-16-no-ops", "after-the-reposts"])
async def test_40_unmined_calls_of_a_lost_journal_run_at_most_once(
    scenario, cluster, node, executor, delivery_time
):
    async def drop_from_nonce_17(call, forward):
        return await (forward(call) if call.sent.nonce < 17 else faults.drop_transaction(call, forward))

    async def drop_from_nonce_33(call, forward):
        return await (forward(call) if call.sent.nonce < 33 else faults.drop_transaction(call, forward))

    await start_executor(scenario)
    calls = [cluster.request_factory.create_request("increment") for _ in range(56)]
    with node.on(SEND, drop_from_nonce_17):
        await executor.submit(*(call.body for call in calls))
        await wait_until(lambda: all(map(scenario.list_broadcasts, calls)))
        executor.kill()
    lost = sorted({sent for sent in node.sent if sent.nonce >= 17}, key=lambda sent: sent.nonce)
    assert len({sent.nonce for sent in lost}) == 40
    node.calls.clear()

    with (
        node.on(SEND, drop_from_nonce_33) if delivery_time == "after-16-no-ops" else contextlib.nullcontext()
    ):
        await executor.start(DATABASE_URL=cluster.create_store())
        await executor.submit(*(call.body for call in calls[-10:]))
        await wait_until(lambda: scenario.chain.fetch_nonce(SENDER) >= 33)
        if delivery_time == "after-16-no-ops":
            assert (await executor.execute(calls[-1].body, wait_ms=300)).caller_action is CallerAction.KEEP
            await broadcast_transactions(node, lost)
    await scenario.assert_all_settle(calls[-10:])
    await broadcast_transactions(node, lost)
    await scenario.assert_still_settles()
    assert max(call.count_fills() for call in calls) == 1
    assert any(map(scenario.list_broadcasts, calls)) == (delivery_time == "after-the-reposts")


@pytest.mark.stores
async def test_a_lost_call_that_wins_its_nonce_is_the_outcome_of_its_id(
    scenario, node, chain, executor, store_faults
):
    """The fence is confirmed while the lost calls below it cannot be read yet."""

    async def reject_full_blocks(call, forward):
        if call.params[1]:
            raise RpcErrorReply("rate limit exceeded", -32005)
        return await forward(call)

    async def is_history_unread():
        return not await executor.has_read_history()

    await start_executor(scenario)
    backup, trades = store_faults.back_up(), [scenario.create_trade(), scenario.create_trade()]
    lost = await sign_without_broadcast(scenario, trades)
    store_faults.restore(backup)
    with node.on(SEND, faults.drop_transaction):
        await executor.start()
        await wait_until(lambda: node.all_sent)
        assert (await executor.execute(trades[1].body, wait_ms=50)).caller_action is CallerAction.KEEP
        rate_limit = node.on("eth_getBlockByNumber", reject_full_blocks)
        await broadcast_transactions(node, lost)
    with rate_limit:
        await wait_until(lambda: chain.fetch_nonce(SENDER) >= 17)
        await assert_stays_true(is_history_unread, duration_s=2)
    record = await scenario.assert_settles(trades[1])
    assert (record["tx_hash"], record["recovered"]) == (lost[1].hash, True)
    await scenario.assert_still_settles()
    assert not scenario.list_broadcasts(trades[1])


async def test_a_node_that_lags_behind_a_lost_epoch_does_not_hide_it(
    scenario, cluster, node, chain, executor
):
    before_epoch = chain.head
    await start_executor(scenario)
    after_no_op = chain.head
    [trade] = await scenario.submit(1)
    first = await scenario.assert_settles(trade)
    executor.kill()
    node.calls.clear()
    with node.on(ANY, faults.freeze_head(before_epoch)):
        await executor.start(DATABASE_URL=cluster.create_store())
        await executor.submit(trade.body)
        await wait_until(lambda: node.all_sent)
    with node.on(ANY, faults.freeze_head(after_no_op)):
        await wait_until(lambda: 16 in get_no_op_nonces(node))
    await scenario.assert_still_settles()
    assert (await scenario.assert_settles(trade))["tx_hash"] == first["tx_hash"]


@pytest.mark.parametrize("keys", [KEY, BOTH_KEYS], ids=["waits-for-funds", "funded-by-another-key"])
async def test_a_key_that_is_empty_at_the_restore_is_fenced_before_any_key_signs(
    scenario, cluster, node, chain, executor, keys
):
    await start_executor(scenario)
    trades = [scenario.create_trade() for _ in range(3)]
    lost = await sign_without_broadcast(scenario, trades)
    chain.rpc("anvil_setBalance", SENDER, "0x0")
    await executor.start(DATABASE_URL=cluster.create_store(), PRIVATE_KEY=keys)
    await executor.submit(*(trade.body for trade in trades))
    if keys == KEY:
        await scenario.wait_for_alert("empty_wallet")
        assert not node.sent and not await executor.has_read_history()
        chain.rpc("anvil_setBalance", SENDER, hex(10**20))
    await scenario.assert_all_settle(trades)
    chain.rpc("anvil_setBalance", SENDER, hex(10**20))
    await broadcast_transactions(node, lost)
    await scenario.assert_still_settles()
    assert [trade.count_fills() for trade in trades] == [1, 1, 1]
    transfers = {sent.nonce for sent in node.all_sent if (sent.sender, sent.to) == (SPARE_SENDER, SENDER)}
    assert len(transfers) == (keys == BOTH_KEYS)


async def test_a_key_that_no_instance_has_stops_signing_only_if_its_epoch_was_not_closed(scenario, executor):
    await start_executor(scenario)
    assert await executor.terminate() == 0
    await executor.start(PRIVATE_KEY=SPARE_KEY)
    await scenario.assert_still_settles()

    await executor.start(PRIVATE_KEY=KEY)
    [trade] = await scenario.submit(1)
    await scenario.wait_for_alert("key_missing")
    assert not scenario.list_broadcasts(trade)
    assert (
        await executor.post("/v1/recover", {"no_data_loss": True}, headers=OPERATOR_HEADERS)
    ).status == 200
    await scenario.assert_settles(trade)
    await scenario.wait_for_alert("key_missing", active=False)


async def test_a_used_key_opens_at_its_real_nonce_after_a_wrong_nonce_response(
    scenario, node, chain, executor
):
    chain.rpc("anvil_setNonce", SENDER, hex(40))
    chain.mine()
    with node.on("eth_getTransactionCount", faults.return_result("0x0")):
        await executor.start()
        await wait_until(lambda: node.all_sent)
    await scenario.wait_for_alert("unread_history")
    await executor.post("/v1/recover", {"from_block": None}, headers=OPERATOR_HEADERS)
    await scenario.assert_still_settles()
    assert get_no_op_nonces(node) == [0, 40]
    assert (await executor.get_status())["keys"][0]["open_transactions"] == 0


async def test_tags_and_gas_adapt_to_a_chain_that_rejects_access_lists_and_needs_more_gas(
    scenario, node, executor
):
    """As on zkSync. The first estimate is too low, as after a change of the gas schedule."""
    extra_gas = 130_000

    async def validate_like_zksync(call, forward):
        if call.sent.access_list:
            raise RpcErrorReply("failed to serialize transaction: access lists are not supported", 3)
        if call.sent.gas < 21_000 + extra_gas:
            raise RpcErrorReply("intrinsic gas too low")
        return await forward(call)

    node.on(SEND, validate_like_zksync)
    await executor.start()
    await wait_until(lambda: sum(not sent.access_list for sent in node.all_sent) > 3)
    node.on("eth_estimateGas", faults.rewrite_result(lambda gas: hex(int(gas, 16) + extra_gas)))
    [trade] = await scenario.submit(1)
    record = await scenario.assert_settles(trade)
    attempts = {sent for sent in node.all_sent if sent.nonce == 0}
    assert len(attempts) == 3 and len({sent.max_fee for sent in attempts}) == 1

    executor.kill()
    await executor.start(DATABASE_URL="sqlite:///replacement.db")
    assert (await executor.execute(trade.body))["tx_hash"] == record["tx_hash"]
    await scenario.assert_still_settles()


@pytest.mark.slow
async def test_a_crash_loop_backs_off_even_if_each_start_loses_its_journal(scenario, cluster, node, executor):
    for _ in range(7):
        await executor.start(DATABASE_URL=cluster.create_store())
        await wait_until(executor.has_read_history)
    assert "the executor keeps restarting" in executor.log
    await scenario.assert_still_settles()


@pytest.mark.stores("postgres")
@pytest.mark.slow
async def test_a_takeover_costs_one_no_op(scenario, cluster, node, executor, store_url):
    await start_executor(scenario)
    standby = await cluster.add_executor(
        RPC_URL=node.url, DATABASE_URL=store_url, PRIVATE_KEY=KEY, CONFIRMATIONS=1
    )
    executor.kill()
    scenario.executor = standby
    await scenario.assert_still_settles()
    assert get_no_op_nonces(node) == [0, 1]


@pytest.mark.stores("postgres")
@pytest.mark.slow
async def test_a_switchover_to_a_current_replica_holds_nothing(scenario, node, executor, postgres):
    await start_executor(scenario)
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    [trade] = await scenario.submit(1)
    with postgres.run_replica() as replica:
        executor.suspend_process()
        await asyncio.to_thread(replica.stop_replication)
        await asyncio.to_thread(replica.fail_over)
        executor.resume_process()

    async def try_resume():
        return (await executor.post("/v1/resume", headers=OPERATOR_HEADERS)).status == 200

    await wait_until(try_resume)
    record = await scenario.assert_settles(trade)
    assert "held" not in {event["state"] for event in record["history"]}
    assert get_no_op_nonces(node) == [0, 1], "the key is checked with one no-op, and is not fenced"
