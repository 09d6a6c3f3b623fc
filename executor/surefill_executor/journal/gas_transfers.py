"""Finds the keys that need gas from another key, and rate-limits the transfers to each."""

from sqlalchemy import Connection, select

from surefill_executor.domain.fees import GWEI
from surefill_executor.domain.transaction import Phase
from surefill_executor.journal import key_histories, outcomes, rows, signing, tables
from surefill_executor.journal.signing import Draft
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db.leases import Fence

MAX_TRANSFERS_PER_HOUR = 3
"""To one key. It bounds the loss if somebody else has that key, and empties it."""

_transactions = tables.transactions.c


def read_costs_wei(connection: Connection, now: float) -> dict[str, int]:
    """Return what the gas of its open transactions can cost, for each unread key that may be funded."""
    if not rows.read_header(connection).history_unread:
        return {}
    unowned, costs_wei = key_histories.list_unowned(connection, now), {}
    for key in key_histories.read_histories(connection):
        if key.unread and key.address not in unowned and _may_fund(connection, key.address, now):
            # A no-op's first cost includes any L1 fee. A call's includes its value, which is not gas.
            costs_wei[key.address] = sum(
                max(
                    t.gas * t.current_attempt.fees.max_fee_wei,
                    t.cost_gwei * GWEI if t.target == t.sender else 0,
                )
                for t in outcomes.read_open_transactions(connection, key.address)
            )
    return {address: cost_wei for address, cost_wei in costs_wei.items() if cost_wei}


def _may_fund(connection: Connection, recipient: str, now: float) -> bool:
    # Settlements wait while a key is unread, so the transfers are among the latest transactions.
    is_recent = (
        _transactions.id > rows.read_header(connection).transaction_id - 10_000,
        _transactions.since > now - 3600,
    )
    is_transfer = _transactions.target == recipient, _transactions.sender != recipient
    phases = connection.scalars(select(_transactions.phase).where(*is_recent, *is_transfer)).all()
    return Phase.OPEN not in phases and len(phases) < MAX_TRANSFERS_PER_HOUR


def store_transfer(unit: UnitOfWork, fence: Fence, draft: Draft) -> list[Draft]:
    may_fund = _may_fund(unit.connection, draft.transaction.target, unit.now)
    return signing.store_no_ops(unit, fence, [draft]) if may_fund else []
