"""Holds this instance's leases, and runs a worker for each key that it owns."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence

import structlog

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.settlement import Change
from surefill_executor.domain.states import State
from surefill_executor.journal import epoch_records, key_histories, tables
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_executor.keys.key_worker import KeyWorker
from surefill_infra.db.leases import RENEW_INTERVAL_S, Fence
from surefill_infra.errors import Unavailable
from surefill_infra.evm.follower import Follower

log = structlog.get_logger()

RELEASE_TIMEOUT_S = 2
LEADER_LEASE = "leader"
"""Its holder runs the singleton tasks: it watches keys that have no owner, and sends webhooks."""


class KeyLeases:
    def __init__(
        self,
        instance: str,
        addresses: Collection[str],
        create_worker: Callable[[str, Fence | None], KeyWorker],
        *,
        journal: Journal,
        gate: SigningGate,
        follower: Follower,
    ) -> None:
        """`addresses` are the keys that this instance can sign with."""
        self._instance, self.addresses, self.create_worker = instance, addresses, create_worker
        self._journal, self._gate, self._follower = journal, gate, follower
        self.workers: dict[str, KeyWorker] = {}
        self.is_leader = False
        follower.on_head.append(self._on_head)
        journal.feed.listeners.append(self._on_changes)

    async def step(self) -> None:
        await self._gate.changed.wait(RENEW_INTERVAL_S)
        await self.renew_leases()

    async def renew_leases(self) -> None:
        """Renew the leases, and start or stop workers to match.

        A worker whose lease was lost is already fenced.
        """
        held, unowned = await self._journal.write(self._acquire_leases)
        self.is_leader = LEADER_LEASE in held
        fences: dict[str, Fence | None] = dict.fromkeys(unowned)
        fences |= {address: held[address] for address in self.addresses if address in held}
        for address, worker in list(self.workers.items()):
            # A new worker opens a new epoch, and closes the one with the surplus.
            has_surplus = worker.epoch_manager is not None and worker.epoch_manager.has_surplus
            if address not in fences or fences[address] != worker.fence or has_surplus:
                log.info("key_given_up", key=address)
                await self.workers.pop(address).stop()
        for address, fence in fences.items():
            if address not in self.workers:
                log.info("key_taken", key=address, signing=fence is not None)
                self.workers[address] = self.create_worker(address, fence)
                self.workers[address].start()

    def prefetch_call(self, call: StoredCall) -> None:
        """Pass `call`, which is being committed, to the first idle key."""
        for worker in self.workers.values():
            if worker.sender and worker.sender.prefetch_call(call):
                return

    def wake_resolver(self, address: str) -> None:
        if worker := self.workers.get(address):
            worker.key.wake_resolver.set()

    async def stop(self) -> None:
        while self.workers:
            await self.workers.popitem()[1].stop()

    async def release_leases(self) -> None:
        """Stop, close the epochs so that they need no fence, and let another instance take over."""
        stopped_keys = [worker.key for worker in self.workers.values()]
        await self.stop()

        def close_and_release(unit: UnitOfWork) -> None:
            for key in stopped_keys:
                epoch_records.close_epoch(unit, key.address, key.epoch.id)
            tables.leases.release_leases(unit.connection, self._instance)

        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._journal.write(close_and_release), RELEASE_TIMEOUT_S)

    def _acquire_leases(self, unit: UnitOfWork) -> tuple[dict[str, Fence], set[str]]:
        connection, instance = unit.connection, self._instance
        # The lease in its own name only shows that the instance is alive.
        names = [instance, LEADER_LEASE, *self.addresses, *self._gate.leases]
        held = tables.leases.acquire_leases(connection, names, instance, unit.now)
        if LEADER_LEASE not in held:
            return held, set()
        epoch_records.close_unowned(unit)
        owned = tables.leases.read_holders(connection, unit.now)
        return held, key_histories.list_with_open_calls(connection) - owned.keys()

    def _on_head(self) -> None:
        for address in self._follower.watchers & self.workers.keys():
            self.workers[address].key.wake_resolver.set()

    def _on_changes(self, changes: Sequence[Change]) -> None:
        types = {change.type for change in changes}
        for worker in self.workers.values():
            if State.QUEUED in types:
                worker.key.wake_sender.set()
            if not types.isdisjoint(("cancel_requested", "release_accepted", "reorged")):
                worker.key.wake_resolver.set()
