"""Rolls a store back by a restore, by its deletion, or by a failover to a lagging replica."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from tests.support.stores import PostgresStore, SqliteStore

ROLLBACK_INTERVAL_ROUNDS = 4
"""The approximate number of rounds between rollbacks."""
MAX_ROUNDS_LOST = 2


class Rollback:
    """The backup is taken in `backup_round` and restored in `round`, which is the same or later."""

    def __init__(self, name, backup_round, round):
        self.name, self.backup_round, self.round = name, backup_round, round
        self.action, _, service = name.partition(" ")
        self.commands = (service,) if service else ("executor", "matcher")
        self._stack, self._backup = ExitStack(), None

    async def take_backup(self, services, postgres):
        if self.action == "restore":
            self._backup = await asyncio.to_thread(self._open_store(services, postgres).back_up)
        elif self.action == "failover":
            self._backup = await asyncio.to_thread(self._stack.enter_context, postgres.run_replica())
            await asyncio.to_thread(self._backup.stop_replication)

    async def apply_rollback(self, services, postgres):
        """Roll the store back, and return the services that were killed. A failover kills none."""
        if self.action == "failover":
            await asyncio.to_thread(self._backup.fail_over)
            return []
        for service in (affected := self._select_services(services)):
            service.kill()
        if self.action == "restore":
            await asyncio.to_thread(self._open_store(services, postgres).restore, self._backup)
        elif postgres:
            url = await asyncio.to_thread(postgres.create_database)
            for service in affected:
                service.settings["DATABASE_URL"] = url
        else:
            file = Path(affected[0].settings["DATABASE_URL"].removeprefix("sqlite:///"))
            for part in list(file.parent.glob(f"*{file.name}*")):
                part.unlink()
        return affected

    def close(self):
        self._stack.close()

    def _select_services(self, services):
        return [service for service in services if service.command in self.commands]

    def _open_store(self, services, postgres):
        url = self._select_services(services)[0].settings["DATABASE_URL"]
        return PostgresStore(url, postgres) if postgres else SqliteStore(url)


def schedule_rollbacks(random, profile):
    """Schedule each kind in rotation, the executor's first, in rounds that do not overlap."""
    kinds = ["restore executor", "restore matcher", "lose executor", "lose matcher"]
    kinds = ["failover", *kinds] if profile.is_clustered else kinds
    count = min(profile.kills, max(len(kinds), profile.kills // ROLLBACK_INTERVAL_ROUNDS))
    rollbacks, previous = [], 0
    for index in range(count):
        round = profile.kills * (index + 1) // count
        backup_round = max(previous + 1, round - random.randint(0, MAX_ROUNDS_LOST))
        rollbacks.append(Rollback(kinds[index % len(kinds)], backup_round, previous := round))
    return rollbacks
