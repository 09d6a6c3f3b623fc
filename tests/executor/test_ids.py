"""Stores, deployed Batchers and mined transactions hold these bytes, so they must never change."""

import pytest
from eth_abi import encode

from surefill_executor.adapters.derive.trades import build_trade_call
from surefill_executor.adapters.derive.venue import Venue
from surefill_executor.domain import tags
from surefill_executor.domain.ids import build_new_settlement
from surefill_executor.interface.wire import SettlementRequest

ASSET, MODULE = "0x" + "aa" * 20, "0x" + "bb" * 20


def build_action(number, is_bid):
    types = ["address", "uint256", "int256", "int256", "uint256", "uint256", "bool"]
    data = "0x" + encode(types, [ASSET, 0, 100, 10, 0, number, is_bid]).hex()
    owner = f"0x{number:040x}"
    terms = {"subaccount_id": number, "nonce": 7 * number, "module": MODULE, "data": data, "expiry": 2**32}
    return terms | {"owner": owner, "signer": owner}


REQUEST = {
    "market": "ETH-PERP",
    "asset_address": ASSET,
    "module_address": MODULE,
    "taker_order_id": "taker",
    "maker_order_id": "maker",
    "actions": [build_action(1, True), build_action(2, False)],
    "signatures": ["0x01", "0x02"],
    "order_data": {
        "taker_account": 1,
        "taker_fee": 3,
        "manager_data": "0x",
        "fill_details": [{"filled_account": 2, "amount_filled": 10, "price": 100, "fee": 0}],
    },
}


@pytest.mark.parametrize(
    ("given_id", "id", "replay_key"),
    [
        (
            None,
            "derived-cbcd563007b6e76772ffad38db763da3",
            "b5c2f753ff34664538864d06b3b8e68217e7af268f60003414e529a732324413",
        ),
        ("match-1", "match-1", "cb5b06f38ea0d6036195f513401a1f7e86395c77125d50fa313a3857e188104c"),
    ],
)
def test_a_trade_has_the_id_fingerprint_and_replay_key_of_the_first_release(given_id, id, replay_key):
    venue = Venue(chain_id=957, matching=ASSET, trade_modules=[MODULE])
    new = build_new_settlement(build_trade_call(SettlementRequest.model_validate(REQUEST), venue), given_id)
    assert (new.id, new.replay_key.hex()) == (id, replay_key)
    assert new.fingerprint.hex() == "80eb6ce507debb085c623c2636e384b6"


ID_HASH = tags.hash_id("match-1")
TAG = tags.Tag([ID_HASH], tags.Reservation(epoch=0x0102030405, nonce_limit=1_017))


@pytest.mark.parametrize(
    ("tag", "uses_access_list", "trailer", "access_list"),
    [
        (TAG, True, "", ("0x5e" + "de90cb8714a9f615896e3c4b" + "0102030405" + "0011",)),
        (TAG._replace(id_hashes=[]), True, "", ("0x5e" + "00" * 12 + "0102030405" + "0011",)),
        (TAG, False, "de90cb8714a9f615896e3c4b" + "0102030405" + "0011" + "0001" + "5ef112", ()),
        (TAG._replace(id_hashes=[]), False, "0102030405" + "0011" + "0000" + "5ef112", ()),
        (TAG._replace(reservation=None), True, "de90cb8714a9f615896e3c4b" + "0001" + "5ef111", ()),
    ],
)
def test_a_tag_keeps_its_format(tag, uses_access_list, trailer, access_list):
    tagged = tags.Tagger(uses_access_list).tag_input(b"call", tag, nonce=1_000)
    assert tagged == (b"call" + bytes.fromhex(trailer), access_list)
    assert tags.extract_tag(tagged, nonce=1_000) == (b"call", tag)


def test_calldata_that_looks_like_a_trailer_is_not_read_as_one():
    data = b"call" + tags.encode_trailer(tags.Tag([tags.hash_id("another id")], None), nonce=0)
    assert tags.extract_tag(tags.Tagger().tag_input(data, TAG, nonce=1_000), nonce=1_000) == (data, TAG)


@pytest.mark.parametrize("access_list", [(), (ASSET,), ("0x5e" + "ff" * 19,)])
def test_a_foreign_transaction_has_no_tag(access_list):
    assert tags.extract_tag(tags.TaggedInput(b"call", access_list), nonce=0) == (b"call", None)
