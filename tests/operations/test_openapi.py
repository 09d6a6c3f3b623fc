import asyncio
import json
import sysconfig
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from surefill_infra.evm.values import ONE
from tests.support.service import OPERATOR_HEADERS, OPERATOR_TOKEN, build_environment
from tests.support.trades import Trade
from tests.support.waiting import wait_until

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


async def run_schemathesis(service, *options):
    validate(await service.get("/openapi.json"))
    process = await asyncio.create_subprocess_exec(
        Path(sysconfig.get_path("scripts"), "schemathesis"),
        *("run", f"{service.url}/openapi.json", f"--checks={CHECKS}", "--phases=fuzzing", "--mode=all"),
        *("--seed=1", "--max-examples=12", "--generation-database=none", "--suppress-health-check=all"),
        *("--no-shrink", "--no-color", f"--header=Authorization: Bearer {OPERATOR_TOKEN}", *options),
        cwd=service.directory,
        env=build_environment({}),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, output.decode()
    assert "unexpected_error" not in service.log


async def assert_conforms(service, method, path, body=None, **values):
    """Send a valid request, and check it and its reply against the schema.

    Generated requests carry no valid signature, so they never reach these replies.
    """
    document = await service.get("/openapi.json")
    operation, query = document["paths"][path][method.lower()], values.pop("query", {})
    reply = await service.request(method, path.format(**values), body, headers=OPERATOR_HEADERS, **query)
    assert reply.status < 300, reply
    for part, value in (
        (operation["responses"][str(reply.status)], reply.body),
        (operation.get("requestBody"), body),
    ):
        if part:
            Draft202012Validator(document | part["content"]["application/json"]["schema"]).validate(value)
    return reply


@pytest.fixture
async def executor(cluster):
    return await cluster.add_executor(RECEIPT_TIMEOUT_MS=20_000)


@pytest.mark.slow
async def test_the_executor_conforms_to_its_schema(executor, net):
    settled, expired = Trade.create_signed(net), Trade.create_signed(net, expiry=1)
    await assert_conforms(executor, "POST", "/execute", settled.body)
    await assert_conforms(executor, "POST", "/execute", expired.body)
    await assert_conforms(executor, "POST", "/v1/settlements", {"settlements": [settled.body]})
    await assert_conforms(executor, "GET", "/v1/settlements/{id}", id=settled.id)
    await assert_conforms(executor, "POST", "/v1/resolve", {"id": settled.id})
    # The event stream never ends.
    await run_schemathesis(executor, "--exclude-path=/v1/events")


@pytest.mark.slow
async def test_the_matcher_conforms_to_its_schema(cluster, executor, net):
    matcher = await cluster.add_matcher(executor.url)
    await wait_until(lambda: _is_ready(matcher))
    for trader, is_bid, amount in zip(net.traders, (True, False), (2 * ONE, ONE), strict=False):
        action, signature = net.sign_order(trader, nonce=1, price=100 * ONE, amount=amount, is_bid=is_bid)
        order = {"action_json": json.loads(action.model_dump_json()), "signature": f"0x{signature.hex()}"}
        placed = await assert_conforms(matcher, "POST", "/v1/orders", order)

    async def fetch_trades():
        return (await assert_conforms(matcher, "GET", "/v1/trades", query={"symbol": "BASE-QUOTE"}))["trades"]

    await wait_until(fetch_trades)
    assert (await assert_conforms(matcher, "GET", "/v1/book", query={"symbol": "BASE-QUOTE"}))["bids"]
    await assert_conforms(matcher, "GET", "/v1/orders/{order_id}", order_id=placed["order"]["order_id"])
    await run_schemathesis(matcher)


async def _is_ready(service):
    return (await service.request("GET", "/readyz")).status == 200
