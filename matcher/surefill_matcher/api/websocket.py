"""One connection to `/v1/ws`."""

import asyncio
import contextlib
import secrets
from functools import partial
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from surefill_infra.errors import Unavailable
from surefill_infra.evm.values import to_hex
from surefill_infra.http import HttpError, parse_json
from surefill_infra.tasks import cancel_tasks, spawn_task
from surefill_matcher.api import disconnects
from surefill_matcher.api.disconnects import DisconnectCancel
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.api.streams import Stream, Subscriber, Topic, encode_message
from surefill_matcher.api.subscriptions import subscribe_to_topic
from surefill_matcher.interface import messages
from surefill_matcher.interface.wire import Command, Notice

MAX_COMMAND_BYTES = 16 * 1024
MAX_COMMANDS_PER_S = 50
MAX_COMMAND_BURST = 10
CLOSE_TIMEOUT_S = 1
RECHECK_INTERVAL_S = 60
IDLE_TIMEOUT_S = 30
"""A peer that sends nothing for this long, not even a pong, is disconnected."""
ARMED_IDLE_TIMEOUT_S = 10
TICK_S = 1


class Connection:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._commands = exchange, exchange.require_active()
        # Compression would cost CPU once per subscriber, on the loop that matches orders.
        self._socket = web.WebSocketResponse(
            autoping=False, autoclose=False, max_msg_size=MAX_COMMAND_BYTES, compress=False
        )
        self._subscriber = Subscriber()
        self._streams: dict[Topic, Stream] = {}
        self._challenge = secrets.token_bytes(32)
        self._owner: str | None = None
        self._signature = b""
        self._cancels: dict[str | None, DisconnectCancel] = {}
        self._idle_timeout_s, self._idle_s, self._is_handling_command = IDLE_TIMEOUT_S, 0, False

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        if not self._socket.can_prepare(request):
            raise HttpError(400, "must request a WebSocket", field="Upgrade")
        subscribers, tasks = self._exchange.streams.subscribers, list[asyncio.Task[None]]()
        subscribers.add(self._subscriber)
        try:
            await self._exchange.pacer.run("handshake", partial(self._socket.prepare, request))
            self._subscriber.add_frames(
                encode_message(Notice(type="hello", challenge=to_hex(self._challenge)))
            )
            loops = (
                self._receive_frames(),
                self._send_frames(),
                self._recheck_sign_in(),
                self._enforce_idle_timeout(),
                self._send_pings(),
            )
            tasks += map(asyncio.create_task, loops)
            exit_conditions: list[asyncio.Future[Any]] = [*tasks, self._subscriber.disconnected]
            await asyncio.wait(exit_conditions, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # The handler is cancelled when the peer disconnects, but the orders must still be cancelled.
            # The peer's close frame is acknowledged after that, so it can tell when they are.
            await asyncio.shield(spawn_task(self._clean_up(tasks)))
        if self._subscriber.disconnected.done():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT_S):
                    reason = self._subscriber.disconnected.result().encode()
                    await self._socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason)
            if request.transport:
                request.transport.abort()
        return self._socket

    async def _clean_up(self, tasks: list[asyncio.Task[None]]) -> None:
        # Many peers can disconnect at once, so only a connection with orders to cancel skips the pacer.
        cancel_loops = partial(cancel_tasks, *tasks)
        await (cancel_loops() if self._cancels else self._exchange.pacer.run("disconnect", cancel_loops))
        self._exchange.streams.subscribers.discard(self._subscriber)
        for stream in self._streams.values():
            stream.subscribers.discard(self._subscriber)
        if self._cancels:
            with self._exchange.pacer.trading:
                await disconnects.execute_cancels(self._commands, list(self._cancels.values()))

    async def _send_frames(self) -> None:
        while True:
            await self._subscriber.wait_for_frames()
            await self._exchange.pacer.updates.run(self._send_backlog)

    async def _send_backlog(self) -> None:
        for frame in self._subscriber.drain_backlog():
            await self._socket.send_frame(frame, WSMsgType.TEXT)

    async def _receive_frames(self) -> None:
        now, next_command_at = asyncio.get_running_loop().time, 0.0
        async for frame in self._socket:
            self._idle_s = 0
            if frame.type is WSMsgType.ERROR:
                return
            if frame.type is WSMsgType.PING:
                await self._socket.pong(frame.data)
            elif frame.type is not WSMsgType.PONG:
                await self._handle_command(frame.data.encode() if isinstance(frame.data, str) else frame.data)
            next_command_at = max(next_command_at, now()) + 1 / MAX_COMMANDS_PER_S
            await asyncio.sleep(max(0, next_command_at - now() - MAX_COMMAND_BURST / MAX_COMMANDS_PER_S))

    async def _enforce_idle_timeout(self) -> None:
        """Count ticks and not clock time, so that a pause of the matcher does not time the peer out."""
        while self._idle_s <= self._idle_timeout_s:
            await asyncio.sleep(TICK_S)
            self._idle_s += 0 if self._is_handling_command else TICK_S
        self._subscriber.disconnect(f"no pong received for {self._idle_timeout_s} s")

    async def _send_pings(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if self._idle_s >= self._idle_timeout_s // 3:
                await self._socket.ping()

    async def _recheck_sign_in(self) -> None:
        """A session key can be revoked, or expire, while its connection lives."""
        while True:
            await asyncio.sleep(RECHECK_INTERVAL_S)
            with contextlib.suppress(Unavailable):
                if self._owner and not await self._is_valid_sign_in(self._owner, self._signature):
                    self._subscriber.disconnect("the sign-in is no longer valid")

    async def _is_valid_sign_in(self, owner: str, signature: bytes) -> bool:
        chain = self._exchange.chain
        digest = messages.hash_sign_in(chain.separator, owner, self._challenge)
        return await chain.verify_owner_signature(owner, digest, signature)

    async def _handle_command(self, content: bytes) -> None:
        self._is_handling_command = True
        try:
            command = parse_json(Command, content)
            if command.op == "sign_in":
                await self._sign_in(command)
            elif command.op == "cancel_on_disconnect":
                await self._cancel_on_disconnect(command)
            else:
                await self._change_subscription(command)
        except (HttpError, Unavailable) as error:
            status = error.status if isinstance(error, HttpError) else 503
            self._subscriber.add_frames(encode_message(Notice(type="error", error=str(error), status=status)))
        self._is_handling_command = False

    async def _change_subscription(self, command: Command) -> None:
        topic = self._resolve_topic(command)
        if stream := self._streams.pop(topic, None):
            stream.subscribers.discard(self._subscriber)
        if command.op == "unsubscribe":
            self._subscriber.add_frames(encode_message(Notice(type="unsubscribed")))
        else:
            self._streams[topic] = await subscribe_to_topic(
                self._exchange, self._subscriber, topic, command.since_seq
            )

    async def _sign_in(self, command: Command) -> None:
        if command.owner_address is None or command.signature is None:
            raise HttpError(400, "sign_in needs owner_address and signature")
        if self._owner not in (None, command.owner_address):
            raise HttpError(409, f"this connection is signed in as another owner, {self._owner}")
        if not await self._is_valid_sign_in(command.owner_address, command.signature):
            raise HttpError(
                403, "is not the owner's, nor a session key's, for this challenge", field="signature"
            )
        self._owner, self._signature = command.owner_address, command.signature
        self._subscriber.add_frames(encode_message(Notice(type="signed_in")))

    async def _cancel_on_disconnect(self, command: Command) -> None:
        owner, symbol = (
            self._require_sign_in(command),
            command.symbol and self._exchange.resolve_symbol(command.symbol),
        )
        if command.enabled is False:
            disarmed = [cancel for cancel in self._cancels.values() if symbol in (None, cancel.symbol)]
            if symbol and None in self._cancels:
                raise HttpError(409, "must be omitted, since all markets are armed", field="symbol")
            await disconnects.disarm_cancels(self._commands, disarmed)
            for cancel in disarmed:
                del self._cancels[cancel.symbol]
            self._idle_timeout_s = self._idle_timeout_s if self._cancels else IDLE_TIMEOUT_S
            self._subscriber.add_frames(encode_message(Notice(type="disarmed")))
            return
        # Recorded first, since the write continues if the connection closes during it.
        cancel = self._cancels.setdefault(symbol, DisconnectCancel.create(owner, symbol))
        await disconnects.arm_cancel(self._commands, cancel)
        self._idle_timeout_s = command.timeout_s or ARMED_IDLE_TIMEOUT_S
        self._subscriber.add_frames(encode_message(Notice(type="armed")))

    def _resolve_topic(self, command: Command) -> Topic:
        if command.channel is None:
            raise HttpError(400, "must be book, trades or orders", field="channel")
        if command.channel != "orders":
            return command.channel, self._exchange.resolve_symbol(command.symbol)
        return "orders", self._require_sign_in(command)

    def _require_sign_in(self, command: Command) -> str:
        if self._owner is None or command.owner_address not in (None, self._owner):
            raise HttpError(403, "this needs a sign_in as the owner of the orders")
        return self._owner
