"""Finds queued settlements for a key to sign."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, not_, select

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.states import State
from surefill_executor.journal import in_flight, rows, tables
from surefill_executor.journal.cache import Cache
from surefill_executor.journal.in_flight import Snapshot
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_parameter

CLAIM_TTL_S = 5.0
"""A claim only avoids duplicate work between instances. `signing.store_drafts` enforces exclusivity."""

_settlements, _claims = tables.settlements.c, tables.claims.c
_OLDEST = (
    select(_settlements.seq, _settlements.version)
    .where(_settlements.state == State.QUEUED, not_(is_in_parameter(_settlements.seq, "skip")))
    .order_by(_settlements.seq)
    .limit(bindparam("limit"))
)
_NEWEST_BLOCK = select(func.max(tables.blocks.c.number))


class Work(NamedTuple):
    oldest_seq: int
    newest_seq: int
    unsigned_count: int
    keys: tuple[str, ...]
    """The keys on which an instance holds a lease."""
    last_outcome_block: int
    """A valid call might revert in simulation at an older block."""

    @property
    def share(self) -> int:
        """One key's share of the queue. Signed calls cannot move to another key, so no key may claim all."""
        return -(-self.unsigned_count // max(1, len(self.keys)))


def find_work(connection: Connection, gate: SigningGate, skip: Collection[int], now: float) -> Work | None:
    """Return None if there is nothing to claim, or signing is blocked."""
    if not (oldest_seq := connection.scalar(_OLDEST, {"skip": list(skip), "limit": 1})):
        return None
    header, leases = rows.read_header(connection), tables.leases.read_holders(connection, now)
    if gate.find_block_cause(header, leases):
        return None
    keys = tuple(sorted(name for name in leases if name.startswith("0x")))
    newest = connection.scalar(_NEWEST_BLOCK)
    return Work(oldest_seq, header.settlement_seq, header.unsigned, keys, newest or header.finalized_number)


def read_oldest_calls(
    connection: Connection, skip: Collection[int], limit: int, cache: Cache
) -> list[StoredCall]:
    versions = connection.execute(_OLDEST, {"skip": list(skip), "limit": limit}).all()
    calls = rows.read_calls_by_seq(connection, [row[0] for row in versions], cache.calls)
    return [calls[seq]._replace(version=version) for seq, version in versions]


def claim_calls(
    unit: UnitOfWork, sender: str, skip: Collection[int], limit: int
) -> tuple[list[StoredCall], Snapshot]:
    """Do what `read_oldest_calls` does, and store the claim for other instances to see."""
    release_claim(unit, sender)
    snapshot = read_snapshot(unit.connection, sender, unit.now)
    calls = read_oldest_calls(unit.connection, set(skip).union(*snapshot.claims.values()), limit, unit.cache)
    unit.insert_row(
        tables.claims, sender=sender, until=unit.now + CLAIM_TTL_S, seqs=[call.seq for call in calls]
    )
    return calls, snapshot


def read_snapshot(connection: Connection, sender: str, now: float) -> Snapshot:
    """Return the claims of keys other than `sender`, and the open transactions of all keys."""
    query = select(_claims.sender, _claims.seqs).where(_claims.until > now, _claims.sender != sender)
    claims = {key: seqs for key, seqs in connection.execute(query.order_by(_claims.until)) if seqs}
    return Snapshot(in_flight.read_open_transactions(connection), claims)


def release_claim(unit: UnitOfWork, sender: str) -> None:
    unit.connection.execute(tables.claims.delete().where(_claims.sender == sender))
