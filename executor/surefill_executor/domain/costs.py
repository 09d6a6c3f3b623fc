"""Allocates a transaction's cost to its settlements, and checks gas budgets."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

BUDGET_PERIOD_S = 3600

Key = TypeVar("Key")


def allocate_cost(gas_limits: Mapping[Key, int], gas: int, fee_wei: int) -> Iterator[tuple[Key, int, int]]:
    """Split `gas` and `fee_wei` among the keys of `gas_limits`, in proportion to its values."""
    weights = [max(1, limit) for limit in gas_limits.values()]
    return zip(
        gas_limits, _split_proportionally(gas, weights), _split_proportionally(fee_wei, weights), strict=True
    )


def _split_proportionally(total: int, weights: Sequence[int]) -> list[int]:
    """Return parts whose sum is exactly `total`."""
    weight_sum = sum(weights)
    boundaries = [total * prefix_sum // weight_sum for prefix_sum in itertools.accumulate(weights)]
    return [boundary - previous for previous, boundary in itertools.pairwise([0, *boundaries])]


class BudgetDecision(enum.Enum):
    SIGN = enum.auto()
    WAIT = enum.auto()
    REJECT = enum.auto()


def check_budget(cost_wei: int, budget_wei: int, spent_wei: int, reserved_wei: int) -> BudgetDecision:
    """Decide on a call of `cost_wei`. `reserved_wei` is the maximum cost of the calls in flight."""
    if cost_wei + spent_wei > budget_wei:
        return BudgetDecision.REJECT
    return BudgetDecision.WAIT if cost_wei + spent_wei + reserved_wei > budget_wei else BudgetDecision.SIGN
