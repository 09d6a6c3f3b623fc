"""The messages that traders sign, compared with eth-account's EIP-712 and the documented types."""

import re
from pathlib import Path

from eth_account.messages import encode_typed_data

from surefill_contracts.derive import eip712
from surefill_matcher.interface import messages

MATCHING, OWNER = "0x" + "11" * 20, "0x" + "22" * 20
VALUES = {"owner": OWNER, "nonce": 7, "expiry": 9, "symbol": "Ξ-usd", "challenge": b"\x05" * 32}
DIGESTS = {
    "CancelOrder": messages.hash_cancel,
    "CancelAll": messages.hash_cancel_all,
    "CancelMarket": messages.hash_cancel_all,
    "ReadOrders": messages.hash_read_orders,
    "SignIn": messages.hash_sign_in,
}


def test_a_wallet_that_signs_the_documented_types_signs_our_digests():
    docs = (Path(__file__).parents[2] / "docs" / "matcher-api.md").read_text("utf-8")
    types = dict(re.findall(r"`(\w+)\((address owner[^)]*)\)`", docs))
    assert types.keys() == DIGESTS.keys()
    domain = {"name": "Matching", "version": "1.0", "chainId": 5, "verifyingContract": MATCHING}
    for name, field_list in types.items():
        fields = [dict(zip(("type", "name"), field.split(), strict=True)) for field in field_list.split(",")]
        values = {field["name"]: VALUES[field["name"]] for field in fields}
        signable = encode_typed_data(domain, {name: fields}, values)
        actual = DIGESTS[name](eip712.domain_separator(5, MATCHING), **values)
        assert actual == eip712.hash_typed_data(signable.header, signable.body)
