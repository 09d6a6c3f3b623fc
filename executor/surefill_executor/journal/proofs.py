"""Records which functions have emitted their proof event. Only for those is a missing proof a failure."""

from collections.abc import Iterable
from typing import TypeAlias

from sqlalchemy import Connection, select

from surefill_executor.domain.call import StoredCall
from surefill_executor.journal import tables
from surefill_infra.db import insert_many, is_in_values

_SeenProof: TypeAlias = tuple[str, bytes, str]
_COLUMNS = ("contract", "selector", "topic")


def record_seen(connection: Connection, calls: Iterable[StoredCall]) -> None:
    """Record that a simulation or a receipt of each of `calls` included its proof, if it has one."""
    keys = {_get_key(call) for call in calls if call.policy.proof}
    if new := keys and keys - _read_seen(connection, keys):
        insert_many(connection, tables.seen_proofs, _COLUMNS, sorted(new))


def find_unseen(connection: Connection, calls: Iterable[StoredCall]) -> set[int]:
    """Return the `seq` of each of `calls`, which all have a proof, whose function has never emitted it."""
    keys = {call.seq: _get_key(call) for call in calls}
    seen = _read_seen(connection, keys.values())
    return {seq for seq, key in keys.items() if key not in seen}


def _read_seen(connection: Connection, keys: Iterable[_SeenProof]) -> set[_SeenProof]:
    columns = tables.seen_proofs.c
    query = select(*columns[_COLUMNS]).where(
        is_in_values(columns.contract, {contract for contract, _, _ in keys})
    )
    return {(contract, selector, topic) for contract, selector, topic in connection.execute(query)}


def _get_key(call: StoredCall) -> _SeenProof:
    assert call.policy.proof
    return call.to, call.data[:4], call.policy.proof.topics[0]
