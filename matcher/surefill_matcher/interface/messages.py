"""The EIP-712 messages that traders sign besides orders, in the venue's domain."""

from surefill_contracts.derive.eip712 import hash_typed_data
from surefill_infra.evm import words
from surefill_infra.evm.values import keccak

_CANCEL = keccak(b"CancelOrder(address owner,uint256 nonce)")
_CANCEL_ALL = keccak(b"CancelAll(address owner,uint256 nonce,uint256 expiry)")
_CANCEL_MARKET = keccak(b"CancelMarket(address owner,uint256 nonce,uint256 expiry,string symbol)")
_READ = keccak(b"ReadOrders(address owner,uint256 expiry)")
_SIGN_IN = keccak(b"SignIn(address owner,bytes32 challenge)")


def hash_cancel(separator: bytes, owner: str, nonce: int) -> bytes:
    return hash_typed_data(
        separator, keccak(_CANCEL + words.encode_address(owner) + words.encode_uint(nonce))
    )


def hash_cancel_all(
    separator: bytes, owner: str, nonce: int, expiry: int, symbol: str | None = None
) -> bytes:
    """Hash a `CancelAll`, or a `CancelMarket` if `symbol` is set."""
    fields = words.encode_address(owner) + words.encode_uint(nonce) + words.encode_uint(expiry)
    struct = _CANCEL_ALL + fields if symbol is None else _CANCEL_MARKET + fields + keccak(symbol.encode())
    return hash_typed_data(separator, keccak(struct))


def hash_read_orders(separator: bytes, owner: str, expiry: int) -> bytes:
    return hash_typed_data(separator, keccak(_READ + words.encode_address(owner) + words.encode_uint(expiry)))


def hash_sign_in(separator: bytes, owner: str, challenge: bytes) -> bytes:
    return hash_typed_data(separator, keccak(_SIGN_IN + words.encode_address(owner) + challenge))
