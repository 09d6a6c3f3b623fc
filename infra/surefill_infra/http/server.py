"""Builds an aiohttp application from routes, and serves it."""

import asyncio
import contextlib
import functools
import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from http import HTTPStatus

import structlog
from aiohttp import web
from pydantic import BaseModel

from surefill_infra.alerts import Alerts
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.http.errors import HttpError, RefusalBody
from surefill_infra.http.guards import BodyNotReceivedError, Guards
from surefill_infra.http.openapi import build_document
from surefill_infra.http.routes import Access, HttpRequest, HttpRoute, build_response
from surefill_infra.settings import ServiceSettings

log = structlog.get_logger()

SHUTDOWN_TIMEOUT_S = 3
STREAM_BUFFER_BYTES = 2**17
BACKLOG = 16384
ACCEPTS_PER_ITERATION = 8
"""With more, a burst is accepted before any of it is served. With fewer, a busy loop accepts slowly."""
_ANY_PATH = r"/{path:[\s\S]*}"


class _Dispatcher:
    """Passes each request through the guards to the current handler of its route."""

    def __init__(self, guards: Guards, alerts: Alerts, mask_text: Callable[[str], str]) -> None:
        self.guards, self._alerts, self._mask_text = guards, alerts, mask_text
        self.routes: dict[tuple[str, str], HttpRoute] = {}

    async def handle_request(self, key: tuple[str, str], request: web.Request) -> web.StreamResponse:
        route = self.routes[key]
        try:
            result = await self._call_handler(key, request)
            return build_response(result, route.status) if isinstance(result, BaseModel) else result
        except BodyNotReceivedError as error:
            failure: HttpError = error
        except HttpError as error:
            return self.build_error_response(error)
        except web.HTTPException as error:
            return self.build_error_response(HttpError(error.status, error.reason))
        except Unavailable as error:
            failure = HttpError(503, str(error))
        except ConnectionError:
            failure = HttpError(400, "the connection was closed")
        except Exception as error:
            self._alerts.report_bug(f"{route.method} {route.path}", error)
            failure = HttpError(500, "internal error; the outcome of this request is unknown")
        if route.fallback_response is None:
            return self.build_error_response(failure)
        log.warning("request_undecided", path=route.path, cause=str(failure))
        response = build_response(route.fallback_response, route.status)
        response.force_close()
        return response

    async def _call_handler(
        self, key: tuple[str, str], request: web.Request
    ) -> BaseModel | web.StreamResponse:
        guards, route = self.guards, self.routes[key]
        guards.check_origin(request)
        overload = guards.detect_overload(request)
        if overload and not route.handles_overload:
            raise overload
        operator, read_only = guards.authorize_request(request, route.access)
        try:
            content, body_error = await guards.read_body(request, route.max_body_bytes), None
        except HttpError as error:
            if isinstance(error, BodyNotReceivedError) or not route.handles_overload:
                raise
            content, body_error = bytearray(), error
        # The routes may have been replaced while the body arrived.
        return await self.routes[key].handler(
            HttpRequest(
                request=request,
                content=content,
                operator=operator,
                overload=overload,
                read_only=read_only,
                body_error=body_error,
            )
        )

    async def reject_unknown_route(self, path: str, request: web.Request) -> web.Response:
        methods = sorted(method for method, route_path in self.routes if route_path == path)
        status = HTTPStatus.METHOD_NOT_ALLOWED if methods else HTTPStatus.NOT_FOUND
        response = self.build_error_response(
            HttpError(status, f"{status.phrase}; /openapi.json lists the routes")
        )
        if methods:
            response.headers["Allow"] = ",".join(methods)
        return response

    def build_error_response(self, error: HttpError) -> web.Response:
        mask = self._mask_text
        body = RefusalBody(error=mask(str(error)), field=error.field and mask(error.field))
        response = build_response(body, error.status)
        if error.status in (429, 503):
            response.headers["Retry-After"] = "1"
            response.force_close()
        if error.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


_DISPATCHER = web.AppKey("dispatcher", _Dispatcher)


def build_application(
    service: str,
    routes: Sequence[HttpRoute],
    settings: ServiceSettings,
    alerts: Alerts,
    mask_text: Callable[[str], str] = str,
) -> web.Application:
    """Build the application, with `/openapi.json` added. `mask_text` is applied to every error message."""
    dispatcher = _Dispatcher(Guards(settings), alerts, mask_text)

    get_document = functools.cache(lambda: build_document(service, list(dispatcher.routes.values())))

    async def get_openapi(request: HttpRequest) -> web.Response:
        return web.json_response(get_document())

    app = web.Application()
    app[_DISPATCHER] = dispatcher
    app.on_response_prepare.append(_unbuffer_streams)
    openapi_route = HttpRoute(method="GET", path="/openapi.json", handler=get_openapi, access=Access.PUBLIC)
    replace_routes(app, [*routes, openapi_route])
    for method, path in dispatcher.routes:
        handler = functools.partial(dispatcher.handle_request, (method, path))
        app.router.add_route(method, _to_router_pattern(path), handler)
    # Catch-all routes avoid a middleware, which would add overhead to every request.
    for path in [*dict.fromkeys(path for _, path in dispatcher.routes), _ANY_PATH]:
        app.router.add_route(
            "*", _to_router_pattern(path), functools.partial(dispatcher.reject_unknown_route, path)
        )
    return app


def _to_router_pattern(path: str) -> str:
    """Let each path parameter match a whole segment. By default aiohttp excludes `{` and `}`."""
    return re.sub(r"\{(\w+)}", r"{\1:[^/]+}", path)


def replace_routes(app: web.Application, routes: Sequence[HttpRoute]) -> None:
    """Replace the handlers of existing paths. The socket stays open, and running requests continue."""
    app[_DISPATCHER].routes.update({(route.method, route.path): route for route in routes})


async def _unbuffer_streams(request: web.Request, response: web.StreamResponse) -> None:
    """Disable nginx's buffering of streams, and cap the send buffer, which Linux would grow to 4 MB."""
    if response.headers.get("Content-Type") == "text/event-stream":
        response.headers["X-Accel-Buffering"] = "no"
        if connection := request.get_extra_info("socket"):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, STREAM_BUFFER_BYTES)


@contextlib.asynccontextmanager
async def serve_application(
    app: web.Application, settings: ServiceSettings, drain: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    """Serve `app`. On exit, reject new requests, and call `drain` to complete the pending ones.

    A handler is cancelled when its client disconnects.
    """
    guards = app[_DISPATCHER].guards
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_TIMEOUT_S,
        keepalive_timeout=120,
    )
    await runner.setup()
    try:
        try:
            await _bind_sockets(runner, settings.host, settings.port)
        except (OSError, UnicodeError) as error:
            # A host that does not resolve is not quoted, since it may be a secret in the wrong setting.
            if (error_number := getattr(error, "errno", None) or 0) <= 0:
                raise SetupError("HOST: is neither an address nor a known name") from None
            address = f"{settings.host}:{settings.port}"
            raise SetupError(f"HOST, PORT: cannot listen on {address}: {os.strerror(error_number)}") from None
        guards.count_connections = lambda: len(runner.server.connections) if runner.server else 0
        yield
        guards.stopping = True
        await drain()
    finally:
        await runner.cleanup()


async def _bind_sockets(runner: web.AppRunner, host: str, port: int) -> None:
    """Duplicate each listening socket, since uvloop accepts one connection per descriptor per iteration."""
    bound = await asyncio.get_running_loop().create_server(asyncio.Protocol, host, port, start_serving=False)
    with contextlib.closing(bound):
        for bound_socket in list(bound.sockets) * ACCEPTS_PER_ITERATION:
            listener = socket.fromfd(bound_socket.fileno(), bound_socket.family, bound_socket.type)
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
