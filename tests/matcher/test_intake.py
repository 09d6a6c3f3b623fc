"""Validation of orders and cancels."""

import asyncio
import json
import time

import pytest

from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, to_hex
from surefill_matcher.interface import messages
from surefill_matcher.interface.client import MatcherClient, Refused
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml
from tests.support.node_proxy import ANY
from tests.support.proxy import return_status
from tests.support.service import OPERATOR_HEADERS

SESSION_KEY = Key(b"\x07" * 32)
OTHER = "0x" + "22" * 20


async def test_invalid_input_is_rejected_by_field_and_stores_nothing(matcher_only, net):
    def build_sell(price=100, size=1, **terms):
        return matcher_only.build_order_body(0, "sell", price, size, **terms)

    def replace_action_fields(**changes):
        return valid_body | {"action_json": valid_body["action_json"] | changes}

    valid_body, other_trader = build_sell(), net.traders[1]
    impostor = type(other_trader)(other_trader.key, other_trader.address, net.traders[0].subaccount_id)
    cases = [
        (b"{", "body"),
        (b"[]", "body"),
        (b"\xff", "body"),
        (b" " * 40_000, "body"),
        ({"signature": valid_body["signature"]}, "action_json"),
        (replace_action_fields(nonce=1.5), "action_json.nonce"),
        (replace_action_fields(nonce=str(2**256)), "action_json.nonce"),
        (replace_action_fields(owner="0x12"), "action_json.owner"),
        (replace_action_fields(data="0xabc"), "action_json.data"),
        (replace_action_fields(data="0xabcd"), "action_json.data"),
        (replace_action_fields(module=OTHER), "action_json.module"),
        (replace_action_fields(nonce="77"), "signature"),
        (valid_body | {"signature": "0x"}, "signature"),
        (valid_body | {"signature": "0x" + "00" * 5000}, "signature"),
        (valid_body | {"postOnly": True}, "postOnly"),
        (valid_body | {"time_in_force": "day"}, "time_in_force"),
        (valid_body | {"time_in_force": "ioc", "post_only": True}, "post_only"),
        (valid_body | {"order_id": "a\nb"}, "order_id"),
        (valid_body | {"order_id": "0x" + "ab" * 32}, "order_id"),
        (build_sell(asset=OTHER), "action_json.data"),
        (build_sell(price="100.001"), "action_json.data"),
        (build_sell(price=0), "action_json.data"),
        (build_sell(price=-1), "action_json.data"),
        (build_sell(price=10**40), "action_json.data"),
        (build_sell(size="1.0001"), "action_json.data"),
        (build_sell(size=0), "action_json.data"),
        (build_sell(recipient_id=other_trader.subaccount_id), "action_json.data"),
        (build_sell(expiry=int(time.time()) - 1), "action_json.expiry"),
        (build_sell(session_key=SESSION_KEY), "action_json.signer"),
        (matcher_only.build_order_body(impostor, "sell", 100, 1), "action_json.subaccount_id"),
    ]
    for body, field in cases:
        reply = await matcher_only.matcher.post("/v1/orders", body)
        assert 400 <= reply.status < 500 and reply["error"].startswith(f"{field}: "), (field, reply)
    for path in ("book?symbol=NONE", "book?depth=0", "trades?limit=x", "orders/none", "orders/%00", "ws"):
        reply = await matcher_only.matcher.request("GET", f"/v1/{path}")
        assert reply.status in (400, 404) and reply["error"], reply
    assert (await matcher_only.matcher.get("/v1/audit/orders", headers=OPERATOR_HEADERS))["orders"] == []

    unnormalized = replace_action_fields(
        owner="0x" + net.traders[0].address[2:].upper(), nonce=int(valid_body["action_json"]["nonce"])
    )
    text = json.dumps(unnormalized | {"time_in_force": " GTC", "post_only": None}, indent=2).replace(
        "\n", "\r\n"
    )
    assert await matcher_only.post(text.encode("utf-8-sig")) == await matcher_only.post(valid_body)


async def test_a_repost_returns_the_same_order_and_never_reopens_it(matcher_only, net):
    body = matcher_only.build_order_body(0, "sell", 100, 2, nonce=5, extra={"order_id": "mine/1 é"})
    [order] = {json.dumps(o) for o in await asyncio.gather(*(matcher_only.post(body) for _ in range(50)))}
    assert await matcher_only.get_book() == [[], [("100", "2")]]
    async with matcher_only.create_client(0) as client:
        await client.cancel(await client.order("mine/1 é"))
    for repeat in (body, body | {"order_id": "another"}):
        found = await matcher_only.post(repeat)
        assert (found["order_id"], found["status"]) == (json.loads(order)["order_id"], "cancelled")
    conflicts = {
        "action_json.nonce": matcher_only.build_order_body(0, "sell", 101, 2, nonce=5),
        "order_id": matcher_only.build_order_body(1, "sell", 100, 2, extra={"order_id": "mine/1 é"}),
    }
    for field, conflict in conflicts.items():
        reply = await matcher_only.matcher.post("/v1/orders", conflict)
        assert (reply.status, reply["field"]) == (409, field)
    assert await matcher_only.get_book() == [[], []]


async def test_a_node_outage_returns_503_but_replays_and_cancels_succeed(matcher_only, net):
    order = await matcher_only.post(known := matcher_only.build_order_body(0, "sell", 100, 1))
    with matcher_only.node.on(ANY, return_status(502)):
        reply = await matcher_only.matcher.post(
            "/v1/orders", new := matcher_only.build_order_body(0, "sell", 101, 1)
        )
        assert reply.status == 503 and "Retry-After" in reply.headers
        assert await matcher_only.post(known) == order
        assert (await matcher_only.cancel(order, net.traders[0].signer))["order"]["status"] == "cancelled"
    await matcher_only.post(new)
    assert await matcher_only.get_book() == [[], [("101", "1")]]


async def test_only_the_owner_or_the_signer_cancels(matcher_only, net):
    owner, wallet = net.traders[0], net.create_wallet(net.traders[2])
    net.register_session_key(SESSION_KEY.address, owner.address)
    for trader_index, terms, key in (
        (owner, {}, owner.signer),
        (owner, {"session_key": SESSION_KEY}, owner.signer),
        (owner, {"session_key": SESSION_KEY}, SESSION_KEY),
        (wallet, {}, wallet.signer),
    ):
        order = await matcher_only.place_order(trader_index, "sell", 100, 1, **terms)
        assert (await matcher_only.cancel(order, net.traders[1].signer)).status == 403
        assert await matcher_only.get_order(order) == order
        assert [(await matcher_only.cancel(order, key))["cancelled"] for _ in range(2)] == [1, 0]
        await matcher_only.wait_for_order(order, status="cancelled", cancel_reason="requested", cancelled=1)
    assert (await matcher_only.cancel(order | {"nonce": "999"}, wallet.signer)).status == 404
    assert (await matcher_only.cancel(order | {"nonce": "999"}, net.traders[1].signer)).status == 403


async def test_cancel_all_affects_one_owner_and_its_replay_skips_later_orders(matcher_only, net):
    owner = net.traders[0]

    async def cancel_all(key, expiry):
        signature = to_hex(
            key.sign(messages.hash_cancel_all(matcher_only.separator, owner.address, 1, expiry))
        )
        body = {"owner_address": owner.address, "nonce": 1, "all": True, "expiry": expiry}
        return await matcher_only.matcher.post("/v1/orders/cancel", body | {"signature": signature})

    valid_expiry = int(time.time()) + 300
    for trader_index, price in ((0, 101), (0, 102), (1, 103)):
        await matcher_only.place_order(trader_index, "sell", price, 1)
    assert (await cancel_all(SESSION_KEY, valid_expiry)).status == 403
    assert (await cancel_all(owner.signer, valid_expiry - 400))["field"] == "expiry"
    assert (await cancel_all(owner.signer, valid_expiry))["cancelled"] == 2
    await matcher_only.place_order(0, "sell", 104, 1)
    await matcher_only.matcher.start()
    assert (await cancel_all(owner.signer, valid_expiry))["cancelled"] == 0
    assert await matcher_only.get_book() == [[], [("103", "1"), ("104", "1")]]
    net.register_session_key(SESSION_KEY.address, owner.address)
    async with MatcherClient(matcher_only.matcher.url, key=SESSION_KEY, owner=owner.address) as client:
        assert await client.cancel_all() == 1


async def test_order_limits_and_tokens_are_enforced(cluster, net, tmp_path):
    (tmp_path / "fees.toml").write_text(format_market_toml(SYMBOL, net.asset, min_size=2, taker_fee_bps=10))
    limits = {"MAX_OPEN_ORDERS_PER_OWNER": 2, "MAX_OPEN_ORDERS": 3, "API_TOKEN": "the-api-token"}
    exchange = await RunningMatcher.open(
        cluster, with_executor=False, MARKETS_FILE=tmp_path / "fees.toml", **limits
    )
    async with exchange.create_client(0) as client:
        for options, problem in (
            ({"size": 1}, "minimum size, 2"),
            ({"worst_fee": "0.09"}, "fee of 0.1 a unit"),
        ):
            with pytest.raises(Refused, match=problem):
                await client.place(SYMBOL, "sell", **{"price": 100, "size": 2} | options)
        first = await client.place(SYMBOL, "sell", price=100, size=2, post_only=True, worst_fee=0)
        await client.place(SYMBOL, "sell", price=100, size=2)
        with pytest.raises(Refused, match="2 open orders"):
            await client.place(SYMBOL, "sell", price=100, size=2)
        await client.cancel(first)
        await client.place(SYMBOL, "sell", price=100, size=2)
    await exchange.place_order(1, "sell", 100, 2, worst_fee=ONE)
    assert (
        await exchange.matcher.post("/v1/orders", exchange.build_order_body(1, "sell", 100, 2, worst_fee=ONE))
    ).status == 503

    no_token = {"Authorization": ""}
    for path, headers, status in (
        ("/v1/reservations", {}, 403),
        ("/v1/audit/fills", no_token, 401),
        ("/metrics", no_token, 401),
    ):
        assert (await exchange.matcher.request("GET", path, headers=headers)).status == status
    assert "surefill_matcher_open_orders 3.0" in (await exchange.matcher.request("GET", "/metrics")).text
    assert "/v1/orders" in (await exchange.matcher.get("/openapi.json", headers=no_token))["paths"]
