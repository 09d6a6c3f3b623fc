"""The routes that change settlements without waiting for their outcome."""

import asyncio
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from surefill_executor.adapters.registry import Adapters
from surefill_executor.api.position import check_position
from surefill_executor.api.reads import IdPath, require_record
from surefill_executor.api.request_preparation import escalate_item_to_conflict, prepare_settlement
from surefill_executor.api.responses import build_json_response, translate_errors
from surefill_executor.domain.errors import CapacityError
from surefill_executor.domain.ids import NewSettlement
from surefill_executor.domain.preflight_results import NEEDS_ID_DETAIL
from surefill_executor.intake.admission import Admission
from surefill_executor.intake.uniqueness import find_calls_needing_id
from surefill_executor.interface import wire
from surefill_executor.interface.requests import Submission
from surefill_executor.journal import commands
from surefill_executor.journal.store import Journal
from surefill_executor.manual_resolution.resolver import ManualResolver
from surefill_executor.read_model import views
from surefill_infra.evm.rpc import Nodes
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute, parse_json

MAX_SUBMISSION_BYTES = 32 * 2**20
YIELD_AFTER_BYTES = 2**17
"""How much calldata a submission encodes before it yields to the event loop."""


@dataclass(frozen=True)
class SettlementsApi:
    journal: Journal
    admission: Admission
    adapters: Adapters
    manual_resolver: ManualResolver
    nodes: Nodes

    def build_routes(self) -> list[HttpRoute]:
        post = partial(HttpRoute, method="POST", access=Access.API, response_model=wire.SettlementRecord)
        return [
            post(
                path="/v1/settlements",
                handler=self.submit_settlements,
                operation_id="submit",
                body=Submission,
                headers=(wire.POSITION_HEADER,),
                response_model=wire.Submitted,
                status=202,
                max_body_bytes=MAX_SUBMISSION_BYTES,
            ),
            post(
                path="/v1/settlements/{id}/cancel",
                handler=self.cancel_settlement,
                operation_id="cancel",
                headers=(wire.POSITION_HEADER,),
            ),
            post(
                path="/v1/settlements/{id}/release",
                handler=self.release_settlement,
                operation_id="release",
                access=Access.OPERATOR,
                body=wire.Release,
            ),
            post(
                path="/v1/settlements/{id}/acknowledge",
                handler=self.acknowledge_success,
                operation_id="acknowledge",
            ),
            post(
                path="/v1/resolve",
                handler=self.resolve_settlement,
                operation_id="resolve",
                body=wire.ResolveRequest,
                response_model=wire.Resolution,
            ),
        ]

    async def submit_settlements(self, request: HttpRequest) -> web.Response:
        """Store all of the settlements or none, and reply at once. A known id returns what is stored."""
        await check_position(request, self.journal)
        with translate_errors():
            settlements, errors = await self._prepare_submission(request.content)
            for index in await find_calls_needing_id(settlements, self.journal, self.nodes):
                errors.setdefault(index, HttpError(400, NEEDS_ID_DETAIL, field="id"))
            try:
                # A stored settlement may still mine, so it is returned even if `errors` has its index.
                stored, position = await self.admission.submit_settlements(settlements, refused=errors)
            except CapacityError as error:
                if error.index is None:
                    raise
                raise errors[error.index].prefix_field(f"settlements[{error.index}]") from None
        return build_json_response(
            {"settlements": list(map(views.build_settlement, stored)), "position": str(position)}, 202
        )

    async def cancel_settlement(self, request: HttpRequest) -> wire.SettlementRecord:
        """Reject an unsigned settlement, or start cancelling a signed one. A new id becomes a tombstone."""
        id = request.parse_path(IdPath).id
        await check_position(request, self.journal)
        with translate_errors():
            # Clients retry rejected cancels, which must not compete with recovery for the write lock.
            await self.journal.dry_run_write(commands.cancel_settlement, id, request.operator)
            await self.journal.write(commands.cancel_settlement, id, request.operator)
        return await require_record(self.journal, id)

    async def release_settlement(self, request: HttpRequest) -> wire.SettlementRecord:
        """Accept an operator's release. It takes effect when the chain proves the drop."""
        id, reference = request.parse_path(IdPath).id, request.parse_body(wire.Release).reference
        with translate_errors():
            await self.journal.write(commands.release_settlement, id, str(request.operator), reference)
        return await require_record(self.journal, id)

    async def acknowledge_success(self, request: HttpRequest) -> wire.SettlementRecord:
        """Record that the caller has booked a success which `/execute` could not report."""
        id = request.parse_path(IdPath).id
        with translate_errors():
            await self.journal.write(commands.acknowledge_success, id, request.operator)
        return await require_record(self.journal, id)

    async def resolve_settlement(self, request: HttpRequest) -> wire.Resolution:
        """Query the chain now, apply the verdict, and return the evidence."""
        with translate_errors():
            return await self.manual_resolver(request.parse_body(wire.ResolveRequest))

    async def _prepare_submission(self, body: bytearray) -> tuple[list[NewSettlement], dict[int, HttpError]]:
        """Return the settlements and, by index, the errors that apply unless they are already stored."""
        try:
            items = parse_json(Submission, body).settlements
        except HttpError as error:
            raise await escalate_item_to_conflict(self.journal, error, body) from None
        finally:
            body.clear()
        settlements, errors, encoded_bytes = [], {}, 0
        for index, item in enumerate(items):
            try:
                settlement, policy_error = await prepare_settlement(self.journal, self.adapters, item)
            except HttpError as error:
                raise error.prefix_field(f"settlements[{index}]") from None
            settlements.append(settlement)
            if policy_error:
                errors[index] = policy_error
            encoded_bytes += len(settlement.call.data)
            if index % 100 == 99 or encoded_bytes > YIELD_AFTER_BYTES:
                encoded_bytes = 0
                await asyncio.sleep(0)
        return settlements, errors
