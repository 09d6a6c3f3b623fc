"""The store survives the process, and has one active matcher at a time."""

import asyncio
import time
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from pydantic import SecretStr
from sqlalchemy import text

from surefill.devnet import devnet
from surefill_infra.db import Database
from surefill_infra.errors import SetupError
from surefill_infra.evm.rpc import Nodes
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.interface import wire
from surefill_matcher.read_model import reports
from surefill_matcher.settings import MatcherSettings
from surefill_matcher.store import SCHEMA, binding, loading
from surefill_matcher.store.command_loop import CommandLoop
from surefill_matcher.store.tables import leases
from tests.matcher.offline import OfflineMatcher
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml
from tests.matcher.test_intake import OTHER
from tests.support.chain import FINALITY_BLOCKS
from tests.support.proxy import RequestGate
from tests.support.service import EarlyExitError
from tests.support.stores import PostgresStore, SqliteStore
from tests.support.waiting import wait_until


async def wait_until_ready(matcher):
    async def is_ready():
        return (await matcher.request("GET", "/readyz")).status == 200

    await wait_until(is_ready)


@pytest.mark.stores
async def test_the_migrated_schema_equals_the_tables(store_url):
    def diff_schema(connection):
        options = {"version_table": SCHEMA.version_table}
        return compare_metadata(MigrationContext.configure(connection, opts=options), SCHEMA.metadata)

    database = await Database.open(store_url, SCHEMA)
    try:
        assert await database.read(diff_schema) == []
    finally:
        await database.close()


async def test_a_stopped_command_loop_waits_for_its_last_commit(store_url):
    database, engine = await Database.open(store_url, SCHEMA), OfflineMatcher()
    fences = await database.write(lambda connection: leases.acquire_leases(connection, ["active"], "me", 0))
    commands = CommandLoop(database, fences["active"], engine.ledger, lambda: engine.ledger.clock)
    with SqliteStore(store_url).block_writes():
        placed = commands.run(lambda _: engine.place_order(1, True, 100, 1))
        await wait_until(lambda: engine.ledger.orders)
        commands.stop(OSError())
    await commands.wait_for_commit()
    stored = await database.read(partial(loading.read_orders, ids=engine.ledger.orders))
    assert [order.id for order in stored] == [await placed]
    await database.close()


async def test_an_older_copy_of_the_same_chain_is_rejected(net, store_url):
    venue = {"matching_address": net.matching, "trade_module_address": [net.trade_module]}
    settings = MatcherSettings.model_construct(chain_id=net.chain_id, **venue)
    chain = await ChainReader.connect(settings, Nodes.from_urls([SecretStr(net.rpc_url)]))
    database = await Database.open(store_url, SCHEMA)
    await binding.bind_store(database, chain)
    older = net.rpc("evm_snapshot")
    net.rpc("anvil_mine", hex(2 * FINALITY_BLOCKS))
    await binding.advance_anchor(database, chain)
    await binding.bind_store(database, chain)
    net.rpc("evm_revert", older)
    with pytest.raises(SetupError, match="finalized"):
        await binding.bind_store(database, chain)
    await asyncio.gather(database.close(), chain.nodes.close())


async def test_sigkill_under_load_loses_no_acknowledged_order_and_no_priority(matcher_only):
    acknowledged = []

    async def place_orders(trader_index):
        while True:
            acknowledged.append(await matcher_only.place_order(trader_index, "sell", 101, 1))

    queue = [await matcher_only.place_order(trader_index, "sell", 100, 1) for trader_index in (3, 0, 2)]
    load = asyncio.gather(*map(place_orders, range(2, 8)), return_exceptions=True)
    await wait_until(lambda: len(acknowledged) > 100)
    await matcher_only.matcher.start()
    await load
    assert await asyncio.gather(*map(matcher_only.get_order, acknowledged)) == acknowledged
    await matcher_only.place_order(1, "buy", 100, 3)
    matcher_only.matcher.kill()

    database = await Database.open(matcher_only.matcher.settings["DATABASE_URL"], SCHEMA, read_only=True)
    page = await database.read(partial(reports.read_reservations, query=wire.PageQuery(), now=time.time()))
    await database.close()
    assert [r.maker_order_ids for r in page.reservations] == [[order["order_id"] for order in queue]]


@pytest.mark.stores
async def test_a_failed_commit_returns_503_and_changes_nothing(exchange, store, request):
    url = exchange.matcher.settings["DATABASE_URL"]
    store_faults = (
        SqliteStore(url) if store == "sqlite" else PostgresStore(url, request.getfixturevalue("postgres"))
    )
    maker, body = await exchange.place_order(0, "sell", 100, 10), exchange.build_order_body(1, "buy", 100, 1)
    with store_faults.block_writes():
        assert (await exchange.matcher.post("/v1/orders", body)).status == 503
    await wait_until_ready(exchange.matcher)
    assert (await exchange.get_book(), await exchange.get_reservations()) == ([[], [("100", "10")]], [])
    await exchange.assert_matches_chain(maker, await exchange.post(body), trades=1)


@pytest.mark.stores("postgres")
@pytest.mark.slow
async def test_a_standby_takes_over_and_a_suspended_matcher_commits_nothing_after_it_resumes(
    exchange, cluster
):
    first = exchange.matcher
    second = await cluster.add_matcher(
        exchange.executor_proxy.url, DATABASE_URL=first.settings["DATABASE_URL"]
    )
    assert (await second.get("/healthz"))["role"] == "standby"
    assert (await second.post("/v1/orders", exchange.build_order_body(0, "sell", 100, 1))).status == 503
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair()
    await exchange.wait_for_pooled_reservation()

    with exchange.node.on("eth_call", gate := RequestGate()):
        stale = asyncio.create_task(first.post("/v1/orders", exchange.build_order_body(2, "buy", 100, 9)))
        await wait_until(lambda: gate.held)
        first.suspend_process()
    gate.deliver()
    await wait_until_ready(second)
    exchange.matcher = second
    other = await exchange.place_order(3, "buy", 100, 2)
    first.resume_process()
    assert (await stale).status == 503
    async with exchange.chain.mine_in_background():
        await exchange.assert_matches_chain(maker, taker, other, trades=2)
        second.kill()
        await wait_until_ready(first)
        exchange.matcher = first
        assert await exchange.get_book() == [[], [("100", "7")]]
        await exchange.assert_matches_chain(maker, await exchange.place_order(2, "buy", 100, 1), trades=3)


async def test_startup_rejects_a_second_process_another_chain_and_a_missing_market(cluster, net, tmp_path):
    exchange = await RunningMatcher.open(cluster, with_executor=False)
    matcher, order, file = (
        exchange.matcher,
        await exchange.place_order(0, "sell", 100, 1),
        tmp_path / "changed.toml",
    )
    with pytest.raises(EarlyExitError, match="another process"):
        await cluster.add_matcher(exchange.executor_proxy.url, DATABASE_URL=matcher.settings["DATABASE_URL"])
    with (
        devnet(tmp_path / "restarted", anvil_args=["--timestamp=1"]) as restarted,
        pytest.raises(EarlyExitError, match="finalized"),
    ):
        await matcher.start(RPC_URL=restarted.rpc_url)
    file.write_text(format_market_toml(SYMBOL, OTHER))
    with pytest.raises(EarlyExitError, match="still has orders"):
        await matcher.start(RPC_URL=net.rpc_url, MARKETS_FILE=file)
    file.write_text(format_market_toml(SYMBOL, net.asset) + "closed = true\n")
    await matcher.start()
    await exchange.wait_for_order(order, cancel_reason="market_closed")
    assert (
        "closed" in (await matcher.post("/v1/orders", exchange.build_order_body(0, "sell", 100, 1)))["error"]
    )
    assert "Traceback" not in matcher.log


@pytest.mark.stores("postgres")
async def test_an_order_lookup_caches_no_table_scan_plan(cluster, store, postgres):
    """PostgreSQL fixes a generic plan after five runs, and prefers a scan for a small analysed table."""
    database = await Database.open(url := cluster.create_store(), SCHEMA)
    postgres.run_sql(url, "ANALYZE matcher_orders")

    def count_scans(connection):
        for _ in range(8):
            loading.read_orders(connection, ids=["id"], keys=["key"])
        return connection.scalar(text("SELECT pg_stat_get_xact_numscans('matcher_orders'::regclass)"))

    try:
        assert await database.read(count_scans) == 0
    finally:
        await database.close()
