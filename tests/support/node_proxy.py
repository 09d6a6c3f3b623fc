"""A JSON-RPC fault proxy in front of Anvil. The faults themselves are in `node_faults` and `proxy`."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import aiohttp
import orjson
from aiohttp import web

from tests.support.proxy import HttpFault, Proxy
from tests.support.transactions import DecodedTransaction

SEND = "eth_sendRawTransaction"
ANY = "*"
BATCH = "batch"
"""A rule for `BATCH` receives the whole list of requests, and returns the JSON response."""


class RpcErrorReply(Exception):
    """A JSON-RPC error. A rule may raise it, or catch it from `forward`."""

    def __init__(self, message, code=-32000, data=None):
        self.error = {"code": code, "message": message} | ({} if data is None else {"data": data})


@dataclass(frozen=True)
class RpcCall:
    method: str
    params: list
    id: object = None

    @cached_property
    def sent(self):
        return DecodedTransaction.parse(self.params[0])


class NodeProxy(Proxy):
    def __init__(self, upstream, session):
        super().__init__(upstream, session)
        self.calls = []
        self.underpriced = []
        """Replacements rejected by geth's fee bump rule, which Anvil lacks."""
        self.sends_notifications = True
        """If false, subscriptions are confirmed but deliver no notifications."""
        self._accepted = {}
        self._sockets = set()

    @property
    def ws_url(self):
        return self.url.replace("http", "ws", 1)

    @property
    def sent(self):
        """Every broadcast of a call or of its cancellation, in order, accepted or not."""
        call_slots = {(sent.sender, sent.nonce) for sent in self.all_sent if not sent.is_no_op}
        return [sent for sent in self.all_sent if (sent.sender, sent.nonce) in call_slots]

    @property
    def all_sent(self):
        """Like `sent`, with the no-ops that open and fence epochs."""
        return [call.sent for call in self.calls if call.method == SEND]

    def count(self, *methods):
        return sum(call.method in methods for call in self.calls)

    def on(self, methods, rule, *, times=None):
        """Install `rule` for `methods`: a name, several, `ANY` or `BATCH`. It receives an `RpcCall`."""
        names = {methods} if isinstance(methods, str) else set(methods)

        def matches_message(message):
            return BATCH in names if isinstance(message, list) else bool(names & {ANY, message.method})

        return self._install_rule(rule, matches_message, times)

    async def call_upstream(self, method, *params):
        """Call Anvil directly, bypassing all rules."""
        body = orjson.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        async with self.session.post(
            self.upstream, data=body, headers={"Content-Type": "application/json"}
        ) as reply:
            response = orjson.loads(await reply.read())
        if "error" in response:
            raise RpcErrorReply(**response["error"])
        return response["result"]

    async def close_sockets(self):
        for socket in list(self._sockets):
            await socket.close()

    async def _handle_request(self, request):
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await self._relay_websocket(request)
        response = await self._handle_message(orjson.loads(await request.read()))
        return web.Response(body=orjson.dumps(response), content_type="application/json")

    async def _handle_message(self, message):
        if isinstance(message, list):
            return await self._apply_rules(self._rules, self._handle_batch, message)
        return await self._handle_rpc_call(message)

    async def _handle_batch(self, requests):
        """Handle every request, even if an earlier one raises `HttpFault`."""
        replies, http_fault = [], None
        for request in requests:
            try:
                replies.append(await self._handle_rpc_call(request))
            except HttpFault as fault:
                http_fault = fault
        if http_fault:
            raise http_fault
        return replies

    async def _handle_rpc_call(self, request):
        call = RpcCall(request["method"], request.get("params", []), request["id"])
        self.calls.append(call)
        try:
            outcome = {"result": await self._apply_rules(self._rules, self._forward_rpc_call, call)}
        except RpcErrorReply as rejection:
            outcome = {"error": rejection.error}
        return {"jsonrpc": "2.0", "id": request["id"], **outcome}

    async def _forward_rpc_call(self, call):
        if call.method != SEND:
            return await self.call_upstream(call.method, *call.params)
        sent = call.sent
        previous = self._accepted.get((sent.sender, sent.nonce))
        if previous and previous != sent and not sent.can_replace(previous):
            known = await self.call_upstream("eth_getTransactionByHash", previous.hash)
            if known and known["blockNumber"] is None:
                self.underpriced.append(sent)
                raise RpcErrorReply("replacement transaction underpriced")
        result = await self.call_upstream(SEND, sent.raw)
        self._accepted[sent.sender, sent.nonce] = sent
        return result

    async def _relay_websocket(self, request):
        """Relay subscriptions, and apply the rules to RPC calls. An `HttpFault` closes the socket."""
        socket = web.WebSocketResponse(max_msg_size=0)

        async def relay_upstream_frames():
            async for frame in upstream:
                if self.sends_notifications or "eth_subscription" not in frame.data:
                    await socket.send_str(frame.data)
            await socket.close()

        async def send_reply(message):
            try:
                await socket.send_str(orjson.dumps(await self._handle_message(message)).decode())
            except (HttpFault, aiohttp.ClientError, ConnectionError):
                await socket.close()

        async with self.session.ws_connect(self.upstream) as upstream:
            await socket.prepare(request)
            self._sockets.add(socket)
            with suppress(ExceptionGroup):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(relay_upstream_frames())
                    async for frame in socket:
                        message = orjson.loads(frame.data)
                        if isinstance(message, dict) and message["method"].endswith("subscribe"):
                            await upstream.send_json(message)
                        else:
                            tasks.create_task(send_reply(message))
                    await upstream.close()
            self._sockets.discard(socket)
        return socket
