"""Stores transactions and their attempts. Nothing is broadcast that has not been committed here."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.costs import BudgetDecision
from surefill_executor.domain.preflight_results import Rejection
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.settlement import mark_rejected, mark_signed, mark_withdrawn
from surefill_executor.domain.states import SIGNED, Reason
from surefill_executor.domain.transaction import SignedAttempt, Transaction
from surefill_executor.journal import proofs, rows, tables
from surefill_executor.journal.budgets import Budgets
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values
from surefill_infra.db.leases import Fence

_transactions = tables.transactions.c
_OF_SENDER = _transactions.sender == bindparam("sender")
_NEXT_NONCES = select(
    select(func.max(_transactions.nonce) + 1).where(_OF_SENDER).scalar_subquery(),
    select(tables.keys.c.nonce).where(tables.keys.c.address == bindparam("sender")).scalar_subquery(),
)
_RESERVED_COST = select(func.sum(_transactions.cost_gwei)).where(
    _OF_SENDER, _transactions.nonce >= bindparam("nonce")
)


class Draft(NamedTuple):
    """A transaction that is signed and not stored yet. It gets its `id` when it is."""

    transaction: Transaction
    items: Sequence[BatchItem]
    first: SignedAttempt


class StoreResult(NamedTuple):
    stored_count: int
    """The length of the prefix of drafts that was stored. The others must never be broadcast."""
    excluded_seqs: set[int]
    """The settlements that may not be signed now."""


def read_next_nonce(connection: Connection, sender: str) -> int:
    """Return the lowest nonce that the journal has neither signed nor accounted for."""
    nonces = connection.execute(_NEXT_NONCES, {"sender": sender}).one()
    return max(int(nonce or 0) for nonce in nonces)


def find_unowned_nonces(connection: Connection, sender: str, nonces: range) -> list[int]:
    """Return those of `nonces` for which the journal has no transaction."""
    conditions = _transactions.sender == sender, _transactions.nonce.between(nonces.start, nonces.stop - 1)
    return sorted(set(nonces).difference(connection.scalars(select(_transactions.nonce).where(*conditions))))


def read_reserved_gwei(connection: Connection, sender: str, from_nonce: int) -> int:
    """Return the maximum cost of the transactions of `sender` from `from_nonce` on."""
    return int(connection.scalar(_RESERVED_COST, {"sender": sender, "nonce": from_nonce}) or 0)


def reject_calls(unit: UnitOfWork, rejections: Sequence[Rejection]) -> None:
    """Apply `rejections`, unless history is unread: a call may then fail only because it already settled."""
    current = unit.load_by_seqs(rejection.call.seq for rejection in rejections)
    for rejection in () if unit.header.history_unread else rejections:
        if (settlement := current[rejection.call.seq]).version == rejection.call.version:
            unit.record_change(
                mark_rejected(settlement, rejection.reason, rejection.detail, rejection.revert)
            )


def store_drafts(unit: UnitOfWork, fence: Fence, gate: SigningGate, drafts: Sequence[Draft]) -> StoreResult:
    """Store `drafts`, up to the first with a settlement that may no longer be signed."""
    tables.leases.check_fence(unit.connection, fence)
    leases = tables.leases.read_holders(unit.connection, unit.now)
    priced = [(item.call, item.gas * d.first.attempt.fees.max_fee_wei) for d in drafts for item in d.items]
    first = drafts[0].transaction
    if gate.find_block_cause(unit.header, leases) or first.nonce < read_next_nonce(
        unit.connection, first.sender
    ):
        return StoreResult(0, {call.seq for call, _ in priced})
    unit.load_by_seqs(call.seq for call, _ in priced)
    live_instances, budgets = set(leases.values()), Budgets(unit)
    excluded_seqs = {
        call.seq
        for call, cost_wei in priced
        if not (
            _check_signable(unit, call, live_instances, gate.disconnected_seqs)
            and _check_budget(unit, budgets, call, cost_wei)
        )
    }
    proofs.record_seen(
        unit.connection, (item.call for d in drafts for item in d.items if item.has_shown_logs)
    )
    for count, (transaction, items, attempt) in enumerate(drafts):
        if excluded_seqs and any(item.call.seq in excluded_seqs for item in items):
            return StoreResult(count, excluded_seqs)
        gas_limits = [(item.call.seq, item.gas) for item in items]
        id = unit.add_transaction(transaction, attempt, gas_limits, [item.call for item in items])
        for item in items:
            unit.record_change(mark_signed(unit.get_settlement(item.call.seq), id, transaction.offer))
            budgets.reserve_cost(id, item.call, item.gas * attempt.attempt.fees.max_fee_wei)
    return StoreResult(len(drafts), excluded_seqs)


def _check_signable(
    unit: UnitOfWork, call: StoredCall, live_instances: set[str], disconnected_seqs: Container[int]
) -> bool:
    settlement = unit.get_settlement(call.seq)
    if settlement.version != call.version:
        return False
    if settlement.sign_by and settlement.sign_by < unit.now:
        unit.record_change(mark_withdrawn(settlement, Reason.WAIT_RAN_OUT))
    elif (settlement.caller and settlement.caller not in live_instances) or (
        settlement.sign_by and call.seq in disconnected_seqs
    ):
        unit.record_change(mark_withdrawn(settlement, Reason.CALLER_GONE))
    return unit.get_settlement(call.seq) is settlement


def _check_budget(unit: UnitOfWork, budgets: Budgets, call: StoredCall, cost_wei: int) -> bool:
    if (decision := budgets.check_call(call, cost_wei)) is BudgetDecision.REJECT:
        detail = f"it could cost {cost_wei} wei, which is more than is left of max_gas_wei_per_hour"
        unit.record_change(mark_rejected(unit.get_settlement(call.seq), Reason.GAS_BUDGET, detail))
    return decision is BudgetDecision.SIGN


def store_no_ops(unit: UnitOfWork, fence: Fence, drafts: Sequence[Draft]) -> list[Draft]:
    """Store and return the `drafts` whose nonce is free. They have no call, so the gate does not apply."""
    tables.leases.check_fence(unit.connection, fence)
    first, last = drafts[0].transaction, drafts[-1].transaction
    free = find_unowned_nonces(unit.connection, first.sender, range(first.nonce, last.nonce + 1))
    drafts = [draft for draft in drafts if draft.transaction.nonce in free]
    for transaction, _, cancel in drafts:
        unit.add_transaction(transaction, cancel, ())
    return drafts


def store_replacements(
    unit: UnitOfWork, fence: Fence | None, replacements: Sequence[tuple[Transaction, SignedAttempt]]
) -> Mapping[int, SignedAttempt]:
    """Store a new attempt for each unchanged transaction, and return those attempts by nonce.

    If `fence` is None, only attempts that were found on chain can be stored.
    """
    if fence:
        tables.leases.check_fence(unit.connection, fence)
    assert fence or all(replacement.attempt.kind == "adopted" for _, replacement in replacements)
    unchanged = unit.find_unchanged_ids(transaction for transaction, _ in replacements)
    known = find_known_hashes(unit.connection, (replacement.attempt.hash for _, replacement in replacements))
    replacements = [
        (t, replacement)
        for t, replacement in replacements
        if t.id in unchanged and replacement.attempt.hash not in known
    ]
    gas_limits = unit.load_item_gas_limits(transaction for transaction, _ in replacements)
    repriced = [
        transaction.id for transaction, replacement in replacements if replacement.attempt.kind == "settle"
    ]
    items = rows.read_items(unit.connection, repriced, unit.cache.calls)
    for transaction, replacement in replacements:
        unit.add_attempt(transaction, replacement, [item.call for item in items.get(transaction.id, ())])
        unit.update_transaction(transaction, offer=replacement.attempt.hash, cancel=transaction.cancel)
        for settlement in map(unit.get_settlement, gas_limits[transaction.id]):
            if settlement.transaction_id == transaction.id and settlement.state in SIGNED:
                # A cancel's receipt succeeds, so its hash must never be reported as the settlement's.
                tx_hash = (
                    settlement.tx_hash if replacement.attempt.kind == "cancel" else replacement.attempt.hash
                )
                unit.record_change(settlement._replace(tx_hash=tx_hash), "replaced")
    return {transaction.nonce: replacement for transaction, replacement in replacements}


def find_known_hashes(connection: Connection, hashes: Iterable[str]) -> set[str]:
    return set(
        connection.scalars(select(tables.attempts.c.hash).where(is_in_values(tables.attempts.c.hash, hashes)))
    )
