"""Runs one key's broadcaster, resolver and sender."""

import asyncio
from collections.abc import Awaitable, Callable

from surefill_executor.domain.verdict import Cancel, Mined, NonceTaken, Reprice
from surefill_executor.resolving.resolver import Resolver
from surefill_executor.sending.broadcaster import Broadcaster
from surefill_executor.sending.epoch_manager import EpochManager
from surefill_executor.sending.key_state import KeyState
from surefill_executor.sending.sender import Sender
from surefill_infra.alerts import Alerts
from surefill_infra.db.leases import Fence, FencedError
from surefill_infra.tasks import cancel_tasks, run_with_backoff

_ALERTS = ("empty_wallet", "fee_ceiling", "key_unauthorized", "key_missing")


class KeyWorker:
    """Without a sender it still resolves and resends, as for a key that was removed from the settings."""

    def __init__(
        self,
        key: KeyState,
        fence: Fence | None,
        broadcaster: Broadcaster,
        resolver: Resolver,
        sender: Sender | None,
        epoch_manager: EpochManager | None,
        alerts: Alerts,
    ) -> None:
        self.key, self.fence, self.resolver, self.epoch_manager = key, fence, resolver, epoch_manager
        self._broadcaster, self.sender, self._alerts = broadcaster, sender, alerts
        self._tasks: list[asyncio.Task[None]] = []
        self._reconciled = asyncio.Event()

    def start(self) -> None:
        self._start_loop("broadcaster", self._broadcaster.step)
        self._start_loop("resolver", self._step_resolver)
        if self.sender:
            self._start_loop("sender", self._step_sender)

    async def stop(self) -> None:
        await cancel_tasks(*self._tasks)
        self.resolver.close()
        for name in _ALERTS:
            self._alerts.clear_alert(name, self.key.address)
        for name in ("empty_wallet", "stalled"):
            self._alerts.clear_alert(name, f"{self.key.address} epoch")

    async def _step_resolver(self) -> None:
        evaluations = await self.resolver.resolve_open_transactions()
        self._reconciled.set()
        if self.epoch_manager:
            resolved = (e.transaction for e in evaluations if isinstance(e.verdict, Mined | NonceTaken))
            await self.epoch_manager.step({transaction.id: transaction.nonce for transaction in resolved})
        if not self.sender:
            is_stuck = any(isinstance(evaluation.verdict, Cancel | Reprice) for evaluation in evaluations)
            problem = "a transaction needs a cancel or a higher price, and no instance has the key"
            self._alerts.update_alert("key_missing", self.key.address, problem if is_stuck else None)
        elif evaluations:
            self.key.wake_sender.set()
        await self.resolver.wait_for_next_pass()

    async def _step_sender(self) -> None:
        """Run a step of the sender, once the resolver has evaluated the key's open transactions."""
        assert self.sender
        await self._reconciled.wait()
        await self.sender.step()

    def _start_loop(self, name: str, step: Callable[[], Awaitable[None]]) -> None:
        async def run_fenced_step() -> None:
            try:
                await step()
            except FencedError:
                # The key has another owner now. This worker is stopped when the leases are next renewed.
                await asyncio.sleep(1)

        self._tasks.append(
            asyncio.create_task(run_with_backoff(f"{name} {self.key.address}", run_fenced_step, self._alerts))
        )
