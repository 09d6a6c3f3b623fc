"""A store rollback reopens no order and destroys none. No corrupt block or clock step loses an order."""

import asyncio
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from surefill_infra.evm.values import ZERO_HASH
from surefill_matcher.interface.client import Refused
from tests.matcher.running import SYMBOL, RunningMatcher
from tests.matcher.test_store import wait_until_ready
from tests.matcher.test_unknown_outcomes import list_posted_ids
from tests.support.clock import SteppedClock
from tests.support.proxy import drop_connection
from tests.support.service import OPERATOR_HEADERS
from tests.support.stores import PostgresStore, SqliteStore
from tests.support.waiting import wait_until

NO_DATA_LOSS = {"no_data_loss": True}


async def post_recover(exchange, **options):
    return await exchange.matcher.post("/v1/recover", NO_DATA_LOSS | options, headers=OPERATOR_HEADERS)


async def wait_for_recorded_start(exchange):
    """Wait for a fill, which shows that the matcher has compared its store with the journal."""
    orders = await exchange.place_order(4, "sell", 50, 1), await exchange.place_order(5, "buy", 50, 1)
    await exchange.wait_for_order(orders[0], filled=1)


def age_store(path):
    with closing(sqlite3.connect(path)) as store, store:
        store.execute(
            "UPDATE matcher_watermark SET heartbeat_at = heartbeat_at - 600, clock_at = clock_at - 600"
        )


async def assert_replays_are_rejected(exchange, client, traded, never_traded):
    reply = await exchange.matcher.post("/v1/orders", traded)
    assert (reply.status, reply["field"]) == (409, "action_json.nonce") and "new nonce" in reply["error"]
    with pytest.raises(Refused, match="new nonce"):
        await client.submit(never_traded)
    for per_second in (10**3, 10**6):
        in_lost_interval = exchange.build_order_body(
            2, "sell", 101, 1, nonce=int((time.time() - 30) * per_second)
        )
        assert "new nonce" in (await exchange.matcher.post("/v1/orders", in_lost_interval))["error"]
    assert await exchange.get_book() == [[], []]
    earlier_order = await exchange.place_order(2, "sell", 101, 1, nonce=time.time_ns() - 3600 * 10**9)
    await exchange.cancel(earlier_order, exchange.get_trader(2).signer)


@pytest.mark.stores
async def test_a_restored_or_lost_store_reopens_no_cancelled_order(exchange, cluster, store, net, request):
    url = exchange.matcher.settings["DATABASE_URL"]
    store_faults = (
        SqliteStore(url) if store == "sqlite" else PostgresStore(url, request.getfixturevalue("postgres"))
    )
    exchange.chain.pause_automine()
    maker = await exchange.post(backed_up_body := exchange.build_order_body(0, "sell", 100, 10))
    taker = await exchange.place_order(1, "buy", 100, 1)
    await exchange.wait_for_pooled_reservation()
    copy = store_faults.back_up()

    async with exchange.create_client(2) as client, exchange.chain.mine_in_background():
        await exchange.cancel(maker, net.traders[0].signer)
        await exchange.post(traded := exchange.build_order_body(2, "sell", 100, 10))
        await client.submit(never_traded := await client.sign(SYMBOL, "sell", price=101, size=1))
        await exchange.place_order(1, "buy", 100, 1)
        lost = await exchange.assert_matches_chain(trades=2)
        await client.cancel_all()
        exchange.matcher.kill()
        store_faults.restore(copy)
        await exchange.matcher.start()
        await wait_until_ready(exchange.matcher)

        [kept] = await exchange.assert_matches_chain(maker, taker, trades=1)
        assert kept["trade_id"] > lost[-1]["trade_id"]
        await exchange.wait_for_order(maker, status="open", suspended=True, remaining=9)
        # Anyone could have copied it from the chain, so a post does not resume it.
        assert "new nonce" in (await exchange.matcher.post("/v1/orders", backed_up_body))["error"]
        await assert_replays_are_rejected(exchange, client, traded, never_traded)
        await exchange.wait_for_alert("store_went_back")

        await exchange.matcher.start(DATABASE_URL=cluster.create_store())
        await assert_replays_are_rejected(exchange, client, traded, never_traded)
        await client.place(SYMBOL, "sell", price=100, size=1)
        await exchange.assert_matches_chain(await exchange.place_order(1, "buy", 100, 1), trades=1)


async def test_a_clean_stop_holds_nothing_and_a_long_crash_outage_holds_orders_until_recover(exchange, net):
    path = exchange.matcher.settings["DATABASE_URL"].removeprefix("sqlite:///")
    bodies = [exchange.build_order_body(0, "sell", price, 1) for price in (100, 101, 102)]
    reposted, cancelled, resumed = [await exchange.post(body) for body in bodies]
    await exchange.place_order(0, "sell", 103, 1, nonce=time.time_ns() - 30 * 10**9)
    await exchange.matcher.terminate()
    age_store(path)
    await exchange.matcher.start()
    assert len((await exchange.get_book())[1]) == 4 and await exchange.get_alerts() == set()

    exchange.matcher.kill()
    age_store(path)
    await exchange.matcher.start()
    await exchange.matcher.start()
    taker = await exchange.place_order(1, "buy", 102, 3)
    assert await exchange.get_book() == [[("102", "3")], []]
    await exchange.wait_for_alert("store_went_back")
    health = await exchange.matcher.get("/healthz")
    assert health["rollback"]["held_count"] == 4 and "--no-data-loss" in health["alerts"][-1]["cause"]
    assert (await exchange.post(bodies[0]))["suspended"] is False
    assert (await exchange.cancel(cancelled, net.traders[0].signer))["cancelled"] == 1
    signed_in_outage = exchange.build_order_body(2, "sell", 105, 1, nonce=time.time_ns() - 300 * 10**9)
    assert (await exchange.matcher.post("/v1/orders", signed_in_outage)).status == 409
    assert (await exchange.matcher.post("/v1/recover", NO_DATA_LOSS)).status == 401
    assert (await post_recover(exchange))["resumed_orders"] == 2
    await exchange.assert_matches_chain(reposted, cancelled, resumed, taker, trades=2)
    await exchange.post(signed_in_outage)

    async def has_no_alert():
        return not await exchange.get_alerts()

    await wait_until(has_no_alert)


@pytest.mark.parametrize("services", [["matcher"], ["executor", "matcher"]], ids=" and ".join)
async def test_a_cleanly_closed_copy_is_detected_through_the_journal(exchange, net, tmp_path, services):
    async def restart_service(name, copy):
        await (service := getattr(exchange, name)).terminate()
        await service.start(
            DATABASE_URL=copy(service.settings["DATABASE_URL"].removeprefix("sqlite:///"), name)
        )

    def save_copy(path, name):
        shutil.copy(path, tmp_path / f"{name}.copy")
        return f"sqlite:///{path}"

    maker = await exchange.place_order(0, "sell", 100, 10)
    await wait_for_recorded_start(exchange)
    for name in services:
        await restart_service(name, save_copy)
    await exchange.cancel(maker, net.traders[0].signer)
    await wait_for_recorded_start(exchange)
    await exchange.matcher.terminate()
    for name in services:
        await restart_service(name, lambda _, name: f"sqlite:///{tmp_path}/{name}.copy")
    await exchange.wait_for_order(maker, suspended=True)
    await wait_until_ready(exchange.matcher)
    await exchange.place_order(1, "buy", 100, 1)
    assert await exchange.get_book() == [[("100", "1")], []]
    if services == ["matcher"]:
        exchange.matcher.kill()
        age_store(tmp_path / "matcher.copy")
        await exchange.matcher.start()
        rejection = await post_recover(exchange)
        assert rejection.status == 409 and "lacks a start" in rejection["error"]


async def test_no_match_is_posted_before_the_store_has_been_compared_with_the_journal(
    exchange, net, tmp_path
):
    maker = await exchange.place_order(0, "sell", 100, 10)
    await exchange.matcher.terminate()
    shutil.copy(exchange.matcher.settings["DATABASE_URL"].removeprefix("sqlite:///"), tmp_path / "copy")
    await exchange.matcher.start()
    await exchange.cancel(maker, net.traders[0].signer)
    await wait_for_recorded_start(exchange)
    with exchange.executor_proxy.on("POST /v1/matcher-starts", drop_connection()) as rejected:
        await exchange.matcher.start(DATABASE_URL=f"sqlite:///{tmp_path}/copy")
        exchange.executor_proxy.requests.clear()
        await exchange.place_order(1, "buy", 100, 1)
        hits = rejected.hits
        await wait_until(lambda: rejected.hits > hits + 3)
        assert not list_posted_ids(exchange.executor_proxy)
    await exchange.wait_for_order(maker, suspended=True, filled=0)


@pytest.mark.slow
@pytest.mark.stores("postgres")
@pytest.mark.parametrize("active_dies", [False, True])
async def test_a_standby_suspends_orders_only_if_the_active_matcher_never_sees_the_new_server(
    matcher_only, cluster, postgres, active_dies
):
    maker = await matcher_only.place_order(0, "sell", 100, 10)
    standby = await cluster.add_matcher(
        matcher_only.executor_proxy.url, DATABASE_URL=matcher_only.matcher.settings["DATABASE_URL"]
    )
    matcher_only.matcher.kill() if active_dies else None
    postgres.restart()
    if active_dies:
        matcher_only.matcher = standby
    await wait_until_ready(matcher_only.matcher)
    await matcher_only.place_order(1, "sell", 101, 1)
    await matcher_only.wait_for_order(maker, status="open", suspended=active_dies)


@pytest.mark.slow
@pytest.mark.stores("postgres")
async def test_a_failover_to_a_lagging_replica_reopens_no_cancelled_order(matcher_only, postgres, net):
    maker = await matcher_only.place_order(0, "sell", 100, 10)
    with postgres.run_replica() as replica:
        replica.stop_replication()
        await matcher_only.cancel(maker, net.traders[0].signer)
        replica.fail_over()
        await matcher_only.wait_for_alert("store_went_back")
        await wait_until_ready(matcher_only.matcher)
        await matcher_only.wait_for_order(maker, status="open", suspended=True)
        await matcher_only.place_order(1, "buy", 100, 1)
        assert await matcher_only.get_book() == [[("100", "1")], []]


@pytest.mark.slow
async def test_a_rollback_detected_while_the_clock_was_ahead_rejects_no_new_order(cluster, tmp_path):
    clock = SteppedClock(tmp_path)
    exchange = await RunningMatcher.open(cluster, with_executor=False, **clock.settings)
    exchange.matcher.kill()
    clock.step(3600)
    await exchange.matcher.start()
    await exchange.matcher.terminate()
    clock.step(0)
    await exchange.matcher.start()
    await wait_until_ready(exchange.matcher)
    assert (await exchange.place_order(0, "sell", 101, 1, nonce=time.time_ns()))["status"] == "open"


@pytest.mark.slow
async def test_corrupt_blocks_and_clock_steps_lose_no_order(cluster, tmp_path):
    clock = SteppedClock(tmp_path)
    exchange = await RunningMatcher.open(cluster, with_executor=False, **clock.settings)
    order = await exchange.place_order(0, "sell", 100, 1, expiry=int(time.time()) + 1800)
    corruptions = {"latest": {"timestamp": hex(time.time_ns() // 10**6)}, "finalized": {"hash": ZERO_HASH}}

    async def corrupt_once(call, forward):
        block = await forward(call)
        return block and block | corruptions.pop(call.params[0], {})

    exchange.node.on("eth_getBlockByNumber", corrupt_once)
    await wait_until(lambda: "latest" not in corruptions)
    for step_s in (3600, -3600):
        clock.step(step_s)
        await asyncio.sleep(1.1)
        assert (await exchange.place_order(1, "sell", 101, 1, expiry=int(time.time()) + 1800))[
            "status"
        ] == "open"
    clock.step(0)
    await exchange.matcher.start()
    assert await exchange.get_order(order) == order

    # A new store takes its anchor from the finalized block.
    corruptions["finalized"] = {"hash": ZERO_HASH}
    await exchange.matcher.start(DATABASE_URL=cluster.create_store())
    assert not corruptions
    await exchange.matcher.start()
