"""Connects the real `ExecutorClient` to the real route handlers through a faulty in-memory transport."""

import asyncio
import contextlib
from types import SimpleNamespace
from urllib.parse import unquote

import orjson
from aiohttp import web

from surefill_executor.api.execute import mask_overfill_markers
from surefill_executor.interface.client import ExecutorClient
from surefill_infra.errors import Unavailable
from surefill_infra.http import Access, HttpError, HttpRequest
from tests.simulation.world import get_current_process


class Stream:
    """A fake of aiohttp's `StreamResponse`."""

    def __init__(self, **_):
        self._reply = None

    async def prepare(self, request):
        self._reply = request.reply

    async def write(self, chunk):
        await get_current_process().pass_io_point()
        self._reply.chunks.put_nowait(chunk)


class _Reply:
    """A fake of aiohttp's client response. A chunk of None means that the connection was dropped."""

    def __init__(self, world):
        self._world, self.status, self.chunks, self.content = world, 200, asyncio.Queue(), self
        self.body = None

    async def read(self):
        return self.body

    async def read_chunk(self):
        chunk = await self.chunks.get()
        await self._world.inject_delay("slow_http")
        await get_current_process().pass_io_point()
        if chunk is None or self._world.should_inject("lost_http"):
            raise ConnectionResetError
        return chunk

    async def iter_any(self):
        while True:
            yield await self.read_chunk()


class Client(ExecutorClient):
    """Each request goes to any executor that is up, as behind a load balancer.

    `on_request` receives the id of each settlement that reaches a handler, or else its taker's order id.
    """

    def __init__(self, world, executors, on_request=lambda name: None):
        session = SimpleNamespace(request=self.send, get=lambda *a, **kwargs: self.send("GET", *a, **kwargs))
        super().__init__("", retry_pauses_s=(), keep_position=False, session=session)
        self._world, self._executors, self._on_request = world, executors, on_request
        self.on_submit = lambda id: None

    async def submit(self, requests, **options):
        for request in requests:
            self.on_submit(request.id)
        return await super().submit(requests, **options)

    @contextlib.asynccontextmanager
    async def send(self, method, path, *, params=None, data=None, headers=None, **options):
        world, reply = self._world, _Reply(self._world)

        def deliver():
            if not (available := [service for service in self._executors if service.is_up]):
                reply.chunks.put_nowait(None)
                return None
            service = world.rng.choice(available)
            request = SimpleNamespace(headers=headers or {}, query_string=bool(params), reply=reply)
            request.version = 1, 1
            request.query = {name: str(value) for name, value in (params or {}).items()}
            handler = service.process.spawn(
                _handle_request(service.api, method, path, request, data, self._on_request)
            )
            handler.add_done_callback(lambda _: reply.chunks.put_nowait(None))
            return handler

        await get_current_process().pass_io_point(has_effect=method == "POST")
        if world.should_inject("lost_http"):
            if method == "POST" and world.draw_bool(0.7):
                world.record_event("late_request", path)
                world.delayed_tasks.append(
                    world.external.spawn(_deliver_after(world.rng.uniform(0, 4), deliver))
                )
            raise ConnectionResetError
        handler = deliver()
        try:
            async with asyncio.timeout(options["timeout"].total if options else None):
                reply.body = await reply.read_chunk()
            yield reply
        finally:
            if handler:
                handler.cancel()


async def _deliver_after(delay_s, deliver):
    await asyncio.sleep(delay_s)
    if handler := deliver():
        await asyncio.wait([handler])


async def _handle_request(routes, method, path, request, data, on_request):
    parts = path.split("/")
    if len(parts) > 3:
        request.match_info, parts[3] = {"id": unquote(parts[3])}, "{id}"
    await get_current_process().pass_io_point()
    route, reply = routes[method, "/".join(parts)], request.reply
    operator = "operator" if route.access is Access.OPERATOR else None
    if method == "POST" and path in ("/execute", "/v1/calls", "/v1/settlements"):
        for item in (posted := orjson.loads(data)).get("settlements", [posted]):
            on_request(item.get("id") or item["taker_order_id"])
    try:
        response = await route.handler(
            HttpRequest(request=request, content=bytearray(data or b""), operator=operator, overload=None)
        )
        if isinstance(response, Stream):
            return
        if isinstance(response, web.Response):
            reply.status, body = response.status, response.body
        else:
            reply.status, body = route.status, response.model_dump_json().encode()
    except (HttpError, Unavailable) as error:
        reply.status, body = (
            getattr(error, "status", 503),
            orjson.dumps({"error": mask_overfill_markers(str(error))}),
        )
    await get_current_process().pass_io_point(has_effect=method == "POST")
    reply.chunks.put_nowait(body)
