"""A rollback is detected when a store is opened and while it is in use, and a lossless event is not one."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from alembic import command
from sqlalchemy import create_engine, select

from surefill_executor.journal.tables import SCHEMA, deliveries, leases
from surefill_infra.db import Database, StoreError, sqlite, watermark
from surefill_infra.db.clock import Clock
from surefill_infra.db.connector import connect_engine
from tests.commands.deployment import run_surefill
from tests.support.stores import PostgresStore, SqliteStore


@contextlib.asynccontextmanager
async def open_database(url):
    """Open the store at `url`. Its `on_stale` hook inserts a row named "stale"."""
    database = await Database.open(
        url, SCHEMA, on_stale=lambda connection, _: build_insert("stale")(connection)
    )
    try:
        yield database
    finally:
        await database.close()


def build_insert(name):
    return lambda connection: connection.execute(deliveries.insert().values(target=name, event_seq=0))


def read_names(connection):
    return sorted(connection.scalars(select(deliveries.c.target)))


async def read_contents(url):
    async with open_database(url) as database:
        return await database.read(read_names)


async def assert_requires_reopen(database):
    with pytest.raises(StoreError):
        await database.read(read_names)
    with pytest.raises(StoreError) as failure:
        await database.write(build_insert("late"))
    assert failure.value.maybe_committed and database.reopen_required.is_set()


@pytest.fixture
def store_faults(request, store, store_url):
    if store == "sqlite":
        return SqliteStore(store_url)
    return PostgresStore(store_url, request.getfixturevalue("postgres"))


async def crash_database(database):
    await database._engine.close()


async def shift_heartbeat(url, seconds):
    engine, columns = await connect_engine(url, SCHEMA), SCHEMA.watermark.c
    times = {"heartbeat_at": columns.heartbeat_at + seconds, "clock_at": columns.clock_at + seconds}
    await engine.write(lambda connection: connection.execute(SCHEMA.watermark.update().values(times)))
    await engine.close()


async def get_verdict(url):
    database = await Database.open(url, SCHEMA)
    await database.close()
    return database.rollback and ("proven" if database.rollback.is_proven else "possible")


@pytest.fixture(autouse=True)
def no_wait_for_other_instances(monkeypatch):
    monkeypatch.setattr("surefill_infra.db.database.RENEW_INTERVAL_S", 0)


@pytest.mark.stores
@pytest.mark.parametrize("running", [False, True])
async def test_a_restore_is_detected_once_and_a_restart_is_not(store_url, store, store_faults, running):
    async with open_database(store_url) as database:
        await database.write(build_insert("kept"))
    async with open_database(store_url) as database:
        assert database.rollback is None
        await database.write(lambda connection: None)
        backup = store_faults.back_up()
        await database.write(build_insert("lost"))
        if running:
            store_faults.restore(backup)
            await assert_requires_reopen(database)
    if not running:
        store_faults.restore(backup)
    assert await get_verdict(store_url) == ("proven" if running or store == "sqlite" else "possible")
    assert await read_contents(store_url) == ["kept"]


async def test_an_older_copy_of_the_file_is_a_rollback_and_a_new_store_is_not(store_url, tmp_path):
    file = Path(store_url.removeprefix("sqlite:///"))
    assert await read_contents(store_url) == []
    shutil.copy(file, tmp_path / "copy")
    async with open_database(store_url) as database:
        await database.write(build_insert("lost"))
    shutil.copy(tmp_path / "copy", file)
    assert await get_verdict(store_url) == "proven"
    os.remove(file)
    assert await read_contents(store_url) == []


@pytest.mark.parametrize("stop", [Database.close, crash_database])
async def test_a_store_is_current_at_another_path_and_with_other_permissions(tmp_path, stop):
    (tmp_path / "old").mkdir()
    database = await Database.open(f"sqlite:///{tmp_path}/old/store.db", SCHEMA)
    await database.write(build_insert("kept"))
    await stop(database)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    for file in (tmp_path / "new").iterdir():
        file.chmod(0o660)
    assert await read_contents(f"sqlite:///{tmp_path}/new/store.db") == ["kept"]


@pytest.mark.stores
@pytest.mark.parametrize(
    ("stop", "expected"), [(Database.close, [None] * 3), (crash_database, [None, "possible", "possible"])]
)
async def test_a_heartbeat_gap_matters_only_after_a_crash(store_url, stop, expected):
    verdicts = []
    for seconds in (-20, -600, 3600):
        database = await Database.open(store_url, SCHEMA)
        await database.write(lambda connection: None)
        await stop(database)
        await shift_heartbeat(store_url, seconds)
        verdicts.append(await get_verdict(store_url))
    assert verdicts == expected


@pytest.mark.stores("postgres")
async def test_a_close_is_clean_only_once_every_instance_has_closed(store_url, store_faults):
    async with open_database(store_url) as last:
        await last.write(build_insert("kept"))
        async with open_database(store_url) as first:
            await first.write(lambda connection: None)
        while_one_runs = store_faults.back_up()
    store_faults.restore(store_faults.back_up())
    assert await get_verdict(store_url) is None
    store_faults.restore(while_one_runs)
    assert await get_verdict(store_url) == "possible"


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("seen_by", ["write", "read"])
async def test_a_lost_commit_is_detected_after_others_have_reused_its_number(
    store_url, store_faults, seen_by
):
    async with open_database(store_url) as observer, open_database(store_url) as other_instance:
        await other_instance.write(build_insert("kept"))
        backup, copied_at = store_faults.back_up(), other_instance.now()
        if seen_by == "write":
            await observer.write(build_insert("lost"))
        else:
            await (writer := await Database.open(store_url, SCHEMA)).write(build_insert("lost"))
            await crash_database(writer)
            await observer.read(read_names)
        store_faults.restore(backup)
        for _ in range(3):
            await other_instance.write(lambda connection: None)
        await assert_requires_reopen(observer)
        await assert_requires_reopen(other_instance)
    async with open_database(store_url) as database:
        assert database.rollback.is_proven and database.rollback.lost_since <= copied_at


@pytest.mark.stores("postgres")
async def test_an_instance_whose_commit_has_left_the_vector_reopens_with_no_rollback(store_url, monkeypatch):
    monkeypatch.setattr(watermark, "MAX_WRITERS", 2)
    async with open_database(store_url) as idle_instance:
        await idle_instance.write(build_insert("kept"))
        for _ in range(3):
            async with open_database(store_url) as other:
                await other.write(lambda connection: None)
        await assert_requires_reopen(idle_instance)
    assert await read_contents(store_url) == ["kept"]


@pytest.mark.stores("postgres")
@pytest.mark.slow
async def test_a_switchover_stops_nothing_and_a_lossy_failover_is_handled_once(store_url, postgres):
    async with open_database(store_url) as writer, open_database(store_url) as reader:
        await writer.write(build_insert("kept"))
        with postgres.run_replica() as replica:
            replica.stop_replication()
            replica.fail_over()
        changes = []
        writer.on_server_change = changes.append
        await writer.write(build_insert("kept too"))
        await writer.write(lambda connection: None)
        assert len(changes) == 1
        assert await reader.read(read_names) == await read_contents(store_url) == ["kept", "kept too"]
        with postgres.run_replica() as replica:
            replica.stop_replication()
            await writer.write(build_insert("lost"))
            await reader.read(read_names)
            replica.fail_over()
        await assert_requires_reopen(reader)
        async with open_database(store_url) as reopened:
            await assert_requires_reopen(writer)
            assert await reopened.read(read_names) == ["kept", "kept too", "stale"]
    assert await read_contents(store_url) == ["kept", "kept too", "stale"]


@pytest.mark.stores("postgres")
async def test_a_lost_commit_is_detected_without_access_to_the_timeline(store_url, postgres):
    name = store_url.rpartition("/")[2]
    postgres.run_sql(store_url, f"CREATE ROLE {name} LOGIN; GRANT ALL ON SCHEMA public TO {name}")
    postgres.run_sql(store_url, "REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn() FROM PUBLIC")
    async with open_database(store_url.replace("surefill@", f"{name}@")) as database:
        await database.write(build_insert("lost"))
        # The result of an in-place rollback: the same server and tables, and an older watermark.
        postgres.run_sql(store_url, "UPDATE executor_watermark SET commits = commits - 1")
        await assert_requires_reopen(database)
    assert await get_verdict(store_url.replace("surefill@", f"{name}@")) == "proven"


async def test_a_start_during_a_short_step_of_the_clock_is_not_stale(store_url, monkeypatch):
    assert await read_contents(store_url) == []
    true_time, step_s = time.time, iter([3600] * 2)
    monkeypatch.setattr(sqlite, "time", SimpleNamespace(time=lambda: true_time() + next(step_s, 0)))
    async with open_database(store_url) as database:
        assert database.rollback is None and abs(database.now() - true_time()) < 600


async def test_a_restart_after_a_start_on_a_wrong_clock_is_not_stale(store_url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sqlite, "time", SimpleNamespace(time=lambda: time.time() - 3600))
        database = await Database.open(store_url, SCHEMA)
    await database.write(build_insert("kept"))
    await database.close()
    assert await read_contents(store_url) == ["kept"]


@pytest.mark.slow
async def test_an_upgrade_is_not_stale_and_a_backup_is_marked_as_one(store_url, tmp_path):
    engine = create_engine(store_url)
    with engine.begin() as connection:
        command.upgrade(SCHEMA.build_config(connection), "0001")
    engine.dispose()
    assert run_surefill("backup", "before.db", cwd=tmp_path, DATABASE_URL=store_url).code == 0
    assert await read_contents(store_url) == []
    assert run_surefill("backup", "after.db", cwd=tmp_path, DATABASE_URL=store_url).code == 0
    for name, cause in (("after.db", "a restored back-up"), ("before.db", "an older copy")):
        shutil.copy(tmp_path / name, store_url.removeprefix("sqlite:///"))
        async with open_database(store_url) as database:
            assert cause in database.rollback.cause


@pytest.mark.parametrize(("lease_expiry", "expected"), [(0, None), (1005, "possible")])
async def test_a_0_2_0_store_counts_as_closed_if_it_released_its_leases(store_url, lease_expiry, expected):
    engine = create_engine(store_url)
    with engine.begin() as connection:
        command.upgrade(SCHEMA.build_config(connection), "0003")
        connection.exec_driver_sql(
            "INSERT INTO executor_watermark (id, commits, location, heartbeat_at, clock_at, trusted_since)"
            " VALUES (1, 9, '/an/old/path', 1000, 1000, 0)"
        )
        connection.execute(
            leases.table.insert().values(name="key", holder="a", token=1, expires_at=lease_expiry)
        )
    engine.dispose()
    assert await get_verdict(store_url) == expected


def test_the_clock_ignores_a_short_step_and_follows_a_lasting_one(monkeypatch):
    elapsed = 0
    monkeypatch.setattr(time, "monotonic", lambda: elapsed)
    clock, errors = Clock(10_000), []
    for elapsed, step in ((1, 3600), (3, 3600), (4, 0), (70, 3600), (71, -3600), (130, -3600), (131, -3600)):
        clock.synchronize(10_000 + elapsed + step)
        errors.append(clock.now() - 10_000 - elapsed)
    assert errors == [0, 0, 0, 0, 0, 0, -3600]


async def test_a_lease_from_before_the_clock_was_set_back_can_be_taken_over(store_url):
    async with open_database(store_url) as database:

        async def try_take_lease(holder, now):
            return bool(
                await database.write(
                    lambda connection: leases.acquire_leases(connection, ["key"], holder, now)
                )
            )

        assert [
            await try_take_lease("a", 9000),
            await try_take_lease("b", 8999),
            await try_take_lease("b", 5400),
        ] == [True, False, True]
