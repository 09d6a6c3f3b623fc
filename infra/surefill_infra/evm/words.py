"""ABI words, for the few layouts that are encoded once per fill. Everything else uses eth-abi."""

from collections.abc import Sequence
from functools import lru_cache


def encode_uint(value: int) -> bytes:
    return value.to_bytes(32)


def encode_int(value: int) -> bytes:
    return value.to_bytes(32, signed=True)


@lru_cache(maxsize=4096)
def encode_address(value: str) -> bytes:
    return bytes(12) + bytes.fromhex(value[2:])


def encode_bytes(data: bytes) -> bytes:
    return len(data).to_bytes(32) + data + bytes(-len(data) % 32)


def encode_tuple(parts: Sequence[bytes]) -> bytes:
    """Encode a tuple of dynamic members: their offsets, then the members."""
    offsets, offset = [], 32 * len(parts)
    for part in parts:
        offsets.append(offset.to_bytes(32))
        offset += len(part)
    return b"".join([*offsets, *parts])


def encode_array(parts: Sequence[bytes]) -> bytes:
    """Encode an array of dynamic members."""
    return encode_uint(len(parts)) + encode_tuple(parts)
