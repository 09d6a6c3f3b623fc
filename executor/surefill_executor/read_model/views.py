"""Converts the journal's values to the JSON that the wire models describe.

They are built as plain dictionaries, since a model for each reply and event would double their cost.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from surefill_executor.domain.costs import allocate_cost
from surefill_executor.domain.settlement import Change, Settlement
from surefill_executor.domain.states import Position, State
from surefill_executor.domain.transaction import Transaction
from surefill_executor.interface import wire

_EMPTY_SUMMARY = wire.Summary().model_dump(mode="json")


def build_status(settlement: Settlement) -> dict[str, Any]:
    """Return the JSON of a `wire.SettlementStatus`."""
    block_number, gas_used, fee_wei = settlement.block_number, settlement.gas_used, settlement.fee_wei
    return {
        "id": settlement.id,
        "state": settlement.state,
        "final": settlement.final,
        **_EMPTY_SUMMARY,
        **orjson.loads(settlement.summary),
        "tx_hash": settlement.tx_hash,
        "block_number": None if block_number is None else str(block_number),
        "block_hash": settlement.block_hash,
        "replaced_by": settlement.replaced_by,
        "reason": settlement.reason,
        "detail": settlement.detail,
        "revert": settlement.revert,
        "logs": settlement.logs,
        "gas_used": None if gas_used is None else str(gas_used),
        "fee_wei": None if fee_wei is None else str(fee_wei),
    }


def build_settlement(settlement: Settlement) -> dict[str, Any]:
    """Return the JSON of a `wire.Settlement`."""
    return build_status(settlement) | {
        "seq": settlement.seq,
        "depends_on": settlement.depends_on,
        "unclaimed": bool(settlement.awaited) and settlement.state is State.SUCCESS,
        "created_at": settlement.created_at,
        "updated_at": settlement.updated_at,
    }


def build_event(change: Change, journal_identity: str) -> dict[str, Any]:
    """Return the JSON of a `wire.Event`."""
    return build_status(change.settlement) | {
        "seq": change.seq,
        "type": change.type,
        "at": change.at,
        "position": str(Position.from_time(journal_identity, change.seq, change.at)),
        "corrects": change.corrects,
        "operator": change.operator,
        "reference": change.reference,
    }


def build_attempts(transactions: Sequence[Transaction]) -> list[wire.Attempt]:
    return [
        wire.Attempt(
            tx_hash=attempt.hash,
            kind=attempt.kind,
            sender=transaction.sender,
            nonce=transaction.nonce,
            max_fee_wei=attempt.fees.max_fee_wei,
            tip_wei=attempt.fees.tip_wei,
            signed_at=attempt.signed_at,
        )
        for transaction in transactions
        for attempt in reversed(transaction.attempts)
    ]


def build_mined_transaction(transaction: Transaction, gas_limits: Mapping[str, int]) -> wire.MinedTransaction:
    return wire.MinedTransaction(
        sender=transaction.sender,
        nonce=transaction.nonce,
        tx_hash=transaction.offer,
        kind=transaction.current_attempt.kind if gas_limits else "no_op",
        block_number=transaction.block_number or 0,
        time=transaction.mined_at or 0,
        gas_used=transaction.gas_used or 0,
        fee_wei=transaction.fee_wei or 0,
        value=transaction.value_wei or 0,
        settlements=tuple(
            wire.Share(id=id, gas_used=gas, fee_wei=fee_wei)
            for id, gas, fee_wei in allocate_cost(
                gas_limits, transaction.gas_used or 0, transaction.fee_wei or 0
            )
        ),
    )
