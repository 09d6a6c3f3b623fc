"""Cancel on disconnect."""

import pytest

from surefill_infra.evm.values import from_hex, to_hex
from surefill_matcher.interface import messages
from surefill_matcher.interface.client import Refused
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml
from tests.matcher.test_websocket import connect_websocket, send_command
from tests.support.stores import SqliteStore
from tests.support.waiting import wait_until


async def open_armed_connection(exchange, **fields):
    (connection, challenge), owner = await connect_websocket(exchange), exchange.get_trader(0)
    assert (await send_command(connection, "cancel_on_disconnect"))["status"] == 403
    signature = owner.signer.sign(
        messages.hash_sign_in(exchange.separator, owner.address, from_hex(challenge))
    )
    await send_command(connection, "sign_in", owner_address=owner.address, signature=to_hex(signature))
    assert (await send_command(connection, "cancel_on_disconnect", **fields))["type"] == "armed"
    return connection


async def test_a_broken_or_silent_connection_cancels_its_owners_orders(cluster, net, tmp_path):
    (file := tmp_path / "two.toml").write_text(
        format_market_toml(SYMBOL, net.asset) + format_market_toml("B", net.asset, sub_id=1)
    )
    exchange = await RunningMatcher.open(cluster, with_executor=False, MARKETS_FILE=file)
    own_order, other_order = (
        await exchange.place_order(0, "buy", 1, 1),
        await exchange.place_order(1, "buy", 1, 1),
    )
    async with exchange.create_client(0) as client:
        other_market_order = await client.place("B", "buy", price=1, size=1)

        connection = await open_armed_connection(exchange)
        assert (await send_command(connection, "cancel_on_disconnect", enabled=False, symbol="B"))[
            "status"
        ] == 409
        assert (await send_command(connection, "cancel_on_disconnect", enabled=False))["type"] == "disarmed"
        await connection.close()
        assert await exchange.get_order(own_order) == own_order

        connection = await open_armed_connection(exchange, symbol=SYMBOL, timeout_s=300)
        connection._response.connection.transport.abort()
        await exchange.wait_for_order(own_order, cancel_reason="disconnected")
        assert await client.order(other_market_order.order_id) == other_market_order

    connection = await open_armed_connection(exchange, timeout_s=2)  # Nothing reads it, so it sends no pong.
    await exchange.wait_for_order({"order_id": other_market_order.order_id}, cancel_reason="disconnected")
    assert await exchange.get_order(other_order) == other_order


@pytest.mark.stores
@pytest.mark.slow
async def test_orders_are_cancelled_on_context_exit_and_after_a_matcher_crash(cluster, store):
    exchange = await RunningMatcher.open(cluster, with_executor=False)
    async with exchange.create_client(0) as client:
        with pytest.raises(Refused, match="is not a market"):
            async with client.cancel_on_disconnect("NONE"):
                pass
        async with client.cancel_on_disconnect(timeout_s=60):
            before = await client.place(SYMBOL, "buy", price=1, size=1)
            await exchange.matcher.start()

            async def is_active():
                return (await exchange.matcher.request("GET", "/readyz")).status == 200

            await wait_until(is_active)
            assert (await client.order(before.order_id)).cancel_reason == "disconnected"
            await client.place(SYMBOL, "buy", price=2, size=1)
            assert await exchange.get_book() == [[("2", "1")], []]
        assert await exchange.get_book() == [[], []]

        await client.place(SYMBOL, "buy", price=3, size=1)
        assert await exchange.matcher.terminate() == 0
        await exchange.matcher.start()
        assert await exchange.get_book() == [[("3", "1")], []]


@pytest.mark.slow
async def test_a_disconnect_during_a_store_outage_is_applied_afterwards(cluster, store_url):
    exchange = await RunningMatcher.open(cluster, with_executor=False, DATABASE_URL=store_url)
    order, connection = (
        await exchange.place_order(0, "buy", 1, 1),
        await open_armed_connection(exchange, timeout_s=300),
    )
    with SqliteStore(store_url).block_writes():
        await connection.close()
        await exchange.wait_for_alert("store_failing")
    await exchange.wait_for_order(order, cancel_reason="disconnected")
