"""Stores an attempt's signed bytes without the calldata that `calls` already holds, and restores them.

Bytes are removed and reinserted verbatim, so no encoder has to produce the same result twice.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from sqlalchemy import Connection, select

from surefill_executor.domain.call import StoredCall
from surefill_executor.journal import tables
from surefill_infra.db import is_in_values
from surefill_infra.evm.values import keccak, to_hex

Cuts: TypeAlias = Sequence[Sequence[int]]
"""In order: an offset in the stored bytes, and the `seq` of the call whose data belongs there."""

_attempts, _calls = tables.attempts.c, tables.calls.c


def strip_calldata(raw: bytes, calls: Iterable[StoredCall]) -> tuple[bytes, Cuts]:
    """Remove the data of `calls`, given in transaction order, from `raw`.

    Data that is not found is skipped.
    """
    stripped, cuts, start = bytearray(), [], 0
    for call in calls:
        # A search for all of the data would take longer to set up than to run.
        if (found := raw.find(call.data[:32], start)) >= 0 and raw.startswith(call.data, found):
            stripped += raw[start:found]
            cuts.append((len(stripped), call.seq))
            start = found + len(call.data)
    return bytes(stripped + raw[start:]), cuts


def read_signed_bytes(connection: Connection, hashes: Iterable[str]) -> dict[str, bytes]:
    """Return the signed bytes by hash, for those of `hashes` that still have them."""
    stored = is_in_values(_attempts.hash, hashes), _attempts.raw.is_not(None)
    attempts = connection.execute(select(*_attempts["hash", "raw", "cuts"]).where(*stored)).all()
    seqs = {seq for attempt in attempts for _, seq in attempt.cuts or ()}
    calls = connection.execute(select(_calls.seq, _calls.calldata).where(is_in_values(_calls.seq, seqs)))
    calldata = {call.seq: call.calldata for call in calls}
    return {
        tx_hash: _restore_calldata(tx_hash, stripped, cuts or (), calldata)
        for tx_hash, stripped, cuts in attempts
    }


def delete_signed_bytes(connection: Connection, transaction_ids: Iterable[int]) -> None:
    """Delete the bytes of final transactions, which are never broadcast again."""
    is_selected = is_in_values(_attempts.transaction_id, transaction_ids)
    connection.execute(tables.attempts.update().where(is_selected).values(raw=None, cuts=None))


def _restore_calldata(tx_hash: str, stripped: bytes, cuts: Cuts, calldata: Mapping[int, bytes]) -> bytes:
    parts: list[bytes] = []
    start = 0
    for offset, seq in cuts:
        parts += stripped[start:offset], calldata.get(seq, b"")
        start = offset
    raw = b"".join([*parts, stripped[start:]])
    if to_hex(keccak(raw)) != tx_hash:
        raise ValueError(f"the journal no longer holds the bytes that were signed as {tx_hash}")
    return raw
