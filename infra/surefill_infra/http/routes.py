"""Route declarations: access level and models, from which the guards and OpenAPI are derived."""

import enum
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, ValidationError

from surefill_infra.http.errors import HttpError, Model, parse_json

MAX_BODY_BYTES = 2**20
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")


class Access(enum.Enum):
    PUBLIC = enum.auto()
    READ = enum.auto()
    """Any of the service's tokens, `READ_TOKEN` included. Open while no `API_TOKEN` is set."""
    API = enum.auto()
    """The API token or an operator's. Open while no `API_TOKEN` is set."""
    STAFF = enum.auto()
    """An operator's token. While no token is set, it is open to this machine, but not through a proxy."""
    OPERATOR = enum.auto()
    """An operator's token, always: the request is recorded under a name."""


@dataclass(slots=True, kw_only=True)
class HttpRequest:
    """A request that has passed the guards."""

    request: web.Request
    content: bytearray
    operator: str | None
    overload: HttpError | None
    """Only with `handles_overload`: the error with which to reject new work, if overloaded."""
    read_only: bool = False
    """The caller has only `READ_TOKEN`, so the handler must change nothing."""
    body_error: HttpError | None = None
    """Only with `handles_overload`: why the body was not read, such as its size or media type."""

    def parse_body(self, model: type[Model]) -> Model:
        """Parse the body and free its bytes, since thousands of requests may be pending. Call it once."""
        try:
            return parse_json(model, self.content)
        finally:
            self.content.clear()

    def parse_query(self, model: type[Model]) -> Model:
        values = {name: value.strip() for name, value in self.request.query.items() if value.strip()}
        return self.validate_values(model, values)

    def parse_path(self, model: type[Model]) -> Model:
        return self.validate_values(model, self.request.match_info)

    @staticmethod
    def validate_values(model: type[Model], values: Mapping[str, str]) -> Model:
        try:
            return model.model_validate(dict(values))
        except ValidationError as error:
            raise HttpError.from_validation_error(error) from None


@dataclass(frozen=True, kw_only=True)
class HttpRoute:
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[[HttpRequest], Awaitable[BaseModel | web.StreamResponse]]
    """Its docstring describes the route in OpenAPI. A model that it returns is sent with `status`."""
    access: Access
    operation_id: str | None = None
    """The `operationId` in OpenAPI. Defaults to the name of `handler`."""
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    headers: tuple[str, ...] = ()
    response_model: type[BaseModel] | str | None = None
    """A model or a media type. With None, the route is omitted from OpenAPI."""
    status: int = 200
    max_body_bytes: int = MAX_BODY_BYTES
    handles_overload: bool = False
    """Pass overload and body errors to the handler, for a route whose callers would misread an error status.
    """
    fallback_response: BaseModel | None = None
    """Sent with `status` instead of an error, if the body was not received or the handler failed."""


def is_proxied(request: web.Request) -> bool:
    """Return whether `request` appears to be proxied. With nginx's defaults, the only sign is HTTP/1.0."""
    return request.version < (1, 1) or any(map(request.headers.__contains__, _PROXY_HEADERS))


def build_response(model: BaseModel, status: int = 200) -> web.Response:
    body = model.__pydantic_serializer__.to_json(model)
    return web.Response(body=body, status=status, content_type="application/json")
