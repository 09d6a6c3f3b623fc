"""The base of both services' clients. Network failures are returned as `Unknown`, never raised."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import aiohttp
import orjson
from pydantic import BaseModel

Model = TypeVar("Model", bound=BaseModel)
ResponseT = TypeVar("ResponseT")

RETRY_DELAYS_S = (0.1, 0.5, 1.0, 2.0, 4.0)
"""In total, these delays exceed a restart or a failover to a standby."""

TRANSPORT_ERRORS = (aiohttp.ClientError, OSError, ValueError)
"""A broken connection, a timeout, or a reply that cannot be parsed."""


@dataclass(frozen=True, slots=True)
class Unknown:
    """No valid response arrived. The request may or may not have taken effect, so retry it."""

    cause: str


@dataclass(frozen=True, slots=True)
class Refused:
    """This request had no effect. That implies nothing about an earlier request with the same id."""

    status: int
    error: str
    field: str | None = dataclasses.field(default=None, compare=False)
    """The invalid part of the request, such as `settlements[3].actions`. `error` begins with it."""


class JsonClient:
    """Owns one HTTP session. Close it, or use it with `async with`."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout_s: float = 10,
        retry_pauses_s: Sequence[float] = RETRY_DELAYS_S,
        session: aiohttp.ClientSession | None = None,
    ) -> None:
        self._url, self._timeout_s, self._retry_pauses_s = url.rstrip("/"), timeout_s, retry_pauses_s
        token_in_url = "@" in url
        self._headers = {"Authorization": f"Bearer {token}"} if token and not token_in_url else {}
        self._session = session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def _send_request(
        self,
        method: str,
        path: str,
        model: type[Model],
        body: BaseModel | bytes | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        wait_s: float = 0,
    ) -> Model | Refused | Unknown:
        """Send one request. `wait_s`, the server's long-poll time, is added to the timeout."""
        try:
            async with self._session.request(
                method,
                self._url + path,
                params={name: value for name, value in (query or {}).items() if value is not None},
                data=to_json(body) if isinstance(body, BaseModel) else body,
                headers={"Content-Type": "application/json", **self._headers, **(headers or {})},
                timeout=aiohttp.ClientTimeout(total=self._timeout_s + wait_s),
                allow_redirects=False,
            ) as reply:
                content = await reply.read()
            if 200 <= reply.status < 300:
                return model.model_validate_json(content)
            return parse_error_response(reply.status, content)
        except TRANSPORT_ERRORS as error:
            return Unknown(type(error).__name__)

    async def _retry_while_unknown(
        self, send: Callable[[], Awaitable[ResponseT]], wait_s: float = 0
    ) -> ResponseT:
        """Retry `send` while it returns `Unknown`. No attempt starts after the timeout plus `wait_s`."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._timeout_s + wait_s
        response = await send()
        for delay_s in self._retry_pauses_s:
            if not isinstance(response, Unknown) or clock() + delay_s >= deadline:
                break
            await asyncio.sleep(delay_s)
            response = await send()
        return response


def to_json(model: BaseModel) -> bytes:
    return model.__pydantic_serializer__.to_json(model, exclude_none=True)


def is_client_error(status: int) -> bool:
    return 400 <= status < 500 and status not in (408, 429)


def parse_error_response(status: int, content: bytes) -> Refused | Unknown:
    """Return `Refused` only for a 4xx in the service's format, since any other may come from a gateway."""
    try:
        body = orjson.loads(content)
        error, field = body["error"], body.get("field")
    except (ValueError, KeyError, TypeError):
        return Unknown(f"HTTP {status}")
    if is_client_error(status) and isinstance(error, str):
        return Refused(status, error, field if isinstance(field, str) else None)
    return Unknown(f"HTTP {status}: {error}")
