"""Batch packing, observed at the node."""

import pytest

from tests.support.trades import Trade
from tests.support.waiting import wait_until

pytestmark = pytest.mark.send_modes("batched")


@pytest.mark.parametrize(("burn", "manager_bytes"), [(0, 0), (2_000_000, 0), (0, 30_000)])
@pytest.mark.slow
async def test_batches_are_full_and_within_the_limits_on_gas_and_size(
    net, node, executor, burn, manager_bytes
):
    net.set_burn(burn)
    trades = [Trade.create_signed(net) for _ in range(12 if burn or manager_bytes else 150)]
    for trade in trades:
        trade.anonymous["order_data"]["manager_data"] = "0x" + "ab" * manager_bytes
    await executor.submit(*(trade.body for trade in trades))
    await executor.wait_for_state(trades[-1].id, "success")
    assert {trade.count_fills() for trade in trades} == {1}
    sent = {sent.hash: sent for sent in node.sent}.values()
    assert len(sent) == 3
    for transaction in sent:
        assert len(transaction.raw) // 2 <= 128 * 1024
        assert int(net.rpc("eth_getTransactionByHash", transaction.hash)["gas"], 16) <= 2**24


async def test_an_item_that_fails_simulation_is_excluded_from_its_batch(net, executor):
    first, expired, last = (
        Trade.create_signed(net),
        Trade.create_signed(net, expiry=1),
        Trade.create_signed(net),
    )
    await executor.submit(first.body, expired.body, last.body)
    rejected = await executor.wait_for_state(expired.id, "rejected", reason="simulation")
    assert (rejected["revert"]["name"], rejected["attempts"]) == ("OV_ActionExpired", [])
    assert (
        len({(await executor.wait_for_state(trade.id, "success"))["tx_hash"] for trade in (first, last)}) == 1
    )


@pytest.mark.send_modes
async def test_a_fill_above_the_transaction_gas_limit_is_rejected(net, executor):
    net.set_burn(12_000_000)
    assert (await executor.execute(Trade.create_signed(net).body))["reason"] == "too_large"


@pytest.mark.send_modes
async def test_a_key_that_loses_its_authorisation_rejects_nothing(net, send_mode, executor):
    trade = Trade.create_signed(net)
    caller = net.batcher if send_mode == "batched" else (await executor.get_status())["keys"][0]["address"]
    net.set_trade_executor(caller, False)
    await executor.submit(trade.body)

    async def has_alert():
        return "key_unauthorized" in await executor.get_alerts()

    await wait_until(has_alert)
    net.set_trade_executor(caller, True)
    await executor.wait_for_state(trade.id, "success")
