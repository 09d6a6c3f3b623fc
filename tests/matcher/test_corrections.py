"""When a reorg changes an outcome, the matcher corrects its books and publishes the correction."""

import pytest

from tests.matcher.running import RunningMatcher
from tests.support.node_proxy import ANY
from tests.support.proxy import drop_connection
from tests.support.transactions import DecodedTransaction
from tests.support.waiting import wait_until


async def place_pooled_pair(exchange):
    """Place a pair. Return its orders, its pooled transaction, and a competing one at the same nonce."""
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair()
    settlement_tx = DecodedTransaction.parse(
        exchange.net.rpc(
            "eth_getRawTransactionByHash", (await exchange.wait_for_pooled_reservation())["tx_hash"]
        )
    )
    return (
        maker,
        taker,
        settlement_tx,
        exchange.chain.sign(exchange.net.executor_keys[0], settlement_tx.nonce),
    )


async def read_next_correction(stream):
    return await anext(message async for message in stream if message.type == "correction")


@pytest.mark.send_modes
@pytest.mark.stores
async def test_a_reorged_fill_is_reversed_and_matched_again(exchange):
    maker, taker, _, competing_tx = await place_pooled_pair(exchange)
    exchange.chain.mine()
    [lost] = await exchange.assert_matches_chain(maker, taker, trades=1)
    async with exchange.create_client(1) as client:
        trades, orders = client.stream("trades"), client.stream("orders")
        assert [(await anext(stream)).type for stream in (trades, orders)] == ["snapshot", "snapshot"]
        exchange.chain.reorg(exchange.chain.head, competing_tx)
        assert [trade.trade_id for trade in (await read_next_correction(trades)).taken_back] == [
            lost["trade_id"]
        ]
        assert (await read_next_correction(orders)).orders[0].filled_amount == 0
    assert (await exchange.get_trades(), await exchange.get_audit_kinds()) == ([], ["taken_back"])
    async with exchange.chain.mine_in_background():
        [rematched] = await exchange.assert_matches_chain(maker, taker, trades=1)
    assert rematched["trade_id"] > lost["trade_id"] and rematched["settlement_id"] != lost["settlement_id"]
    await exchange.wait_for_alert("books_corrected")


@pytest.mark.slow
async def test_a_drop_that_becomes_a_fill_is_booked_late_even_across_a_restart(exchange, net):
    maker, taker, settlement_tx, competing_tx = await place_pooled_pair(exchange)
    await exchange.cancel(taker, net.traders[1].signer)
    exchange.chain.mine_only(competing_tx)
    await exchange.wait_for_order(maker, reserved=0, remaining=10)
    exchange.matcher.kill()
    exchange.chain.reorg(exchange.chain.head, settlement_tx)
    await exchange.matcher.start()
    [trade] = await exchange.assert_matches_chain(maker, taker, trades=1)
    assert (trade["tx_hash"], await exchange.get_audit_kinds()) == (settlement_tx.hash, ["booked_late"])
    await exchange.wait_for_order(taker, status="filled", cancel_reason=None)
    assert await exchange.get_book() == [[], [("100", "9")]]


async def test_a_fill_that_moves_to_another_block_stays_the_same_trade(exchange):
    maker, taker, settlement_tx, _ = await place_pooled_pair(exchange)
    exchange.chain.mine()
    [before] = await exchange.assert_matches_chain(maker, taker, trades=1)
    exchange.chain.reorg(exchange.chain.head)
    exchange.chain.mine_only(settlement_tx)

    async def has_moved():
        return await exchange.get_trades() == [before | {"block_number": str(exchange.chain.head)}]

    await wait_until(has_moved)
    assert await exchange.get_audit_kinds() == []


@pytest.mark.slow
async def test_a_forced_release_cancels_the_quantity_and_a_late_receipt_books_it(cluster, node):
    exchange = await RunningMatcher.open(cluster, with_executor=False)
    await exchange.executor.start(RPC_URL=node.url, FORCE_RELEASE_AFTER_S=1)
    exchange.chain.pause_automine()
    maker, taker = await exchange.place_pair()
    reservation = await exchange.wait_for_pooled_reservation()
    with node.on(ANY, drop_connection()):
        await exchange.executor.release(reservation["settlement_id"])
        await exchange.wait_for_order(taker, status="cancelled", cancel_reason="forced_release", cancelled=1)
        await exchange.wait_for_order(maker, status="open", reserved=0, remaining=9, cancelled=1)
        assert (await exchange.get_trades(), await exchange.get_audit_kinds()) == ([], ["forced_release"])
        exchange.chain.mine()
    [trade] = await exchange.assert_matches_chain(maker, taker, trades=1)
    assert (trade["tx_hash"], await exchange.get_audit_kinds()) == (
        reservation["tx_hash"],
        ["forced_release", "booked_late"],
    )
    await exchange.wait_for_order(taker, status="filled", cancel_reason=None)
    await exchange.wait_for_order(maker, filled=1, remaining=9, cancelled=0)
    await exchange.wait_for_alert("books_corrected")
