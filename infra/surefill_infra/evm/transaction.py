"""Transaction encoding. Signing is left to the caller, whose key may be remote."""

from dataclasses import dataclass
from typing import Any

import rlp

from surefill_infra.evm import words
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import from_hex, keccak


@dataclass(frozen=True, slots=True)
class Fees:
    max_fee_wei: int
    tip_wei: int | None
    """None on a chain without EIP-1559, where `max_fee_wei` is the gas price."""


@dataclass(frozen=True, slots=True, kw_only=True)
class UnsignedTransaction:
    chain_id: int
    nonce: int
    to: str | None
    data: bytes
    gas: int
    fees: Fees
    value: int = 0
    access_list: tuple[str, ...] = ()
    """Addresses, with no storage keys. With a gas price, it makes the transaction type 1 (EIP-2930)."""

    def compute_digest(self) -> bytes:
        return keccak(self._encode_fields() if self._is_typed else self._encode_fields(self.chain_id, 0, 0))

    def encode_signed(self, signature: bytes) -> bytes:
        """Return the raw transaction, given a signature of `compute_digest()` as from `Key.sign()`."""
        parity = signature[64] - 27
        v = parity if self._is_typed else parity + 35 + 2 * self.chain_id
        return self._encode_fields(v, int.from_bytes(signature[:32]), int.from_bytes(signature[32:64]))

    @property
    def _is_typed(self) -> bool:
        return self.fees.tip_wei is not None or bool(self.access_list)

    def _encode_fields(self, *tail: int) -> bytes:
        call = (self.fees.max_fee_wei, self.gas, from_hex(self.to or b""), self.value, self.data)
        if not self._is_typed:
            return _encode_rlp(self.nonce, *call, *tail)
        access_list = [[from_hex(address), []] for address in self.access_list]
        if self.fees.tip_wei is None:
            return b"\x01" + _encode_rlp(self.chain_id, self.nonce, *call, access_list, *tail)
        return b"\x02" + _encode_rlp(self.chain_id, self.nonce, self.fees.tip_wei, *call, access_list, *tail)


def recover_authority(authorization: dict[str, Any]) -> str | None:
    """Return the signer of an `authorizationList` entry (EIP-7702), or None if it is invalid."""
    try:
        chain_id, nonce, r, s = (int(authorization[name], 16) for name in ("chainId", "nonce", "r", "s"))
        parity = int(authorization.get("yParity") or authorization["v"], 16)
        digest = keccak(b"\x05" + _encode_rlp(chain_id, from_hex(authorization["address"]), nonce))
        return recover_signer(digest, words.encode_uint(r) + words.encode_uint(s) + bytes([27 + parity]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _encode_rlp(*fields: int | bytes | list[Any]) -> bytes:
    # With only bytes, rlp skips type inference, which costs more than signing.
    raw = [
        field.to_bytes((field.bit_length() + 7) // 8) if isinstance(field, int) else field for field in fields
    ]
    return bytes(rlp.encode(raw, infer_serializer=False))
