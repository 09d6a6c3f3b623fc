"""CORS for web pages on `ALLOWED_HOSTS`. They can call the traders' routes, but cannot send a token.

`ALLOWED_HOSTS` lists host names for any scheme and port, which aiohttp-cors's exact origins cannot express.
"""

from aiohttp import web
from aiohttp.typedefs import Handler

from surefill_infra.http import HttpError
from surefill_infra.http.guards import Guards
from surefill_infra.settings import ServiceSettings
from surefill_matcher.interface.wire import OWNER_HEADER

_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": f"Content-Type, {OWNER_HEADER}",
    "Access-Control-Max-Age": "7200",
}


def allow_origins(app: web.Application, settings: ServiceSettings) -> None:
    if settings.allowed_hosts:
        policy = CorsPolicy(Guards(settings))
        app.middlewares.insert(0, policy.handle_preflight)
        app.on_response_prepare.append(policy.add_headers)


class CorsPolicy:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards

    @web.middleware
    async def handle_preflight(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._find_allowed_origin(request):
            return web.Response(status=204, headers=_PREFLIGHT_HEADERS)
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if origin := self._find_allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After"

    def _find_allowed_origin(self, request: web.Request) -> str | None:
        if origin := request.headers.get("Origin"):
            try:
                self._guards.check_origin(request)
            except HttpError:
                return None
        return origin
