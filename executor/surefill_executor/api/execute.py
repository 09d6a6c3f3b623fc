"""The routes that wait for a settlement's outcome. Each reply must make a deployed caller act correctly.

Such a caller finalizes on an overfill marker in any error, releases on any other error or non-2xx, and
finalizes on a 2xx without a hash. So an error is sent only when the call provably cannot mine.
"""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, assert_never

from aiohttp import web
from pydantic import BaseModel, Field

from surefill_executor.adapters.registry import Adapters
from surefill_executor.api.position import check_position
from surefill_executor.api.request_preparation import escalate_to_conflict, extract_id, prepare_settlement
from surefill_executor.api.responses import build_json_response, to_http_error
from surefill_executor.domain.errors import ConflictError, HistoryUnreadError, RejectedRequestError
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import Position, Reason, State
from surefill_executor.intake.admission import Admission
from surefill_executor.interface import wire
from surefill_executor.interface.requests import ActionRequest, CallRequest, Request
from surefill_executor.journal.store import Journal
from surefill_executor.read_model import views
from surefill_infra.db import StoreError
from surefill_infra.evm.values import ZERO_HASH
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute, is_proxied, parse_json

STORE_GRACE_S = 5
"""Added to the caller's wait to form the timeout for an unresponsive store."""
PROXIED_WAIT_MS = 50_000
"""Proxies time out after a minute by default, with an error that a deployed caller treats as a failure."""

_OVERFILL_NAME = re.compile("TM_FillLimitCrossed", re.IGNORECASE)
_OVERFILL_SELECTOR = re.compile("0xfea8(?=fa6f)", re.IGNORECASE)
_MISSPELLING_PATTERNS = {"id": re.compile("id|idempoten.*"), "depends_on": re.compile("depend.*")}


class WaitQuery(BaseModel, frozen=True):
    wait_ms: Annotated[int, Field(ge=1)] | None = None


class _IdempotencyKeyHeader(BaseModel, frozen=True):
    key: wire.Id | None = Field(alias="Idempotency-Key")


class _KeyedCallRequest(CallRequest, frozen=True):
    """Its id may be in the `Idempotency-Key` header alone."""

    id: wire.Id = ""


def mask_overfill_markers(text: str) -> str:
    """Applied to every error text, since a caller that finds either marker treats the match as filled."""
    return _OVERFILL_SELECTOR.sub(r"\g<0>_", _OVERFILL_NAME.sub("FillLimitExceeded", text))


def build_reply(settlement: Settlement, journal_identity: str) -> dict[str, Any]:
    """Return the JSON of a `wire.ExecuteReply`."""
    receipt_status: str | None
    fields = views.build_status(settlement)
    position = Position.from_time(journal_identity, settlement.version, settlement.updated_at)
    fields["position"] = str(position) if settlement.version else None
    match settlement.state:
        case State.SUCCESS:
            return fields | {"accepted": True, "receipt_status": "success"}
        case State.QUEUED | State.HELD | State.PENDING | State.UNCERTAIN:
            return fields | {
                "accepted": False,
                "receipt_status": "timeout",
                "tx_hash": settlement.tx_hash or ZERO_HASH,
            }
        case State.REVERTED:
            receipt_status = "reverted"
        case State.DROPPED | State.RELEASED:
            receipt_status = "dropped"
        case State.REJECTED:
            receipt_status = None
        case _:
            assert_never(settlement.state)
    error = f"Error: {settlement.detail}" if settlement.revert else f"{settlement.state}: {settlement.detail}"
    return fields | {
        "accepted": False,
        "receipt_status": receipt_status,
        "error": mask_overfill_markers(error),
    }


def _find_misspelled_field(unknown_fields: Iterable[str]) -> HttpError | None:
    """Ignoring a misspelt `id` or `depends_on` would lose the protection that the caller asked for."""
    for name in unknown_fields:
        for intended_name, pattern in _MISSPELLING_PATTERNS.items():
            if pattern.fullmatch(re.sub("[^a-z]", "", name.lower())):
                return HttpError(400, f"is not a field; did you mean {intended_name}?", field=name[:64])
    return None


@contextlib.contextmanager
def _defer_error(deferred_errors: list[HttpError]) -> Iterator[None]:
    """Collect a 400 in `deferred_errors`, to be sent only if the journal lacks the request's id."""
    try:
        yield
    except HttpError as error:
        if error.status != 400:
            raise
        deferred_errors.append(error)


async def _parse_body(
    request: HttpRequest,
    model: type[Request],
    key: str | None,
    journal: Journal,
    deferred_errors: list[HttpError],
) -> Request:
    """Parse and free the body. An unknown field goes to `deferred_errors`, and other errors are raised."""
    try:
        if request.body_error:
            raise request.body_error
        return parse_json(model, request.content)
    except HttpError as error:
        deferred_errors.append(error)
        with contextlib.suppress(HttpError):
            return parse_json(model, request.content, extra="ignore")
        raise await escalate_to_conflict(journal, error, key, extract_id(request.content)) from None
    finally:
        request.content.clear()


@dataclass(frozen=True)
class ExecuteApi:
    journal: Journal
    admission: Admission
    adapters: Adapters
    max_wait_ms: int

    def build_routes(self) -> list[HttpRoute]:
        unread = Settlement(0, "", 0, State.UNCERTAIN, detail="the request was not read; send it again")
        post = partial(
            HttpRoute,
            method="POST",
            access=Access.API,
            query=WaitQuery,
            headers=("Idempotency-Key", wire.POSITION_HEADER),
            response_model=wire.ExecuteReply,
            handles_overload=True,
            fallback_response=wire.ExecuteReply.model_validate(build_reply(unread, self.journal.identity)),
        )
        return [
            post(
                path="/execute", handler=self.settle_trade, operation_id="execute", body=wire.ExecuteRequest
            ),
            post(path="/", handler=self.settle_trade, body=wire.ExecuteRequest, response_model=None),
            post(path="/v1/calls", handler=self.settle_call, body=CallRequest),
            post(path="/v1/actions", handler=self.settle_actions, body=ActionRequest),
        ]

    async def settle_trade(self, request: HttpRequest) -> web.Response:
        """Settle one match, and wait up to `RECEIPT_TIMEOUT_MS` for the chain. Read `receipt_status`."""
        return await self._settle_request(request, wire.ExecuteRequest)

    async def settle_call(self, request: HttpRequest) -> web.Response:
        """Settle a call of a function in the contracts file. It waits and replies as `/execute` does."""
        has_key = request.request.headers.get("Idempotency-Key", "").strip()
        return await self._settle_request(request, _KeyedCallRequest if has_key else CallRequest)

    async def settle_actions(self, request: HttpRequest) -> web.Response:
        """Settle signed actions of a module in `ACTION_MODULES`. It waits and replies as `/execute` does."""
        return await self._settle_request(request, ActionRequest)

    async def _settle_request(self, request: HttpRequest, model: type[Request]) -> web.Response:
        # These errors are sent only once the journal shows that the id is new, since a repeat may mine.
        deferred_errors: list[HttpError] = []
        journal, wait_ms, key = self.journal, None, None
        with _defer_error(deferred_errors):
            wait_ms = request.parse_query(WaitQuery).wait_ms if request.request.query_string else None
        with _defer_error(deferred_errors):
            if header := request.request.headers.get("Idempotency-Key", "").strip():
                key = request.validate_values(_IdempotencyKeyHeader, {"Idempotency-Key": header}).key
        max_wait_ms = self.max_wait_ms
        if not wait_ms and is_proxied(request.request):
            max_wait_ms = min(max_wait_ms, PROXIED_WAIT_MS)
        wait_s = min(wait_ms or max_wait_ms, max_wait_ms) / 1000
        id, summary = key or "", b"{}"
        try:
            async with asyncio.timeout(wait_s + STORE_GRACE_S):
                body = await _parse_body(request, model, key, journal, deferred_errors)
                id = key or body.id or ""
                new, policy_error = await prepare_settlement(journal, self.adapters, body, key)
                id, summary = new.id, new.call.summary
                spelling_error = _find_misspelled_field(body.model_extra or ())
                deferred_errors += filter(None, (policy_error, spelling_error, request.overload))
                del body  # Thousands of callers may be waiting.
                with _defer_error(deferred_errors):
                    await check_position(request, journal)
                settlement = await self.admission.execute_settlement(
                    new, wait_s, only_known=bool(deferred_errors)
                )
        except (StoreError, TimeoutError, HistoryUnreadError) as error:
            # The journal cannot show whether the id may mine, so the caller must keep its reservation.
            cause = (
                error.__cause__
                if isinstance(error.__cause__, HttpError)
                else next(iter(deferred_errors), None)
            )
            detail = f"it will be refused unless it is a repeat: {cause}" if cause else None
            settlement = Settlement(0, id, 0, State.UNCERTAIN, summary=summary, detail=detail)
        except RejectedRequestError as error:
            if deferred_errors and not isinstance(error, ConflictError):
                raise deferred_errors[0] from None
            raise to_http_error(error) from None
        if settlement.reason is Reason.NEEDS_ID:
            raise HttpError(400, str(settlement.detail), field="id")
        return build_json_response(build_reply(settlement, journal.identity))
