"""The client's side of `/v1/ws`, and the exceptions that the client raises."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial

import aiohttp
import orjson

from surefill_infra.evm.values import from_hex
from surefill_infra.http.client import is_client_error, to_json
from surefill_matcher.interface import wire

RECONNECT_DELAY_S = 0.5


class Refused(Exception):
    """The matcher rejected the request, which had no effect."""

    def __init__(self, status: int, error: str, field: str | None = None) -> None:
        super().__init__(error)
        self.status, self.field = status, field


class Unknown(Exception):
    """No response arrived, so the request may or may not have taken effect. It is safe to retry."""


class Connection:
    """Connects, signs in and sends `command`, and repeats this after each disconnection."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        command: Callable[[], wire.Command],
        sign_in: Callable[[bytes], Awaitable[wire.Command]] | None,
        heartbeat_s: float = 20,
    ) -> None:
        self._connect = partial(session.ws_connect, f"{url}/v1/ws", max_msg_size=0, heartbeat=heartbeat_s)
        self._command, self._sign_in = command, sign_in
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._is_closing = False

    async def receive_messages(self) -> AsyncGenerator[wire.Message | wire.Notice | None, None]:
        """Yield messages and notices, and None after each disconnection."""
        while not self._is_closing:
            try:
                async with self._connect() as socket:
                    self._socket = socket
                    async for frame in socket:
                        if frame.type is not aiohttp.WSMsgType.TEXT:
                            break
                        if "seq" in (content := orjson.loads(frame.data)):
                            yield wire.Message.model_validate(content)
                        elif command := await self._build_reply(
                            notice := wire.Notice.model_validate(content)
                        ):
                            await socket.send_frame(to_json(command), aiohttp.WSMsgType.TEXT)
                        else:
                            yield notice
            except aiohttp.WSServerHandshakeError as error:
                if is_client_error(error.status):
                    raise Refused(error.status, "the WebSocket handshake was rejected") from None
            except (aiohttp.ClientError, OSError, Unknown):
                pass
            yield None
            await asyncio.sleep(0 if self._is_closing else RECONNECT_DELAY_S)

    async def close(self) -> None:
        """End `receive_messages`, once the matcher has acknowledged the close frame."""
        self._is_closing = True
        if self._socket:
            await self._socket.close()

    async def _build_reply(self, notice: wire.Notice) -> wire.Command | None:
        if notice.error:
            status = notice.status or 400
            raise Refused(status, notice.error) if is_client_error(status) else Unknown(notice.error)
        if notice.challenge and self._sign_in:
            return await self._sign_in(from_hex(notice.challenge))
        return self._command() if notice.type in ("hello", "signed_in") else None
