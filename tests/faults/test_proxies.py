"""The fault proxies behave as the other tests assume."""

import aiohttp
import pytest

from surefill_infra.evm.signing import Key
from surefill_infra.evm.transaction import Fees, UnsignedTransaction
from surefill_infra.evm.values import from_hex, to_hex
from tests.support import node_faults as faults
from tests.support.node_proxy import ANY, SEND
from tests.support.proxy import apply_after_forwarding, drop_connection

GWEI = 10**9


def sign_transfer(net, max_fee, tip, nonce=0):
    key = Key(from_hex(net.executor_keys[0]))
    fees = Fees(max_fee, tip)
    unsigned = UnsignedTransaction(
        chain_id=net.chain_id, nonce=nonce, to=key.address, data=b"", gas=21000, fees=fees
    )
    return to_hex(unsigned.encode_signed(key.sign(unsigned.compute_digest())))


async def send_rpc_call(proxy, method, *params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    async with proxy.session.post(proxy.url, json=message) as reply:
        return await reply.json()


async def test_a_replacement_needs_ten_percent_more_on_both_fee_fields(net, node):
    net.rpc("evm_setAutomine", False)
    assert "result" in await send_rpc_call(node, SEND, sign_transfer(net, 10 * GWEI, 15))
    assert (
        "underpriced"
        in (await send_rpc_call(node, SEND, sign_transfer(net, 20 * GWEI, 16)))["error"]["message"]
    )
    assert "result" in await send_rpc_call(node, SEND, sign_transfer(net, 11 * GWEI, 17))


async def test_a_frozen_node_reports_no_later_blocks(net, node):
    node.on(ANY, faults.freeze_head(int(net.rpc("eth_blockNumber"), 16)))
    tx_hash = (await send_rpc_call(node, SEND, sign_transfer(net, 10 * GWEI, None)))["result"]
    net.rpc("evm_mine")
    assert net.rpc("eth_getTransactionReceipt", tx_hash)
    assert (await send_rpc_call(node, "eth_getTransactionReceipt", tx_hash))["result"] is None
    assert (await send_rpc_call(node, "eth_getTransactionCount", node.all_sent[0].sender, "latest"))[
        "result"
    ] == "0x0"


async def test_a_websocket_carries_both_heads_and_faults(net, node):
    node.on("eth_chainId", faults.return_result("0x5"))
    async with node.session.ws_connect(node.ws_url) as socket:
        await socket.send_json({"jsonrpc": "2.0", "id": 1, "method": "eth_subscribe", "params": ["newHeads"]})
        await socket.receive_json()
        await socket.send_json({"jsonrpc": "2.0", "id": 2, "method": "eth_chainId"})
        assert (await socket.receive_json())["result"] == "0x5"
        net.rpc("evm_mine")
        assert (await socket.receive_json())["method"] == "eth_subscription"


async def test_a_request_whose_reply_is_dropped_has_taken_effect(cluster, net):
    proxy = await cluster.start_http_proxy(net.rpc_url)
    before = int(net.rpc("eth_blockNumber"), 16)
    proxy.on("POST /", apply_after_forwarding(drop_connection()), times=1)
    with pytest.raises(aiohttp.ClientError):
        await send_rpc_call(proxy, "evm_mine")
    assert (await send_rpc_call(proxy, "eth_blockNumber"))["result"] == hex(before + 1)


@pytest.mark.stores("postgres")
def test_postgres_keeps_what_was_committed_across_a_crash(postgres, store_url):
    postgres.run_sql(store_url, "CREATE TABLE kept AS SELECT 7")
    postgres.restart()
    assert postgres.run_sql(store_url, "SELECT * FROM kept") == "7"
