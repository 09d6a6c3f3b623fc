import json

import pytest

from surefill.operations.hash_list import HashList, read_hashes
from surefill_infra.errors import SetupError
from surefill_infra.evm.hash_input import describe_malformed_hash, parse_pasted_hash

A, B, BLOCK = ("0x" + digits * 32 for digits in ("a1", "b2", "c3"))
ADDRESS = "0x" + "d4" * 20


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{A}\n{B}\n{A}\n", "utf-8"),
        (f"{A}\r\n\r\n  {B.upper()}  ", "utf-8-sig"),
        (f"{A}\r\n{B}\r\n", "utf-16"),
        (f"Hängen geblieben:\n# {BLOCK}\n- {A[2:]}  # not {BLOCK}\n- '{B}',\n", "cp1252"),
        (f"{A}, {B}", "utf-8"),
        (f"https://explorer.example/tx/{A}#logs\nhttps://explorer.example/tx/{B}", "utf-8"),
        (json.dumps([{"blockHash": BLOCK, "hash": tx, "to": ADDRESS} for tx in (A, B)], indent=1), "utf-8"),
        (json.dumps([{"block_hash": BLOCK, "hash": tx, "nonce": "0x1"} for tx in (A, B)], indent=1), "utf-8"),
        (f'Export\n"Order";"Transaction Hash";"To"\n"{BLOCK}";"{A}";"{ADDRESS}"\n;;\n"";"{B}";""\n', "utf-8"),
    ],
)
def test_every_file_format_and_encoding_parses_to_the_same_hashes(tmp_path, text, encoding):
    (file := tmp_path / "list").write_bytes(text.encode(encoding))
    assert read_hashes(file) == HashList(dict.fromkeys((A, B)))


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        (B[:-1], "cut short"),
        (B[2:-1], "cut short"),
        (B[:10] + "..." + B[-8:], "cut short"),
        (B + "0", "too long"),
        (B[:30] + "O" + B[31:], "not a hex digit"),
        (ADDRESS, "an address"),
        ("7.04E+76", "spreadsheet"),
        ("#N/A", "no transaction hash"),
        ("NULL", "no transaction hash"),
    ],
)
def test_a_row_with_an_invalid_hash_is_reported_with_its_location(tmp_path, cell, problem):
    for text, location in (
        (f"{cell}\n{A}\n", "line 1"),
        (f"tx_hash\n{A}\n{cell}\n", "line 3"),
        (f"order,tx_hash\n{BLOCK},{cell}\n{BLOCK},{A}\n", "line 2"),
        (json.dumps([{"tx_hash": A}, {"order": BLOCK, "tx_hash": cell}]), "item 2"),
    ):
        (file := tmp_path / "list").write_text(text)
        hash_list = read_hashes(file)
        assert (list(hash_list.hashes), list(hash_list.unreadable)) == ([A], [location])
        assert problem in hash_list.unreadable[location]


@pytest.mark.parametrize(
    "text",
    [
        f"order,hash\n1,{A}\n{BLOCK},\n",
        f"order,hash\n1,{A}\n{BLOCK}\n",
        f'"hash"\n"{A}"\n""\n',
        f"1;{A};5\n2;;5\n",
        json.dumps({"settlements": [{"tx_hash": A}, {"tx_hash": None}]}),
        json.dumps([A, None]),
        f"{A}\nPRIVATE_KEY={B}\n",
    ],
)
def test_an_empty_cell_or_a_private_key_is_reported_as_unreadable(tmp_path, text):
    (file := tmp_path / "list").write_text(text)
    hash_list = read_hashes(file)
    assert (list(hash_list.hashes), len(hash_list.unreadable)) == ([A], 1)


def test_a_file_without_hashes_is_rejected(tmp_path):
    (file := tmp_path / "list").write_text("nothing here\n")
    with pytest.raises(SetupError, match="holds no transaction hash"):
        read_hashes(file)


def test_a_pasted_hash_is_parsed_and_an_id_that_contains_one_is_not():
    for text in (
        *(f" {A[2:].upper()}\n", f'"{A}",', f"<{A}>", f"`{A}`.", f"\u201c{A}\u201d\u200b", f"tx_hash: {A}"),
        *(f"https://etherscan.io/tx/{A}#eventlog", f"basescan.org/tx/{A}/", f'"hash": "{A}",'),
    ):
        assert (parse_pasted_hash(text), describe_malformed_hash(text)) == (A, None), text
    for text in (f"refund-{A}", f"{A}-2", f"{A} {B}", f"https://etherscan.io/block/{A}", "1234", "cafe"):
        assert (parse_pasted_hash(text), describe_malformed_hash(text)) == (None, None), text
    assert "cut short" in describe_malformed_hash(f"https://etherscan.io/tx/{A[:50]}")
