"""For any bytes or JSON from a node, a decoder returns a value or raises `ValueError`."""

import json
from contextlib import suppress
from functools import partial

import eth_abi
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefill_contracts import batcher, lens
from surefill_contracts.abi import compute_selector, declare_entry, load_abi
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import interface
from surefill_contracts.derive.decoding import ORDER_MATCHED_TOPIC, decode_match, decode_order_matches
from surefill_contracts.derive.match import Match, TradeData
from surefill_infra.evm.transaction import recover_authority
from surefill_infra.evm.values import keccak, to_hex
from tests.contracts import strategies as some
from tests.contracts.strategies import seeded

DECODER = Decoder([interface.ABI])
ADDRESS, KEY = "0x" + "ab" * 20, "0x" + "cd" * 32
REVERTED_TOPIC = to_hex(keccak(b"Reverted(bytes32,bytes)"))
RISK_ABI = [
    {"type": "function", "name": "check", "inputs": []},
    {
        "type": "error",
        "name": "Unsafe",
        "inputs": [
            {"type": "tuple[]", "components": [{"type": "address"}, {"type": "int256"}]},
            {"type": "bool"},
            {"type": "bytes2"},
        ],
    },
]

fuzzed = settings(seeded, max_examples=100)
arbitrary_json = st.recursive(
    st.none() | st.integers() | st.text(max_size=4) | some.uints.map(hex) | some.blobs.map(to_hex),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@st.composite
def corrupt_encoding(draw, valid):
    """Draw from `valid`, replace one word to hit offsets and lengths, and optionally truncate."""
    data = draw(valid)
    offset = len(data) % 32 + 32 * draw(st.integers(0, len(data) // 32))
    word = draw(st.integers(0, 600) | some.uints).to_bytes(32)
    return (data[:offset] + word + data[offset + 32 :])[: draw(st.none() | st.integers(0, len(data)))]


def encode_error(name, types, *values):
    return compute_selector(f"{name}({','.join(types)})") + eth_abi.encode(types, values)


SIMULATION = eth_abi.encode(["(uint8,uint256,uint256,bytes)[]"], [[(1, 9, 0, b""), (2, 7, 0, b"why")]])


@pytest.mark.parametrize(
    ("decode", "valid", "kind"),
    [
        (decode_match, some.matches.map(Match.calldata), Match),
        (TradeData.decode, some.terms.map(TradeData.encode), TradeData),
        (
            batcher.decode_settle,
            some.items.map(partial(batcher.encode_settle, version=batcher.Version.SECOND)),
            tuple,
        ),
        (batcher.decode_simulation, st.just(SIMULATION), list),
        (lens.decode_words, st.just((b"\1" + bytes(32)) * 3), list),
    ],
    ids=["match", "terms", "settle", "simulation", "lens"],
)
@fuzzed
@given(st.data())
def test_corrupt_bytes_decode_or_raise_value_error(decode, valid, kind, data):
    with suppress(ValueError):
        assert isinstance(decode(data.draw(corrupt_encoding(valid))), kind)


@fuzzed
@given(
    corrupt_encoding(st.text(max_size=40).map(lambda text: encode_error("Error", ["string"], text)))
    | some.blobs
)
def test_any_revert_data_decodes_and_is_kept(data):
    revert = DECODER.decode_revert(data)
    assert revert.data == data
    assert str(revert).endswith(")")


@fuzzed
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "address": st.just(ADDRESS) | arbitrary_json,
            "topics": st.tuples(
                st.sampled_from([REVERTED_TOPIC, ORDER_MATCHED_TOPIC]), st.just(KEY) | arbitrary_json
            )
            | arbitrary_json,
            "data": arbitrary_json,
        },
    )
    | arbitrary_json
)
def test_a_malformed_log_is_not_a_fill_and_hides_no_other_log(log):
    valid_log = {"address": ADDRESS, "topics": [batcher.SETTLED_TOPIC, KEY], "data": "0x"}
    results = batcher.parse_results([log, valid_log, log], ADDRESS)
    assert [key for key, result in results.items() if result.status is batcher.Status.SETTLED] == [
        b"\xcd" * 32
    ]
    assert decode_order_matches([log], ADDRESS) == []
    assert set(json.loads(json.dumps(DECODER.decode_log(log)))) == {
        "address",
        "name",
        "args",
        "topics",
        "data",
    }


@fuzzed
@given(
    st.fixed_dictionaries(dict.fromkeys(["chainId", "address", "nonce", "yParity", "r", "s"], arbitrary_json))
)
def test_a_malformed_authorization_has_no_signer(entry):
    assert recover_authority(entry) is None


@pytest.mark.parametrize("change", [{"address": "0x" + "11" * 20}, {"removed": True}, {"topics": [KEY, KEY]}])
def test_only_our_batchers_canonical_event_is_a_result(change):
    log = {"address": ADDRESS, "topics": [batcher.SETTLED_TOPIC, KEY], "data": "0x"}
    assert batcher.parse_results([log | change], ADDRESS) == {}


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "Reverted()"),
        (bytes.fromhex("12345678ff"), "0x12345678()"),
        (bytes.fromhex("fea8fa6f"), "TM_FillLimitCrossed()"),
        (encode_error("Error", ["string"], "no margin"), "Error(no margin)"),
        (encode_error("Error", ["string"], "no margin")[:70], "Error(no)"),
        (encode_error("Error", ["string"], "no margin")[:40], "Error()"),
        (encode_error("Panic", ["uint256"], 17), "Panic(17)"),
        (
            encode_error("OwnableUnauthorizedAccount", ["address"], ADDRESS),
            f"OwnableUnauthorizedAccount({ADDRESS})",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_revert_formats_as_its_name_and_arguments(data, text):
    assert str(DECODER.decode_revert(data)) == text


@pytest.mark.parametrize("content", [RISK_ABI, {"abi": RISK_ABI, "bytecode": "0x"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_custom_errors_load_from_an_abi_or_an_artifact(tmp_path, content, encoding):
    (file := tmp_path / "risk.json").write_text(json.dumps(content), encoding)
    data = encode_error("Unsafe", ["(address,int256)[]", "bool", "bytes2"], [(ADDRESS, -1)], True, b"\1\2")
    assert str(Decoder([load_abi(file)]).decode_revert(data)) == f"Unsafe([[{ADDRESS}, -1]], true, 0x0102)"


@pytest.mark.parametrize("content", [None, "", "{}", "7", '{"abi": {}}', '["x"]', '[{"type": "error"}]'])
def test_an_invalid_abi_file_is_named_in_the_error(tmp_path, content):
    file = tmp_path / "risk.json"
    if content is not None:
        file.write_text(content)
    with pytest.raises(ValueError, match=r"risk\.json"):
        load_abi(file)


def test_a_log_decodes_to_named_arguments_and_the_emitters_abi_takes_precedence():
    legs = {
        "type": "tuple[][1]",
        "name": "legs",
        "components": [{"type": "int8", "name": "size"}, {"type": "bool"}],
    }
    event = declare_entry("event", "Paid", "string indexed memo", legs, "address indexed to", "string note")
    topics = [
        to_hex(keccak(b"Paid(string,(int8,bool)[][1],address,string)")),
        KEY,
        "0x" + "00" * 12 + "ab" * 20,
    ]
    data = to_hex(eth_abi.encode(["(int8,bool)[][1]", "string"], [[[(-1, True)]], "Zoë"]))
    log = {"address": ADDRESS, "topics": topics, "data": data}
    args = {"memo": KEY, "legs": [[{"size": "-1", "1": True}]], "to": ADDRESS, "note": "Zoë"}
    renamed = declare_entry("event", "Paid", "string indexed a", legs, "address indexed b", "string c")
    decoder = Decoder([[renamed]], by_address={ADDRESS: [event]})
    assert decoder.decode_log(log) == log | {"name": "Paid", "args": args}
    assert list(decoder.decode_log(log | {"address": "0x" + "11" * 20})["args"]) == ["a", "legs", "b", "c"]
    for unreadable in (log | {"data": data[:66]}, log | {"topics": topics[:2]}, log | {"topics": []}):
        assert decoder.decode_log(unreadable) == unreadable | {"name": None, "args": None}
