"""The route table and the trading handlers. A handler's docstring is its description in OpenAPI."""

import functools
from dataclasses import replace
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from pydantic import BaseModel

from surefill_executor.interface.wire import AlertStatus
from surefill_infra.alerts import Alerts
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute, build_response
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.api.metrics import MetricsCollector
from surefill_matcher.api.operator_routes import OperatorApi
from surefill_matcher.api.read_routes import ReadApi
from surefill_matcher.api.websocket import Connection
from surefill_matcher.domain.reservations import RESERVING
from surefill_matcher.interface import wire
from surefill_matcher.read_model import views
from surefill_matcher.settings import MatcherSettings

MAX_BODY_BYTES = 32 * 1024
MAX_BATCH_BYTES = 2**20

_OPERATION_IDS = {
    "place_order": "place",
    "cancel_orders": "cancel",
    "replace_order": "replace",
    "execute_batch": "batch",
    "list_markets": "markets",
    "get_health": "health",
    "get_readiness": "ready",
    "get_metrics": "metrics",
    "list_orders": "orders",
    "get_order": "order",
    "list_fills": "fills",
    "get_book": "book",
    "list_trades": "trades",
    "get_ticker": "ticker",
    "list_candles": "candles",
    "list_reservations": "reservations",
    "list_audit_fills": "audit_fills",
    "list_audit_orders": "audit_orders",
    "get_audit_order": "audit_order",
    "list_audit_log": "audit_log",
    "list_failing_owners": "owners",
    "release_reservation": "release",
}
"""The published `operationId` of each handler, from which generated clients name their methods."""


class Api:
    def __init__(self, settings: MatcherSettings, exchange: Exchange, alerts: Alerts) -> None:
        self._settings, self._exchange, self._alerts = settings, exchange, alerts
        self._registry = CollectorRegistry()
        self._registry.register(MetricsCollector(exchange, alerts))
        ProcessCollector(registry=self._registry)

    def build_routes(self) -> list[HttpRoute]:
        get = partial(HttpRoute, method="GET", access=Access.PUBLIC)
        post = partial(HttpRoute, method="POST", access=Access.PUBLIC, max_body_bytes=MAX_BODY_BYTES)
        create, pace_status = partial(post, status=201), partial(self._pace_route, "status")
        api_routes = [
            create(
                path="/v1/orders",
                handler=self.place_order,
                body=wire.OrderRequest,
                response_model=wire.Placed,
            ),
            post(
                path="/v1/orders/cancel",
                handler=self.cancel_orders,
                body=wire.CancelRequest,
                response_model=wire.Cancelled,
            ),
            create(
                path="/v1/orders/replace",
                handler=self.replace_order,
                body=wire.ReplaceRequest,
                response_model=wire.Replaced,
            ),
            post(
                path="/v1/orders/batch",
                handler=self.execute_batch,
                body=wire.BatchRequest,
                response_model=wire.BatchResult,
                max_body_bytes=MAX_BATCH_BYTES,
            ),
            pace_status(get(path="/v1/markets", handler=self.list_markets, response_model=wire.Markets)),
            get(path="/v1/ws", handler=self.serve_websocket),
            *ReadApi(self._exchange).build_routes(),
            *(self._pace_route("reports", route) for route in OperatorApi(self._exchange).build_routes()),
        ]
        # Health probes and scrapers add query parameters of their own, which are harmless.
        routes = [
            *map(_reject_unknown_parameters, api_routes),
            pace_status(get(path="/healthz", handler=self.get_health, response_model=wire.Health)),
            pace_status(get(path="/readyz", handler=self.get_readiness, response_model=wire.Health)),
            pace_status(
                get(
                    path="/metrics", handler=self.get_metrics, access=Access.READ, response_model="text/plain"
                )
            ),
        ]
        return [replace(route, operation_id=_OPERATION_IDS.get(route.handler.__name__)) for route in routes]

    async def place_order(self, request: HttpRequest) -> wire.Placed:
        """Place a signed order, and respond once it is stored. A repeated order returns the stored one."""
        return wire.construct_trusted(
            wire.Placed, order=await self._exchange.place_order(request.parse_body(wire.OrderRequest))
        )

    async def cancel_orders(self, request: HttpRequest) -> wire.Cancelled:
        """Cancel the free amount of one order, or of all of an owner's. A reserved amount may still fill."""
        return await self._exchange.cancel_orders(request.parse_body(wire.CancelRequest))

    async def replace_order(self, request: HttpRequest) -> wire.Replaced:
        """Cancel one order and place another in one commit. A rejected request does neither."""
        return await self._exchange.replace_order(request.parse_body(wire.ReplaceRequest))

    async def execute_batch(self, request: HttpRequest) -> wire.BatchResult:
        """Apply cancels, then replaces, then orders, in one commit. Each has its own result or error."""
        return await self._exchange.execute_batch(request.parse_body(wire.BatchRequest))

    async def list_markets(self, request: HttpRequest) -> wire.Markets:
        """List the markets, and the chain and contracts to sign for."""
        return wire.Markets(
            markets=list(self._exchange.markets.values()),
            chain_id=self._settings.chain_id,
            matching_address=self._settings.matching_address,
            trade_module_address=self._settings.trade_module_address[0],
        )

    async def serve_websocket(self, request: HttpRequest) -> web.WebSocketResponse:
        return await Connection(self._exchange).serve(request.request)

    async def get_health(self, request: HttpRequest) -> wire.Health:
        """Return 200 whenever requests are served, on a standby too."""
        commands, alerts = self._exchange.commands, self._alerts.get_active()
        return wire.Health(
            status="degraded" if alerts else "ok",
            role="active" if commands else "standby",
            open_orders=commands.ledger.live_order_count if commands else 0,
            rollback=views.get_rollback_status(commands.ledger) if commands else None,
            reservations=sum(r.stage in RESERVING for r in commands.ledger.reservations.values())
            if commands
            else 0,
            alerts=[AlertStatus(name=a.name, subject=a.subject, cause=a.cause) for a in alerts],
        )

    async def get_readiness(self, request: HttpRequest) -> wire.Health:
        """Return 200 on the active matcher and 503 on a standby, for load balancers."""
        self._exchange.require_active()
        return await self.get_health(request)

    async def get_metrics(self, request: HttpRequest) -> web.Response:
        """Return metrics in the Prometheus text format."""
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    def _pace_route(self, kind: str, route: HttpRoute) -> HttpRoute:
        async def build_route_response(request: HttpRequest) -> web.StreamResponse:
            result = await route.handler(request)
            return build_response(result, route.status) if isinstance(result, BaseModel) else result

        @functools.wraps(route.handler)
        async def handler(request: HttpRequest) -> web.StreamResponse:
            return await self._exchange.pacer.run(kind, partial(build_route_response, request))

        return replace(route, handler=handler)


def _reject_unknown_parameters(route: HttpRoute) -> HttpRoute:
    """Wrap `route`, since an ignored filter would return more than the caller asked for."""
    known_names = list(route.query.model_fields) if route.query else []

    @functools.wraps(route.handler)
    async def handler(request: HttpRequest) -> BaseModel | web.StreamResponse:
        for name in request.request.query if request.request.query_string else ():
            if name not in known_names:
                problem = f"is not a parameter of this route, which takes {', '.join(known_names) or 'none'}"
                raise HttpError(400, problem, field=name[:64])
            if len(set(request.request.query.getall(name))) > 1:
                raise HttpError(400, "is given more than once", field=name)
        return await route.handler(request)

    return replace(route, handler=handler)
