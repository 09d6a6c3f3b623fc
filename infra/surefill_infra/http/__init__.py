"""The HTTP layer of both services: routes, errors, guards and OpenAPI."""

from surefill_infra.http.errors import HttpError, parse_json
from surefill_infra.http.routes import Access, HttpRequest, HttpRoute, build_response, is_proxied
from surefill_infra.http.server import build_application, replace_routes, serve_application

__all__ = [
    "Access",
    "HttpError",
    "HttpRequest",
    "HttpRoute",
    "build_application",
    "build_response",
    "is_proxied",
    "parse_json",
    "replace_routes",
    "serve_application",
]
