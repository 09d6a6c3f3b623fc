"""Chains whose limits the executor knows by chain id."""

import pytest

from tests.support import node_faults as faults
from tests.support.node_proxy import SEND, RpcErrorReply
from tests.support.waiting import wait_until


@pytest.mark.send_modes
@pytest.mark.trades_only
@pytest.mark.devnet(anvil_args=["--chain-id=999"])
async def test_on_hyperevm_transactions_fit_a_small_block_and_a_pool_of_eight(
    scenario, node, chain, executor
):
    def alternate_gas_limit(block):
        return block | {"gasLimit": hex(30_000_000 if int(block["number"], 16) % 2 else 3_000_000)}

    async def enforce_limits(call, forward):
        if call.sent.gas > 3_000_000 or call.sent.nonce >= chain.fetch_nonce(scenario.sender) + 8:
            rejected.append(call.sent)
            raise RpcErrorReply("transaction rejected")
        return await forward(call)

    rejected = []
    await scenario.assert_all_settle(await scenario.submit(1))
    chain.pause_automine()
    chain.mine(1 + chain.head % 2)
    node.on(faults.BLOCKS, faults.rewrite_result(alternate_gas_limit))
    node.on(SEND, enforce_limits)
    sent_count = len(node.sent)
    trades = await scenario.submit(30)
    await wait_until(lambda: len(node.sent) > sent_count)
    async with chain.mine_in_background():
        await scenario.assert_all_settle(trades)
    assert not rejected
