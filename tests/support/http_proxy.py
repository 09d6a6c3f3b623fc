"""An HTTP fault proxy between a caller and the executor."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.proxy import Proxy

_HOP_BY_HOP_HEADERS = {
    "host",
    "connection",
    "content-length",
    "transfer-encoding",
    "keep-alive",
    "content-encoding",
}


def _filter_headers(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_BY_HOP_HEADERS}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    """Includes the query string."""
    headers: dict = field(repr=False)
    body: bytes = field(repr=False)


class HttpProxy(Proxy):
    """`upstream` may be changed at any time."""

    def __init__(self, upstream, session):
        super().__init__(upstream, session)
        self.requests = []
        self._streams = set()

    def on(self, prefix, rule, *, times=None):
        """Install `rule` for requests whose "METHOD /path" starts with `prefix`. "" matches all."""
        return self._install_rule(
            rule, lambda request: f"{request.method} {request.path}".startswith(prefix), times
        )

    def close_streams(self):
        """Close the open event streams."""
        for stream in list(self._streams):
            stream.close()

    async def _handle_request(self, incoming):
        request = Request(
            incoming.method, incoming.raw_path, _filter_headers(incoming.headers), await incoming.read()
        )
        self.requests.append(request)
        with ExitStack() as cleanup:

            async def forward(request):
                reply = await self.session.request(
                    request.method,
                    self.upstream + request.path,
                    headers=request.headers,
                    data=request.body or None,
                    allow_redirects=False,
                )
                cleanup.callback(reply.release)
                if reply.content_type != "text/event-stream":
                    await reply.read()
                return reply

            reply = await self._apply_rules(self._rules, forward, request)
            head = {"status": reply.status, "headers": _filter_headers(reply.headers)}
            if reply.content_type != "text/event-stream":
                return web.Response(body=await reply.read(), **head)
            self._streams.add(reply)
            cleanup.callback(self._streams.discard, reply)
            stream = web.StreamResponse(**head)
            await stream.prepare(incoming)
            async for chunk in reply.content.iter_any():
                await stream.write(chunk)
            return stream
