"""Many one-word reads from one block, as one `eth_call` that has `data` and no `to`."""

from collections.abc import Sequence

from surefill_contracts.compiled import load_artifact
from surefill_infra.evm import replies, words
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.values import to_hex

MAX_READS = 500
"""Keeps the call under the init code limit (48 KiB), and its result under the code size limit (24 KiB)."""

MAX_CALLDATA_BYTES = 68
_RESULT_BYTES = 33


async def fetch_words(
    nodes: Nodes, reads: Sequence[tuple[str, bytes]], block_number: int | None = None
) -> list[int | None]:
    """Run `reads` at `block_number`, or the latest block. Raise `Unavailable` unless all were executed."""
    block = "latest" if block_number is None else hex(block_number)
    chunks = [reads[start : start + MAX_READS] for start in range(0, len(reads), MAX_READS)]
    rpc_replies = await nodes.rpc_batch(
        [("eth_call", ({"data": to_hex(encode_reads(chunk))}, block)) for chunk in chunks]
    )
    with replies.guard_parsing("contract state"):
        return [
            word
            for chunk, reply in zip(chunks, rpc_replies, strict=True)
            for word, _ in zip(decode_words(replies.parse_data(reply)), chunk, strict=True)
        ]


def encode_reads(reads: Sequence[tuple[str, bytes]]) -> bytes:
    """Encode `reads`, which are pairs of a contract's address and calldata."""
    if len(reads) > MAX_READS or any(len(calldata) > MAX_CALLDATA_BYTES for _, calldata in reads):
        raise ValueError(f"one call takes {MAX_READS} reads of at most {MAX_CALLDATA_BYTES} bytes each")
    packed = b"".join(bytes.fromhex(to[2:]) + bytes([len(calldata)]) + calldata for to, calldata in reads)
    return load_artifact("Lens").bytecode + words.encode_uint(32) + words.encode_bytes(packed)


def decode_words(result: bytes) -> list[int | None]:
    """Return a word for each read, or None where the read failed or returned less than a word."""
    if len(result) % _RESULT_BYTES or max(result[::_RESULT_BYTES], default=0) > 1:
        raise ValueError(f"{len(result)} bytes are not a valid result of the lens")
    return [
        int.from_bytes(result[offset + 1 : offset + _RESULT_BYTES]) if result[offset] else None
        for offset in range(0, len(result), _RESULT_BYTES)
    ]
