"""Invalid input is rejected by field and stores nothing. Formatting variants are accepted."""

import copy
import json

from tests.executor.queries import list_settlements
from tests.support.callers import CallerAction
from tests.support.trades import Trade

UNKNOWN_ADDRESS = "0x" + "11" * 20
MISSING = object()
INVALID_FIELDS = [
    ("market", MISSING),
    ("market", "a\x00b"),
    ("taker_order_id", 7),
    ("maker_order_id", "x" * 257),
    ("id", " "),
    ("module_address", UNKNOWN_ADDRESS),
    ("asset_address", UNKNOWN_ADDRESS),
    ("actions", []),
    ("actions", "none"),
    ("actions[0].nonce", "-1"),
    ("actions[0].nonce", str(2**256)),
    ("actions[0].nonce", "9" * 10_000),
    ("actions[0].expiry", 1.5),
    ("actions[0].expiry", True),
    ("actions[0].expiry", "1_000"),
    ("actions[1].owner", "0x1234"),
    ("actions[1].module", UNKNOWN_ADDRESS),
    ("actions[1].data", "0x123"),
    ("actions[1].data", "0x1234"),
    ("signatures", ["0x00"]),
    ("signatures[1]", "0xzz"),
    ("order_data", None),
    ("order_data.taker_account", "99"),
    ("order_data.manager_data", "0x" + "00" * 140_000),
    ("order_data.fill_details", []),
    ("order_data.fill_details[0].filled_account", "99"),
    ("order_data.fill_details[0].price", str(2**255)),
    ("order_data.fill_details[0].amount_filled", "1e18"),
]


def replace_field(body, field, value):
    *path, last = [int(p) if p.isdigit() else p for p in field.replace("]", "").replace("[", ".").split(".")]
    target = body = copy.deepcopy(body)
    for part in path:
        target = target[part]
    if value is MISSING:
        del target[last]
    else:
        target[last] = value
    return body


async def test_each_invalid_field_is_named_and_nothing_is_stored(net, executor):
    valid_body = Trade.create_signed(net).body
    for field, value in INVALID_FIELDS:
        invalid_body = replace_field(valid_body, field, value)
        single = await executor.execute(invalid_body)
        bulk = await executor.post("/v1/settlements", {"settlements": [valid_body, invalid_body]})
        assert 400 <= single.status == bulk.status < 500, (field, single)
        assert single["error"].startswith(f"{field}: ")
        assert bulk["error"].startswith(f"settlements[1].{field}: ")
    assert await list_settlements(executor) == []


async def test_a_malformed_request_gets_a_json_error(net, executor):
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"actions": "\\ud800"}',
        b" " * 2**21,
    ):
        reply = await executor.execute(body)
        assert reply.status in (400, 413) and reply["error"]
    misspelt = await executor.post(
        "/v1/settlements", {"settlements": [Trade.create_signed(net).body | {"dependsOn": []}]}
    )
    assert misspelt["field"] == "settlements[0].dependsOn"
    for path in ("/nowhere", "/execute", "/v1/settlements/unknown", "/v1/settlements/%00"):
        reply = await executor.request("GET", path)
        assert 400 <= reply.status < 500 and reply["error"]
    for query in ({"state": "done"}, {"limit": "0"}, {"cursor": "9" * 30}, {"tx_hash": "0x12"}):
        assert (await executor.request("GET", "/v1/settlements", **query))["field"] in query


async def test_letter_case_bare_numbers_whitespace_and_a_bom_are_normalized(net, executor):
    trade = Trade.create_signed(net)
    clean = await executor.execute(trade.body)
    unnormalized = copy.deepcopy(trade.body)
    unnormalized["module_address"] = " 0x" + unnormalized["module_address"][2:].upper()
    unnormalized["signatures"][0] = unnormalized["signatures"][0].upper()
    unnormalized["actions"][0] |= {
        "nonce": int(unnormalized["actions"][0]["nonce"]),
        "owner": trade.taker.owner.upper(),
    }
    fill = unnormalized["order_data"]["fill_details"][0]
    fill |= {"price": int(fill["price"]), "fee": " 0\n"}
    reply = await executor.post(
        "/", json.dumps(unnormalized, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert (reply.body, trade.count_fills()) == (clean.body, 1)


async def test_only_expected_owners_and_signers_are_admitted(net, cluster):
    addresses = ",".join(trader.address.upper() for trader in net.traders[:2])
    executor = await cluster.add_executor(EXPECTED_ACTION_OWNER=addresses, EXPECTED_ACTION_SIGNER=addresses)
    assert (await executor.execute(Trade.create_signed(net, seller=2).body))["field"] == "actions[1].owner"
    other_signer = replace_field(Trade.create_signed(net).body, "actions[0].signer", UNKNOWN_ADDRESS)
    assert (await executor.execute(other_signer))["field"] == "actions[0].signer"
    assert (await executor.execute(Trade.create_signed(net).body)).caller_action is CallerAction.FINALIZE


async def test_settlements_are_listed_by_state_order_and_hash_in_pages(net, executor):
    trades = [Trade.create_signed(net) for _ in range(4)]
    replies = [await executor.execute(trade.body) for trade in trades]
    await executor.cancel("never-sent")
    first = await executor.get("/v1/settlements", state="success", limit=3)
    second = await executor.get("/v1/settlements", state="success", limit=3, cursor=first["next_cursor"])
    assert [s["id"] for page in (first, second) for s in page["settlements"]] == [t.id for t in trades]
    assert second["next_cursor"] is None
    for query in (
        {"order_id": replies[2]["maker_order_id"], "state": "success"},
        {"tx_hash": replies[2]["tx_hash"]},
    ):
        assert [settlement["id"] for settlement in await list_settlements(executor, **query)] == [
            trades[2].id
        ]
    assert [s["id"] for s in await list_settlements(executor, order="newest", limit=1)] == ["never-sent"]
    assert await list_settlements(executor, state="open") == []
