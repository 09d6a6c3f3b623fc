"""The real stores, kept open across runs, and each process's faulty connection to them."""

import asyncio
import contextlib
import threading
from collections import namedtuple

import uvloop
from sqlalchemy import Double, Text, bindparam

from surefill_infra.db import Database, StoreError
from surefill_infra.db.watermark import STALE_AFTER_S
from tests.simulation.world import get_current_process

Backup = namedtuple("BackUp", "rows snapshot")
"""The rows of every table, and the checker's snapshot."""


class Store:
    """A unit of work completes within one simulation step, so real I/O takes no virtual time."""

    def __init__(self, schema, engine, io_loop):
        self.schema, self.engine, self._io_loop = schema, engine, io_loop

    @classmethod
    @contextlib.contextmanager
    def open(cls, url, schema):
        io_loop = uvloop.new_event_loop()
        thread = threading.Thread(target=io_loop.run_forever, daemon=True)
        thread.start()
        try:
            database = asyncio.run_coroutine_threadsafe(Database.open(url, schema), io_loop).result()
            yield cls(schema, database._engine, io_loop)
            asyncio.run_coroutine_threadsafe(database.close(), io_loop).result()
        finally:
            io_loop.call_soon_threadsafe(io_loop.stop)
            thread.join()

    async def read(self, unit):
        return await self._run_to_completion(self.engine.read(unit))

    async def write(self, unit):
        return await self._run_to_completion(self.engine.write(unit))

    async def select(self, *queries):
        return await self.read(lambda connection: [connection.exec_driver_sql(q).all() for q in queries])

    async def dump(self):
        tables = self.schema.metadata.tables.values()
        return await self.read(
            lambda connection: {t: [row._asdict() for row in connection.execute(t.select())] for t in tables}
        )

    async def load(self, rows):
        """Replace the contents of every table with `rows`."""

        def replace_rows(connection):
            for table in self.schema.metadata.tables.values():
                connection.execute(table.delete())
                if rows.get(table):
                    connection.execute(table.insert(), rows[table])

        await self.write(replace_rows)

    async def _run_to_completion(self, coroutine):
        if self.engine.shared:
            return asyncio.run_coroutine_threadsafe(coroutine, self._io_loop).result()
        return await coroutine


class StoreHost:
    """A store during one run. `checker` checks every commit before it is acknowledged."""

    def __init__(self, world, store, checker):
        self.world, self.store, self.checker, self.name = (
            world,
            store,
            checker,
            f"{store.schema.service}_store",
        )
        self.shared = world.plan.shared_stores
        self.unwritable_until = self.recorded_commits = self.location = 0
        self._backups = []

    async def open(self, on_stale):
        database = Database(_Engine(self, get_current_process()), self.store.schema)
        await database.start(on_stale)
        return database

    def get_time(self):
        """Return the store's time: a server has its own clock, and a file uses its process's."""
        world = self.world
        return world.get_time() + world.clock_offsets[self.name] if self.shared else world.get_host_time()

    async def on_commit(self):
        has_changed = await self.checker.check_commit()
        if (
            self.world.plan.has_rollbacks
            and self.world.faults_enabled
            and has_changed
            and self.world.draw_bool(0.4)
        ):
            self._backups.append(Backup(await self.store.dump(), self.checker.take_snapshot()))

    async def erase_store(self):
        self._backups, self.recorded_commits = [], 0
        await self._restore_backup(Backup({}, None))

    async def roll_back(self, signal):
        """Restore a random backup. Only `signal` reveals it: `location`, `commits` or `heartbeat`."""
        if not self._backups:
            return False
        del self._backups[max(self.world.rng.choices(range(len(self._backups)), k=2)) + 1 :]
        rows, snapshot = self._backups[-1]
        [watermark_row] = rows[watermark := self.store.schema.watermark]
        if signal == "heartbeat":
            times = "heartbeat_at", "clock_at"
            watermark_row = watermark_row | {name: watermark_row[name] - 2 * STALE_AFTER_S for name in times}
            self.recorded_commits = 0
        elif signal == "location" or self.recorded_commits <= watermark_row["commits"]:
            self.location, self.recorded_commits = self.location + 1, 0
        await self._restore_backup(Backup(rows | {watermark: [watermark_row]}, snapshot))
        return True

    async def _restore_backup(self, backup):
        watermark = self.store.schema.watermark
        restored, current = (
            [row["commits"] for row in rows.get(watermark, ())]
            for rows in (backup.rows, await self.store.dump())
        )
        await self.store.load(backup.rows)
        self.checker.roll_back(backup.snapshot)
        if restored != current:
            self.world.commits_lost_at[self.name] = self.world.loop.now
        self.world.rollback_counts[self.name] += 1
        self.world.record_event(f"{self.name}_{'rolled_back' if backup.rows else 'lost'}")


class _Engine:
    def __init__(self, store_host, process):
        self._store_host, self._process, self._world, self.shared = (
            store_host,
            process,
            store_host.world,
            store_host.shared,
        )
        self.write_lock = store_host.store.engine.write_lock
        self.location = self.incarnation = bindparam(
            "location_id", callable_=lambda: str(store_host.location), type_=Text
        )
        self.clock = bindparam("clock", callable_=store_host.get_time, type_=Double)

    def record_commits(self, commits):
        if not self.shared:
            self._store_host.recorded_commits = commits

    def read_recorded_commits(self):
        return self._store_host.recorded_commits

    async def read(self, unit):
        await self._process.pass_io_point(0)
        result = await self._store_host.store.read(unit)
        await self._process.pass_io_point(2 * self.shared)
        return result

    async def write(self, unit):
        def run_and_fail(connection):
            unit(connection)
            raise OSError

        world, store_host = self._world, self._store_host
        await self._simulate_latency()
        failed = world.should_inject("failed_commit")
        committed = not failed or world.draw_bool(0.5)
        if not committed or (world.faults_enabled and world.loop.now < store_host.unwritable_until):
            with contextlib.suppress(StoreError):
                await store_host.store.write(run_and_fail)
            world.record_event("rolled_back", self._process.name)
            raise StoreError(OSError(), maybe_committed=failed and world.draw_bool(0.3))
        result = await store_host.store.write(unit)
        await store_host.on_commit()
        await self._simulate_latency()
        if failed:
            world.record_event("commit_reply_lost", self._process.name)
            raise StoreError(OSError(), maybe_committed=True)
        return result

    async def close(self):
        pass

    async def _simulate_latency(self):
        await self._world.inject_delay("slow_commit")
        await self._process.pass_io_point(4, has_effect=True)
