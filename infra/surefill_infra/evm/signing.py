"""secp256k1 signatures in the form that contracts take: 65 bytes, r | s | v."""

import coincurve

from surefill_infra.evm.values import keccak, to_hex

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


def derive_address(public_key: coincurve.PublicKey) -> str:
    return to_hex(keccak(public_key.format(compressed=False)[1:])[12:])


class Key:
    """A private key held in memory."""

    def __init__(self, secret: bytes) -> None:
        if len(secret) != 32 or not 0 < int.from_bytes(secret) < CURVE_ORDER:
            raise ValueError("must be a private key: 32 bytes, within the curve's order")
        self._key = coincurve.PrivateKey(secret)
        self.address = derive_address(self._key.public_key)

    def sign(self, digest: bytes) -> bytes:
        signature = self._key.sign_recoverable(digest, hasher=None)
        return signature[:64] + bytes([27 + signature[64]])

    def __repr__(self) -> str:
        return f"Key({self.address})"


def recover_signer(digest: bytes, signature: bytes) -> str | None:
    """Return the signer, or None if the venue would reject the signature's length, its v or a high s."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    if int.from_bytes(signature[32:64]) > CURVE_ORDER // 2:
        return None
    recoverable = signature[:64] + bytes([signature[64] - 27])
    try:
        return derive_address(
            coincurve.PublicKey.from_signature_and_message(recoverable, digest, hasher=None)
        )
    except ValueError:
        return None
