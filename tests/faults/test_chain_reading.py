"""The shared chain reads, against a node that returns one wrong response."""

import itertools

import pytest

from surefill_contracts import lens
from surefill_contracts.derive import calldata
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.evm.finality import fetch_finalized_block
from surefill_infra.evm.follower import Follower
from surefill_infra.evm.heads import HeadReader
from surefill_infra.evm.log_pager import LogPager
from surefill_infra.evm.profile import Profile, load_profile
from surefill_infra.evm.reads import fetch_block
from surefill_infra.evm.rpc import RpcError
from surefill_infra.evm.settings import ChainSettings
from surefill_infra.evm.values import ZERO_HASH
from tests.support import node_faults as faults
from tests.support.node_proxy import RpcCall, RpcErrorReply
from tests.support.waiting import wait_until


async def await_or_none(read):
    try:
        return await read
    except Unavailable:
        return None


async def test_a_single_implausible_head_is_rejected_and_a_time_jump_is_accepted(node, nodes, chain):
    heads = HeadReader(nodes)
    now = (await heads.fetch_head()).timestamp
    for corruption in (
        {"timestamp": hex(now * 1000)},
        {"timestamp": hex(now + 3600)},
        {"timestamp": "0x1"},
        {"number": hex(10**9)},
        {"number": "0x0"},
        {"gasLimit": "0x5208"},
        {"baseFeePerGas": hex(10**18)},
        {"baseFeePerGas": None},
        {"parentHash": "0x" + "5e" * 32},
    ):
        for reader in (heads, HeadReader(nodes)):
            chain.mine()
            node.on(
                faults.BLOCKS,
                faults.rewrite_result(lambda block, corruption=corruption: block | corruption),
                times=1,
            )
            assert await await_or_none(reader.fetch_head()) in (None, await HeadReader(nodes).fetch_head()), (
                corruption
            )
        await heads.fetch_head()

    chain.mine()
    call_count = len(node.calls)
    await heads.fetch_head()
    assert len(node.calls) == call_count + 1

    chain.rpc("evm_increaseTime", 86400 * 365)
    chain.mine()
    assert (await heads.fetch_head()).timestamp >= now + 86400 * 365


async def test_a_wrong_or_rate_limited_finalized_block_is_rejected(node, nodes, chain):
    def apply_to_finalized_tag(rule):
        return lambda call, forward: rule(call, forward) if call.params[0] == "finalized" else forward(call)

    async def return_latest_block(call, forward):
        return await forward(RpcCall(call.method, ["latest", False]))

    chain.mine(70)
    head = await HeadReader(nodes).fetch_head()
    expected_block = await fetch_finalized_block(nodes, head)
    assert expected_block.number == head.number - 64
    for corruption in (
        faults.rewrite_result(lambda block: block | {"hash": ZERO_HASH}),
        faults.rewrite_result(lambda block: block | {"hash": "0x" + "5e" * 32}),
        faults.rewrite_result(lambda block: block | {"number": hex(head.number)}),
        faults.return_result(None),
        return_latest_block,
    ):
        node.on(faults.BLOCKS, corruption, times=1)
        assert await await_or_none(fetch_finalized_block(nodes, head)) in (None, expected_block)
    other = faults.rewrite_result(lambda block: block | {"hash": "0x" + "5e" * 32})
    rules = itertools.cycle([other, lambda call, forward: forward(call)])
    with node.on(faults.BLOCKS, lambda call, forward: next(rules)(call, forward)):
        assert await await_or_none(fetch_finalized_block(nodes, head)) is None
    with node.on(faults.BLOCKS, apply_to_finalized_tag(faults.return_error("finalized block not found"))):
        assert (await fetch_finalized_block(nodes, head)).number == 0
    for outage in ("internal error", "your request rate limit is exceeded"):
        with (
            node.on(faults.BLOCKS, apply_to_finalized_tag(faults.return_error(outage, -32005))),
            pytest.raises(Unavailable),
        ):
            await fetch_finalized_block(nodes, head)


async def test_long_reads_are_split_as_the_node_requires(node, nodes, chain, net):
    async def limit_block_range(call, forward):
        if int(call.params[0]["toBlock"], 16) - int(call.params[0]["fromBlock"], 16) >= 10:
            raise RpcErrorReply("the range is limited to 10 blocks", -32602)
        return await forward(call) or None

    chain.mine(40)
    all_logs = await node.call_upstream("eth_getLogs", {"fromBlock": "0x0"})
    pager = LogPager(nodes)
    with node.on("eth_getLogs", limit_block_range):
        pages = [page async for page in pager.fetch_pages({}, 0, chain.head)]
    assert max([page.last - page.first async for page in pager.fetch_pages({}, 0, chain.head)]) >= 10
    assert [n for page in pages for n in range(page.first, page.last + 1)] == list(range(chain.head + 1))
    assert all_logs and [log.fields for page in pages for log in page.logs] == all_logs

    trader = net.traders[0]
    read = net.matching, calldata.encode_subaccount_owner(trader.subaccount_id)
    words = await lens.fetch_words(nodes, [read] * (lens.MAX_READS + 1), chain.head)
    assert words == [int(trader.address, 16)] * (lens.MAX_READS + 1)


async def test_the_profile_is_detected_from_the_node(node, nodes, chain):
    async def fetch_profile(**settings):
        return await load_profile(nodes, ChainSettings(**settings))

    async def fetch_local_and_confirmations(**settings):
        loaded_profile = await fetch_profile(**settings)
        return loaded_profile.local, loaded_profile.confirmations

    for client in ("HardhatNetwork/2.26.0/@nomicfoundation/edr/0.11.3", "Ganache/v7.9.2"):
        node.on("web3_clientVersion", faults.return_result(client))
        assert await fetch_local_and_confirmations() == (True, 1)
    node.on("web3_clientVersion", faults.return_result("Geth/v1.17.0"))
    node.on("net_peerCount", faults.return_result("0x0"))
    assert await fetch_local_and_confirmations() == (False, 1)
    node.on("net_peerCount", faults.return_result("0x4"))
    assert await fetch_local_and_confirmations() == (False, 12)
    assert await fetch_local_and_confirmations(development_node=True) == (True, 1)
    chain.rpc("anvil_setCode", "0x" + "64".zfill(40), "0xfe")
    assert ((await fetch_profile()).stack, (await fetch_profile()).confirmations) == ("arbitrum", 1)
    assert (await fetch_profile(confirmations="safe", chain_stack="OP")).stack == "op"
    node.on("eth_chainId", faults.return_result(hex(1301)))
    assert ((await fetch_profile()).stack, (await fetch_profile(cancel_gas=21_000)).cancel_gas) == (
        "op",
        21_000,
    )


@pytest.mark.parametrize(
    ("code", "message", "data", "revert_data"),
    [
        (3, "execution reverted: daily limit reached", "0x1234", b"\x12\x34"),
        (-32015, "VM execution error.", "Reverted 0x1234", b"\x12\x34"),
        (-32603, "Error: VM Exception while processing transaction: …", {"data": "0x1234"}, b"\x12\x34"),
        (-32000, "VM Exception while processing transaction: revert", {"result": "0x1234"}, b"\x12\x34"),
        (-32000, "execution reverted", None, b""),
        (-32000, "upstream unavailable, reverting to fallback", None, None),
        (-32603, "primary failed; reverted to the backup node", None, None),
        (-32015, "gateway timeout", None, None),
    ],
)
def test_a_revert_is_distinguished_from_an_outage(code, message, data, revert_data):
    error = RpcError(code, message, data)
    assert (error.revert_data if error.reverted else None) == revert_data
    assert error.limit is None


async def test_a_websocket_is_subscribed_to_heads_only_while_something_is_watched(node, create_nodes, chain):
    nodes = create_nodes(node.ws_url)
    genesis = await fetch_block(nodes, 0)
    follower = Follower(nodes, Profile(confirmations=1), (0, genesis.hash), Alerts("test"))
    calls = nodes.endpoints[0].calls
    for _ in range(2):
        await follower.step()
        chain.mine()
    assert not calls["eth_subscribe"] and not follower.is_current()

    async def has_received_head():
        chain.mine()
        await follower.step()
        return calls["newHeads"]

    follower.watchers.add("a key")
    await wait_until(has_received_head)
