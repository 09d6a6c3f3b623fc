"""Replace, batches, cancel by market and fill-or-kill."""

import asyncio
import contextlib
import time
from functools import partial

import pytest

from surefill_infra.evm.values import to_hex
from surefill_matcher.interface import messages, wire
from surefill_matcher.interface.client import MatcherClient, Refused
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml, to_wei


def list_levels(levels):
    return [(level.price, level.size) for level in levels]


async def test_a_replace_is_atomic_and_idempotent(cluster, net):
    exchange = await RunningMatcher.open(cluster, with_executor=False, MAX_OPEN_ORDERS_PER_OWNER=2)
    async with exchange.create_client(0) as client, exchange.create_client(1) as other_trader:
        old = await client.place(SYMBOL, "sell", price=101, size=1, post_only=True)
        other = await client.sign(SYMBOL, "sell", price=110, size=1, order_id="taken")
        await client.submit(other)
        book = client.stream("book", SYMBOL)
        await anext(book)

        for options, field in (
            ({"price": "102.001"}, "action_json.data"),
            ({"nonce": old.nonce}, "action_json.nonce"),
            ({"order_id": "taken"}, "order_id"),
        ):
            with pytest.raises(Refused) as rejected:
                await client.replace(old, **{"price": 102, "size": 1} | options)
            assert rejected.value.field == field
        with pytest.raises(Refused, match="placed already"):
            await client.submit_replace(old, other)
        digest = messages.hash_cancel(exchange.separator, old.owner_address, old.nonce)
        forged = {
            "cancel_nonce": str(old.nonce),
            "cancel_signature": to_hex(net.traders[1].signer.sign(digest)),
        }
        reply = await exchange.matcher.post(
            "/v1/orders/replace", exchange.build_order_body(0, "sell", 102, 1) | forged
        )
        assert (reply.status, reply["field"]) == (403, "cancel_signature")
        assert await client.order(old.order_id) == old

        # The owner is at its limit of open orders, and three replaces race for one order.
        competitors = [await client.sign(SYMBOL, "sell", price=102, size=2) for _ in range(3)]
        results = await asyncio.gather(
            *(client.submit_replace(old, r) for r in competitors), return_exceptions=True
        )
        [(request, replacement)] = [
            pair for pair in zip(competitors, results, strict=True) if not isinstance(pair[1], Refused)
        ]
        assert (replacement.replaced.cancel_reason, replacement.order.status) == ("replaced", "open")
        assert list_levels((await anext(book)).asks) == [(to_wei(101), 0), (to_wei(102), to_wei(2))]
        await book.aclose()

        await exchange.matcher.start()
        assert await client.submit_replace(old, request) == replacement
        moved = (await client.replace(replacement.order, price=103, size=1, post_only=True)).order
        moved = (await client.replace(moved, price=104, size=1)).order
        assert moved.post_only
        await other_trader.place(SYMBOL, "buy", price=104, size=1)
        with pytest.raises(Refused, match="matched in full"):
            await client.replace(moved, price=105, size=1)
        assert await exchange.get_book() == [[], [("110", "1")]]


@pytest.mark.stores
async def test_a_batch_is_one_update_and_each_item_has_its_own_result(cluster, store):
    exchange = await RunningMatcher.open(cluster, with_executor=False)
    async with exchange.create_client(0) as client:

        def sign_order(side, price, **options):
            return client.sign(SYMBOL, side, price=price, size=1, **options)

        first = await client.batch(orders=[await sign_order("sell", price) for price in (101, 102, 103)])
        cancelled, moved, _ = (item.order for item in first.orders)
        book = client.stream("book", SYMBOL)
        await anext(book)
        request = {
            "cancels": [cancelled, cancelled.model_copy(update={"nonce": 7})],
            "replaces": [(moved, await sign_order("sell", 104)), (cancelled, await sign_order("sell", 105))],
            # The first would be a self-trade if the cancel were not applied before it.
            "orders": [
                await sign_order("buy", 101),
                await sign_order("buy", "0.001"),
                await sign_order("buy", 9, nonce=cancelled.nonce),
            ],
        }
        for _ in range(2):
            result = await client.batch(**request)
            found = [
                [item.status if isinstance(item, wire.ItemRefusal) else item.order.status for item in items]
                for items in (result.cancels, result.replaces, result.orders)
            ]
            assert found == [["cancelled", 404], ["open", 409], ["open", 400, 409]]
        update = await anext(book)
        assert list_levels(update.bids) == [(to_wei(101), to_wei(1))]
        assert list_levels(update.asks) == [(to_wei(101), 0), (to_wei(102), 0), (to_wei(104), to_wei(1))]
        await book.aclose()

    valid_body = exchange.build_order_body(0, "sell", 200, 1)
    for body, field in (
        ({"orders": [valid_body, valid_body | {"signature": "none"}]}, "orders[1].signature"),
        ({"orders": [valid_body] * (wire.MAX_BATCH_ITEMS + 1)}, "orders"),
        ({"order": [valid_body]}, "order"),
    ):
        reply = await exchange.matcher.post("/v1/orders/batch", body)
        assert (reply.status, reply["field"]) == (400, field)
    assert await exchange.get_book() == [[("101", "1")], [("103", "1"), ("104", "1")]]


async def test_a_market_cancel_signature_is_bound_to_its_market(cluster, net, tmp_path):
    (file := tmp_path / "two.toml").write_text(
        format_market_toml(SYMBOL, net.asset) + format_market_toml("B", net.asset, sub_id=1)
    )
    exchange, owner = (
        await RunningMatcher.open(cluster, with_executor=False, MARKETS_FILE=file),
        net.traders[0],
    )
    async with exchange.create_client(0) as client:
        for symbol in (SYMBOL, "B", "B"):
            await client.place(symbol, "buy", price=1, size=1)
        expiry = int(time.time()) + 300
        digest = messages.hash_cancel_all(exchange.separator, owner.address, 1, expiry, "B")
        body = {"owner_address": owner.address, "nonce": 1, "all": True, "expiry": expiry}
        body["signature"] = to_hex(owner.signer.sign(digest))
        for change, status in (({}, 403), ({"symbol": SYMBOL}, 403), ({"symbol": "C"}, 404)):
            assert (await exchange.matcher.post("/v1/orders/cancel", body | change)).status == status
        assert await client.cancel_all(" b") == 2
        assert [order.symbol for order in (await client.orders(status="open")).orders] == [SYMBOL]


async def test_fill_or_kill_trades_fully_in_one_settlement_or_not_at_all(cluster):
    exchange = await RunningMatcher.open(cluster, MAX_MAKERS_PER_MATCH=2)
    for price in (100, 101, 102):
        await exchange.place_order(0, "sell", price, 1)
    async with exchange.create_client(1) as client:
        for price, size in ((100, 2), (102, 3)):
            killed = await client.place(SYMBOL, "buy", price=price, size=size, time_in_force="fok")
            assert (killed.cancel_reason, killed.cancelled_amount) == ("fok", to_wei(size))
        with pytest.raises(Refused, match="post_only"):
            await client.place(SYMBOL, "buy", price=1, size=1, time_in_force="fok", post_only=True)
        await client.place(SYMBOL, "buy", price=102, size="1.5", time_in_force="fok")
    trades = await exchange.assert_matches_chain(trades=2)
    assert [(t["price"], t["size"]) for t in trades] == [("100", "1"), ("101", "0.5")]
    assert len({trade["settlement_id"] for trade in trades}) == 1


async def test_a_wallet_owner_can_use_every_market_making_route(exchange, net):
    wallet = net.create_wallet(net.traders[0])
    identity = {"subaccount_id": wallet.subaccount_id, "wallet": wallet.address}
    async with (
        MatcherClient(exchange.matcher.url, key=wallet.key, **identity) as client,
        MatcherClient(exchange.matcher.url, key=net.traders[1].key, **identity) as other_trader,
    ):
        sell = partial(client.sign, SYMBOL, "sell", size=1)
        async with client.cancel_on_disconnect():
            first = await client.batch(orders=[await sell(price=price) for price in (101, 102, 103, 104)])
            cancelled, moved, sold, _ = (item.order for item in first.orders)
            for forged in (
                partial(other_trader.cancel, cancelled),
                other_trader.cancel_all,
                other_trader.orders,
                other_trader.fills,
            ):
                with pytest.raises(Refused) as rejected:
                    await forged()
                assert rejected.value.status == 403
            await client.batch(cancels=[cancelled], replaces=[(moved, await sell(price=105))])
            sold = (await client.replace(sold, price=100, size=1)).order
            await exchange.assert_matches_chain(await exchange.place_order(1, "buy", 100, 1), trades=1)
            assert [fill.order_id for fill in (await client.fills()).fills] == [sold.order_id]
            async with contextlib.aclosing(client.stream("orders")) as stream:
                assert len((await anext(stream)).orders) == 2
            assert await client.cancel_all(SYMBOL) == 2
            await client.submit(await sell(price=106))
        reasons = [order.cancel_reason for order in (await client.orders()).orders]
    assert reasons == ["disconnected", None, *["requested"] * 2, *["replaced"] * 2, "requested"]
