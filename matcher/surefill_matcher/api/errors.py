"""Maps each of the domain's rejections to an HTTP status."""

import contextlib
from collections.abc import AsyncIterator

from surefill_infra.errors import Unavailable
from surefill_infra.http import HttpError
from surefill_matcher.domain.errors import (
    CapacityError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    RejectionError,
)
from surefill_matcher.interface import wire

_STATUS = {InvalidRequestError: 400, NotFoundError: 404, ConflictError: 409, CapacityError: 503}


def to_http_error(rejection: RejectionError) -> HttpError:
    return HttpError(_STATUS[type(rejection)], rejection.problem, field=rejection.field)


def to_item_refusal(error: HttpError | RejectionError | Unavailable) -> wire.ItemRefusal:
    if isinstance(error, Unavailable):
        return wire.ItemRefusal(status=503, error=str(error), field=None)
    http_error = to_http_error(error) if isinstance(error, RejectionError) else error
    return wire.ItemRefusal(status=http_error.status, error=str(http_error), field=http_error.field)


@contextlib.asynccontextmanager
async def translate_rejections() -> AsyncIterator[None]:
    try:
        yield
    except RejectionError as rejection:
        raise to_http_error(rejection) from None
