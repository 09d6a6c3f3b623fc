"""Every transaction carries a tag, which makes the chain the journal's back-up.

A tag holds a hash of each settlement's id, the signer's epoch, and the nonce limit that the epoch reserves.
These bytes are on chain, so neither format may change:

    access list entry   0x5e | id hash (12, or zeros) | epoch (5) | nonce limit - nonce (2)
    calldata trailer    id hashes (12 each) | epoch (5) | nonce limit - nonce (2) | count (2) | 0x5ef112

Release 0.2.0 wrote a trailer with no epoch and no limit, which ends in 0x5ef111.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from surefill_infra.evm.values import from_hex, keccak, to_hex

TAG_BYTES = 12
EPOCH_BYTES = 5
MAX_RESERVED_NONCES = 8192
"""The highest `nonce_limit - nonce` that a tag may hold."""

_ENTRY_MARKER = b"\x5e"
_TRAILER_MARKER = bytes.fromhex("5ef112")
_LEGACY_TRAILER_MARKER = bytes.fromhex("5ef111")
_RESERVATION_BYTES = EPOCH_BYTES + 2
_FOOTER_BYTES = 2 + len(_TRAILER_MARKER)
_NO_ID = bytes(TAG_BYTES)
SUFFIX_BYTES = _RESERVATION_BYTES + _FOOTER_BYTES
"""The size of a trailer without its id hashes."""


class Reservation(NamedTuple):
    """Once a transaction with this is confirmed, `epoch` may sign calls at nonces below `nonce_limit`."""

    epoch: int
    nonce_limit: int


class Tag(NamedTuple):
    id_hashes: Sequence[bytes]
    reservation: Reservation | None
    """None in a transaction of release 0.2.0."""


class TaggedInput(NamedTuple):
    """The fields of a transaction that can hold its tag."""

    data: bytes
    access_list: tuple[str, ...] = ()
    """Addresses, with no storage keys."""


@dataclass(slots=True)
class Tagger:
    """Encodes tags in the format that the chain accepts. All keys share one instance."""

    uses_access_list: bool = True
    """False on a chain that rejects access lists."""

    def tag_for_simulation(self, data: bytes, id_hash: bytes) -> TaggedInput:
        """Return a direct call's input as it will be signed, with a placeholder reservation."""
        placeholder = Reservation(256**EPOCH_BYTES - 1, MAX_RESERVED_NONCES - 1)
        return self.tag_input(data, Tag([id_hash], placeholder), nonce=0)

    def tag_input(self, data: bytes, tag: Tag, nonce: int) -> TaggedInput:
        """Tag a direct call or a no-op. A tag with no reservation keeps the trailer format of 0.2.0."""
        if not self.uses_access_list or tag.reservation is None:
            return TaggedInput(data + encode_trailer(tag, nonce))
        [id_hash] = tag.id_hashes or [_NO_ID]
        entry = _ENTRY_MARKER + id_hash + _encode_reservation(tag.reservation, nonce)
        return TaggedInput(data, (to_hex(entry),))


def hash_id(id: str) -> bytes:
    return keccak(id.encode())[:TAG_BYTES]


def encode_trailer(tag: Tag, nonce: int) -> bytes:
    id_hashes, count = b"".join(tag.id_hashes), len(tag.id_hashes).to_bytes(2)
    if tag.reservation is None:
        return id_hashes + count + _LEGACY_TRAILER_MARKER
    return id_hashes + _encode_reservation(tag.reservation, nonce) + count + _TRAILER_MARKER


def extract_tag(tagged: TaggedInput, nonce: int) -> tuple[bytes, Tag | None]:
    """Return the calldata without any trailer, and the tag, which is None if another program signed it.

    The access list has precedence, because a caller's own calldata can look like a trailer.
    """
    if len(tagged.access_list) == 1 and (entry := from_hex(tagged.access_list[0])).startswith(_ENTRY_MARKER):
        id_hash = entry[len(_ENTRY_MARKER) : -_RESERVATION_BYTES]
        if reservation := _decode_reservation(entry[-_RESERVATION_BYTES:], nonce):
            return tagged.data, Tag([] if id_hash == _NO_ID else [id_hash], reservation)
    return _split_trailer(tagged.data, nonce) or (tagged.data, None)


def _split_trailer(data: bytes, nonce: int) -> tuple[bytes, Tag] | None:
    end = len(data) - _FOOTER_BYTES
    count, reservation = int.from_bytes(data[end : end + 2]), None
    if data.endswith(_TRAILER_MARKER) and len(data) >= SUFFIX_BYTES:
        end -= _RESERVATION_BYTES
        reservation = _decode_reservation(data[end : end + _RESERVATION_BYTES], nonce)
    start = end - TAG_BYTES * count
    if start < 0 or not (reservation or (count and data.endswith(_LEGACY_TRAILER_MARKER))):
        return None
    id_hashes = [data[offset : offset + TAG_BYTES] for offset in range(start, end, TAG_BYTES)]
    return data[:start], Tag(id_hashes, reservation)


def _encode_reservation(reservation: Reservation, nonce: int) -> bytes:
    assert 0 < reservation.nonce_limit - nonce <= MAX_RESERVED_NONCES
    return reservation.epoch.to_bytes(EPOCH_BYTES) + (reservation.nonce_limit - nonce).to_bytes(2)


def _decode_reservation(encoded: bytes, nonce: int) -> Reservation | None:
    epoch, nonce_count = int.from_bytes(encoded[:EPOCH_BYTES]), int.from_bytes(encoded[EPOCH_BYTES:])
    return Reservation(epoch, nonce + nonce_count) if 0 < nonce_count <= MAX_RESERVED_NONCES else None
