"""Keeps the calls to a contract within its hourly gas budget, across keys and instances."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import func, select

from surefill_executor.domain import costs
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.costs import BUDGET_PERIOD_S, BudgetDecision
from surefill_executor.domain.fees import GWEI
from surefill_executor.domain.routes import BatchItem
from surefill_executor.journal import tables
from surefill_executor.journal.unit_of_work import UnitOfWork

_spending = tables.gas_spending.c


class Budgets:
    def __init__(self, unit: UnitOfWork) -> None:
        self._unit = unit
        self._spending_wei: defaultdict[tuple[str, bool], int] | None = None

    def check_call(self, call: StoredCall, cost_wei: int) -> BudgetDecision:
        """Check `cost_wei` against the budget. If it fits, it counts against the calls checked afterwards."""
        if (budget_wei := call.policy.gas_budget_wei) is None:
            return BudgetDecision.SIGN
        wei = self._spending_wei = self._spending_wei or self._read_spending()
        decision = costs.check_budget(cost_wei, budget_wei, wei[call.to, True], wei[call.to, False])
        wei[call.to, False] += cost_wei if decision is BudgetDecision.SIGN else 0
        return decision

    def reserve_cost(self, transaction_id: int, call: StoredCall, cost_wei: int) -> None:
        if call.policy.gas_budget_wei is not None:
            self._unit.insert_row(tables.gas_spending, **self._build_row(transaction_id, call, cost_wei))

    def raise_reservation(self, transaction_id: int, items: Sequence[BatchItem], max_fee_wei: int) -> bool:
        """Reserve the cost of `items` at `max_fee_wei`. If a budget forbids it, return False."""
        if not (budgeted := [item for item in items if item.call.policy.gas_budget_wei is not None]):
            return True
        connection, wei = self._unit.connection, self._read_spending()
        own = _spending.transaction_id == transaction_id
        for contract, mined, gwei in connection.execute(
            select(*_spending["contract", "mined", "gwei"]).where(own)
        ):
            wei[contract, mined] -= int(gwei * GWEI)
        self._spending_wei = wei
        if any(
            self.check_call(item.call, item.gas * max_fee_wei) is not BudgetDecision.SIGN for item in budgeted
        ):
            return False
        connection.execute(tables.gas_spending.delete().where(own))
        rows = [self._build_row(transaction_id, item.call, item.gas * max_fee_wei) for item in budgeted]
        connection.execute(tables.gas_spending.insert(), rows)
        return True

    def _build_row(self, transaction_id: int, call: StoredCall, cost_wei: int) -> dict[str, Any]:
        row = {"contract": call.to, "at": self._unit.now, "gwei": cost_wei / GWEI, "mined": False}
        return {"transaction_id": transaction_id, "seq": call.seq, **row}

    def _read_spending(self) -> defaultdict[tuple[str, bool], int]:
        connection = self._unit.connection
        is_expired = _spending.at < self._unit.now - BUDGET_PERIOD_S
        connection.execute(tables.gas_spending.delete().where(is_expired))
        group_columns = _spending.contract, _spending.mined
        sums = connection.execute(select(*group_columns, func.sum(_spending.gwei)).group_by(*group_columns))
        return defaultdict(int, {(contract, mined): int(gwei * GWEI) for contract, mined, gwei in sums})


def raise_reservations(unit: UnitOfWork, prices: Iterable[tuple[int, Sequence[BatchItem], int]]) -> set[int]:
    """Reserve each transaction's items at a new max fee in wei. Return the ids that a budget stops."""
    return {id for id, items, fee_wei in prices if not Budgets(unit).raise_reservation(id, items, fee_wei)}


def record_spending(unit: UnitOfWork, transaction_id: int, seq: int, fee_wei: int) -> None:
    """Replace the amount that was reserved for the call `seq` with its actual `fee_wei`."""
    row = tables.gas_spending.update().where(_spending.transaction_id == transaction_id, _spending.seq == seq)
    unit.connection.execute(row.values(gwei=fee_wei / GWEI, mined=True))
