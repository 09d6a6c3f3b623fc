"""Our encoders produce the same bytes as eth-abi and eth-account."""

from dataclasses import astuple

import eth_abi
import pytest
from eth_account import Account
from eth_account.messages import encode_typed_data
from eth_utils import to_checksum_address
from hypothesis import given
from hypothesis import strategies as st

from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector
from surefill_contracts.derive import calldata as derive_calldata
from surefill_contracts.derive import eip712
from surefill_contracts.derive.decoding import decode_match
from surefill_contracts.derive.match import TradeData
from surefill_infra.evm.signing import CURVE_ORDER, Key, recover_signer
from surefill_infra.evm.transaction import Fees, UnsignedTransaction, recover_authority
from tests.contracts import strategies as some
from tests.contracts.strategies import seeded

ACTION = {
    "subaccountId": "uint256",
    "nonce": "uint256",
    "module": "address",
    "data": "bytes",
    "expiry": "uint256",
    "owner": "address",
    "signer": "address",
}
small_uints = st.integers(0, 2**63)


def get_field_values(model):
    return tuple(dict(model).values())


@seeded
@given(some.terms)
def test_trade_data_encoding_equals_eth_abi(terms):
    types = ["address", "uint256", "int256", "int256", "uint256", "uint256", "bool"]
    assert terms.encode() == eth_abi.encode(types, astuple(terms))
    assert TradeData.decode(terms.encode()) == terms


@seeded
@given(some.matches)
def test_match_encoding_equals_eth_abi(match):
    account, fee, fills, manager_data = get_field_values(match.order_data)
    action_data = eth_abi.encode(
        ["(uint256,uint256,(uint256,uint256,int256,uint256)[],bytes)"],
        [(account, fee, list(map(get_field_values, fills)), manager_data)],
    )
    types = [f"({','.join(ACTION.values())})[]", "bytes[]", "bytes"]
    arguments = eth_abi.encode(
        types, [list(map(get_field_values, match.actions)), match.signatures, action_data]
    )
    assert match.calldata() == compute_selector(f"verifyAndMatch({','.join(types)})") + arguments
    assert decode_match(match.calldata()) == match


@seeded
@given(some.items, some.blobs)
def test_batch_encoding_and_size_equal_eth_abi(items, suffix):
    for version, types in (
        (batcher.Version.FIRST, ["bytes32", "uint256", "bytes"]),
        (batcher.Version.SECOND, ["bytes32", "uint256", "bytes", "address", "uint256"]),
    ):
        members = [astuple(item)[: len(types)] for item in items]
        calldata = batcher.encode_settle(items, version)
        assert calldata[4:] == eth_abi.encode([f"({','.join(types)})[]"], [members])
        assert len(calldata) == 68 + sum(batcher.compute_item_size(item.call, version) for item in items)
        assert batcher.decode_settle(calldata + suffix) == (version, [batcher.Item(*m) for m in members])


@seeded
@given(some.hashes, some.blobs)
def test_is_valid_signature_calldata_equals_eth_abi(digest, signature):
    arguments = eth_abi.encode(["bytes32", "bytes"], [digest, signature])
    assert (
        derive_calldata.encode_is_valid_signature(digest, signature) == bytes.fromhex("1626ba7e") + arguments
    )


@seeded
@given(some.actions, small_uints, some.addresses, some.secrets)
def test_action_digest_and_signature_equal_eth_account(action, chain_id, matching, secret):
    message = encode_typed_data(
        {"name": "Matching", "version": "1.0", "chainId": chain_id, "verifyingContract": matching},
        {"Action": [{"name": name, "type": kind} for name, kind in ACTION.items()]},
        dict(zip(ACTION, get_field_values(action), strict=True)),
    )
    expected = Account.sign_message(message, secret)
    digest = eip712.action_digest(eip712.domain_separator(chain_id, matching), action)
    assert (digest, Key(secret).sign(digest)) == (expected.message_hash, expected.signature)
    assert recover_signer(digest, bytes(expected.signature)) == Account.from_key(secret).address.lower()


@seeded
@given(
    st.builds(
        UnsignedTransaction,
        chain_id=st.integers(1, 2**40),
        nonce=small_uints,
        to=st.none() | some.addresses,
        data=some.blobs | st.just(b"\1" * 70_000),
        gas=small_uints,
        fees=st.builds(Fees, small_uints, st.none() | small_uints),
        value=some.uints,
    ),
    some.secrets,
)
def test_a_signed_transaction_equals_eth_account(unsigned, secret):
    max_fee_wei, tip = astuple(unsigned.fees)
    transaction = {
        "chainId": unsigned.chain_id,
        "nonce": unsigned.nonce,
        "to": to_checksum_address(unsigned.to) if unsigned.to else b"",
        "data": unsigned.data,
        "gas": unsigned.gas,
        "value": unsigned.value,
        **(
            {"gasPrice": max_fee_wei}
            if tip is None
            else {"maxFeePerGas": max_fee_wei, "maxPriorityFeePerGas": tip}
        ),
    }
    actual = unsigned.encode_signed(Key(secret).sign(unsigned.compute_digest()))
    assert actual == Account.sign_transaction(transaction, secret).raw_transaction


@seeded
@given(small_uints, some.addresses, small_uints, some.secrets, st.sampled_from(["yParity", "v"]))
def test_an_authorization_recovers_its_signer(chain_id, address, nonce, secret, parity):
    numbers = {"chainId": chain_id, "nonce": nonce}
    signed = Account.sign_authorization({"address": to_checksum_address(address), **numbers}, secret)
    numbers |= {parity: signed.y_parity, "r": signed.r, "s": signed.s}
    entry = {"address": address} | {name: hex(number) for name, number in numbers.items()}
    assert recover_authority(entry) == Key(secret).address


def test_signatures_that_the_venue_rejects_recover_no_address():
    digest = b"\7" * 32
    valid = Key(b"\1" * 32).sign(digest)
    mirrored = (
        valid[:32] + (CURVE_ORDER - int.from_bytes(valid[32:64])).to_bytes(32) + bytes([55 - valid[64]])
    )
    for invalid in (
        mirrored,
        valid[:64],
        valid + b"\0",
        valid[:64] + bytes([valid[64] - 27]),
        bytes(64) + b"\x1b",
    ):
        assert recover_signer(digest, invalid) is None


def test_a_keys_repr_contains_only_its_address():
    assert repr(Key(b"\1" * 32)) == "Key(0x1a642f0e3c3af545e7acbd38b07251b3990914f1)"


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32, b"\1" * 31])
def test_an_invalid_private_key_is_rejected(secret):
    with pytest.raises(ValueError, match="must be a private key"):
        Key(secret)
