"""A typed client of the executor. No method raises for the network: `Unknown` is a result of its own."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, assert_never
from urllib.parse import quote

import aiohttp
import orjson
from pydantic import BaseModel

from surefill_executor.interface import wire
from surefill_executor.interface.requests import ActionRequest, CallRequest, Request
from surefill_executor.interface.wire import Position, State
from surefill_infra.http.client import (
    RETRY_DELAYS_S,
    TRANSPORT_ERRORS,
    JsonClient,
    Model,
    Refused,
    Unknown,
    parse_error_response,
    to_json,
)

if TYPE_CHECKING:
    from web3.contract.base_contract import BaseContractFunction

__all__ = [
    "Dropped",
    "ExecutorClient",
    "Gap",
    "Outcome",
    "Refused",
    "Rejected",
    "Released",
    "Request",
    "Reverted",
    "Success",
    "Timeout",
    "Unknown",
    "Verdict",
    "verdict_of",
]

_STREAM_READ_TIMEOUT_S = 15
"""The event stream has a heartbeat every 5 s."""
_RECONNECT_DELAY_S = 0.5
_JOURNAL_CHANGED, _PRUNED = 412, 410


@dataclass(frozen=True, slots=True)
class Success:
    """The call is on chain. Finalize."""

    settlement: wire.SettlementStatus
    tx_hash: str
    block_number: int


@dataclass(frozen=True, slots=True)
class Reverted:
    """The call mined and reverted. Release."""

    settlement: wire.SettlementStatus


@dataclass(frozen=True, slots=True)
class Dropped:
    """Another transaction took the nonce. Release."""

    settlement: wire.SettlementStatus


@dataclass(frozen=True, slots=True)
class Rejected:
    """The call cannot mine, and will not be signed. Release."""

    settlement: wire.SettlementStatus


@dataclass(frozen=True, slots=True)
class Released:
    """An operator released it with no proof, so it may still mine. Release, and do not send it again."""

    settlement: wire.SettlementStatus


@dataclass(frozen=True, slots=True)
class Timeout:
    """The settlement is still open. Keep the reservation, and ask again."""

    settlement: wire.SettlementStatus


@dataclass(frozen=True, slots=True)
class Gap:
    """The feed cannot resume from the reader's cursor, and restarts at the oldest retained event.

    The journal was restored or replaced, or events were pruned. Some outcomes may never appear as events,
    so `look_up` every open request, and post again those that are unknown or held and still required.
    """

    cause: str


Verdict: TypeAlias = Success | Reverted | Dropped | Rejected | Released | Timeout
Outcome: TypeAlias = Verdict | Unknown | Refused


def verdict_of(settlement: wire.SettlementStatus) -> Verdict:
    """Return the verdict for the state of a settlement or an event."""
    match settlement.state:
        case State.SUCCESS:
            if settlement.tx_hash is None or settlement.block_number is None:
                return Timeout(settlement)
            return Success(settlement, settlement.tx_hash, settlement.block_number)
        case State.REVERTED:
            return Reverted(settlement)
        case State.DROPPED:
            return Dropped(settlement)
        case State.REJECTED:
            return Rejected(settlement)
        case State.RELEASED:
            return Released(settlement)
        case State.QUEUED | State.HELD | State.PENDING | State.UNCERTAIN:
            return Timeout(settlement)
        case _:
            assert_never(settlement.state)


def _log_journal_change(refused: Refused) -> None:
    logging.getLogger("surefill").warning("The executor's journal changed: %s", refused.error)


class ExecutorClient(JsonClient):
    """A method's HTTP timeout is `timeout_s` plus its `wait_ms`.

    `execute`, `call`, `submit` and `cancel` retry a request that gets no response, under the same id.

    The client sends the newest `position` that it has received. A journal that was restored or replaced
    rejects it. The client then calls `on_journal_change` and retries without the position. That is safe,
    since the executor reads from the chain what its journal has lost. A `position` that you pass to a method
    is sent unchanged, and its rejection is returned as `Refused(412)`.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        timeout_s: float = 10,
        retry_pauses_s: Sequence[float] = RETRY_DELAYS_S,
        keep_position: bool = True,
        on_journal_change: Callable[[Refused], None] = _log_journal_change,
        session: aiohttp.ClientSession | None = None,
    ) -> None:
        url = url.rstrip("/").removesuffix("/execute")
        super().__init__(url, token, timeout_s=timeout_s, retry_pauses_s=retry_pauses_s, session=session)
        self._keep_position, self._on_journal_change = keep_position, on_journal_change
        self.position: str | None = None

    async def execute(
        self, request: Request, *, wait_ms: int = 60_000, position: str | None = None
    ) -> Outcome:
        """Settle one trade, call or action. Wait up to `wait_ms`, or the executor's limit if lower."""
        match request:
            case CallRequest():
                path = "/v1/calls"
            case ActionRequest():
                path = "/v1/actions"
            case _:
                path = "/execute"
        result = await self._post_with_retries(path, wire.ExecuteReply, request, position, wait_ms)
        return verdict_of(result) if isinstance(result, wire.ExecuteReply) else result

    async def call(
        self,
        function: "BaseContractFunction",
        *,
        id: str,
        value: int = 0,
        expiry: int | None = None,
        depends_on: Sequence[str] = (),
        gas: int | None = None,
        max_gas: int | None = None,
        wait_ms: int = 60_000,
    ) -> Outcome:
        """Settle a web3.py function with its arguments, such as `token.functions.transfer(alice, 5)`."""
        request = CallRequest.of(
            function, id=id, value=value, expiry=expiry, depends_on=depends_on, gas=gas, max_gas=max_gas
        )
        return await self.execute(request, wait_ms=wait_ms)

    async def submit(
        self, requests: Sequence[Request], *, position: str | None = None
    ) -> wire.Submitted | Refused | Unknown:
        """Store all of `requests` or none, without waiting. A known id returns the stored settlement."""
        body = b'{"settlements":[%b]}' % b",".join(map(to_json, requests))
        return await self._post_with_retries("/v1/settlements", wire.Submitted, body, position)

    async def get(
        self, id: str, *, wait_ms: int = 0, position: str | None = None
    ) -> wire.SettlementRecord | Refused | Unknown:
        """A 404 proves nothing, since the request may be in transit. Cancel the id to make sure."""
        return await self._send_with_position(
            "GET", _build_settlement_path(id), wire.SettlementRecord, None, position, wait_ms
        )

    async def look_up(
        self, ids: Sequence[str], *, position: str | None = None
    ) -> wire.Lookup | Refused | Unknown:
        """Read up to 1,000 settlements. It changes nothing, whereas posting a held id releases it."""
        body = orjson.dumps({"ids": list(ids)})
        return await self._send_with_position("POST", "/v1/lookup", wire.Lookup, body, position, None)

    async def cancel(
        self, id: str, *, position: str | None = None
    ) -> wire.SettlementRecord | Refused | Unknown:
        """Reject an unsigned settlement, or start cancelling a signed one. A new id becomes a tombstone."""
        return await self._post_with_retries(
            _build_settlement_path(id, "/cancel"), wire.SettlementRecord, None, position
        )

    async def release(self, id: str, reference: str) -> wire.SettlementRecord | Refused | Unknown:
        body = orjson.dumps({"reference": reference})
        return await self._send_tracked(
            "POST", _build_settlement_path(id, "/release"), wire.SettlementRecord, body
        )

    async def acknowledge(self, id: str) -> wire.SettlementRecord | Refused | Unknown:
        """Record that you have booked a success which no waiting request reported."""
        return await self._send_tracked(
            "POST", _build_settlement_path(id, "/acknowledge"), wire.SettlementRecord
        )

    async def resolve(self, request: wire.ResolveRequest) -> wire.Resolution | Refused | Unknown:
        return await self._send_tracked("POST", "/v1/resolve", wire.Resolution, request, wait_s=30)

    async def page(self, query: wire.ListQuery) -> wire.Page | Refused | Unknown:
        return await self._send_tracked(
            "GET", "/v1/settlements", wire.Page, query=query.model_dump(mode="json")
        )

    async def transactions(self, query: wire.TransactionsQuery) -> wire.TransactionPage | Refused | Unknown:
        """List the executor's mined transactions and their costs."""
        return await self._send_tracked(
            "GET", "/v1/transactions", wire.TransactionPage, query=query.model_dump(mode="json")
        )

    async def recover(self, from_block: int | None) -> wire.Status | Refused | Unknown:
        """Set the block from which to read the keys' history. None means that this is their first start."""
        return await self._send_tracked(
            "POST", "/v1/recover", wire.Status, orjson.dumps({"from_block": from_block})
        )

    async def recover_without_data_loss(self, *, force: bool = False) -> wire.Status | Refused | Unknown:
        """Release what a possibly rolled-back journal holds. A proven rollback needs `force`."""
        body = orjson.dumps({"no_data_loss": True, "force": force})
        return await self._send_tracked("POST", "/v1/recover", wire.Status, body)

    async def record_matcher_start(self, id: str) -> wire.MatcherStarts | Refused | Unknown:
        """Record a start of the matcher, and list the newest ones. Repeating it with one `id` only lists."""
        return await self._send_tracked(
            "POST", "/v1/matcher-starts", wire.MatcherStarts, orjson.dumps({"id": id})
        )

    async def status(self) -> wire.Status | Refused | Unknown:
        return await self._send_tracked("GET", "/v1/status", wire.Status)

    async def set_paused(self, paused: bool) -> wire.Status | Refused | Unknown:
        return await self._send_tracked("POST", "/v1/pause" if paused else "/v1/resume", wire.Status)

    async def prune(self, older_than_days: float) -> wire.Pruned | Refused | Unknown:
        body = wire.Prune(older_than_days=older_than_days)
        return await self._send_tracked("POST", "/v1/prune", wire.Pruned, body, wait_s=3600)

    async def events(
        self, after: int | None = 0, *, position: str | None = None
    ) -> AsyncGenerator[list[wire.Event] | Refused | Unknown]:
        """Yield the events after `after`, in order, over one connection. The last item is why it closed.

        With `after=None` they start at the oldest retained event.
        """
        cursor = {} if after is None else {"Last-Event-ID": str(after)}
        try:
            async with self._session.get(
                f"{self._url}/v1/events",
                headers={**self._headers, **cursor, **_build_position_header(position)},
                timeout=aiohttp.ClientTimeout(sock_connect=self._timeout_s, sock_read=_STREAM_READ_TIMEOUT_S),
                allow_redirects=False,
                read_bufsize=2**20,
            ) as response:
                if response.status != 200:
                    yield parse_error_response(response.status, await response.read())
                    return
                partial_line = b""
                async for chunk in response.content.iter_any():
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
                    if data := [line[5:] for line in lines if line.startswith(b"data:")]:
                        events = list(map(wire.Event.model_validate_json, data))
                        for event in events:
                            Position.parse(event.position)
                        yield events
            yield Unknown("the event stream ended")
        except TRANSPORT_ERRORS as error:
            yield Unknown(type(error).__name__)

    async def follow(self, position: str | None = None) -> AsyncGenerator[list[wire.Event] | Gap | Refused]:
        """Yield the events after `position`, or all retained events, reconnecting as needed.

        It ends only after a `Refused`, such as for a wrong token.
        """
        while True:
            after = Position.parse(position).seq if position else None
            async with contextlib.aclosing(self.events(after, position=position)) as stream:
                async for item in stream:
                    match item:
                        case list():
                            position = item[-1].position
                            yield item
                        case Refused(status=status) if position and status in (_JOURNAL_CHANGED, _PRUNED):
                            position = None
                            yield Gap(item.error)
                        case Refused():
                            yield item
                            return
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _post_with_retries(
        self,
        path: str,
        model: type[Model],
        body: BaseModel | bytes | None,
        position: str | None,
        wait_ms: int | None = None,
    ) -> Model | Refused | Unknown:
        """Retry the request while its result is `Unknown`."""
        last_unknown: Unknown | None = None

        async def send_once() -> Model | Refused | Unknown:
            nonlocal last_unknown
            result = await self._send_with_position("POST", path, model, body, position, wait_ms)
            last_unknown = result if isinstance(result, Unknown) else last_unknown
            return result

        result = await self._retry_while_unknown(send_once, (wait_ms or 0) / 1000)
        if isinstance(result, Refused) and last_unknown:
            # The earlier attempt may have taken effect, so `Refused` would be incorrect.
            return Unknown(f"{last_unknown.cause}, and then HTTP {result.status}: {result.error}")
        return result

    async def _send_with_position(
        self,
        method: str,
        path: str,
        model: type[Model],
        body: BaseModel | bytes | None,
        position: str | None,
        wait_ms: int | None,
    ) -> Model | Refused | Unknown:
        options: dict[str, Any] = {"query": {"wait_ms": wait_ms}, "wait_s": (wait_ms or 0) / 1000}
        tracked = None if position else self.position
        result = await self._send_tracked(
            method, path, model, body, headers=_build_position_header(position or tracked), **options
        )
        if tracked and isinstance(result, Refused) and result.status == _JOURNAL_CHANGED:
            if self.position == tracked:
                self.position = None
                self._on_journal_change(result)
            return await self._send_tracked(method, path, model, body, **options)
        return result

    async def _send_tracked(
        self,
        method: str,
        path: str,
        model: type[Model],
        body: BaseModel | bytes | None = None,
        **options: Any,
    ) -> Model | Refused | Unknown:
        """Send one request, and update `self.position` from its response."""
        result = await self._send_request(method, path, model, body, **options)
        if (text := getattr(result, "position", None)) is None:
            return result
        try:
            received = Position.parse(text)
        except ValueError:
            return Unknown("the reply's position is unreadable")
        tracked = Position.parse(self.position) if self.position else None
        # A position from another journal is ignored, so that the next request detects the change.
        if self._keep_position and (
            not tracked or (received.journal == tracked.journal and received.seq > tracked.seq)
        ):
            self.position = text
        return result


def _build_settlement_path(id: str, action: str = "") -> str:
    return f"/v1/settlements/{quote(id, safe='')}{action}"


def _build_position_header(position: str | None) -> Mapping[str, str]:
    return {wire.POSITION_HEADER: position} if position else {}
