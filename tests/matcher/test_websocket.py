"""`/v1/ws`: a snapshot, then every change in order."""

import asyncio
import socket

import aiohttp
import pytest

from surefill_infra.evm.values import from_hex, to_hex
from surefill_infra.tasks import cancel_tasks
from surefill_matcher.interface import messages
from surefill_matcher.interface.client import MatcherClient, Refused
from tests.matcher.running import SYMBOL, to_wei
from tests.support.chain import FINALITY_BLOCKS
from tests.support.waiting import wait_until


async def connect_websocket(exchange):
    connection = await exchange.matcher.session.ws_connect(f"{exchange.matcher.url}/v1/ws")
    return connection, (await connection.receive_json())["challenge"]


async def send_command(connection, op, **fields):
    await connection.send_json({"op": op, **fields})
    return await connection.receive_json()


async def test_the_book_stream_sends_a_snapshot_then_updates_and_resumes_without_gaps(matcher_only, net):
    first = await matcher_only.place_order(0, "sell", 101, 1)
    connection, _ = await connect_websocket(matcher_only)
    snapshot = await send_command(connection, "subscribe", channel="book", symbol=SYMBOL)
    assert (snapshot["type"], snapshot["asks"]) == ("snapshot", [{"price": "101", "size": "1"}])
    await connection.close()
    await matcher_only.place_order(1, "buy", 99, 2)
    await matcher_only.place_order(1, "buy", 100, 1, extra={"time_in_force": "ioc"})
    await matcher_only.cancel(first, net.traders[0].signer)

    connection, _ = await connect_websocket(matcher_only)
    assert (await send_command(connection, "subscribe", channel="book", since_seq=snapshot["seq"]))[
        "type"
    ] == "resumed"
    await matcher_only.place_order(2, "buy", 99, 1)
    updates = [await connection.receive_json() for _ in range(3)]
    assert [(u["seq"] - snapshot["seq"], u["bids"], u["asks"]) for u in updates] == [
        (1, [{"price": "99", "size": "2"}], []),
        (2, [], [{"price": "101", "size": "0"}]),
        (3, [{"price": "99", "size": "3"}], []),
    ]
    for seq in (1, snapshot["seq"] + 4):
        assert (await send_command(connection, "subscribe", channel="book", since_seq=seq))[
            "type"
        ] == "snapshot"
    for invalid_fields in ({"channel": "book", "symbol": "NONE"}, {"channel": "gossip"}, {}):
        assert (await send_command(connection, "subscribe", **invalid_fields))["type"] == "error"


async def test_only_the_owner_receives_an_orders_updates(matcher_only, net):
    owner, other_trader = net.traders[:2]

    def build_sign_in(trader, challenge):
        digest = messages.hash_sign_in(matcher_only.separator, owner.address, from_hex(challenge))
        return {"owner_address": owner.address, "signature": to_hex(trader.signer.sign(digest))}

    own_order, _ = (
        await matcher_only.place_order(0, "sell", 101, 1),
        await matcher_only.place_order(1, "sell", 101, 1),
    )
    (connection, challenge), (other, _) = (
        await connect_websocket(matcher_only),
        await connect_websocket(matcher_only),
    )
    assert (await send_command(connection, "sign_in", **build_sign_in(other_trader, challenge)))[
        "status"
    ] == 403
    assert (await send_command(other, "sign_in", **build_sign_in(owner, challenge)))["status"] == 403
    assert (await send_command(other, "subscribe", channel="orders", owner_address=owner.address))[
        "status"
    ] == 403
    assert (await send_command(connection, "sign_in", **build_sign_in(owner, challenge)))[
        "type"
    ] == "signed_in"
    assert (await send_command(connection, "subscribe", channel="orders"))["orders"] == [own_order]
    _, own_order = (
        await matcher_only.place_order(1, "sell", 102, 1),
        await matcher_only.place_order(0, "sell", 102, 1),
    )
    assert (await connection.receive_json())["orders"] == [own_order]
    async with MatcherClient(matcher_only.matcher.url, key=other_trader.key, owner=owner.address) as client:
        with pytest.raises(Refused):
            await anext(client.stream("orders"))


async def test_the_client_streams_trades_to_finality_and_through_a_restart(exchange):
    async with exchange.create_client(1) as client:
        stream = client.stream("trades", SYMBOL)
        assert (await anext(stream)).trades == []
        await exchange.place_pair()
        update = await anext(stream)
        assert (update.type, update.trades[0].size, update.trades[0].final) == ("update", to_wei(1), False)
        exchange.chain.mine(FINALITY_BLOCKS)
        amendment = await anext(stream)
        assert (amendment.type, amendment.seq, amendment.trades[0].final) == (
            "amendment",
            update.seq + 1,
            True,
        )
        assert await exchange.matcher.terminate() == 0
        await exchange.matcher.start()
        snapshot = await anext(stream)
        assert (snapshot.type, snapshot.trades) == ("snapshot", amendment.trades)


async def test_a_stalled_reader_is_disconnected_and_blocks_no_other(matcher_only):
    async def fetch_connection_count():
        return (
            (await matcher_only.matcher.request("GET", "/metrics")).text.split("_websockets ")[-1].split()[0]
        )

    await asyncio.gather(*(matcher_only.place_order(0, "sell", 100 + step, 1) for step in range(400)))
    fast, _ = await connect_websocket(matcher_only)
    await send_command(fast, "subscribe", channel="book")
    small_buffer_socket = socket.socket()
    small_buffer_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connector = aiohttp.TCPConnector(socket_factory=lambda _: small_buffer_socket)
    async with aiohttp.ClientSession(connector=connector) as session:
        slow = await session.ws_connect(f"{matcher_only.matcher.url}/v1/ws")
        challenge, owner = from_hex((await slow.receive_json())["challenge"]), matcher_only.get_trader(0)
        signature = owner.signer.sign(messages.hash_sign_in(matcher_only.separator, owner.address, challenge))
        await send_command(slow, "sign_in", owner_address=owner.address, signature=to_hex(signature))
        assert await fetch_connection_count() == "2.0"
        for _ in range(100):
            await slow.send_json({"op": "subscribe", "channel": "orders"})

        async def is_disconnected():
            order = await matcher_only.place_order(1, "buy", 1, 1)
            assert (await fast.receive_json())["bids"][0]["price"] == order["price"]
            return await fetch_connection_count() == "1.0"

        await wait_until(is_disconnected)


async def test_snapshots_taken_during_trading_join_their_updates_with_no_gap(exchange):
    async def follow_stream(channel, state, entries):
        async for message in client.stream(channel, SYMBOL):
            assert (message.type == "snapshot") == ("seq" not in state)
            assert message.seq == state.get("seq", message.seq - 1) + 1
            if message.type == "update" and channel == "trades":
                assert not state.keys() & entries(message).keys()
            state |= entries(message) | {"seq": message.seq}

    entries = {
        "book": lambda response: {level.price: level.size for level in response.asks},
        "orders": lambda response: {
            order.order_id: order.status == "open" and order for order in response.orders
        },
        "trades": lambda response: {trade.trade_id: trade for trade in response.trades},
    }
    followers = []
    async with exchange.create_client(0) as client:
        for start in (200, 550):  # More orders than are encoded in one event loop iteration.
            await client.batch(
                orders=[await client.sign(SYMBOL, "sell", price=start + n, size=1) for n in range(350)]
            )
        for step in range(6):
            for channel in entries:
                state = {}
                followers.append(
                    (channel, state, asyncio.create_task(follow_stream(channel, state, entries[channel])))
                )
            await exchange.place_order(1, "buy", 300, "0.5")
            await client.place(SYMBOL, "sell", price=1000 + step, size=1)
        await exchange.assert_matches_chain(trades=6)

        async def assert_streams_current():
            expected = {
                "book": await client.book(SYMBOL),
                "orders": await client.orders(status="open", limit=1000),
                "trades": await client.trades(),
            }
            for channel, state, task in followers:
                if task.done():
                    raise RuntimeError(channel) from task.exception()
                assert {k: v for k, v in state.items() if v and k != "seq"} == entries[channel](
                    expected[channel]
                )
            return expected

        try:
            expected = await wait_until(assert_streams_current)
        finally:
            await cancel_tasks(*(task for *_, task in followers))
        assert [len(entries[channel](expected[channel])) for channel in entries] == [703, 703, 6]
