"""Stores each key's epochs: those that this journal opened, and those that it read from the chain."""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import Connection, bindparam, func, select

from surefill_executor.domain.epochs import IDLE_RESERVED_NONCES, LEGACY_EPOCH, EpochProgress, EpochRecord
from surefill_executor.domain.tags import MAX_RESERVED_NONCES, Reservation
from surefill_executor.domain.transaction import Phase
from surefill_executor.journal import key_histories, signing, tables
from surefill_executor.journal.signing import Draft
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values
from surefill_infra.db.leases import Fence

MAX_LISTED_EPOCHS = 256
_NO_OWNER = "no owner"

_epochs, _transactions, _attempts = tables.epochs.c, tables.transactions.c, tables.attempts.c
_keys = tables.keys.c
_OF_SENDER = _transactions.sender == bindparam("sender")
_CAN_STILL_RESERVE = _transactions.nonce >= bindparam("min_nonce")
_UNCLOSED = _epochs.sender == bindparam("sender"), ~_epochs.is_closed, _epochs.id != bindparam("epoch")
_FENCE_LIMITS = select(
    select(func.max(_epochs.nonce_limit)).where(*_UNCLOSED).scalar_subquery(),
    select(func.max(_transactions.nonce_limit))
    .where(_OF_SENDER, _CAN_STILL_RESERVE, _transactions.epoch.in_(select(_epochs.id).where(*_UNCLOSED)))
    .scalar_subquery(),
)
# An adopted attempt was signed elsewhere, and may have no tag.
_LAST_CONFIRMED = (
    select(_transactions.nonce, _transactions.nonce_limit)
    .where(_OF_SENDER, _CAN_STILL_RESERVE, _transactions.epoch == bindparam("epoch"))
    .where(_transactions.block_number.is_not(None))
    .where(select(_attempts.kind).where(_attempts.hash == _transactions.offer).scalar_subquery() != "adopted")
    .order_by(_transactions.nonce.desc())
    .limit(1)
)
_OPEN = select(*_transactions["id", "nonce", "epoch", "since_block"]).where(
    _transactions.phase == Phase.OPEN, _OF_SENDER
)
_KEY = select(*_keys["from_block", "may_skip", "min_fence_limit"]).where(_keys.address == bindparam("sender"))


def list_records(connection: Connection, sender: str) -> list[EpochRecord]:
    """Return the key's latest epochs, newest first."""
    query = select(*_epochs[EpochRecord._fields]).where(_epochs.sender == sender)
    newest = query.order_by(_epochs.first_nonce.desc()).limit(MAX_LISTED_EPOCHS)
    return list(map(EpochRecord._make, connection.execute(newest)))


def read_progress(
    connection: Connection, sender: str, epoch: int | None, resolved_ids: Collection[int] = ()
) -> EpochProgress:
    """Read the progress of `epoch`. `resolved_ids` are open transactions with a confirmed, recorded user."""
    next_nonce = signing.read_next_nonce(connection, sender)
    parameters = {
        "sender": sender,
        "epoch": -1 if epoch is None else epoch,
        "min_nonce": next_nonce - 2 * MAX_RESERVED_NONCES,
    }
    confirmed = connection.execute(_LAST_CONFIRMED, parameters).first()
    unresolved = [row for row in connection.execute(_OPEN, parameters) if row.id not in resolved_ids]
    # An operator who sets the history's start block asserts that nothing earlier is missing.
    key = connection.execute(_KEY, parameters).one()
    first_block = key.from_block if key.may_skip else 0
    limits = *connection.execute(_FENCE_LIMITS, parameters).one(), 0 if epoch is None else key.min_fence_limit
    return EpochProgress(
        next_nonce=next_nonce,
        fence_limit=max(limit or 0 for limit in limits),
        confirmed_nonce=confirmed.nonce if confirmed else -1,
        confirmed_limit=confirmed.nonce_limit if confirmed else 0,
        unconfirmed_nonce=max((row.nonce for row in unresolved if row.epoch == epoch), default=None),
        lowest_unread_nonce=min(
            (row.nonce for row in unresolved if row.since_block + 1 >= first_block), default=next_nonce
        ),
    )


def take_over_key(unit: UnitOfWork, fence: Fence, sender: str) -> None:
    """Close the key's earlier epochs if the journal is known to hold all that they signed.

    Every start, and every change of database server, marks each key as unread. So if this key is not, the
    journal has lost nothing since its last owner checked. That owner's lease has ended, so it signs no more.
    """
    tables.leases.check_fence(unit.connection, fence)
    if not key_histories.is_unread(unit.connection, sender):
        _close_epochs(unit, [sender])


def store_no_ops(unit: UnitOfWork, fence: Fence, drafts: Sequence[Draft]) -> list[Draft]:
    """Call `signing.store_no_ops`, and record the epoch with its first transaction."""
    if stored := signing.store_no_ops(unit, fence, drafts):
        first = stored[0].transaction
        assert first.epoch is not None
        record_epoch(unit, first.sender, Reservation(first.epoch, 0), first.nonce, unit.now)
    return stored


def complete_fence(unit: UnitOfWork, fence: Fence, sender: str, epoch: int, resolved_ids: set[int]) -> bool:
    """Mark the key as read if it is fenced. This commit also proves that the owner's earlier ones exist."""
    tables.leases.check_fence(unit.connection, fence)
    if is_fenced := read_progress(unit.connection, sender, epoch, resolved_ids).is_fenced:
        key_histories.mark_read(unit, sender)
    return is_fenced


def mark_unowned_read(unit: UnitOfWork, sender: str, head_number: int) -> bool:
    """Mark an unowned key, accounted for at `head_number`, as read. Return False if it needs a fence.

    It waits until the keys that have owners are fenced. A block that holds their no-ops also shows any
    earlier epoch of this key, however far a node lags.
    """
    connection = unit.connection
    progress = read_progress(connection, sender, None)
    is_current = head_number >= (connection.scalar(select(func.max(tables.blocks.c.number))) or 0)
    needs_fence = progress.fence_limit > progress.lowest_unread_nonce
    unowned = key_histories.list_unowned(connection, unit.now)
    owned_are_unread = {
        key.unread for key in key_histories.read_histories(connection) if key.address not in unowned
    }
    if is_current and not needs_fence and sender in unowned and owned_are_unread == {False}:
        key_histories.mark_read(unit, sender)
    return not needs_fence


def record_epoch(
    unit: UnitOfWork, sender: str, reservation: Reservation, nonce: int, at: float, *, has_calls: bool = False
) -> bool:
    """Add the epoch of a transaction at `nonce`, or raise its nonce limit. Return True if a fence grew.

    The epoch is open afterwards. It can have been closed on a server whose history was later abandoned.
    """
    connection, (epoch, nonce_limit) = unit.connection, reservation
    is_same = _epochs.sender == sender, _epochs.id == epoch
    if not (known := connection.execute(select(tables.epochs).where(*is_same)).first()):
        row = {"sender": sender, "id": epoch, "first_nonce": nonce, "nonce_limit": nonce_limit}
        connection.execute(
            tables.epochs.insert(), row | {"opened_at": at, "is_closed": False, "has_calls": has_calls}
        )
        return True
    values = {"nonce_limit": max(nonce_limit, known.nonce_limit), "has_calls": has_calls or known.has_calls}
    connection.execute(tables.epochs.update().where(*is_same).values(is_closed=False, **values))
    return bool(known.is_closed or nonce_limit > known.nonce_limit)


def reserve_for_legacy_keys(unit: UnitOfWork) -> None:
    """Record a legacy epoch for each key of a 0.2.0 journal that may be rolled back: it declared no limit."""
    with_epochs = set(unit.connection.scalars(select(_epochs.sender).distinct()))
    for key in key_histories.read_histories(unit.connection):
        if key.address not in with_epochs:
            reservation = Reservation(LEGACY_EPOCH, key.nonce + IDLE_RESERVED_NONCES)
            record_epoch(unit, key.address, reservation, key.nonce, 0, has_calls=True)


def close_epoch(unit: UnitOfWork, sender: str, epoch: int) -> None:
    """Close `epoch`. Only the process that held it may do so, after it has stopped signing."""
    is_same = _epochs.sender == sender, _epochs.id == epoch
    unit.connection.execute(tables.epochs.update().where(*is_same).values(is_closed=True))


def close_unowned(unit: UnitOfWork, *, include_unread: bool = False) -> None:
    """Do what `take_over_key` does for each unowned key.

    `include_unread` needs an operator's confirmation.
    """
    unclosed = select(_epochs.sender).where(~_epochs.is_closed, _epochs.sender == _keys.address).distinct()
    senders = set(unit.connection.scalars(unclosed if include_unread else unclosed.where(~_keys.unread)))
    if unowned := senders - tables.leases.read_holders(unit.connection, unit.now).keys():
        # This advances the fencing tokens, so an owner that was only frozen must open a new epoch.
        tables.leases.acquire_leases(unit.connection, unowned, _NO_OWNER, unit.now)
        tables.leases.release_leases(unit.connection, _NO_OWNER)
        _close_epochs(unit, unowned)


def _close_epochs(unit: UnitOfWork, senders: Iterable[str]) -> None:
    unclosed = is_in_values(_epochs.sender, senders), ~_epochs.is_closed
    unit.connection.execute(tables.epochs.update().where(*unclosed).values(is_closed=True))
