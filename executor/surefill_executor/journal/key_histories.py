"""Tracks how much of each key's on-chain history the journal has accounted for."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, exists, func, select

from surefill_executor.domain.errors import ConflictError
from surefill_executor.domain.evidence import NonceUse
from surefill_executor.domain.history import NEW_JOURNAL_PERIOD_S, KeyHistory
from surefill_executor.domain.transaction import Phase
from surefill_executor.journal import rows, signing, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

_keys, _transactions = tables.keys.c, tables.transactions.c
_IS_OPEN = _transactions.phase == Phase.OPEN
_HAS_CALLS = exists().where(tables.transaction_items.c.transaction_id == _transactions.id)


def read_histories(connection: Connection) -> list[KeyHistory]:
    """Return every key ever registered, with `nonce` above all that it has signed."""
    found = map(KeyHistory._make, connection.execute(select(*_keys[KeyHistory._fields])).all())
    return sorted(key._replace(nonce=signing.read_next_nonce(connection, key.address)) for key in found)


def is_unread(connection: Connection, address: str) -> bool:
    return bool(connection.scalar(select(_keys.unread).where(_keys.address == address)))


def list_unowned(connection: Connection, now: float) -> set[str]:
    """Return the keys on which no instance holds a lease."""
    return set(connection.scalars(select(_keys.address))) - tables.leases.read_holders(connection, now).keys()


def list_with_open_calls(connection: Connection) -> set[str]:
    return set(connection.scalars(select(_transactions.sender).where(_IS_OPEN, _HAS_CALLS).distinct()))


def find_unknown_nonces(connection: Connection, address: str, chain_nonce: int) -> range:
    """Return the used nonces whose users must be searched for.

    A no-op that was signed with a lagging node's nonce can have a nonce that was used long before, where the
    resolver does not look. So the search starts at the lowest open no-op.
    """
    accounted_nonce = connection.scalar(select(_keys.nonce).where(_keys.address == address)) or 0
    no_ops = _IS_OPEN, _transactions.sender == address, ~_HAS_CALLS, _transactions.nonce >= accounted_nonce
    query = select(func.min(_transactions.nonce)).where(*no_ops)
    next_nonce = signing.read_next_nonce(connection, address)
    if chain_nonce <= next_nonce and connection.scalar(query.where(_transactions.uncertain)) is None:
        return range(0)
    lowest_nonce = connection.scalar(query)
    return range(next_nonce if lowest_nonce is None else lowest_nonce, chain_nonce)


def register_keys(unit: UnitOfWork, addresses: Iterable[str]) -> None:
    """Insert those of `addresses` that are new to this journal."""
    header, known = unit.header, set(unit.connection.scalars(select(_keys.address)))
    is_new = unit.now - header.created_at < NEW_JOURNAL_PERIOD_S or not header.transaction_id
    from_block = header.history_block if is_new else header.finalized_number
    for address in set(addresses) - known:
        row = KeyHistory(address, 0, from_block or 0, may_skip=from_block is not None, unread=False)
        unit.connection.execute(tables.keys.insert(), row._asdict())


def mark_unread(unit: UnitOfWork, addresses: Iterable[str] | None = None) -> None:
    """Stop all signing until each of these keys, by default all, has been fenced."""
    if addresses is None:
        addresses = unit.connection.scalars(select(_keys.address)).all()
    _update_keys(unit, addresses, unread=True)


def require_new_no_ops(unit: UnitOfWork) -> None:
    """Mark every key as unread until a no-op that its owner signs from now on is confirmed."""
    for key in read_histories(unit.connection):
        _update_keys(unit, [key.address], unread=True, min_fence_limit=key.nonce + 1)


def mark_read(unit: UnitOfWork, address: str) -> None:
    # Whatever the key sends next will be in a block that is not finalized yet.
    _update_keys(unit, [address], unread=False, may_skip=False, from_block=unit.header.finalized_number)


def advance_nonce(unit: UnitOfWork, address: str, nonce: int, uses: Sequence[NonceUse] = ()) -> None:
    """Record that every nonce below `nonce` is accounted for: by one of `uses`, or by an operator."""
    connection, is_key = unit.connection, _keys.address == address
    first_nonce = connection.scalar(select(_keys.nonce).where(is_key)) or 0
    connection.execute(tables.keys.update().where(is_key, _keys.nonce < nonce).values(nonce=nonce))
    block_numbers = {use.nonce: use.inclusion.block_number for use in uses}
    passed = _transactions.sender == address, _transactions.nonce.between(first_nonce, nonce - 1)
    for no_op in rows.read_transactions(connection, _IS_OPEN, ~_HAS_CALLS, *passed):
        if no_op.nonce in block_numbers:
            unit.update_transaction(no_op, since_block=min(no_op.since_block, block_numbers[no_op.nonce] - 1))
        else:
            unit.update_transaction(no_op, phase=Phase.FINAL)


def set_history_start(unit: UnitOfWork, block_number: int, waiting: Iterable[str]) -> None:
    """Record an operator's assertion that no missing settlement is in a block before `block_number`."""
    addresses = {*waiting, *unit.connection.scalars(select(_keys.address).where(_keys.unread))}
    if not addresses and unit.header.settlement_seq:
        raise ConflictError("every key's history is already accounted for, so there is nothing to recover")
    unit.header = unit.header._replace(history_block=block_number)
    _update_keys(unit, addresses, from_block=block_number, may_skip=True)


def _update_keys(unit: UnitOfWork, addresses: Iterable[str], **values: Any) -> None:
    unit.connection.execute(
        tables.keys.update().where(is_in_values(_keys.address, addresses)).values(**values)
    )
    unread = unit.connection.scalar(select(_keys.address).where(_keys.unread).limit(1))
    unit.header = unit.header._replace(history_unread=unread is not None)
