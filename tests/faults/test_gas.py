"""State and gas costs at inclusion differ from those in the simulation."""

import pytest

from surefill_infra.evm.profile import OP_GAS_PRICE_ORACLE
from surefill_infra.evm.values import ONE
from tests.support import node_faults as faults
from tests.support.callers import CallerAction
from tests.support.node_proxy import SEND
from tests.support.proxy import RequestGate
from tests.support.waiting import wait_until

FILL_GAS = 160_000


@pytest.mark.send_modes
@pytest.mark.trades_only
async def test_a_fill_may_need_48_percent_more_gas_than_was_measured(scenario, node, chain, net):
    for burn, missing_methods in ((500_000, ()), (3_000_000, ()), (1_000_000, ["eth_simulateV1"])):
        node.on(missing_methods, faults.reject_as_unsupported())
        net.set_burn(burn)
        trade, _ = await scenario.submit_until_pooled()
        net.set_burn(burn + (burn + FILL_GAS) * 48 // 100)
        chain.mine()
        await scenario.assert_settles(trade)


@pytest.mark.send_modes
async def test_a_mined_revert_releases_with_its_reason_and_affects_no_other_settlement(
    scenario, chain, net, executor
):
    chain.pause_automine()
    trades = preceding, failing, following = (
        scenario.create_request(),
        scenario.create_trade(buyer=2),
        scenario.create_request(),
    )
    await executor.submit(*(trade.body for trade in trades))
    await wait_until(
        lambda: all(
            any(chain.has_transaction(sent.hash) for sent in scenario.list_broadcasts(t)) for t in trades
        )
    )
    net.set_balance(net.traders[2].subaccount_id, "quote", 0)
    chain.mine()
    await scenario.assert_all_settle([preceding, following])
    await scenario.assert_fails(failing, "reverted")
    reply = await executor.execute(failing.body)
    assert (reply.caller_action, reply["receipt_status"]) == (CallerAction.RELEASE, "reverted")
    assert reply["error"] == "Error: TM_InsufficientBalance()"


@pytest.mark.slow
async def test_a_revert_is_reported_even_if_its_replay_succeeds_fails_or_hangs(scenario, node, chain, net):
    for replay in (faults.return_result("0x"), faults.return_error("missing trie node"), RequestGate()):
        net.set_balance(net.traders[2].subaccount_id, "quote", 10**30)
        trade, _ = await scenario.submit_until_pooled(buyer=2)
        net.set_balance(net.traders[2].subaccount_id, "quote", 0)
        with node.on(faults.SIMULATIONS, replay):
            chain.mine()
            await scenario.assert_fails(trade, "reverted")


@pytest.mark.send_modes("batched")
@pytest.mark.trades_only
async def test_a_starved_item_is_queued_again_and_never_reported_as_a_revert(scenario, chain, net):
    trade, first = await scenario.submit_until_pooled()
    net.set_burn(2_000_000)
    async with chain.mine_in_background():
        record = await scenario.assert_settles(trade, nonces=2)
    assert chain.fetch_receipt(first.hash)["status"] == "0x1"
    assert record["tx_hash"] != first.hash


@pytest.mark.send_modes("batched")
@pytest.mark.settings(UNCERTAIN_AFTER_S=1)
async def test_a_batch_without_the_items_event_is_uncertain_until_the_batcher_is_read(
    scenario, node, chain, executor
):
    def replace_log_addresses(receipt):
        return receipt | {"logs": [log | {"address": "0x" + "11" * 20} for log in receipt["logs"]]}

    trade, _ = await scenario.submit_until_pooled()
    with (
        node.on(faults.RECEIPTS, faults.rewrite_result(replace_log_addresses)),
        node.on("eth_call", faults.return_error("busy")),
    ):
        chain.mine()
        await executor.wait_for_state(trade.id, "uncertain")
        await scenario.assert_unresolved(trade)
    await scenario.assert_settles(trade)


@pytest.mark.send_modes
@pytest.mark.no_autostart
@pytest.mark.settings(CHAIN_STACK="arbitrum")
async def test_rollup_calldata_gas_is_estimated_by_the_node(scenario, node, executor):
    node.on((SEND, "eth_estimateGas"), faults.charge_data_gas(2000))
    await executor.start()
    await scenario.assert_all_settle(await scenario.submit(12))


@pytest.mark.no_autostart
@pytest.mark.settings(CHAIN_STACK="op")
async def test_gas_that_a_chain_adds_to_every_transaction_is_added_to_each_limit(
    scenario, node, chain, executor
):
    extra_gas = 400_000
    node.on("eth_estimateGas", faults.rewrite_result(lambda gas: hex(int(gas, 16) + extra_gas)))
    await executor.start()
    [request] = await scenario.submit(1)
    receipt = chain.fetch_receipt((await scenario.assert_settles(request))["tx_hash"])
    assert scenario.list_broadcasts(request)[0].gas >= 1.5 * int(receipt["gasUsed"], 16) + extra_gas


@pytest.mark.slow
@pytest.mark.no_autostart
@pytest.mark.settings(CHAIN_STACK="op")
async def test_nothing_is_signed_whose_l1_fee_the_wallet_cannot_pay(scenario, node, chain, executor):
    # This oracle returns one ether for every call.
    chain.rpc("anvil_setCode", OP_GAS_PRICE_ORACLE, f"0x67{ONE:016x}60005260206000f3")
    chain.rpc("anvil_setBalance", scenario.sender, hex(ONE // 10))
    await executor.start()
    trades = await scenario.submit(1)
    await scenario.wait_for_alert("empty_wallet")
    assert not node.sent
    chain.rpc("anvil_setBalance", scenario.sender, hex(10 * ONE))
    await scenario.assert_all_settle(trades)


@pytest.mark.send_modes("batched")
@pytest.mark.trades_only
@pytest.mark.settings(MAX_TRANSACTION_GAS=2_000_000)
async def test_batches_and_their_simulations_stay_within_max_transaction_gas(scenario, node):
    await scenario.assert_all_settle(await scenario.submit(20))
    simulations = [
        call.params[0] for call in node.calls if call.method == "eth_call" and "from" in call.params[0]
    ]
    for call in node.calls:
        simulations += (
            call.params[0]["blockStateCalls"][0]["calls"] if call.method == "eth_simulateV1" else []
        )
    assert max(sent.gas for sent in node.sent) <= 2_000_000
    assert {message["gas"] for message in simulations} == {hex(2_000_000)}


async def test_a_rollups_l1_fee_is_included_in_the_settlement_fee(scenario, node, chain):
    node.on(faults.RECEIPTS, faults.rewrite_result(lambda receipt: receipt | {"l1Fee": hex(12_345)}))
    _, record = await scenario.submit_until_mined()
    receipt = chain.fetch_receipt(record["tx_hash"])
    gas_fee_wei = int(receipt["gasUsed"], 16) * int(receipt["effectiveGasPrice"], 16)
    assert int(record["fee_wei"]) == gas_fee_wei + 12_345
