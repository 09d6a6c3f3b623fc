"""Builds JSON responses, and converts domain errors to HTTP errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import orjson
from aiohttp import web

from surefill_executor.domain.errors import (
    CapacityError,
    ConflictError,
    HistoryUnreadError,
    InvalidRequestError,
    RejectedRequestError,
    UnknownIdError,
)
from surefill_infra.http import HttpError

_STATUS_BY_ERROR = {
    InvalidRequestError: 400,
    UnknownIdError: 404,
    ConflictError: 409,
    CapacityError: 503,
    HistoryUnreadError: 503,
}


def build_json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def to_http_error(error: RejectedRequestError) -> HttpError:
    return HttpError(_STATUS_BY_ERROR[type(error)], error.problem, field=error.field)


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Convert a `RejectedRequestError` to an `HttpError` whose field includes the item's index, if any."""
    try:
        yield
    except RejectedRequestError as error:
        http_error = to_http_error(error)
        raise (
            http_error if error.index is None else http_error.prefix_field(f"settlements[{error.index}]")
        ) from None
