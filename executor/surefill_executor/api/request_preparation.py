"""Runs the adapters on a request, and checks its id in the journal before any error is sent.

A caller releases its reservation on a 400, so a request whose id has settled, or still may, never gets one.
It gets the stored settlement if it repeats the stored request, and a 409 otherwise.
"""

import contextlib
import re
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from sqlalchemy import Connection

from surefill_executor.adapters.abi import calls
from surefill_executor.adapters.registry import Adapters
from surefill_executor.domain import ids
from surefill_executor.domain.errors import HistoryUnreadError
from surefill_executor.domain.ids import NewSettlement
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import UNSETTLED
from surefill_executor.interface import wire
from surefill_executor.interface.requests import CallRequest, Request
from surefill_executor.journal import queries, rows
from surefill_executor.journal.store import Journal
from surefill_infra.http import HttpError, parse_json


def _parse_or_none(value: object, parse: ValidatorFunctionWrapHandler) -> object:
    with contextlib.suppress(ValidationError):
        return parse(value)
    return None


class _IdOnly(BaseModel, frozen=True):
    id: wire.Id | None = None


class _ItemIds(BaseModel, frozen=True):
    settlements: Annotated[
        list[Annotated[_IdOnly | None, WrapValidator(_parse_or_none)]], Field(max_length=wire.MAX_ITEMS)
    ]


async def prepare_settlement(
    journal: Journal, adapters: Adapters, request: Request, key: str | None = None
) -> tuple[NewSettlement, HttpError | None]:
    """Return the result of `Adapters.prepare_settlement`, or a placeholder for the call that it repeats.

    Raises `HistoryUnreadError` for a disallowed call that an earlier contracts file may have allowed, if the
    journal may lack it.
    """
    try:
        return adapters.prepare_settlement(request, key)
    except HttpError as error:
        if isinstance(request, CallRequest) and request.id in ("", key or request.id):
            stored, history_unread = await journal.read(_read_id_state, key or request.id)
            if not stored and history_unread:
                raise HistoryUnreadError from error
            if stored and calls.is_repeat(request, stored):
                return ids.build_repeat(stored.id, stored.fingerprint, stored.summary), error
        raise await escalate_to_conflict(journal, error, key, request.id) from None


async def escalate_to_conflict(journal: Journal, error: HttpError, *request_ids: str | None) -> HttpError:
    """Return a 409 if one of `request_ids` has settled or still may, and `error` otherwise."""
    for id in filter(None, request_ids):
        stored = await journal.read(queries.find_by_id, id)
        if stored and stored.state not in UNSETTLED:
            problem = f"is already used by an earlier request, whose state is {stored.state}"
            return HttpError(409, f"{problem}; this request is invalid: {error}", field="id")
    return error


def extract_id(body: bytearray) -> str | None:
    """Return the `id` of a request body that failed validation, if it has a valid one."""
    with contextlib.suppress(HttpError):
        return parse_json(_IdOnly, body).id
    return None


async def escalate_item_to_conflict(journal: Journal, error: HttpError, body: bytearray) -> HttpError:
    """Apply `escalate_to_conflict` to the item of a `Submission` body that `error` names."""
    if item_match := re.match(r"settlements\[(\d+)]", error.field or ""):
        with contextlib.suppress(HttpError):
            item = parse_json(_ItemIds, body).settlements[int(item_match[1])]
            if item and (conflict := await escalate_to_conflict(journal, error, item.id)) is not error:
                return conflict.prefix_field(item_match[0])
    return error


def _read_id_state(connection: Connection, id: str) -> tuple[Settlement | None, bool]:
    """Return the stored settlement and `history_unread`, from one snapshot."""
    return queries.find_by_id(connection, id), rows.read_header(connection).history_unread
