"""HTTP and WebSocket transports for JSON-RPC.

Transports never retry or follow redirects, and their errors never include the URL or the reply.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp
import orjson

from surefill_infra.errors import Unavailable
from surefill_infra.evm.rpc.errors import Limit, LimitError, classify_limit
from surefill_infra.tasks import spawn_task

TIMEOUT_S = 10
_TRANSPORT_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_GATEWAY_FAILURES = (401, 502, 503, 504)
_LIMITS = {402: Limit.QUOTA, 413: Limit.SIZE, 429: Limit.RATE}


@dataclass(slots=True)
class Traffic:
    """Billable usage of an endpoint. Each announced head counts as a call of `newHeads`."""

    calls: Counter[str] = field(default_factory=Counter)
    sent_bytes: int = 0
    received_bytes: int = 0


class Transport(Protocol):
    async def exchange(self, message: Any) -> Any:
        """Send `message` and return the parsed reply, or raise `Unavailable`."""

    async def close(self) -> None: ...


class HttpTransport:
    def __init__(self, url: str, traffic: Traffic) -> None:
        self._url, self._traffic = url, traffic
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": "application/json"}, timeout=aiohttp.ClientTimeout(total=TIMEOUT_S)
        )

    async def exchange(self, message: Any) -> Any:
        data = orjson.dumps(message)
        self._traffic.sent_bytes += len(data)
        try:
            async with self._session.post(self._url, data=data, allow_redirects=False) as reply:
                body = await reply.read()
            self._traffic.received_bytes += len(body)
            if limit := _LIMITS.get(reply.status):
                is_quota_error = classify_limit(body[:500].decode(errors="replace")) is Limit.QUOTA
                limit, retry_after = (
                    Limit.QUOTA if is_quota_error else limit,
                    reply.headers.get("Retry-After", ""),
                )
                wait_s = int(retry_after) if retry_after.isdecimal() else 0
                raise LimitError(f"HTTP {reply.status}: {limit.value}", limit, wait_s)
            # Nodes and gateways return JSON-RPC errors with various HTTP statuses; proxyd uses 403.
            if reply.status != 200 and (reply.status in _GATEWAY_FAILURES or b'"jsonrpc"' not in body):
                raise Unavailable(f"HTTP {reply.status}")
            return orjson.loads(body)
        except _TRANSPORT_ERRORS as error:
            raise Unavailable(type(error).__name__) from None

    async def close(self) -> None:
        await self._session.close()


class WebSocketTransport:
    """One lazily opened connection for all RPC calls and the `newHeads` subscription.

    `on_head` receives each head's hash, and None when a subscription starts or ends, as a head may be missed.
    """

    def __init__(self, url: str, traffic: Traffic, on_head: Callable[[str | None], None]) -> None:
        self._url, self._traffic, self._on_head = url, traffic, on_head
        self._session = aiohttp.ClientSession()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._connecting = asyncio.Lock()
        self._replies: dict[object, asyncio.Future[Any]] = {}
        self._subscription_requested = False
        self.subscription: object = None

    async def exchange(self, message: Any) -> Any:
        ids = [str(call["id"]) for call in (message if isinstance(message, list) else [message])]
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(TIMEOUT_S):
                socket = await self._connect()
                self._replies.update(dict.fromkeys(ids, reply))
                await self._send_message(socket, message)
                if (result := await reply) is None:
                    raise ConnectionResetError
                return result
        except _TRANSPORT_ERRORS as error:
            raise Unavailable(type(error).__name__) from None
        finally:
            for call_id in ids:
                self._replies.pop(call_id, None)

    async def set_head_subscription(self, enabled: bool) -> None:
        """Subscribe or unsubscribe, if the socket is open. A rejected subscription is not retried."""
        if enabled and not self._subscription_requested:
            method, parameter = "eth_subscribe", "newHeads"
        elif not enabled and self.subscription is not None:
            method, parameter = "eth_unsubscribe", str(self.subscription)
        else:
            return
        if self._socket and not self._socket.closed:
            self._subscription_requested, self.subscription = enabled, None
            self._traffic.calls[method] += 1
            with contextlib.suppress(*_TRANSPORT_ERRORS):
                call = {"jsonrpc": "2.0", "id": method, "method": method, "params": [parameter]}
                await self._send_message(self._socket, call)

    async def _send_message(self, socket: aiohttp.ClientWebSocketResponse, message: Any) -> None:
        data = orjson.dumps(message)
        self._traffic.sent_bytes += len(data)
        await socket.send_frame(data, aiohttp.WSMsgType.TEXT)

    async def _connect(self) -> aiohttp.ClientWebSocketResponse:
        async with self._connecting:
            if self._socket is None or self._socket.closed:
                self._socket = await self._session.ws_connect(self._url, max_msg_size=2**28, heartbeat=10)
                self._subscription_requested, self.subscription = False, None
                spawn_task(self._receive_messages(self._socket))
            return self._socket

    async def _receive_messages(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        try:
            async for frame in socket:
                self._traffic.received_bytes += len(frame.data)
                self._dispatch_message(orjson.loads(frame.data))
        finally:
            self._subscription_requested, self.subscription = False, None
            self._resolve_futures(list(self._replies.values()), None)
            self._on_head(None)
            await socket.close()

    def _dispatch_message(self, message: Any) -> None:
        first = message[0] if isinstance(message, list) else message
        if first.get("method") == "eth_subscription":
            self._traffic.calls["newHeads"] += 1
            self._on_head(str(first["params"]["result"].get("hash")).lower())
        elif first.get("id") == "eth_subscribe":
            self.subscription = first.get("result")
            self._on_head(None)
        elif first.get("id") is None:
            # A rejected batch yields one error without an id, so it applies to every pending call.
            self._resolve_futures(list(self._replies.values()), message if "error" in first else {})
        elif reply := self._replies.get(str(first["id"])):
            self._resolve_futures([reply], message)

    @staticmethod
    def _resolve_futures(replies: list[asyncio.Future[Any]], message: Any) -> None:
        for reply in replies:
            if not reply.done():
                reply.set_result(message)

    async def close(self) -> None:
        await self._session.close()
