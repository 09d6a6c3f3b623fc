"""Tokens, cross-origin requests and hard limits."""

import asyncio
import base64
import gzip
import json
import resource

import pytest

from tests.executor.queries import list_settlements
from tests.support.callers import CallerAction
from tests.support.chain import Chain
from tests.support.service import OPERATOR_HEADERS
from tests.support.trades import Trade
from tests.support.waiting import wait_until

TOKEN = "an-api-token-for-tests"


async def test_the_api_token_grants_no_operator_route(net, cluster):
    executor, trade = await cluster.add_executor(API_TOKEN=TOKEN), Trade.create_signed(net)
    for invalid_header in ("", "Bearer", f"Bearer {TOKEN}x", "Bearer é", "Basic !", TOKEN):
        assert (await executor.execute(trade.body, headers={"Authorization": invalid_header})).status == 401
    assert (await executor.request("GET", "/healthz", headers={"Authorization": ""})).status == 200
    basic = "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    assert (
        await executor.execute(trade.body, headers={"Authorization": basic})
    ).caller_action is CallerAction.FINALIZE
    for path in (f"/v1/settlements/{trade.id}/release", "/v1/pause", "/v1/resume", "/v1/prune"):
        assert (await executor.post(path, {"reference": "none"})).status == 403
    assert (await executor.post("/v1/pause", headers=OPERATOR_HEADERS))["paused_by"]


async def test_cross_origin_and_rebound_host_requests_are_rejected(net, executor):
    body = Trade.create_signed(net).body
    for headers, status in (
        ({"Content-Type": "text/plain"}, 415),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
    ):
        assert (await executor.execute(body, headers=headers)).status == status
    assert (await executor.post("/v1/settlements/x/cancel", headers={"Origin": "null"})).status == 403
    assert await list_settlements(executor) == []
    assert (
        await executor.execute(body, headers={"Origin": executor.url})
    ).caller_action is CallerAction.FINALIZE


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
@pytest.mark.slow
async def test_each_limit_returns_a_clear_error_under_a_memory_cap(net, executor):
    resource.prlimit(executor.process.pid, resource.RLIMIT_DATA, (2**30, 2**30))
    body = Trade.create_signed(net).body
    many_makers = body | {"actions": body["actions"] * 65}
    many_values = b'{"settlements":[%b{}]}' % (b"{}," * 10_000_000)
    for request, field in (
        (b" " * (33 * 2**20), "body"),
        (b'{"settlements":' + b"[" * 10**6, "body"),
        (many_values, "body"),
        ({"settlements": [body] * 10_001}, "settlements"),
        ({"settlements": [many_makers]}, "settlements[0].actions"),
        ({"settlements": [body | {"depends_on": ["a"] * 1001}]}, "settlements[0].depends_on"),
    ):
        reply = await executor.post("/v1/settlements", request)
        assert (reply.status in (400, 413), reply["field"]) == (True, field)
    compressed_body = gzip.compress(b" " * 2**28, 1)
    assert (await executor.execute(compressed_body, headers={"Content-Encoding": "gzip"})).status == 413
    padded = json.dumps({"settlements": [body]}).encode().ljust(30 * 2**20)
    replies = await asyncio.gather(
        *(executor.post("/v1/settlements", padded) for _ in range(24)), return_exceptions=True
    )
    assert {reply.status for reply in replies if not isinstance(reply, Exception)} <= {202, 503}
    assert (await executor.execute(body)).caller_action is CallerAction.FINALIZE


async def test_overload_rejects_new_work_but_never_a_live_match(net, cluster):
    executor, live = await cluster.add_executor(MAX_REQUESTS_PER_S=20), Trade.create_signed(net)
    Chain(net).pause_automine()
    await executor.submit(live.body)
    bodies = [body for _ in range(100) for body in (live.body, Trade.create_signed(net).body)]
    replies = await asyncio.gather(*(executor.execute(body, wait_ms=200) for body in bodies))
    assert {reply.caller_action for reply in replies[::2]} == {CallerAction.KEEP}
    assert 429 in {reply.status for reply in replies[1::2]}


async def test_excess_connections_get_503_until_others_close(cluster):
    executor = await cluster.add_executor(MAX_CONNECTIONS=10)
    port = executor.settings["PORT"]
    idle = [(await asyncio.open_connection("127.0.0.1", port))[1] for _ in range(20)]

    async def has_status(status):
        return (await executor.request("GET", "/v1/status")).status == status

    await wait_until(lambda: has_status(503))
    for writer in idle:
        writer.close()
    await wait_until(lambda: has_status(200))
