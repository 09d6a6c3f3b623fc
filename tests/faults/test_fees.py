"""Fees follow the market, at one nonce, up to the ceiling."""

import itertools

import pytest

from surefill_executor.chain.prices import FeeEstimator
from surefill_executor.domain.send_errors import SendAction, classify_send_error, parse_min_tip_wei
from surefill_infra.evm.heads import HeadReader
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.values import ONE
from tests.faults.scenario import list_event_types
from tests.support import node_faults as faults
from tests.support.chain import GWEI
from tests.support.node_proxy import SEND, RpcErrorReply
from tests.support.waiting import wait_until


def is_valid_replacement_chain(attempts):
    return all(later.can_replace(earlier) for earlier, later in itertools.pairwise(attempts))


@pytest.mark.send_modes
@pytest.mark.stores
async def test_a_base_fee_above_our_cap_causes_a_reprice_at_the_next_block(scenario, chain):
    trade, first = await scenario.submit_until_pooled()
    assert not first.legacy
    chain.mine(base_fee=100 * GWEI)
    await wait_until(lambda: scenario.list_attempts(trade)[-1].max_fee >= 100 * GWEI)
    async with chain.mine_in_background(base_fee=100 * GWEI):
        assert "replaced" in list_event_types(await scenario.assert_settles(trade))
    assert is_valid_replacement_chain(scenario.list_attempts(trade))


@pytest.mark.slow
async def test_blocks_without_inclusion_raise_both_fees_and_any_attempt_may_mine(scenario, node, chain):
    node.on("eth_feeHistory", faults.report_tip(hex(1_000_000_007)))
    node.on("eth_maxPriorityFeePerGas", faults.return_result(hex(1_000_000_007)))
    node.on(SEND, faults.drop_transaction)
    trade, first = await scenario.submit_until_broadcast()
    async with chain.mine_in_background():
        await wait_until(lambda: len(scenario.list_attempts(trade)) >= 3)
    assert is_valid_replacement_chain(scenario.list_attempts(trade))
    chain.mine_only(first)
    record = await scenario.assert_settles(trade)
    assert record["tx_hash"] == first.hash
    assert {sent.hash for sent in scenario.list_attempts(trade)} <= {
        attempt["tx_hash"] for attempt in record["attempts"]
    }


@pytest.mark.settings(MAX_FEE_PER_GAS_GWEI=50)
async def test_fees_stop_at_the_ceiling_and_alert_until_the_spike_ends(scenario, node, chain):
    trade, _ = await scenario.submit_until_pooled()
    async with chain.mine_in_background(base_fee=100 * GWEI):
        await scenario.wait_for_alert("fee_ceiling")
        [during] = await scenario.submit(1)
        await scenario.assert_unresolved(trade)
    async with chain.mine_in_background(base_fee=GWEI):
        await scenario.assert_all_settle([trade, during])
    assert max(sent.max_fee for sent in node.sent) <= 50 * GWEI


@pytest.mark.settings(MAX_FEE_PER_GAS_GWEI=1)
async def test_a_cancel_exceeds_the_ceiling_only_by_the_required_bump(scenario, node, chain, executor):
    trade, first = await scenario.submit_until_pooled()
    assert first.max_fee == GWEI
    await executor.cancel(trade.id)
    [cancel, *_] = await wait_until(lambda: [sent for sent in node.sent if not sent.data])
    assert cancel.can_replace(first) and cancel.max_fee < 1.3 * GWEI
    await wait_until(lambda: chain.has_transaction(cancel.hash))
    chain.mine()
    await scenario.assert_fails(trade, "dropped", replaced_by=cancel.hash)


@pytest.mark.no_autostart
@pytest.mark.slow
async def test_a_chain_without_a_base_fee_gets_legacy_prices_and_bumps(scenario, node, chain, executor):
    node.on(
        faults.BLOCKS,
        faults.rewrite_result(lambda block: {k: v for k, v in block.items() if k != "baseFeePerGas"}),
    )
    node.on(("eth_feeHistory", "eth_maxPriorityFeePerGas"), faults.reject_as_unsupported())
    await executor.start()
    async with chain.mine_in_background():
        with node.on(SEND, faults.drop_transaction):
            trade, _ = await scenario.submit_until_broadcast()
            await wait_until(lambda: len(scenario.list_attempts(trade)) >= 2)
        await scenario.assert_settles(trade)
    assert all(sent.legacy for sent in node.sent)
    assert is_valid_replacement_chain(scenario.list_attempts(trade))


async def test_an_empty_wallet_pauses_signing_alerts_and_loses_nothing(scenario, node, chain, executor):
    chain.rpc("anvil_setBalance", scenario.sender, "0x0")
    first = await scenario.submit(1)
    await scenario.wait_for_alert("empty_wallet")
    signed = set(node.sent)
    later = await scenario.submit(3)
    call_count = node.count("eth_getBalance")
    await wait_until(lambda: node.count("eth_getBalance") > call_count + 1)
    assert {(await executor.get_settlement(trade.id))["state"] for trade in later} == {"queued"}
    assert {sent.nonce for sent in node.sent} == {sent.nonce for sent in signed}
    chain.rpc("anvil_setBalance", scenario.sender, hex(10**20))
    await scenario.assert_all_settle(first + later)


@pytest.mark.no_autostart
async def test_a_minimum_tip_in_a_node_error_is_paid_from_the_second_attempt_on(scenario, node, chain):
    node.on("eth_feeHistory", faults.report_tip("0x0"))
    node.on(SEND, faults.require_minimum_tip(25 * GWEI, "gas tip cap {tip}, minimum needed {minimum}"))
    await scenario.executor.start()
    # Twice this base fee exceeds the ceiling, so an ordinary replacement is impossible.
    chain.mine(base_fee=300 * GWEI)
    async with chain.mine_in_background(base_fee=300 * GWEI):
        await scenario.assert_all_settle(await scenario.submit(1))
    attempts = [(sent.nonce, sent.tip) for sent in dict.fromkeys(node.all_sent)]
    assert attempts == [(0, GWEI // 1000), (0, 25 * GWEI), (1, 25 * GWEI)]


@pytest.mark.slow
@pytest.mark.no_autostart
@pytest.mark.settings(RESEND_AFTER_S=0.2)
@pytest.mark.parametrize("message", ["transaction underpriced", None], ids=["unnamed", "silent"])
async def test_an_unreported_minimum_tip_is_discovered(scenario, node, chain, message):
    node.on("eth_feeHistory", faults.report_tip("0x0"))
    node.on("eth_maxPriorityFeePerGas", faults.return_result("0x0"))
    node.on(SEND, faults.require_minimum_tip(25 * GWEI, message))
    await scenario.executor.start()
    chain.mine(base_fee=100 * GWEI)
    async with chain.mine_in_background(base_fee=100 * GWEI):
        [trade] = await scenario.submit(1)
        await scenario.assert_settles(trade)
    assert len(scenario.list_attempts(trade)) <= 4 and scenario.list_attempts(trade)[-1].tip <= 4 * 25 * GWEI


@pytest.mark.slow
async def test_a_minimum_tip_above_the_ceiling_alerts_and_is_not_paid(scenario, node):
    with node.on(SEND, faults.require_minimum_tip(600 * GWEI, "gas tip cap {tip}, minimum needed {minimum}")):
        trade, first = await scenario.submit_until_broadcast()
        await scenario.wait_for_alert("fee_ceiling")
    await scenario.assert_settles(trade)
    assert scenario.list_attempts(trade) == [first]


async def test_a_single_outlier_tip_is_ignored_and_malformed_fee_histories_are_parsed(node, nodes):
    async def estimate_tip():
        return (
            await FeeEstimator(nodes, Profile()).estimate_fees(await HeadReader(nodes).fetch_head())
        ).tip_wei

    node.on("eth_feeHistory", faults.report_tip(hex(GWEI)))
    node.on("eth_feeHistory", faults.report_tip(hex(400 * GWEI)), times=1)
    assert await estimate_tip() == GWEI
    node.on("eth_feeHistory", faults.return_result({"reward": [[None], [], None, [7 * GWEI], [hex(GWEI)]]}))
    assert await estimate_tip() == GWEI // 1000
    node.on("eth_maxPriorityFeePerGas", faults.return_result(hex(2 * GWEI)))
    for history in ({}, {"reward": None}, {"reward": []}, None):
        node.on("eth_feeHistory", faults.return_result(history))
        assert await estimate_tip() == 2 * GWEI


@pytest.mark.parametrize(
    ("message", "step", "minimum"),
    [
        (
            "transaction underpriced: tip needed 3000000000, tip permitted 1000000000",
            SendAction.RAISE_TIP,
            3 * GWEI,
        ),
        (
            "FeeTooLow, EffectivePriorityFeePerGas too low 586749412 < 1000000000, BaseFee: 7",
            SendAction.RAISE_TIP,
            GWEI,
        ),
        ("transaction priority fee below minimum required priority fee 5", SendAction.RAISE_TIP, 5),
        ("Gas price below configured minimum gas price", SendAction.RAISE_TIP, 0),
        ("replacement transaction underpriced", SendAction.REPRICE, 0),
        ("invalid nonce; got 39, expected 12: invalid sequence", SendAction.RETRY, 0),
    ],
)
def test_the_minimum_tip_is_parsed_from_a_node_error(message, step, minimum):
    assert (classify_send_error(message), parse_min_tip_wei(message)) == (step, minimum)


@pytest.mark.trades_only
@pytest.mark.send_modes("batched")
@pytest.mark.parametrize("cap_eth", [pytest.param(1, marks=pytest.mark.slow), 100])
async def test_with_a_cheap_gas_token_a_batch_is_as_large_as_the_nodes_fee_cap_allows(
    scenario, node, chain, cap_eth
):
    node.on(SEND, faults.enforce_fee_cap(cap_eth * ONE))
    chain.mine(base_fee=100 * GWEI)
    records = await scenario.assert_all_settle(await scenario.submit(20))
    batches = len({record["tx_hash"] for record in records})
    assert batches == 1 if cap_eth == 100 else batches > 2


@pytest.mark.slow
@pytest.mark.trades_only
@pytest.mark.send_modes("batched")
@pytest.mark.settings(UNCERTAIN_AFTER_S=1)
async def test_a_lower_fee_cap_is_learnt_from_the_first_rejection(scenario, node, chain):
    node.on(SEND, faults.enforce_fee_cap(ONE // 20))
    chain.mine(base_fee=10 * GWEI)
    await scenario.assert_all_settle(await scenario.submit(20), nonces=2)


@pytest.mark.slow
@pytest.mark.settings(MAX_FEE_PER_GAS_GWEI=50, RESEND_AFTER_S=0.5)
async def test_a_transaction_evicted_at_the_ceiling_is_resent_after_the_spike(scenario, chain):
    chain.mine(base_fee=30 * GWEI)
    trade, first = await scenario.submit_until_pooled()
    chain.mine(base_fee=100 * GWEI)
    await scenario.wait_for_alert("fee_ceiling")
    chain.rpc("anvil_dropAllTransactions")
    async with chain.mine_in_background(base_fee=GWEI):
        await scenario.assert_settles(trade)
    assert scenario.list_attempts(trade) == [first]


@pytest.mark.slow
@pytest.mark.no_autostart
async def test_a_cancel_meets_a_pools_bump_rule_on_the_effective_price(scenario, node, chain, executor):
    async def require_effective_price_bump(call, forward):
        if call.sent != first and 10 * (GWEI + call.sent.tip) < 11 * (GWEI + first.tip):
            raise RpcErrorReply("Replacement transaction underpriced")
        return await forward(call)

    node.on("eth_feeHistory", faults.report_tip("0x0"))
    await executor.start()
    chain.mine(base_fee=GWEI)
    trade, first = await scenario.submit_until_pooled()
    node.on(SEND, require_effective_price_bump)
    await executor.cancel(trade.id)
    await wait_until(lambda: not chain.has_transaction(first.hash))
    chain.mine()
    await scenario.assert_fails(trade, "dropped")
