"""Checks that precede every handler: origin, token, load and body size."""

import asyncio
import base64
import contextlib
import hmac
import time
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web

from surefill_infra.http.errors import HttpError
from surefill_infra.http.routes import Access, is_proxied
from surefill_infra.settings import ServiceSettings, is_loopback

BODY_TIMEOUT_S = 30
MAX_BUFFERED_BYTES = 128 * 2**20
"""Limit on the total size of all bodies that are being received."""
SMALL_BODY_BYTES = 64 * 2**10
"""Smaller bodies are exempt from that limit, so that large ones cannot starve a single match or order."""

_JSON = "application/json"
_NO_TIMEOUT = contextlib.nullcontext()


class BodyNotReceivedError(HttpError):
    """The body was not received. It may have been valid, so the request's content is unknown."""


class Caller(NamedTuple):
    operator: str | None = None
    read_only: bool = False


class Guards:
    def __init__(self, settings: ServiceSettings) -> None:
        self._settings = settings
        self._on_loopback = is_loopback(settings.host)
        self._allowed_hosts = {host.lower() for host in settings.allowed_hosts}
        self._api_token = settings.api_token.get_secret_value().encode() if settings.api_token else None
        self._read_token = settings.read_token.get_secret_value().encode() if settings.read_token else None
        self._operators = {
            accepted.encode(): name
            for token, name in settings.get_operators_by_token().items()
            for accepted in (token, f"{name}:{token}")  # Also accept the whole `name:token` entry.
        }
        self._second, self._requests, self._connections = 0, dict[str | None, int](), 0
        self._buffered_bytes = 0
        self._known_host = "localhost"
        """The last valid `Host`, cached to avoid parsing it for each request."""
        self.count_connections: Callable[[], int] = lambda: 0
        self.stopping = False

    def check_origin(self, request: web.Request) -> None:
        """Reject cross-site requests from the operator's browser, including by DNS rebinding."""
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        if self._on_loopback and host != self._known_host:
            if not is_loopback(name := _parse_hostname(f"//{host}")) and name not in self._allowed_hosts:
                raise HttpError(403, "is not a name of this service; add it to ALLOWED_HOSTS", field="Host")
            self._known_host = host
        if (
            origin
            and origin.partition("://")[2] != host
            and _parse_hostname(origin) not in self._allowed_hosts
        ):
            raise HttpError(403, "is another site; add it to ALLOWED_HOSTS", field="Origin")

    def authorize_request(self, request: web.Request, access: Access) -> Caller:
        if access is Access.PUBLIC:
            return Caller()
        token = _parse_token(request.headers.get("Authorization", ""))
        names = [
            name
            for operator_token, name in self._operators.items()
            if hmac.compare_digest(operator_token, token)
        ]
        if names:
            return Caller(operator=names[0])
        if self._read_token and hmac.compare_digest(self._read_token, token):
            if access is not Access.READ:
                raise HttpError(403, "READ_TOKEN does not allow this request", field="Authorization")
            return Caller(read_only=True)
        is_api = self._api_token is not None and hmac.compare_digest(self._api_token, token)
        if access in (Access.READ, Access.API):
            if is_api or self._api_token is None:
                return Caller()
        elif access is Access.STAFF and self._is_local_without_tokens(request):
            return Caller()
        elif is_api or not self._operators:
            raise HttpError(403, "this needs an operator's token, one of the service's OPERATOR_TOKENS")
        raise HttpError(401, "the token is missing or wrong", field="Authorization")

    def _is_local_without_tokens(self, request: web.Request) -> bool:
        # A proxy connects from loopback too, and may rewrite `Host`. `ALLOWED_HOSTS` says that there is one.
        is_exposed = not self._on_loopback or self._allowed_hosts or is_proxied(request)
        return not (is_exposed or self._api_token or self._operators)

    def detect_overload(self, request: web.Request) -> HttpError | None:
        if self.stopping:
            return HttpError(503, "the service is stopping")
        if (second := int(time.monotonic())) != self._second:
            self._second, self._requests, self._connections = second, {}, self.count_connections()
        count = self._requests[request.remote] = self._requests.get(request.remote, 0) + 1
        if count > self._settings.max_requests_per_s:
            return HttpError(
                429, f"over {self._settings.max_requests_per_s} requests a second from one address"
            )
        if self._connections > self._settings.max_connections:
            return HttpError(503, f"over {self._settings.max_connections} connections are open")
        return None

    async def read_body(self, request: web.Request, limit: int) -> bytearray:
        if not request.body_exists:
            return bytearray()
        if request.headers.get("Content-Type") != _JSON and request.content_type != _JSON:
            raise HttpError(415, "must be application/json", field="Content-Type")
        body = bytearray()
        try:
            async with _NO_TIMEOUT if request.content.is_eof() else asyncio.timeout(BODY_TIMEOUT_S):
                while max(len(body), request.content_length or 0) <= limit:
                    if not (chunk := await request.content.readany()):
                        return body
                    body += chunk
                    self._buffered_bytes += len(chunk)
                    is_over_capacity = (
                        self._buffered_bytes > MAX_BUFFERED_BYTES and len(body) > SMALL_BODY_BYTES
                    )
                    if is_over_capacity and not request.content.is_eof():
                        raise BodyNotReceivedError(503, "too many large bodies are arriving at once")
        except TimeoutError:
            raise BodyNotReceivedError(
                408, f"did not arrive within {BODY_TIMEOUT_S} s", field="body"
            ) from None
        except ConnectionError:
            raise BodyNotReceivedError(400, "was cut short", field="body") from None
        except web.RequestPayloadError:
            raise HttpError(400, "was cut short or wrongly encoded", field="body") from None
        finally:
            self._buffered_bytes -= len(body)
        raise HttpError(413, f"is larger than {limit} bytes", field="body")


def _parse_hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _parse_token(header: str) -> bytes:
    scheme, _, value = header.strip().partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2]
        return value.strip().encode() if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""
