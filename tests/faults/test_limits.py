"""Providers limit the size, rate or number of requests, and report it in different formats."""

import json

import pytest

from surefill_infra.errors import Unavailable
from surefill_infra.evm.probe import probe_capabilities
from surefill_infra.evm.rpc import Limit
from tests.faults.scenario import apply_to_fills
from tests.support import node_faults as faults
from tests.support.node_proxy import ANY, BATCH, SEND, RpcErrorReply
from tests.support.proxy import HttpFault
from tests.support.waiting import wait_until


def build_rpc_error(id, message, code=-32005):
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}


def limit_batch_size(limit, reject):
    """Return a `BATCH` rule that calls `reject` for batches of over `limit` calls, to return or raise the
    reply.
    """

    async def apply_limit(requests, forward):
        return reject(requests) if len(requests) > limit else await forward(requests)

    return apply_limit


def raise_http_500(requests):
    raise HttpFault(500, json.dumps([build_rpc_error(request["id"], "code 31", 31) for request in requests]))


def build_http_rejection(status, body="", headers=None):
    def reject(requests):
        raise HttpFault(status, body, headers)

    return reject


async def test_batches_shrink_for_every_form_of_limit_error(node, create_nodes, chain):
    chain.mine(20)
    for reject in (
        raise_http_500,
        build_http_rejection(413),
        build_http_rejection(403, "<html>Blocked</html>"),
        build_http_rejection(None),
        build_http_rejection(429),
        lambda requests: build_rpc_error(None, "response size exceeded 5 MB"),
        lambda requests: build_rpc_error(requests[0]["id"], "Internal Error", -32603),
        lambda requests: [build_rpc_error(requests[0]["id"], "batch too large", -32600)],
        lambda requests: [],
    ):
        node.clear_rules()
        node.on(BATCH, limit_batch_size(3, reject))
        nodes = create_nodes(node.url)
        blocks = await nodes.rpc_batch([("eth_getBlockByNumber", (hex(n), False)) for n in range(20)])
        assert [block["number"] for block in blocks] == [hex(n) for n in range(20)]
        assert nodes.endpoints[0].throttle.batch_calls <= 3


async def test_a_truncated_batch_reply_is_requested_in_parts(node, nodes):
    async def truncate_to_three(requests, forward):
        return await forward(requests[:3]) + [
            build_rpc_error(r["id"], "response too large") for r in requests[3:]
        ]

    node.on(BATCH, truncate_to_three)
    assert await nodes.rpc_batch([("eth_chainId", ())] * 20) == [hex(31337)] * 20


async def test_an_outage_does_not_shrink_batches(node, nodes):
    with node.on(ANY, faults.return_error("internal error", -32603)):
        assert all(isinstance(a, Unavailable) for a in await nodes.rpc_batch([("eth_chainId", ())] * 8))
    assert nodes.endpoints[0].throttle.batch_calls == 100


async def test_retry_after_is_honoured_and_later_batches_are_smaller(node, nodes):
    rejections = node.on(
        BATCH,
        limit_batch_size(
            10, build_http_rejection(429, "credits per second exceeded", {"Retry-After": "100"})
        ),
    )
    for _ in range(3):
        replies = await nodes.rpc_batch([("eth_chainId", ())] * 20)
        assert {reply.limit for reply in replies} == {Limit.RATE}
    assert rejections.hits == 1 and not node.calls
    assert nodes.endpoints[0].throttle.batch_calls <= 10


@pytest.mark.no_autostart
@pytest.mark.send_modes("batched")
@pytest.mark.slow
async def test_an_executor_starts_and_settles_behind_a_limit_of_three_calls(scenario, node, executor):
    node.on(BATCH, limit_batch_size(3, raise_http_500))
    await executor.start()
    await scenario.assert_all_settle(await scenario.submit(10))


@pytest.mark.slow
@pytest.mark.no_autostart
async def test_a_burst_settles_behind_a_limit_on_credits(scenario, node, executor):
    node.on(BATCH, limit_batch_size(8, build_http_rejection(429, "", {"Retry-After": "1"})))
    await executor.start()
    await scenario.assert_all_settle(await scenario.submit(12))


@pytest.mark.slow
@pytest.mark.no_autostart
async def test_an_exhausted_quota_fails_over_and_alerts(cluster, scenario, node, executor):
    async def reject_over_quota(call, forward):
        raise HttpFault(402, json.dumps(build_rpc_error(call.id, "come back tomorrow")))

    fallback_node = await cluster.start_node_proxy()
    await executor.start(RPC_URL=f"{node.url},{fallback_node.url}")
    with node.on(ANY, reject_over_quota):
        await scenario.assert_all_settle(await scenario.submit(3))
        await scenario.wait_for_alert("node_down")
        first, second = (await executor.get_status())["nodes"]
        assert (first["failure"], second["healthy"]) == ("its quota is used up", True)
    await scenario.wait_for_alert("node_down", active=False)


@pytest.mark.no_autostart
@pytest.mark.settings(CHAIN_STACK="arbitrum")
async def test_sends_are_concurrent_when_a_sequencer_replies_only_after_inclusion(scenario, node, executor):
    waiting = set()

    async def sequence_concurrently(call, forward):
        waiting.add(call.sent.nonce)
        await wait_until(lambda: len(waiting) == 10)
        return await forward(call)

    node.on(SEND, apply_to_fills(sequence_concurrently))
    scenario.chain.pause_automine()
    await executor.start()
    async with scenario.chain.mine_in_background():
        await scenario.assert_all_settle(await scenario.submit(10))


async def test_the_probe_reports_missing_methods_and_limits(node, create_nodes, chain):
    async def limit_block_range(call, forward):
        if int(call.params[0]["toBlock"], 16) - int(call.params[0]["fromBlock"], 16) >= 10:
            raise RpcErrorReply("the range is limited to 10 blocks", -32602)
        return await forward(call)

    async def cap_gas(call, forward):
        call.params[0]["gas"] = hex(2_000_000)
        return await forward(call)

    chain.mine(70)
    assert [item for item in await probe_capabilities(create_nodes(node.url)) if item.consequence] == []
    node.on(("eth_simulateV1", "eth_getBlockReceipts", "eth_feeHistory"), faults.reject_as_unsupported())
    node.on(BATCH, limit_batch_size(30, build_http_rejection(413)))
    node.on("eth_getLogs", limit_block_range)
    node.on("eth_call", cap_gas)
    node.on("eth_getTransactionCount", faults.serve_latest_state)
    found = {item.name: item for item in await probe_capabilities(create_nodes(node.url))}
    assert [name for name, item in found.items() if not item.consequence] == ["finalized block"]
    assert [(name, item.found) for name, item in found.items() if not item.ok] == [
        ("eth_call", "capped at about 2000000 gas"),
        ("state by block", "the block number is ignored"),
    ]
    assert found["batches"].found == "takes 25 calls in one request"
    assert not node.sent
