"""Records outcomes, their reversal by a reorg, and their finality."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from surefill_executor.domain import settlement as rules
from surefill_executor.domain.costs import allocate_cost
from surefill_executor.domain.evidence import Inclusion, NonceUse, Receipt
from surefill_executor.domain.history import CallDescriber
from surefill_executor.domain.results import CallResult, Inconclusive, ProofUnseen, Settled, Unproven
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.settlement import Decoder, Settlement
from surefill_executor.domain.states import OPEN, SIGNED, Reason, State
from surefill_executor.domain.transaction import Phase, Transaction
from surefill_executor.journal import budgets, proofs, recovery, rows, signed_bytes, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values
from surefill_infra.evm.blocks import Block

FINALIZE_BATCH_SIZE = 50
"""Transactions per commit, so that finalizing many blocks delays no request for long."""

_transactions, _blocks = tables.transactions.c, tables.blocks.c
_UNMINED = dict.fromkeys(("block_number", "mined_at", "gas_used", "fee_wei", "value_wei"))


@dataclass(frozen=True, slots=True)
class Outcome:
    transaction: Transaction
    items: Sequence[BatchItem]
    results: Sequence[CallResult]
    """One for each item."""
    inclusion: Inclusion
    """The hash that used the nonce, with the newest block that the results depend on."""
    receipt: Receipt | None
    """Set if one of our own attempts used the nonce."""
    taken_by: NonceUse | None

    @property
    def is_conclusive(self) -> bool:
        return not any(isinstance(result, Inconclusive) for result in self.results)

    def is_recordable(self, history_unread: bool) -> bool:
        """Return False for a failure whose call may have settled in a transaction that the journal lacks."""
        return not history_unread or all(isinstance(result, Settled) for result in self.results)

    @property
    def is_taken_by_lost_journal(self) -> bool:
        """Recording the transaction that took the nonce then marks the history as unread."""
        return self.taken_by is not None and self.taken_by.extract_tag()[1] is not None


def read_open_transactions(connection: Connection, sender: str) -> list[Transaction]:
    return rows.read_transactions(
        connection, _transactions.phase == Phase.OPEN, _transactions.sender == sender
    )


def read_unfinalized_blocks(connection: Connection) -> dict[str, int]:
    """Return the number of each unfinalized block that has an outcome, by hash, oldest first."""
    return {
        row.hash: row.number for row in connection.execute(select(tables.blocks).order_by(_blocks.number))
    }


def record_outcomes(
    unit: UnitOfWork, outcomes: Sequence[Outcome], decoder: Decoder, describe: CallDescriber
) -> bool:
    """Store `outcomes`. Return False if a transaction changed since it was read; the next pass retries it."""
    # A transaction that a lost journal signed can use a nonce that this one has signed again.
    foreign = [outcome.taken_by for outcome in outcomes if outcome.taken_by]
    recovered_count = recovery.record_lost_transactions(unit, foreign, describe) if foreign else 0
    unchanged = unit.find_unchanged_ids(outcome.transaction for outcome in outcomes)
    is_complete = len(unchanged) == len(outcomes) and not recovered_count
    outcomes = [outcome for outcome in outcomes if outcome.transaction.id in unchanged]
    outcomes = [outcome for outcome in outcomes if outcome.is_recordable(unit.header.history_unread)]
    unit.load_by_seqs(item.call.seq for outcome in outcomes for item in outcome.items)
    blocks = {outcome.inclusion.block_hash: outcome.inclusion.block_number for outcome in outcomes}
    known = set(unit.connection.scalars(select(_blocks.hash).where(is_in_values(_blocks.hash, blocks))))
    for block_hash in blocks.keys() - known:
        unit.insert_row(tables.blocks, hash=block_hash, number=blocks[block_hash])
    results = (pair for outcome in outcomes for pair in zip(outcome.items, outcome.results, strict=True))
    proofs.record_seen(
        unit.connection, (item.call for item, result in results if isinstance(result, Settled))
    )
    for outcome in outcomes:
        transaction, inclusion = outcome.transaction, outcome.inclusion
        cost = _charge_settlements(unit, outcome) if transaction.block_hash is None else {}
        for item, result in zip(outcome.items, outcome.results, strict=True):
            _apply_result(unit, unit.get_settlement(item.call.seq), transaction, result, decoder)
        unit.update_transaction(
            transaction,
            phase=Phase.ENDED if outcome.is_conclusive else Phase.OPEN,
            uncertain=not outcome.is_conclusive,
            block_hash=inclusion.block_hash,
            offer=inclusion.tx_hash if transaction.find_attempt(inclusion.tx_hash) else transaction.offer,
            **cost,
        )
    return is_complete


def _apply_result(
    unit: UnitOfWork, before: Settlement, transaction: Transaction, result: CallResult, decoder: Decoder
) -> None:
    """Apply a success from any transaction, and another result only from the settlement's latest one."""
    is_latest = before.transaction_id == transaction.id
    if is_latest and (
        isinstance(result, Settled) or before.state in SIGNED or before.state is State.RELEASED
    ):
        settlement = rules.apply_result(before, result, decoder)
    elif isinstance(result, Settled) and before.state is not State.SUCCESS:
        settlement = rules.apply_result(before, result, decoder)._replace(transaction_id=transaction.id)
    else:
        return
    if settlement != before:
        unit.record_change(settlement)


def _charge_settlements(unit: UnitOfWork, outcome: Outcome) -> dict[str, Any]:
    """Add each settlement's share of the cost to it. Return the transaction's mined columns."""
    receipt, items = outcome.receipt, outcome.items
    gas, fee_wei = (receipt.gas_used, receipt.fee_wei) if receipt else (0, 0)
    for item, (seq, *share) in zip(
        items, allocate_cost({i.call.seq: i.gas for i in items}, gas, fee_wei), strict=True
    ):
        if receipt:
            unit.update_settlement(rules.add_cost(unit.get_settlement(seq), *share))
        if item.call.policy.gas_budget_wei is not None:
            budgets.record_spending(unit, outcome.transaction.id, seq, share[1])
    if not receipt:
        return {}
    transferred_values = (
        item.call.value
        for item, result in zip(items, outcome.results, strict=True)
        if isinstance(result, Settled | Unproven | ProofUnseen) and result.inclusion == receipt.inclusion
    )
    mined_values = receipt.inclusion.block_number, receipt.timestamp, gas, fee_wei, sum(transferred_values)
    return dict(zip(_UNMINED, mined_values, strict=True))


def set_uncertain(unit: UnitOfWork, transactions: Sequence[Transaction]) -> None:
    """Store each transaction's `uncertain` flag, and update the state of its settlements to match."""
    for transaction, settlements in _load_unchanged(unit, transactions):
        unit.update_transaction(transaction, uncertain=transaction.uncertain)
        state = State.UNCERTAIN if transaction.uncertain else State.PENDING
        for settlement in settlements:
            if settlement.state is not state:
                unit.record_change(settlement._replace(state=state))


def force_release(unit: UnitOfWork, transactions: Sequence[Transaction]) -> None:
    """Release the settlements. `transactions` stay open, so that a late receipt becomes a correction."""
    for transaction, settlements in _load_unchanged(unit, transactions):
        unit.update_transaction(transaction, released_at=None)
        for settlement in settlements:
            if settlement.cancel is Reason.OPERATOR:
                unit.record_change(rules.mark_released(settlement))


def _load_unchanged(
    unit: UnitOfWork, transactions: Sequence[Transaction]
) -> Iterator[tuple[Transaction, list[Settlement]]]:
    """Yield each transaction whose version is unchanged, with the signed settlements that refer to it."""
    unchanged = unit.find_unchanged_ids(transactions)
    transactions = [transaction for transaction in transactions if transaction.id in unchanged]
    gas_limits = unit.load_item_gas_limits(transactions)
    for transaction in transactions:
        settlements = map(unit.get_settlement, gas_limits[transaction.id])
        yield (
            transaction,
            [s for s in settlements if s.transaction_id == transaction.id and s.state in SIGNED],
        )


def reopen_reorged_transactions(unit: UnitOfWork, block_hashes: Sequence[str], head: Block) -> int:
    """Reopen every transaction with an outcome in `block_hashes`, and return their count.

    If a failure was reported to any caller, the nonce is cancelled. Otherwise the same bytes are resent.
    """
    in_blocks = is_in_values(_transactions.block_hash, block_hashes), _transactions.block_hash.is_not(None)
    transactions = rows.read_transactions(unit.connection, *in_blocks)
    gas_limits = unit.load_item_gas_limits(transactions)
    for transaction in transactions:
        if transaction.fee_wei is not None:
            for seq, gas, fee_wei in allocate_cost(
                gas_limits[transaction.id], transaction.gas_used or 0, transaction.fee_wei
            ):
                unit.update_settlement(rules.add_cost(unit.get_settlement(seq), -gas, -fee_wei))
        settlements = [unit.get_settlement(seq) for seq in gas_limits[transaction.id]]
        should_resend = bool(settlements) and all(
            settlement.transaction_id == transaction.id
            and not (settlement.cancel or rules.is_reported_as_failed(settlement))
            for settlement in settlements
        )
        unit.update_transaction(
            transaction,
            phase=Phase.OPEN,
            uncertain=False,
            block_hash=None,
            cancel=None if should_resend else Reason.REORG,
            released_at=None if should_resend else transaction.released_at,
            since=max(unit.now, head.timestamp),
            since_block=min(transaction.since_block, head.number),
            **_UNMINED,
        )
        for settlement in settlements:
            if settlement.transaction_id == transaction.id and settlement.state is not State.RELEASED:
                unit.record_change(rules.mark_reopened(settlement), "reorged")
    unit.connection.execute(tables.blocks.delete().where(is_in_values(_blocks.hash, block_hashes)))
    return len(transactions)


def finalize_outcomes(unit: UnitOfWork, block_hashes: Sequence[str], finalized: Block) -> bool:
    """Mark one batch of the outcomes in `block_hashes` as final. Return True once none remains."""
    connection = unit.connection
    in_blocks = is_in_values(_transactions.block_hash, block_hashes), _transactions.block_hash.is_not(None)
    batch_query = select(_transactions.id).where(*in_blocks, _transactions.phase != Phase.OPEN)
    ids = connection.scalars(batch_query.limit(FINALIZE_BATCH_SIZE)).all()
    transactions = rows.read_transactions(connection, is_in_values(_transactions.id, ids))
    gas_limits = unit.load_item_gas_limits(transactions)
    signed_bytes.delete_signed_bytes(connection, ids)
    for transaction in transactions:
        unit.update_transaction(transaction, phase=Phase.FINAL, block_hash=None)
        for settlement in map(unit.get_settlement, gas_limits[transaction.id]):
            if settlement.transaction_id != transaction.id:
                continue
            if settlement.state in OPEN:
                unit.update_settlement(settlement._replace(transaction_id=None))
            else:
                unit.record_change(rules.replace_fields(settlement, final=True), "final")
    if finalized.number > unit.header.finalized_number:
        unit.header = unit.header._replace(finalized_number=finalized.number, finalized_hash=finalized.hash)
    if not transactions:
        connection.execute(tables.blocks.delete().where(is_in_values(_blocks.hash, block_hashes)))
    return not transactions
