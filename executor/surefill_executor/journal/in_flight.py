"""Reads the calls that keys of this journal are signing or have signed, in any instance."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.states import OPEN, Reason
from surefill_executor.domain.transaction import Phase
from surefill_executor.journal import rows, tables
from surefill_infra.db import is_in_values

_transactions, _items, _settlements = tables.transactions.c, tables.transaction_items.c, tables.settlements.c


class OpenTransaction(NamedTuple):
    id: int
    sender: str
    nonce: int
    target: str
    batcher_version: int | None
    gas: int
    cancel: Reason | None


class Snapshot(NamedTuple):
    transactions: Sequence[OpenTransaction]
    """Those that carry calls, in order of sender and nonce. Some may have mined."""
    claims: Mapping[str, Sequence[int]]
    """The `seq` of each call that another key claimed earlier, by key."""


_OPEN = (
    select(*_transactions[OpenTransaction._fields])
    .where(_transactions.phase == Phase.OPEN, _transactions.target != _transactions.sender)
    .order_by(_transactions.sender, _transactions.nonce)
)


def read_open_transactions(connection: Connection) -> list[OpenTransaction]:
    return list(map(OpenTransaction._make, connection.execute(_OPEN).all()))


def read_signed_calls(
    connection: Connection, sender: str | None = None
) -> list[tuple[OpenTransaction, list[BatchItem]]]:
    """Return the open transactions of `sender`, or of every key, with their items."""
    transactions = [each for each in read_open_transactions(connection) if sender in (None, each.sender)]
    items = rows.read_items(connection, [transaction.id for transaction in transactions])
    return [(transaction, items[transaction.id]) for transaction in transactions]


def read_claimed_calls(
    connection: Connection, snapshot: Snapshot, known: Mapping[int, StoredCall]
) -> list[tuple[str, StoredCall]]:
    """Return each key with a call that it claimed, without the calls that have ended or are in `snapshot`."""
    seqs = _filter_claims(connection, snapshot)
    calls = rows.read_calls_by_seq(connection, seqs, known)
    return [(key, calls[seq]) for key, claimed in snapshot.claims.items() for seq in claimed if seq in calls]


def find_oldest_seq(
    connection: Connection, snapshot: Snapshot, transaction_ids: Collection[int]
) -> int | None:
    """Return the lowest `seq` among the claims of `snapshot` and the items of `transaction_ids`."""
    signed = select(func.min(_items.seq)).where(is_in_values(_items.transaction_id, transaction_ids))
    return min(filter(None, [connection.scalar(signed), *_filter_claims(connection, snapshot)]), default=None)


def _filter_claims(connection: Connection, snapshot: Snapshot) -> list[int]:
    if not (seqs := [seq for claimed in snapshot.claims.values() for seq in claimed]):
        return []
    query = select(*_settlements["seq", "state", "transaction_id"]).where(
        is_in_values(_settlements.seq, seqs)
    )
    ids = {transaction.id for transaction in snapshot.transactions}
    return [seq for seq, state, id in connection.execute(query) if state in OPEN and id not in ids]
