"""The only path by which the active matcher's ledger changes.

Concurrent commands run in memory and share one fenced commit. Nothing is returned, published or sent before
that commit. If it fails the loop stops, and the next one reloads the ledger from the store.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from surefill_infra.db import Database
from surefill_infra.db.leases import Fence, FencedError
from surefill_infra.errors import Unavailable
from surefill_infra.tasks import RequestCoalescer
from surefill_matcher.domain import cancellation
from surefill_matcher.domain.errors import RejectionError
from surefill_matcher.domain.ledger import Clock, Ledger
from surefill_matcher.domain.orders import SignedOrder
from surefill_matcher.store import loading, saving

MAX_COMMANDS_PER_COMMIT = 128
"""A burst is split, so that one batch's responses and next requests are served while another commits."""
CANCEL_DELAY_S = 0.02

T = TypeVar("T")
_Command = tuple[Callable[[Ledger], Any], tuple[SignedOrder, ...]]


class CommandLoop:
    def __init__(self, database: Database, fence: Fence, ledger: Ledger, clock: Callable[[], Clock]) -> None:
        self.ledger = ledger
        """May be ahead of the store. Use `lock_ledger` to act on it or to publish it."""
        self.listeners: list[Callable[[Ledger], None]] = []
        """Called after each commit, while `ledger.changes` still describes it."""
        self.stopped: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.database, self.fence, self.clock = database, fence, clock
        self._commit_lock, self._cancel_lock = asyncio.Lock(), asyncio.Lock()
        self._queue: RequestCoalescer[_Command, Any] = RequestCoalescer(
            self._commit_batch, MAX_COMMANDS_PER_COMMIT
        )

    def run(self, command: Callable[[Ledger], T], *orders_to_load: SignedOrder) -> asyncio.Future[T]:
        """Return the result once it is durable. First load the stored orders with the same ids or keys."""
        return self._queue((command, orders_to_load))

    async def finish_cancels(self, *owners: str) -> None:
        """Wait until the bulk cancels of `owners` are durable."""
        while True:
            async with self.lock_ledger() as ledger:
                if not any(cancellation.has_pending_cancels(ledger, owner) for owner in owners):
                    return
            await self.process_cancel_backlog()

    async def process_cancel_backlog(self) -> None:
        """Commit one batch of pending cancels and expiries, then leave time for other commands."""
        async with self._cancel_lock:
            await self.run(cancellation.process_cancel_backlog)
            await asyncio.sleep(CANCEL_DELAY_S)

    @contextlib.asynccontextmanager
    async def lock_ledger(self) -> AsyncIterator[Ledger]:
        """Block commits and yield the ledger, which then equals the store."""
        async with self._commit_lock:
            if self.stopped.done():
                raise Unavailable("this matcher is no longer active")
            yield self.ledger

    def stop(self, cause: Exception) -> None:
        if not self.stopped.done():
            self.stopped.set_result(cause)

    async def wait_for_commit(self) -> None:
        """A commit may outlast `stop`. The next loop can get the same fence, so it must not load earlier."""
        async with self._commit_lock:
            pass

    async def _commit_batch(self, commands: list[_Command]) -> list[Any]:
        async with self.lock_ledger() as ledger:
            requested = (signed for _, orders_to_load in commands for signed in orders_to_load)
            if signed_orders := [signed for signed in requested if signed.key not in ledger.ids_by_key]:
                ids, keys = [signed.id for signed in signed_orders], [signed.key for signed in signed_orders]
                for order in await self.database.read(partial(loading.read_orders, ids=ids, keys=keys)):
                    ledger.load_order(order)
            try:
                ledger.clock = self.clock()
                results = [_try_command(command, ledger) for command, _ in commands]
                if ledger.has_changes:
                    await self.database.write(saving.prepare_commit(ledger, self.fence))
                    for listener in self.listeners:
                        listener(ledger)
                ledger.mark_committed()
            except Exception as error:
                self.stop(error)
                if isinstance(error, FencedError):
                    raise Unavailable("another matcher has taken over") from None
                raise
            return results


def _try_command(command: Callable[[Ledger], Any], ledger: Ledger) -> Any:
    try:
        return command(ledger)
    except RejectionError as rejection:
        return rejection
