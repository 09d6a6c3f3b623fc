"""The digests that traders sign."""

from surefill_contracts.derive.match import Action
from surefill_infra.evm import words
from surefill_infra.evm.values import keccak

_DOMAIN = (
    keccak(b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)")
    + keccak(b"Matching")
    + keccak(b"1.0")
)
_ACTION = keccak(
    b"Action(uint256 subaccountId,uint256 nonce,address module,bytes data,"
    b"uint256 expiry,address owner,address signer)"
)


def domain_separator(chain_id: int, matching: str) -> bytes:
    return keccak(_DOMAIN + words.encode_uint(chain_id) + words.encode_address(matching))


def hash_typed_data(separator: bytes, struct_hash: bytes) -> bytes:
    return keccak(b"\x19\x01" + separator + struct_hash)


def action_digest(separator: bytes, action: Action) -> bytes:
    struct = (
        _ACTION
        + words.encode_uint(action.subaccount_id)
        + words.encode_uint(action.nonce)
        + words.encode_address(action.module)
        + keccak(action.data)
        + words.encode_uint(action.expiry)
        + words.encode_address(action.owner)
        + words.encode_address(action.signer)
    )
    return hash_typed_data(separator, keccak(struct))
