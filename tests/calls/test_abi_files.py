"""ABI file formats of compilers and explorers, and signature lists."""

import json

import pytest

from surefill_contracts.abi import compute_selector, declare_entry, format_signature, load_abi, load_abis
from surefill_contracts.decoder import Decoder
from surefill_executor.adapters.abi import contracts_file
from surefill_infra.errors import SetupError
from tests.calls.test_abi_adapter import (
    ABI,
    ALICE,
    FILE,
    FILL,
    TRANSFER_TOPIC,
    build_body,
    build_call,
    declare_function,
)

SIGNATURES = [
    "constructor(address payable owner)",
    "function transfer(address to, uint amount) external returns (bool)",
    "struct Leg { int8 side; bytes4 tag; }",
    "function fill((address owner, Leg[2] legs, bytes signature)[] calldata orders, string note, bool last)",
    "mark(uint8)",
    "function mark( uint8,uint8 );",
    "function grid(uint256[][][] memory cells)",
    "function buy() payable",
    "function total() view returns (tuple(uint a, uint b) sums)",
    "event Transfer(address indexed from, address indexed to, uint256 value)",
    "event Bought()",
    "receive() external payable",
]
OTHER_ABI = [declare_function("transfer", "address", "uint256"), declare_entry("error", "Paused")]
SAVED_FORMS = {
    "Etherscan's getabi": {"status": "1", "message": "OK", "result": json.dumps(ABI)},
    "Etherscan's getsourcecode": {"status": "1", "result": [{"SourceCode": "", "ABI": json.dumps(ABI)}]},
    "Etherscan's result alone": json.dumps(json.dumps(ABI)),
    "combined JSON": {"contracts": {"a.sol:Store": {"abi": ABI}, "b.sol:B": {"abi": OTHER_ABI}}},
    "combined JSON before solc 0.8": {"contracts": {"a.sol:Store": {"abi": json.dumps(ABI)}}},
    "combined JSON with an interface": {
        "contracts": {"a.sol:IShop": {"abi": ABI}, "a.sol:Shop": {"abi": ABI}}
    },
    "standard JSON": {"contracts": {"a.sol": {"Store": {"abi": ABI}, "B": {"abi": []}}}, "sources": {}},
    "build-info": {"input": {}, "output": {"contracts": {"a.sol": {"Store": {"abi": ABI}}}}},
    "metadata.json": {"compiler": {"version": "0.8.28"}, "output": {"abi": ABI, "devdoc": {}}},
    "solc --abi": f"\n======= a.sol:Store =======\nContract JSON ABI\n{json.dumps(ABI)}\n",
    "signatures in JSON": SIGNATURES,
    "signatures in lines": "// The shop\n\n" + "\n".join(SIGNATURES) + "\n",
    "signatures from source code": "[\n" + "".join(f"  '{item}',\n" for item in SIGNATURES) + "]",
}


def load_saved(directory, content, text=FILE, encoding="utf-8", newline="\n"):
    content = content if isinstance(content, str) else json.dumps(content, indent=1)
    (directory / "saved").write_text(content, encoding, newline=newline)
    (directory / "contracts.toml").write_text(text.replace("out/Shop.json", "saved"))
    return contracts_file.load_allow_list(directory / "contracts.toml")


def build_calls(allow_list):
    bodies = [
        build_body("transfer", {"to": ALICE, "amount": 1}),
        build_body("fill", FILL),
        build_body("mark(uint8,uint8)", [1, 2]),
        build_body("buy", value=1),
    ]
    return [build_call(allow_list, **body) for body in bodies]


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_each_format_builds_the_same_calls_as_the_plain_abi(tmp_path, form):
    expected = build_calls(load_saved(tmp_path, ABI))
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        assert build_calls(load_saved(tmp_path, SAVED_FORMS[form], FILE, encoding, newline)) == expected
    assert "Bought()" in {format_signature(entry) for entry in load_abi(tmp_path / "saved")}


def test_several_matching_contracts_need_abi_contract(tmp_path):
    renamed = json.loads(json.dumps(ABI).replace('"amount"', '"wad"'))
    combined = {"contracts": {"a.sol:A": {"abi": renamed}, "b.sol:B": {"abi": ABI}}}
    with pytest.raises(SetupError, match=r'match: a.sol:A, b.sol:B; .* abi_contract = "b.sol:B"'):
        load_saved(tmp_path, combined)
    for name in ("B", "b.sol:B"):
        assert build_calls(load_saved(tmp_path, combined, FILE + f'abi_contract = "{name}"'))
    with pytest.raises(SetupError, match=r"has the name 'C'; it has a\.sol:A, b\.sol:B"):
        load_saved(tmp_path, combined, FILE + 'abi_contract = "C"')


def test_a_token_transfer_without_a_returns_clause_keeps_its_standard_proof(tmp_path):
    text = FILE[: FILE.index("functions")] + 'functions = ["transfer"]'
    allow_list = load_saved(tmp_path, ["transfer(address,uint256)"], text)
    assert TRANSFER_TOPIC in build_call(allow_list, **build_body("transfer", [ALICE, 1])).proof.topics


def test_an_error_abi_file_includes_every_contract_and_parses_bare_signatures_as_errors(tmp_path):
    file = tmp_path / "errors"
    for content in ("Paused()\nerror Short(uint needed)", json.dumps(SAVED_FORMS["combined JSON"])):
        file.write_text(content)
        assert Decoder([load_abi(file)]).decode_revert(compute_selector("Paused()")).name == "Paused"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '{"status": "0", "message": "NOTOK", "result": "Contract source code not verified"}',
            "not verified",
        ),
        ('{"status": "1", "result": [{"ABI": "Contract source code not verified"}]}', "not verified"),
        ('{"contracts": {"a.sol:A": {"bin": "00"}}}', "--combined-json abi"),
        ('[{"name": "a"},]', "not valid JSON: .* line 1"),
        ('[{"name": "a"}, 7]', "invalid ABI entry at index 1"),
        ("function pay(IERC20 token)", "'function pay.*unknown type IERC20"),
        ("struct A { A[] a; }\nfunction pay(A a)", "unknown type A"),
        ("function pay(address to", r"expected '\)', found 'the end'"),
        ("function pay() onlyOwner", "unexpected 'onlyOwner'"),
        ("<html>", "is neither"),
    ],
)
def test_an_invalid_abi_file_raises_an_error_with_the_cause(tmp_path, content, message):
    (file := tmp_path / "saved").write_text(content)
    with pytest.raises(ValueError, match=f"saved .*{message}"):
        load_abis(file)
