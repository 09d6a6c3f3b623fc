"""Makes a node look hosted: delays calls, counts them, and limits each sender's pooled transactions.

It shares the processor with what is measured, so it parses a request only to apply the pool limit.
"""

import asyncio
import os
import re
import time
from collections import Counter
from typing import Any

import aiohttp
import orjson
import rlp
import uvloop
from aiohttp import web

from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import from_hex, keccak
from surefill_infra.tasks import spawn_task

JSON = {"Content-Type": "application/json"}
METHOD = re.compile(rb'"method": ?"(\w+)"')
SEND = "eth_sendRawTransaction"

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def decode_sender_and_nonce(raw: bytes) -> tuple[str | None, int]:
    """Return the sender and nonce of an EIP-1559 transaction."""
    *fields, parity, r, s = rlp.decode(raw[1:])
    signature = r.rjust(32, b"\0") + s.rjust(32, b"\0") + bytes([27 + int.from_bytes(parity)])
    digest = keccak(raw[:1] + rlp.encode(fields, infer_serializer=False))
    return recover_signer(digest, signature), int.from_bytes(fields[1])


class Proxy:
    def __init__(self, session: aiohttp.ClientSession, delay_s: float, pool_limit: int) -> None:
        self.session, self.delay_s, self.pool_limit = session, delay_s, pool_limit
        self.calls: Counter[str] = Counter()
        self.bytes = 0
        self.sends_answered_at: list[float] = []

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if "Upgrade" in request.headers:
            return await self.relay_websocket(request)
        if request.method == "GET":
            sends = self.sends_answered_at if request.path == "/sends" else None
            return web.json_response({"calls": self.calls, "bytes": self.bytes, "answered_at": sends})
        body = await request.content.read()
        self.calls.update(map(bytes.decode, METHOD.findall(body)))
        await asyncio.sleep(self.delay_s / 2)
        is_send = SEND.encode() in body[:200]
        limited = self.pool_limit and is_send
        reply = await (self.forward_within_limit(body) if limited else self.forward(body))
        await asyncio.sleep(self.delay_s / 2)
        self.bytes += len(body) + len(reply)
        if is_send:
            self.sends_answered_at.append(time.perf_counter())
        return web.Response(body=reply, headers=JSON)

    async def relay_websocket(self, request: web.BaseRequest) -> web.StreamResponse:
        """An announced head counts as a call, since providers bill it as one."""
        relay = web.WebSocketResponse(max_msg_size=0, compress=False)
        await relay.prepare(request)

        async def deliver_message(text: str, target: Socket) -> None:
            self.calls.update(map(bytes.decode, METHOD.findall(text.encode())))
            self.bytes += len(text)
            await asyncio.sleep(self.delay_s / 2)
            await target.send_str(text)

        async def relay_messages(source: Socket, target: Socket) -> None:
            async for message in source:
                spawn_task(deliver_message(message.data, target))
            await target.close()

        async with self.session.ws_connect("/", max_msg_size=0) as node:
            await asyncio.gather(relay_messages(relay, node), relay_messages(node, relay))
        return relay

    async def forward(self, body: bytes) -> bytes:
        async with self.session.post("/", data=body, headers=JSON) as response:
            return await response.read()

    async def call_upstream(self, payload: Any) -> Any:
        return orjson.loads(await self.forward(orjson.dumps(payload)))

    async def forward_within_limit(self, body: bytes) -> bytes:
        payload = orjson.loads(body)
        mined: dict[str | None, int] = {}
        admitted, replies = [], []
        for call in payload if isinstance(payload, list) else [payload]:
            if call["method"] == SEND:
                sender, nonce = decode_sender_and_nonce(from_hex(call["params"][0]))
                if sender not in mined:
                    count = call | {"method": "eth_getTransactionCount", "params": [sender, "latest"]}
                    mined[sender] = int((await self.call_upstream(count))["result"], 16)
                if nonce >= mined[sender] + self.pool_limit:
                    error = {"code": -32003, "message": "txpool is full"}
                    replies.append({"jsonrpc": "2.0", "id": call["id"], "error": error})
                    continue
            admitted.append(call)
        replies += await self.call_upstream(admitted) if admitted else []
        return orjson.dumps(replies if isinstance(payload, list) else replies[0])


async def main(port: str, node_url: str, delay_ms: str, pool_limit: str) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(node_url, connector=connector, timeout=timeout) as session:
        proxy = Proxy(session, int(delay_ms) / 1000, int(pool_limit))
        server = web.Server(proxy.handle_request, access_log=None)
        await asyncio.get_running_loop().create_server(server, "127.0.0.1", int(port), backlog=4096)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*(os.environ[name] for name in ("PORT", "NODE_URL", "DELAY_MS", "POOL_LIMIT"))))
