"""A journal that is or may be rolled back holds its unsigned settlements, and destroys nothing."""

import asyncio
import shutil
import subprocess

import pytest

from surefill_contracts.derive import eip712
from surefill_contracts.derive.match import Action
from surefill_executor.interface.client import ExecutorClient
from surefill_infra.evm.values import to_hex
from tests.faults.scenario import apply_to_fills
from tests.support import node_faults as faults
from tests.support.clock import SteppedClock
from tests.support.node_proxy import SEND, RpcErrorReply
from tests.support.postgres import Postgres, find_binaries
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import assert_stays_true, wait_until

NO_DATA_LOSS = {"no_data_loss": True}


async def wait_for_hold_alert(executor):
    async def get_cause():
        alerts = (await executor.get_status())["alerts"]
        return next(
            (a["cause"] for a in alerts if (a["name"], a["subject"]) == ("store_went_back", "journal")), None
        )

    return await wait_until(get_cause)


@pytest.mark.no_autostart
async def test_downtime_holds_work_only_after_a_crash_and_until_an_operator_releases_it(
    scenario, executor, tmp_path
):
    clock = SteppedClock(tmp_path)
    await executor.start(**clock.settings, PENDING_DEADLINE_S=300)
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    parent, child = scenario.create_trade(), scenario.create_trade()
    await executor.submit(parent.body, child.body | {"depends_on": [parent.id]})
    assert await executor.terminate() == 0
    clock.step(130)
    await executor.start()
    await wait_until(executor.has_read_history)
    status = await executor.get_status()
    assert (status["open"]["queued"], status["rollback"], status["alerts"]) == (1, None, [])

    executor.kill()
    clock.step(260)
    await executor.start()
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    cause = await wait_for_hold_alert(executor)
    assert "not closed cleanly" in cause and "2 unsigned" in cause and "recover --no-data-loss" in cause
    await scenario.assert_still_settles()
    assert not scenario.list_broadcasts(parent)
    for invalid in ({}, NO_DATA_LOSS | {"from_block": 1}, {"from_block": 1, "force": True}):
        assert (await executor.post("/v1/recover", invalid, headers=OPERATOR_HEADERS)).status == 400
    assert (await executor.post("/v1/recover", NO_DATA_LOSS, headers=OPERATOR_HEADERS))["rollback"] is None
    first, second = await scenario.assert_all_settle([parent, child])
    assert int(first["block_number"]) < int(second["block_number"])
    await scenario.wait_for_alert("store_went_back", active=False)


@pytest.mark.stores
@pytest.mark.settings(PENDING_DEADLINE_S=1)
async def test_a_held_settlement_waits_until_it_is_posted_cancelled_or_expired(
    scenario, chain, executor, store_faults
):
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    expiry = int(chain.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16) + 100
    expiring, (cancelled, reposted, forced) = scenario.create_trade(expiry=expiry), await scenario.submit(3)
    await executor.submit(expiring.body)
    backup = store_faults.back_up()
    await executor.cancel(cancelled.id)
    await executor.start()
    await wait_until(executor.has_read_history)
    executor.kill()
    store_faults.restore(backup)
    await executor.start()
    await wait_until(executor.has_read_history)
    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)

    ids = [settlement.id for settlement in (cancelled, reposted, forced, expiring)]
    async with ExecutorClient(executor.url) as client:

        async def are_all_held():
            lookup = await client.look_up([*ids, "never posted", ids[0]])
            assert lookup.unknown_ids == ["never posted"]
            return [(s.id, s.state, s.reason) for s in lookup.settlements] == [
                (id, "held", "stale_store") for id in ids
            ]

        await assert_stays_true(are_all_held, duration_s=2.5)
    assert "was rolled back" in await wait_for_hold_alert(executor)
    assert (await executor.post("/v1/lookup", {"ids": ["a"] * 1001})).status == 400
    assert (await executor.post("/v1/recover", NO_DATA_LOSS, headers=OPERATOR_HEADERS)).status == 409

    await executor.start(PENDING_DEADLINE_S=None)
    await executor.submit(reposted.body)
    await scenario.assert_settles(reposted)
    assert (await executor.cancel(cancelled.id))["state"] == "rejected"
    chain.rpc("evm_increaseTime", 101)
    chain.mine()
    await scenario.assert_fails(expiring, "rejected", reason="deadline")
    assert (await executor.get_status())["rollback"]["held_count"] == 1
    await executor.post("/v1/recover", NO_DATA_LOSS | {"force": True}, headers=OPERATOR_HEADERS)
    await scenario.assert_settles(forced)
    assert not scenario.list_broadcasts(cancelled)


@pytest.mark.no_autostart
async def test_a_recent_copy_of_a_stopped_server_repeats_nothing_and_resumes_no_cancelled_work(
    scenario, cluster, node, executor, postgres
):
    """The copy closed cleanly, so only the chain shows that a later epoch ran."""

    def copy_data(server, source, target):
        server.stop()
        shutil.rmtree(server.directory / target, ignore_errors=True)
        subprocess.run(["cp", "-a", source, target], cwd=server.directory, check=True)
        server.start()

    with Postgres.run_server(find_binaries()) as server:
        await executor.start(DATABASE_URL=server.create_database())
        await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
        cancelled, *payouts = (cluster.request_factory.create_request("payout") for _ in range(3))
        await executor.submit(cancelled.body)
        assert await executor.terminate() == 0
        await asyncio.to_thread(copy_data, server, "data", "copy")

        await executor.start()
        await wait_until(executor.has_read_history)
        assert (await executor.cancel(cancelled.id))["state"] == "rejected"
        await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
        with node.on(SEND, apply_to_fills(faults.drop_transaction)):
            await executor.submit(*(payout.body for payout in payouts))
            await wait_until(lambda: all(map(scenario.list_broadcasts, payouts)))
            executor.kill()
        lost = [scenario.list_broadcasts(payout)[0] for payout in payouts]
        node.calls.clear()
        await asyncio.to_thread(copy_data, server, "copy", "data")

        await executor.start()
        await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
        await executor.submit(*(payout.body for payout in reversed(payouts)))
        await scenario.assert_all_settle(payouts)
        for sent in lost:
            with pytest.raises(RpcErrorReply):
                await node.call_upstream(SEND, sent.raw)
        await scenario.assert_fails(cancelled, "held", reason="stale_store")
        assert (await executor.get_status())["rollback"]["is_proven"]
        assert [payout.count_fills() for payout in payouts] == [1, 1]
        executor.kill()


async def test_a_recovered_record_is_flagged_keeps_its_outcome_and_is_found_by_its_orders(
    scenario, cluster, net, chain, executor
):
    trade, unpaid, child = (
        scenario.create_trade(),
        cluster.request_factory.create_request("payout"),
        cluster.request_factory.create_request("increment"),
    )
    original = await executor.execute(trade.body)
    assert not original["recovered"]
    chain.pause_automine()
    with scenario.node.on(SEND, faults.drop_transaction):
        await executor.submit(unpaid.body)
        [sent, *_] = await wait_until(lambda: scenario.list_broadcasts(unpaid))
        chain.rpc("evm_setAutomine", True)
        cluster.request_factory.own.transact("token", "setReturnsFalse", True)
        chain.send(sent)
    await scenario.assert_fails(unpaid, "reverted", reason="no_proof")

    await executor.start(DATABASE_URL=cluster.create_store())
    await executor.wait_for_state(unpaid.id, "reverted", reason="no_proof", recovered=True, function="pay")
    await executor.submit(child.body | {"depends_on": [unpaid.id]})
    await scenario.assert_fails(child, "rejected", reason="parent_failed")

    await executor.wait_for_state(trade.id, "success", recovered=True, kind="trade")
    separator = eip712.domain_separator(net.chain_id, net.matching)
    digests = [to_hex(eip712.action_digest(separator, Action(**action))) for action in trade.body["actions"]]
    for order_id in (trade.body["taker_order_id"], trade.body["maker_order_id"], *digests):
        [found] = (await executor.get("/v1/settlements", order_id=order_id))["settlements"]
        assert (found["tx_hash"], found["recovered"]) == (original["tx_hash"], True)
    reposted = await executor.execute(trade.body)
    assert (reposted["recovered"], reposted["market"]) == (True, trade.body["market"])
