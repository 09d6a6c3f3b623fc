"""Operator routes that only read the store. A handler's docstring is its description in OpenAPI."""

import time
from collections.abc import Callable
from functools import partial

from pydantic import BaseModel

from surefill_executor.interface.wire import Id
from surefill_infra.db import Database
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute
from surefill_matcher.interface import wire
from surefill_matcher.read_model import reports, views
from surefill_matcher.store import loading


class IdPath(BaseModel):
    id: Id


class ReportApi:
    """Needs no running matcher, so commands also serve these routes in-process on a read-only store."""

    def __init__(self, get_database: Callable[[], Database]) -> None:
        """`get_database` is called for each request, since the service reopens its store after a rollback."""
        self._get_database = get_database

    def build_routes(self) -> list[HttpRoute]:
        get = partial(HttpRoute, method="GET", access=Access.STAFF)
        paged = partial(get, query=wire.PageQuery)
        return [
            paged(path="/v1/reservations", handler=self.list_reservations, response_model=wire.Reservations),
            paged(path="/v1/audit/fills", handler=self.list_audit_fills, response_model=wire.BookedFills),
            paged(path="/v1/audit/orders", handler=self.list_audit_orders, response_model=wire.Parties),
            get(path="/v1/audit/orders/{id}", handler=self.get_audit_order, response_model=wire.Order),
            paged(path="/v1/audit/log", handler=self.list_audit_log, response_model=wire.AuditRows),
        ]

    async def list_reservations(self, request: HttpRequest) -> wire.Reservations:
        """List the reservations and why each is pending, oldest first."""
        query = request.parse_query(wire.PageQuery)
        return await self._get_database().read(
            partial(reports.read_reservations, query=query, now=time.time())
        )

    async def list_audit_fills(self, request: HttpRequest) -> wire.BookedFills:
        """List every booked fill, with both of its orders."""
        query = request.parse_query(wire.PageQuery)
        return await self._get_database().read(partial(reports.read_booked_fills, query=query))

    async def list_audit_orders(self, request: HttpRequest) -> wire.Parties:
        """List every order's filled and reserved amounts."""
        query = request.parse_query(wire.PageQuery)
        return await self._get_database().read(partial(reports.read_order_totals, query=query))

    async def get_audit_order(self, request: HttpRequest) -> wire.Order:
        """Return any order, whether or not it has traded."""
        order_id = request.parse_path(IdPath).id
        if not (orders := await self._get_database().read(partial(loading.read_orders, ids=[order_id]))):
            raise HttpError(404, "belongs to no order", field="order_id")
        return views.build_order(orders[0])

    async def list_audit_log(self, request: HttpRequest) -> wire.AuditRows:
        """List corrections, forced releases and orphans."""
        query = request.parse_query(wire.PageQuery)
        return await self._get_database().read(partial(reports.read_audit_log, query=query))
