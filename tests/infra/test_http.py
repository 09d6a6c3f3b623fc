"""Access control, and replies to unreadable requests."""

import asyncio
import contextlib
import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from surefill_infra.alerts import Alerts
from surefill_infra.http import Access, HttpRoute, build_application, replace_routes
from surefill_infra.settings import ServiceSettings
from surefill_infra.tasks import cancel_tasks
from tests.operations.support import WebhookReceiver
from tests.support.callers import CallerAction, decide_caller_action
from tests.support.chain import Chain
from tests.support.trades import Trade
from tests.support.waiting import wait_until


def build_routes(text):
    async def handle_report(call):
        return web.Response(text=text)

    return [HttpRoute(method="GET", path="/report", handler=handle_report, access=Access.STAFF)]


def create_client(**overrides):
    settings = ServiceSettings(_env_file=None, rpc_url="http://127.0.0.1:1", chain_id=1, port=1, **overrides)
    return TestClient(TestServer(build_application("test", build_routes("first"), settings, Alerts("test"))))


async def test_with_no_token_an_operators_report_is_never_served_through_a_proxy():
    async with create_client() as local, create_client(allowed_hosts="venue.example") as proxied:
        assert (await local.get("/report")).status == 200
        assert (await local.get("/report", headers={"X-Forwarded-For": "127.0.0.2"})).status == 403
        assert (await proxied.get("/report", headers={"Host": "venue.example"})).status == 403
        assert (await proxied.get("/report")).status == 403


async def test_routes_can_be_replaced_while_they_are_served():
    async with create_client() as running:
        assert await (await running.get("/report")).text() == "first"
        replace_routes(running.app, build_routes("second"))
        assert await (await running.get("/report")).text() == "second"


async def test_the_read_token_grants_every_read_and_no_write(cluster):
    executor = await cluster.add_executor(API_TOKEN="an-api-token", READ_TOKEN="a-read-token")
    for path, operations in (await executor.get("/openapi.json"))["paths"].items():
        for method in operations:
            url = executor.url + re.sub(r"{\w+}", "x", path)
            headers = {"Authorization": "Bearer a-read-token"}
            async with executor.session.request(method, url, headers=headers) as reply:
                expected = (200, 404) if method == "get" else (400,) if path == "/v1/lookup" else (403,)
                assert reply.status in expected, (method, path)
    assert (await executor.request("GET", "/v1/status", headers={"Authorization": ""})).status == 401


async def test_large_bodies_never_cause_a_live_match_to_be_rejected(net, executor):
    live, port = Trade.create_signed(net), executor.settings["PORT"]
    Chain(net).pause_automine()
    await executor.submit(live.body)

    async def send_partial_request(path, body, missing_bytes):
        """Send a request without the last `missing_bytes` of `body`."""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = (
            f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body[:-missing_bytes])
        await writer.drain()
        return reader, writer

    async def post_and_read_id(body):
        reader, writer = await send_partial_request("/execute?wait_ms=50", body, 1)
        await asyncio.sleep(0.2)
        writer.write(body[-1:])
        head, _, text = (await reader.readuntil(b"}")).partition(b"\r\n\r\n")
        text += await reader.read()
        writer.close()
        assert decide_caller_action(int(head.split()[1]), text.decode()) is CallerAction.KEEP
        return json.loads(text)["id"]

    async def occupy_buffer():
        """Hold 16 MiB of the body buffer, retrying if rejected. Eight of these fill its 128 MiB exactly."""
        while True:
            with contextlib.suppress(ConnectionError):
                reader, writer = await send_partial_request("/v1/settlements", b" " * (2**24 + 1), 1)
                with contextlib.closing(writer):
                    await reader.read(1)

    tasks, body = [asyncio.create_task(occupy_buffer()) for _ in range(8)], json.dumps(live.body).encode()

    async def is_large_body_skipped():
        await asyncio.sleep(0.5)
        return await post_and_read_id(body.ljust(66 * 2**10)) == ""

    try:
        await wait_until(is_large_body_skipped)
        assert await post_and_read_id(body) == live.id
    finally:
        await cancel_tasks(*tasks)


async def test_an_alert_that_the_webhook_rejects_does_not_block_the_next():
    alerts = Alerts("test")
    async with WebhookReceiver.open() as inbox:
        inbox.max_bytes = 200
        delivery = asyncio.create_task(alerts.deliver_to_webhook(inbox.url))
        alerts.raise_alert("first", "key", "long " * 100)
        alerts.raise_alert("second", "key", "short")
        await wait_until(lambda: inbox.accepted_posts)
        delivery.cancel()
    assert [post.status for post in inbox.posts] == [413, 200]


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed"),
    [("POST", "/report", 405, "GET"), ("GET", "/", 404, None), ("PUT", "/report/a%0Ab", 404, None)],
)
async def test_an_unknown_route_returns_a_json_error(method, path, status, allowed):
    async with create_client() as http:
        reply = await http.request(method, path)
        assert (reply.status, reply.headers.get("Allow")) == (status, allowed)
        assert (await reply.json())["error"].endswith("; /openapi.json lists the routes")
