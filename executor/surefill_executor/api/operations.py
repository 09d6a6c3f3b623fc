"""Health checks, pausing, recovery and pruning."""

from dataclasses import dataclass
from functools import partial

from surefill_executor.api.responses import translate_errors
from surefill_executor.interface import wire
from surefill_executor.journal import commands, holds, pruning
from surefill_executor.journal.store import Journal
from surefill_executor.monitoring.monitor import Monitor
from surefill_executor.resolving.history_reader import HistoryReader
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute


@dataclass(frozen=True)
class OperationsApi:
    journal: Journal
    monitor: Monitor
    history: HistoryReader

    def build_routes(self) -> list[HttpRoute]:
        get = partial(HttpRoute, method="GET", access=Access.PUBLIC, response_model=wire.Health)
        post = partial(HttpRoute, method="POST", access=Access.STAFF, response_model=wire.Status)
        return [
            get(path="/healthz", handler=self.get_health, operation_id="healthz"),
            get(path="/readyz", handler=self.get_readiness, operation_id="readyz"),
            post(path="/v1/recover", handler=self.recover_journal, operation_id="recover", body=wire.Recover),
            post(path="/v1/pause", handler=self.pause_signing, operation_id="pause"),
            post(path="/v1/resume", handler=self.resume_signing, operation_id="resume"),
            post(
                path="/v1/prune",
                handler=self.prune_settlements,
                operation_id="prune",
                body=wire.Prune,
                response_model=wire.Pruned,
            ),
        ]

    async def get_health(self, request: HttpRequest) -> wire.Health:
        """Return 200 while the process serves requests."""
        return wire.Health()

    async def get_readiness(self, request: HttpRequest) -> wire.Health:
        """Return 200 if a node and the store both respond, and otherwise 503 with the cause."""
        if cause := self.monitor.get_unready_cause():
            raise HttpError(503, cause)
        return wire.Health()

    async def pause_signing(self, request: HttpRequest) -> wire.Status:
        """Stop every instance from signing new settlements. Signed ones are still resolved."""
        await self.journal.write(commands.set_paused_by, request.operator or "an operator")
        return await self.monitor.read_status()

    async def resume_signing(self, request: HttpRequest) -> wire.Status:
        """End a pause."""
        await self.journal.write(commands.set_paused_by, None)
        return await self.monitor.read_status()

    async def recover_journal(self, request: HttpRequest) -> wire.Status:
        """Set the first block of the keys' history, or release what a possibly rolled-back journal holds."""
        body = request.parse_body(wire.Recover)
        with translate_errors():
            if body.no_data_loss:
                await self.journal.write(holds.confirm_no_data_loss, request.operator, body.force)
            else:
                await self.history.set_history_start(body.from_block)
        return await self.monitor.read_status()

    async def prune_settlements(self, request: HttpRequest) -> wire.Pruned:
        """Delete the calldata and history of settlements final for `older_than_days`. Ids are kept."""
        cutoff = self.journal.now() - request.parse_body(wire.Prune).older_than_days * 86_400
        total_count = 0
        while (pruned_count := await self.journal.write(pruning.prune_settlements, cutoff)) is not None:
            total_count += pruned_count
        return wire.Pruned(settlements=total_count)
