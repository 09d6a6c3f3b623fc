"""Backup, restore and migration of the stores, with the documented commands."""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import select

from surefill_executor.journal.tables import SCHEMA, deliveries
from surefill_infra.db import Database, insert_many, store_migration
from surefill_infra.errors import SetupError
from surefill_matcher.store import SCHEMA as MATCHER
from tests.infra.test_stale_stores import build_insert, open_database, read_contents
from tests.matcher.running import RunningMatcher
from tests.support.postgres import find_binaries
from tests.support.service import SUREFILL, EarlyExitError, build_environment
from tests.support.trades import Trade
from tests.support.waiting import wait_until

PRODUCTION_DOC = Path(__file__).resolve().parents[2] / "docs" / "production.md"


async def run_documented_script(heading, directory, **settings):
    script = re.search(rf"^#+ {heading}\n.*?```sh\n(.*?)```", PRODUCTION_DOC.read_text(), re.S | re.M)[1]
    env = build_environment(settings)
    env["PATH"] = f"{SUREFILL.parent}:{find_binaries()}:{env['PATH']}"
    options = {"cwd": directory, "env": env, "capture_output": True, "text": True}
    result = await asyncio.to_thread(subprocess.run, ["sh", "-ec", script], **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
async def test_both_stores_migrate_to_postgres_and_survive_the_documented_restores(
    cluster, net, postgres, tmp_path
):
    files = iter(("executor.db", "matcher.db"))
    cluster.create_store = lambda: f"sqlite:///{tmp_path / next(files)}"
    exchange, first, url = (
        await RunningMatcher.open(cluster),
        Trade.create_signed(net),
        postgres.create_database(),
    )
    services = executor, _ = exchange.executor, exchange.matcher
    settled = await executor.execute(first.body)

    async def add_trade(count):
        await exchange.place_pair()

        async def is_booked():
            return len(await exchange.get_trades()) == count

        await wait_until(is_booked)

    async def stop_services():
        await asyncio.gather(*(service.terminate() for service in services))

    async def start_services(*, stale, **settings):
        before = [service.log.count("store_may_be_stale") for service in services]
        await asyncio.gather(*(service.start(**settings) for service in services))
        assert [service.log.count("store_may_be_stale") - stale for service in services] == before
        repeat = await executor.execute(first.body, headers={"Surefill-Position": settled["position"]})
        assert (repeat["tx_hash"], first.count_fills()) == (settled["tx_hash"], 1)

    await add_trade(1)
    await run_documented_script("Back up SQLite", tmp_path)
    await stop_services()
    await run_documented_script("Restore SQLite", tmp_path)
    await start_services(stale=True)
    # A trade shows that the matcher has compared its store with the restored journal.
    await add_trade(2)

    resting = await exchange.place_order(2, "sell", 500, 1)
    await stop_services()
    await run_documented_script("Move a store", tmp_path, NEW_DATABASE_URL=url)
    with pytest.raises(EarlyExitError, match="this store was moved to"):
        await executor.start()
    await start_services(stale=False, DATABASE_URL=url)
    assert (await exchange.get_order(resting))["status"] == "open"
    await add_trade(3)

    await run_documented_script("Back up PostgreSQL", tmp_path, DATABASE_URL=url)
    await stop_services()
    await run_documented_script("Restore PostgreSQL", tmp_path, DATABASE_URL=url)
    await start_services(stale=True)


@pytest.mark.stores("postgres")
async def test_a_migration_is_complete_or_leaves_the_source_in_use(
    store_url, postgres, create_store, tmp_path
):
    first, last = (f"sqlite:///{tmp_path}/{name}.db" for name in ("first", "last"))
    rows = [(f"{'aB_é'[n % 4]}{n}", n) for n in range(2500)]
    async with open_database(first) as database:
        await database.write(lambda c: insert_many(c, deliveries, ("target", "event_seq"), rows))
        with pytest.raises(SetupError, match="another process"):
            await store_migration.migrate_store(first, store_url, SCHEMA)

    used_url = create_store()
    assert await read_contents(used_url) == []
    with pytest.raises(store_migration.MoveError, match="overwrites nothing"):
        await store_migration.migrate_store(first, used_url, SCHEMA)

    # A target that alters the values that it stores.
    postgres.run_sql(
        used_url, "DELETE FROM executor_watermark; ALTER TABLE deliveries ALTER target TYPE char(20)"
    )
    with pytest.raises(store_migration.MoveError, match="deliveries differs"):
        await store_migration.migrate_store(first, used_url, SCHEMA)
    with pytest.raises(SetupError, match="did not finish"):
        await read_contents(used_url)
    assert len(await read_contents(first)) == len(rows)

    postgres.run_sql(used_url, "ALTER TABLE deliveries ALTER target TYPE text")
    assert (await store_migration.migrate_store(first, used_url, SCHEMA))["deliveries"] == len(rows)
    with pytest.raises(store_migration.MoveError, match="already moved"):
        await store_migration.migrate_store(first, store_url, SCHEMA)

    async with open_database(used_url) as running:
        move = asyncio.create_task(store_migration.migrate_store(used_url, last, SCHEMA))
        while not move.done():
            await running.write(lambda connection: None)
            await asyncio.sleep(0.1)
        with pytest.raises(store_migration.MoveError, match="stop every instance"):
            await move
    await store_migration.migrate_store(used_url, last, SCHEMA)
    async with open_database(last) as database:
        assert database.rollback is None
        assert sorted(await database.read(lambda c: c.execute(select(deliveries)).all())) == sorted(rows)


async def test_a_migration_preserves_the_stale_mark(store_url, tmp_path):
    async with open_database(store_url) as database:
        await database.write(build_insert("kept"))
        await database.write(lambda c: c.execute(SCHEMA.watermark.update().values(stale="a back-up")))
    await store_migration.migrate_store(store_url, f"sqlite:///{tmp_path}/new.db", SCHEMA)
    assert await read_contents(f"sqlite:///{tmp_path}/new.db") == ["kept", "stale"]


async def test_two_services_cannot_migrate_into_one_sqlite_file(store_url, tmp_path):
    matcher_url = f"sqlite:///{tmp_path}/matcher.db"
    await (await Database.open(matcher_url, MATCHER)).close()
    async with open_database(store_url) as database:
        await database.write(build_insert("kept"))
    with pytest.raises(store_migration.MoveError, match="its own file"):
        await store_migration.migrate_store(store_url, matcher_url, SCHEMA)
    assert await read_contents(store_url) == ["kept"]
