"""The allow-list in the contracts file, and the conversion of a request to a call."""

import json

import pytest
from web3 import Web3

from surefill.wire import CallRequest
from surefill_contracts.abi import compute_selector, declare_entry, format_signature, parse_parameter
from surefill_executor.adapters.abi import contracts_file
from surefill_executor.adapters.abi.calls import build_contract_call
from surefill_executor.adapters.derive.actions import build_action_call
from surefill_executor.adapters.derive.venue import Venue
from surefill_executor.domain import ids
from surefill_executor.domain.call import Policy, Proof
from surefill_executor.interface.requests import Submission
from surefill_executor.journal import rows
from surefill_infra.errors import SetupError
from surefill_infra.evm import words
from surefill_infra.evm.values import from_hex
from surefill_infra.http import HttpError, parse_json

SHOP = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"
ALICE = "0xfB6916095ca1df60bB79Ce92cE3Ea74c37c5d359"
MISTYPED = ALICE.replace("fB", "Fb")
TRANSFER_TOPIC = "0xddf252ad1be2c89b69c2b068fc378daa952ba7f163c4a11628f55a4df523b3ef"


def declare_function(name, *inputs, mutability="nonpayable", outputs=()):
    outputs = list(map(parse_parameter, outputs))
    return declare_entry("function", name, *inputs) | {"stateMutability": mutability, "outputs": outputs}


def declare_struct(kind, name, *members):
    return {"type": kind, "name": name, "components": declare_entry("", "", *members)["inputs"]}


ORDER = ("address owner", declare_struct("tuple[2]", "legs", "int8 side", "bytes4 tag"), "bytes signature")
ABI = [
    declare_function("transfer", "address to", "uint256 amount", outputs=["bool"]),
    declare_function("fill", declare_struct("tuple[]", "orders", *ORDER), "string note", "bool last"),
    declare_function("mark", "uint8"),
    declare_function("mark", "uint8", "uint8"),
    declare_function("grid", "uint256[][][] cells"),
    declare_function("buy", mutability="payable"),
    declare_function("sweep"),
    declare_function("total", mutability="view"),
    declare_entry("event", "Transfer", "address indexed from", "address indexed to", "uint256 value"),
    declare_entry("event", "Bought"),
]
FILE = f"""
[contracts.shop]
address = "{SHOP}"
abi = "out/Shop.json"
functions = ["transfer", "fill", "mark(uint8)", "mark(uint8, uint8)", "grid", "buy"]
max_value_wei = "100"
proof = {{ buy = "Bought" }}
"""
LEGS = [{"side": -128, "tag": "0x01020304"}, ["127", "0xAABBCCDD"]]
FILL = {"orders": [{"owner": ALICE, "legs": LEGS, "signature": "0x12"}], "note": "né", "last": True}


def load_allow_list(directory, text=FILE, artifact=ABI):
    (directory / "out").mkdir(exist_ok=True)
    (directory / "out/Shop.json").write_text(json.dumps(artifact))
    (directory / "contracts.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return contracts_file.load_allow_list(directory / "contracts.toml")


@pytest.fixture(scope="module")
def allow_list(tmp_path_factory):
    return load_allow_list(tmp_path_factory.mktemp("allowed"))


def build_call(allow_list, chain_id=1, **body):
    request = parse_json(CallRequest, json.dumps({"id": "a", **body}).encode())
    return build_contract_call(request, allow_list, chain_id)


def build_body(function, args=None, **fields):
    return {"contract": "shop", "function": function, "args": args, **fields}


def build_fill_body(**order):
    return build_body("fill", FILL | {"orders": [FILL["orders"][0] | order]})


def build_raw_body(data):
    return {"to": SHOP, "data": "0x" + data.hex()}


def test_named_positional_calldata_and_web3_arguments_build_the_same_call(allow_list):
    orders = [(ALICE, [(-128, b"\1\2\3\4"), (127, bytes.fromhex("aabbccdd"))], b"\x12")]
    web3_function = Web3().eth.contract(SHOP, abi=ABI).functions.fill(orders, "né", True)
    python_request = CallRequest(id="a", contract="shop", function="fill", args=[orders, "né", True])
    by_name = build_call(allow_list, **build_body("fill", FILL))
    assert by_name == build_call(allow_list, **json.loads(python_request.model_dump_json()))
    assert by_name == build_contract_call(CallRequest.of(web3_function, id="a"), allow_list, 1)
    assert by_name.data == from_hex(Web3().eth.contract(abi=ABI).encode_abi("fill", [orders, "né", True]))
    assert by_name.identity is None


def test_chain_id_contract_and_value_distinguish_calls(allow_list, tmp_path):
    other_allow_list = load_allow_list(tmp_path, FILE.replace(SHOP, ALICE))
    calls = [
        build_call(item, **build_body("buy", value=v))
        for item, v in ((allow_list, 1), (allow_list, 2), (other_allow_list, 1))
    ]
    assert len({item.data for item in calls}) == 1
    assert len({item.terms for item in calls}) == 3
    assert (
        len({item.digest for item in [*calls, build_call(allow_list, 2, **build_body("buy", value=1))]}) == 4
    )


def hash_event(signature):
    return Web3.keccak(text=signature).to_0x_hex()


def load_function(directory, abi, settings=""):
    """Allow only the first entry of `abi`, and return its `Function`."""
    text = FILE[: FILE.index("functions")] + f'functions = ["{format_signature(abi[0])}"]\n{settings}'
    return load_allow_list(directory, text, abi).by_name["shop"].functions[0]


def test_a_token_transfer_has_its_event_as_the_default_proof(allow_list, tmp_path):
    transfer_body = build_body("transfer", [ALICE.lower(), str(2**256 - 1)])
    proof = build_call(allow_list, **transfer_body).proof
    assert (proof.contract, proof.topics[0]) == (SHOP.lower(), TRANSFER_TOPIC)
    assert build_call(allow_list, **transfer_body).returns_bool
    assert build_call(allow_list, **build_body("buy")).proof == Proof(SHOP.lower(), (hash_event("Bought()"),))
    for setting in ("{ transfer = false }", "false"):
        unproven = build_call(
            load_allow_list(tmp_path, FILE.replace('{ buy = "Bought" }', setting)), **transfer_body
        )
        assert (unproven.proof, unproven.returns_bool) == (None, True)


def test_standard_proofs_need_no_event_in_the_abi(tmp_path):
    module_call = ("address", "uint256", "bytes", "uint8")
    refund = ("uint256", "uint256", "uint256", "address", "address", "bytes")
    for name, inputs, event in [
        ("transfer", ("address", "uint256"), "Transfer(address,address,uint256)"),
        ("transferFrom", ("address", "address", "uint256"), "Transfer(address,address,uint256)"),
        ("approve", ("address", "uint256"), "Approval(address,address,uint256)"),
        ("execTransaction", (*module_call, *refund), "ExecutionSuccess(bytes32,uint256)"),
        ("execTransactionFromModule", module_call, "ExecutionFromModuleSuccess(address)"),
    ]:
        loaded = load_function(tmp_path, [declare_function(name, *inputs, outputs=["bool"])])
        assert (loaded.proof.topics[0], loaded.returns_bool) == (hash_event(event), True)
    assert load_function(tmp_path, [declare_function("transfer", "address", "uint256")]).proof is None


def test_a_bool_function_without_a_proof_is_a_setup_error_that_shows_the_fix(tmp_path):
    for outputs in (["bool"], ["bool", "bytes"]):
        abi = [declare_function("pay", outputs=outputs), declare_entry("event", "Paid")]
        expected = r'shop.proof: pay returns a bool.* pay = "EventName" .*has Paid.*proof = { pay = false }'
        with pytest.raises(SetupError, match=expected):
            load_function(tmp_path, abi)
        assert load_function(tmp_path, abi, "proof = { pay = false }").proof is None
    with pytest.raises(SetupError, match=r'proof = { "pay\(\)" = false }'):
        load_function(tmp_path, [*abi, declare_function("pay", "uint8")])


def test_a_proof_accepts_every_overload_and_a_stated_proof_ignores_the_return_value(tmp_path):
    overload = "Transfer(address,address,uint256,uint256)"
    abi = [*ABI, declare_entry("event", "Transfer", "address", "address", "uint256", "uint256")]
    assert {TRANSFER_TOPIC, hash_event(overload)} <= set(load_function(tmp_path, abi).proof.topics)
    by_name = load_function(tmp_path, abi, 'proof = { transfer = "Transfer" }')
    assert (by_name.proof.topics, by_name.returns_bool) == ((TRANSFER_TOPIC, hash_event(overload)), False)
    by_signature = load_function(tmp_path, abi, f'proof = {{ transfer = "{overload}" }}')
    assert by_signature.proof.topics == (hash_event(overload),)


def test_a_policy_round_trips_and_the_0_2_0_format_is_parsed():
    policy = Policy(Proof(SHOP, ("0x01", "0x02")), max_gas=9, min_gas=5)
    assert rows._decode_policy(rows._encode_policy(policy)) == policy
    stored = f'{{"proof":["{SHOP}","0x01"],"returns_bool":true}}'
    assert rows._decode_policy(stored) == Policy(Proof(SHOP, ("0x01",)), returns_bool=True)


def test_a_request_can_lower_the_files_max_gas_but_not_raise_it(allow_list, tmp_path):
    capped = load_allow_list(tmp_path, FILE + "max_gas = 500_000")
    for case_allow_list, fields, expected in [
        (allow_list, {}, (None, None)),
        (allow_list, {"gas": 300_000, "max_gas": "900000"}, (300_000, 900_000)),
        (capped, {}, (None, 500_000)),
        (capped, {"max_gas": 0}, (None, 500_000)),
        (capped, {"max_gas": 900_000}, (None, 500_000)),
        (capped, {"gas": 400_000, "max_gas": 400_000}, (400_000, 400_000)),
    ]:
        policy = ids.build_new_settlement(
            build_call(case_allow_list, **build_body("buy", **fields)), "a"
        ).policy
        assert (policy.min_gas, policy.max_gas) == expected
    with pytest.raises(HttpError, match="gas: is above max_gas, 500000"):
        build_call(capped, **build_body("buy", gas=500_001, max_gas=900_000))


def test_an_action_has_a_default_max_gas():
    action = {"subaccount_id": 1, "nonce": 1, "data": "0x", "expiry": 1}
    action |= dict.fromkeys(("module", "owner", "signer"), ALICE)
    venue = Venue(chain_id=1, matching=SHOP, trade_modules=())
    for count, max_gas, expected in [(1, None, 3_000_000), (2, 0, 4_500_000), (1, 8_000_000, 8_000_000)]:
        body = {"actions": [action] * count, "signatures": ["0x"] * count, "max_gas": max_gas}
        [request] = Submission(settlements=[body]).settlements
        assert build_action_call(request, venue).max_gas == expected


TRANSFER = compute_selector("transfer(address,uint256)") + words.encode_address(ALICE) + words.encode_uint(1)
BAD_REQUESTS = [
    ("id", "string", build_body("buy", id=None)),
    ("dependsOn", "not permitted", build_body("buy", dependsOn=[])),
    ("contract", "is required", {}),
    ("contract", "not in the contracts file", build_body("buy", contract="other")),
    ("function", "is required", {"contract": "shop"}),
    ("function", "not among", build_body("sweep")),
    ("function", "mark(uint8) or mark(uint8,uint8)", build_body("mark", [1])),
    ("args", "a list", build_body("buy", "1")),
    ("args", "list of 2", build_body("transfer", [ALICE])),
    ("args", "list of 1: (uint8)", build_body("mark(uint8)", {"": 1})),
    ("args.amount", "missing", build_body("transfer", {"to": ALICE})),
    ("args.ammount", "not among", build_body("transfer", {"to": ALICE, "ammount": 1})),
    ("args[0]", "checksum", build_body("transfer", [MISTYPED, 1])),
    ("args[0]", "range for uint8", build_body("mark(uint8)", [256])),
    ("args[1]", "range", build_body("transfer", [ALICE, -1])),
    *(
        ("args[1]", "whole number", build_body("transfer", [ALICE, n]))
        for n in (1e21, 1.0, True, "1e3", "", None)
    ),
    ("args.last", "true or false", build_body("fill", FILL | {"last": "false"})),
    ("args.note", "a string", build_body("fill", FILL | {"note": 5})),
    ("args.orders", "a list", build_body("fill", FILL | {"orders": "0x"})),
    ("args.orders[0].legs", "list of 2", build_fill_body(legs=LEGS[:1])),
    ("args.orders[0].legs[1][0]", "range for int8", build_fill_body(legs=[LEGS[0], [128, "0x01020304"]])),
    ("args.orders[0].legs[1][1]", "4 bytes, not 1", build_fill_body(legs=[LEGS[0], [0, "0x01"]])),
    ("args.orders[0].signature", "hex", build_fill_body(signature="12")),
    ("value", "max_value_wei", build_body("buy", value="101")),
    ("value", "not payable", build_body("transfer", [ALICE, 1], value=1)),
    ("expiry", "milliseconds", build_body("buy", expiry=1_800_000_000_000)),
    ("to", "checksum", build_raw_body(TRANSFER) | {"to": MISTYPED}),
    ("to", "not in the contracts file", build_raw_body(TRANSFER) | {"to": ALICE}),
    ("to", "is required", {"data": "0x"}),
    ("data", "is required", {"to": SHOP}),
    ("contract", "together", build_raw_body(TRANSFER) | {"contract": "shop"}),
    ("data", "not among", build_raw_body(compute_selector("sweep()"))),
    ("data", "not among", build_raw_body(b"")),
    ("data", "ABI encoding", build_raw_body(TRANSFER[:-1])),
    ("data", "ABI encoding", build_raw_body(TRANSFER + b"\0")),
    ("data", "ABI encoding", build_raw_body(TRANSFER[:4] + b"\1" + TRANSFER[5:])),
]


def test_an_invalid_request_names_its_field(allow_list):
    for field, problem, body in BAD_REQUESTS:
        with pytest.raises(HttpError) as raised:
            build_call(allow_list, **body)
        rejection = raised.value
        assert (rejection.status, rejection.field) == (400, field), body
        assert problem in rejection.problem, rejection


def test_calldata_with_aliased_offsets_is_rejected_before_expansion(allow_list):
    level = words.encode_uint(1000) + words.encode_uint(32 * 1000) * 1000
    with pytest.raises(HttpError, match="ABI encoding"):
        build_call(
            allow_list,
            **build_raw_body(compute_selector("grid(uint256[][][])") + words.encode_uint(32) + level * 3),
        )
    large = build_call(allow_list, **build_body("grid", [[[list(range(4000))]]]))
    assert build_call(allow_list, **build_raw_body(large.data)) == large


def test_artifact_formats_and_text_encodings_load_identically(allow_list, tmp_path):
    foundry = {"abi": ABI, "bytecode": {"object": "0x"}, "methodIdentifiers": {}}
    hardhat = {"_format": "hh-sol-artifact-1", "contractName": "Shop", "abi": ABI, "bytecode": "0x"}
    windows = FILE.replace("\n", "\r\n").replace('"100"', "1_00").encode("utf-8-sig")
    for text, artifact in ((FILE, foundry), (FILE, hardhat), (windows, ABI)):
        body = build_body("buy", value=100)
        assert build_call(load_allow_list(tmp_path, text, artifact), **body) == build_call(allow_list, **body)


BAD_FILES = [
    ("[contracts.shop]", "[contracts.shop", "is not TOML"),
    ("[contracts.shop]", "[contract.shop]", "contract: is not a known key"),
    ("functions", "function", "contracts.shop.function: is not a known key"),
    (f'address = "{SHOP}"', "", "contracts.shop.address: is missing"),
    (SHOP, MISTYPED, "contracts.shop.address: has a wrong checksum"),
    ("out/Shop.json", "out/Gone.json", "contracts.shop.abi: .*Gone.json cannot be read"),
    ("out/Shop.json", "contracts.toml", "contracts.shop.abi: .*is neither"),
    ('"grid"', '"gird"', "contracts.shop.functions: the ABI has no function 'gird'"),
    ('"grid"', '"transfer(address,uint)"', r"contracts.shop.functions: .*it has transfer\(address,uint256\)"),
    ('"grid"', '"mark"', r"contracts.shop.functions: 'mark' is overloaded; write one of mark\(uint8\)"),
    ('"grid"', '"total"', r"contracts.shop.functions: total\(\) is view"),
    ('"100"', "1e18", "contracts.shop.max_value_wei: must be a whole number"),
    ('"Bought"', '"Sold"', "contracts.shop.proof.buy: the ABI has no event 'Sold'"),
    ('{ buy = "Bought" }', '"Bought"', "contracts.shop.proof: must be a table"),
    ("proof", "max_gas = 0\nproof", "contracts.shop.max_gas: must be above 0"),
    ("buy =", "sweep =", "contracts.shop.proof.sweep: is not in `functions`"),
    ("proof", 'batched = "no"\nproof', "contracts.shop.batched: "),
    ("\n[", FILE.replace("shop]", "twin]") + "[", "contracts.shop.address: is also the address of .*twin"),
]


def test_an_invalid_file_raises_a_one_line_error_with_the_path_and_key(tmp_path):
    for old, new, message in BAD_FILES:
        with pytest.raises(SetupError, match=f"contracts.toml: {message}") as raised:
            load_allow_list(tmp_path, FILE.replace(old, new))
        assert "\n" not in str(raised.value)
