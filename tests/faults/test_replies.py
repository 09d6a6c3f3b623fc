"""RPC replies that differ from Anvil's."""

import pytest

from surefill_infra.evm import replies
from tests.support import node_faults as faults
from tests.support.node_proxy import RpcErrorReply
from tests.support.waiting import wait_until


@pytest.mark.no_autostart
async def test_an_older_clients_estimates_and_reverts_are_parsed(scenario, node, net, executor):
    async def emulate_older_client(call, forward):
        if len(call.params) > 1:
            raise RpcErrorReply("too many arguments, want at most 1", -32602)
        try:
            return await forward(call)
        except RpcErrorReply as revert:
            raise RpcErrorReply("VM execution error.", -32015, f"Reverted {revert.error['data']}") from None

    node.on("eth_simulateV1", faults.reject_as_unsupported())
    node.on("eth_estimateGas", emulate_older_client)
    await executor.start()
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    assert (await executor.execute(scenario.create_trade(buyer=2).body))[
        "error"
    ] == "Error: TM_InsufficientBalance()"
    await scenario.assert_all_settle(await scenario.submit(2))


async def test_an_outage_message_that_mentions_reverting_rejects_nothing(scenario, node):
    with node.on(
        faults.SIMULATIONS, faults.return_error("upstream unavailable, reverting to fallback")
    ) as failing:
        trades = await scenario.submit(1)
        await wait_until(lambda: failing.hits > 12)
    await scenario.assert_all_settle(trades)


async def test_a_failed_receipt_with_null_for_its_logs_is_a_revert(scenario, node, chain, net):
    node.on(faults.RECEIPTS, faults.rewrite_result(lambda receipt: receipt | {"logs": None}))
    trade, _ = await scenario.submit_until_pooled(buyer=2)
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    chain.mine()
    await scenario.assert_fails(trade, "reverted")


async def test_a_receipt_that_lacks_the_logs_in_its_bloom_is_not_evidence(scenario, node, chain):
    trade, _ = await scenario.submit_until_pooled()
    with node.on(faults.RECEIPTS, faults.rewrite_result(lambda receipt: receipt | {"logs": []})):
        chain.mine()
        await scenario.wait_for_chain_head()
        await scenario.assert_unresolved(trade)
    receipt = chain.fetch_receipt((await scenario.assert_settles(trade))["tx_hash"])
    for bloom in ("0x" + "00" * 256, "0x" + "ff" * 256, "0x", None):
        assert replies.parse_receipt(receipt | {"logs": [], "logsBloom": bloom}).succeeded


@pytest.mark.settings(CONFIRMATIONS=3)
async def test_confirmations_are_counted_across_a_null_round(scenario, node, chain):
    skipped = chain.head + 2

    async def emulate_null_round(call, forward):
        block = await forward(call)
        if block and int(block["number"], 16) == skipped:
            if call.params[0] != "latest":
                raise RpcErrorReply("requested epoch was a null round", 12)
            return await node.call_upstream(call.method, hex(skipped - 1), False)
        if block and int(block["number"], 16) == skipped + 1:
            return block | {
                "parentHash": (await node.call_upstream(call.method, hex(skipped - 1), False))["hash"]
            }
        return block

    node.on("eth_getBlockByNumber", emulate_null_round)
    trade, _ = await scenario.submit_until_pooled()
    chain.mine(4)
    assert int((await scenario.assert_settles(trade))["block_number"]) == skipped - 1


@pytest.mark.slow
@pytest.mark.no_autostart
async def test_a_node_that_ignores_the_block_parameter_suffices(scenario, node, chain, executor):
    node.on(faults.STATE, faults.serve_latest_state)
    await executor.start()
    await scenario.assert_all_settle(await scenario.submit(3))
    trade, sent = await scenario.submit_until_pooled()
    competing_tx = chain.mine_only(chain.sign(scenario.key, sent.nonce))
    chain.mine(3)
    await scenario.assert_fails(trade, "dropped", replaced_by=competing_tx.hash)
