"""`/execute`, as the deployed callers use it."""

import asyncio
import json

import pytest

from surefill_infra.evm.values import ONE, ZERO_HASH
from tests.executor.queries import count_pooled, list_settlements
from tests.support.callers import OVERFILL_MARKERS, CallerAction
from tests.support.chain import Chain
from tests.support.node_faults import BLOCKS, return_result, rewrite_result
from tests.support.proxy import RequestGate
from tests.support.service import OPERATOR_HEADERS
from tests.support.stores import SqliteStore
from tests.support.trades import Trade
from tests.support.waiting import wait_until


@pytest.mark.send_modes
@pytest.mark.stores
async def test_a_success_is_one_fill_and_names_its_receipt(net, executor):
    trade = Trade.create_signed(net)
    reply = await executor.execute(trade.anonymous)
    assert (reply.caller_action, reply["receipt_status"], trade.count_fills()) == (
        CallerAction.FINALIZE,
        "success",
        1,
    )
    receipt = net.rpc("eth_getTransactionReceipt", reply["tx_hash"])
    assert reply["block_number"] == str(int(receipt["blockNumber"], 16))
    assert reply["fills"] == [
        {"filled_account": "3", "amount_filled": str(ONE), "price": str(100 * ONE)},
    ]
    assert "error" not in reply.body


@pytest.mark.send_modes
async def test_a_mined_revert_releases_with_its_reason(net, executor):
    chain, trade = Chain(net), Trade.create_signed(net)
    chain.pause_automine()
    request_task = asyncio.create_task(executor.execute(trade.anonymous))
    await wait_until(lambda: count_pooled(net))
    net.set_balance(trade.taker.subaccount_id, "quote", 0)
    chain.mine()
    reply = await request_task
    assert (reply.caller_action, reply["receipt_status"], trade.count_fills()) == (
        CallerAction.RELEASE,
        "reverted",
        0,
    )
    assert (reply["error"], reply["revert"]["name"]) == (
        "Error: TM_InsufficientBalance()",
        "TM_InsufficientBalance",
    )
    assert chain.fetch_receipt(reply["tx_hash"])


@pytest.mark.send_modes
async def test_a_timeout_keeps_the_pair_and_results_in_one_fill_once_mined(net, executor):
    chain, trade = Chain(net), Trade.create_signed(net)
    chain.pause_automine()
    first = asyncio.create_task(executor.execute(trade.anonymous))
    await wait_until(lambda: count_pooled(net))
    reply = await executor.execute(trade.anonymous, wait_ms=100)
    assert (reply.caller_action, reply["receipt_status"], reply["state"]) == (
        CallerAction.KEEP,
        "timeout",
        "pending",
    )
    assert chain.has_transaction(reply["tx_hash"]) and trade.count_fills() == 0
    chain.mine()
    assert ((await first)["tx_hash"], trade.count_fills()) == (reply["tx_hash"], 1)


@pytest.mark.send_modes
async def test_an_overfill_is_never_a_fill(net, executor):
    body = Trade.create_signed(net).anonymous
    body["order_data"]["fill_details"][0]["amount_filled"] = str(11 * ONE)
    reply = await executor.execute(body)
    assert (reply.status, reply.caller_action, reply["state"]) == (200, CallerAction.RELEASE, "rejected")
    assert reply["revert"] == {"name": "TM_FillLimitCrossed", "args": [], "data": "0xfea8fa6f"}


@pytest.mark.parametrize("marker", OVERFILL_MARKERS)
async def test_an_overfill_marker_in_the_input_is_never_echoed_in_an_error(net, executor, marker):
    trade = Trade.create_signed(net)
    await executor.cancel(marker)
    replies = [
        await executor.execute(trade.body | {"depends_on": [f"{marker}-unknown"]}),
        await executor.execute(trade.body | {"depends_on": [marker]}),
        await executor.post("/v1/settlements", {"settlements": [trade.body | {marker: 1}]}),
    ]
    assert [(reply.status, reply.caller_action) for reply in replies] == [
        (s, CallerAction.RELEASE) for s in (400, 200, 400)
    ]


async def test_a_hash_prefixed_with_the_overfill_selector_is_not_reported_as_a_fill(net, node, executor):
    chain, trade, selector_like_hash = Chain(net), Trade.create_signed(net), "0xfea8fa6f" + "00" * 28
    foreign_tx = chain.sign(net.executor_keys[0], 1)

    def replace_hash(block):
        return json.loads(json.dumps(block).replace(foreign_tx.hash, selector_like_hash))

    node.on(BLOCKS, rewrite_result(replace_hash))
    node.on("eth_sendRawTransaction", return_result(selector_like_hash))
    request_task = asyncio.create_task(executor.execute(trade.anonymous))
    await wait_until(lambda: node.sent)
    chain.send(foreign_tx)
    reply = await request_task
    assert (reply.caller_action, reply["replaced_by"], trade.count_fills()) == (
        CallerAction.RELEASE,
        selector_like_hash,
        0,
    )


@pytest.mark.slow
async def test_a_caller_that_disconnects_and_reposts_gets_the_same_settlement(net, executor):
    chain, trade = Chain(net), Trade.create_signed(net)
    chain.pause_automine()
    with pytest.raises(TimeoutError):
        await executor.execute(trade.anonymous, timeout_s=5)
    chain.mine()
    [unclaimed] = await wait_until(lambda: list_settlements(executor, state="unclaimed"))
    assert (unclaimed["state"], unclaimed["unclaimed"]) == ("success", True)
    reply = await executor.execute(trade.anonymous)
    assert (reply.caller_action, reply["id"], trade.count_fills()) == (
        CallerAction.FINALIZE,
        unclaimed["id"],
        1,
    )

    async def has_no_unclaimed():
        return not await list_settlements(executor, state="unclaimed")

    await wait_until(has_no_unclaimed)


@pytest.mark.slow
async def test_an_unclaimed_success_alerts_until_it_is_acknowledged(net, executor):
    chain, trade = Chain(net), Trade.create_signed(net)
    chain.pause_automine()
    request_task = asyncio.create_task(executor.execute(trade.body))
    await wait_until(lambda: count_pooled(net))
    request_task.cancel()
    await asyncio.sleep(0.5)
    chain.mine()

    async def assert_alert_status(expected):
        assert ("unclaimed_success" in await executor.get_alerts()) is expected
        return True

    await wait_until(lambda: assert_alert_status(True))
    assert not (await executor.post(f"/v1/settlements/{trade.id}/acknowledge"))["unclaimed"]
    await wait_until(lambda: assert_alert_status(False))


@pytest.mark.stores
async def test_an_unsigned_settlement_is_withdrawn_on_timeout_or_last_disconnect(net, executor):
    timed_out, abandoned, kept, submitted = (Trade.create_signed(net) for _ in range(4))
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    reply = await executor.execute(timed_out.anonymous, wait_ms=50)
    assert (reply.caller_action, reply["reason"]) == (CallerAction.RELEASE, "wait_ran_out")

    waiting_task = asyncio.create_task(executor.execute(kept.body))
    await executor.wait_for_state(kept.id, "queued")
    for trade in (kept, abandoned):
        with pytest.raises(TimeoutError):
            await executor.execute(trade.body, timeout_s=1)
    await executor.wait_for_state(abandoned.id, "rejected", reason="caller_gone")

    await executor.submit(submitted.body)
    reply = await executor.execute(submitted.body, wait_ms=50)
    assert (reply.caller_action, reply["tx_hash"]) == (CallerAction.KEEP, ZERO_HASH)

    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    assert (await waiting_task).caller_action is CallerAction.FINALIZE
    await executor.wait_for_state(submitted.id, "success")
    assert [trade.count_fills() for trade in (timed_out, abandoned, kept, submitted)] == [0, 0, 1, 1]


@pytest.mark.send_modes
@pytest.mark.stores
@pytest.mark.slow
async def test_one_match_posted_50_times_settles_once_and_500_different_ones_all_settle(net, executor):
    same, different = Trade.create_signed(net), [Trade.create_signed(net) for _ in range(500)]
    replies = await asyncio.gather(*(executor.execute(t.anonymous) for t in [same] * 50 + different))
    assert {reply.caller_action for reply in replies} == {CallerAction.FINALIZE}
    assert len({(reply["id"], reply["tx_hash"]) for reply in replies[:50]}) == 1
    assert {trade.count_fills() for trade in (same, *different)} == {1}


async def test_sends_do_not_wait_for_the_previous_receipt(net, executor):
    Chain(net).pause_automine()
    for count in (1, 2, 3):
        await executor.submit(Trade.create_signed(net).body)
        await wait_until(lambda count=count: count_pooled(net) == count)


@pytest.mark.send_modes
async def test_a_dry_run_simulates_without_sending_or_consuming_the_id(net, cluster, node, store_url):
    executor = await cluster.add_executor(RPC_URL=node.url, DATABASE_URL=store_url, DRY_RUN="true")
    valid, expired = Trade.create_signed(net), Trade.create_signed(net, expiry=1)
    replies = [await executor.execute(trade.body) for trade in (valid, expired)]
    assert [(r["accepted"], r["reason"]) for r in replies] == [(False, "dry_run"), (False, "simulation")]
    assert replies[1]["error"] == "Error: OV_ActionExpired()"
    assert not node.sent
    await executor.start(DRY_RUN=None)
    assert (await executor.execute(valid.body)).caller_action is CallerAction.FINALIZE


async def test_a_disconnect_during_a_store_outage_prevents_signing(net, node, executor, store_url):
    trade, gate = Trade.create_signed(net), RequestGate()
    node.on("eth_simulateV1", gate, times=1)
    request_task = asyncio.create_task(executor.execute(trade.body))
    await wait_until(lambda: gate.held)
    with SqliteStore(store_url).block_writes():
        request_task.cancel()
        await asyncio.sleep(2)
    gate.deliver()
    await executor.wait_for_state(trade.id, "rejected", reason="caller_gone")
    assert not node.sent
