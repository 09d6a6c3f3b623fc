"""The read API. It never writes, so it also serves a read-only store while no executor runs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from pydantic import BaseModel, Field

from surefill_executor.api.position import check_position
from surefill_executor.api.responses import to_http_error
from surefill_executor.domain.errors import UnknownIdError
from surefill_executor.interface import wire
from surefill_executor.journal import queries, rows
from surefill_executor.journal.store import Journal
from surefill_executor.read_model import records
from surefill_infra.db import Database
from surefill_infra.http import Access, HttpRequest, HttpRoute


class IdPath(BaseModel, frozen=True):
    id: wire.Id


class EndQuery(BaseModel, frozen=True):
    wait_ms: Annotated[int, Field(ge=0)] = 0


class ReadApi:
    def __init__(self, journal: Journal, read_status: Callable[[], Awaitable[wire.Status]]) -> None:
        self._journal, self._read_status = journal, read_status

    def build_routes(self) -> list[HttpRoute]:
        get = partial(HttpRoute, method="GET", access=Access.READ)
        return [
            get(
                path="/v1/settlements",
                handler=self.list_settlements,
                query=wire.ListQuery,
                response_model=wire.Page,
            ),
            get(
                path="/v1/settlements/{id}",
                handler=self.get_settlement,
                query=EndQuery,
                headers=(wire.POSITION_HEADER,),
                response_model=wire.SettlementRecord,
            ),
            HttpRoute(
                method="POST",
                path="/v1/lookup",
                handler=self.look_up_settlements,
                operation_id="look_up",
                access=Access.READ,
                body=wire.LookupRequest,
                headers=(wire.POSITION_HEADER,),
                response_model=wire.Lookup,
            ),
            get(
                path="/v1/transactions",
                handler=self.list_transactions,
                operation_id="transactions",
                query=wire.TransactionsQuery,
                response_model=wire.TransactionPage,
            ),
            get(
                path="/v1/status", handler=self.get_status, operation_id="status", response_model=wire.Status
            ),
        ]

    async def list_settlements(self, request: HttpRequest) -> wire.Page:
        """List settlements. Pass `next_cursor` as `cursor` for the next page."""
        return await self._journal.read(records.read_settlement_page, request.parse_query(wire.ListQuery))

    async def get_settlement(self, request: HttpRequest) -> wire.SettlementRecord:
        """Return a settlement with its attempts and history. Wait up to `wait_ms` for a terminal state."""
        id = request.parse_path(IdPath).id
        wait_ms = min(request.parse_query(EndQuery).wait_ms, wire.MAX_WAIT_MS)
        await check_position(request, self._journal)
        if wait_ms and (settlement := await self._journal.read(queries.find_by_id, id)):
            await self._journal.feed.wait_for_outcome(settlement, wait_ms / 1000)
        return await require_record(self._journal, id)

    async def look_up_settlements(self, request: HttpRequest) -> wire.Lookup:
        """Read many settlements by id. It changes nothing, whereas posting a held id releases it."""
        await check_position(request, self._journal)
        return await self._journal.read(records.look_up_settlements, request.parse_body(wire.LookupRequest))

    async def list_transactions(self, request: HttpRequest) -> wire.TransactionPage:
        """List mined transactions and their costs. Pass `next_cursor` as `cursor` for the next page."""
        query = request.parse_query(wire.TransactionsQuery)
        return await self._journal.read(records.read_transaction_page, query)

    async def get_status(self, request: HttpRequest) -> wire.Status:
        """Return the counts of open settlements, and the state of the keys, nodes and alerts."""
        return await self._read_status()


async def build_read_routes(database: Database) -> list[HttpRoute]:
    """Return the read API's routes for a store that no executor in this process uses."""
    journal = Journal(database, await database.read(rows.read_header))
    return ReadApi(journal, lambda: journal.read(records.read_stored_status, journal.now())).build_routes()


async def require_record(journal: Journal, id: str) -> wire.SettlementRecord:
    """Return the record of settlement `id`, or raise a 404."""
    if (record := await journal.read(records.read_record, id)) is None:
        raise to_http_error(UnknownIdError())
    return record
