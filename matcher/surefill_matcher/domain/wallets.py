"""The record of each ERC-1271 signer, and the gas budget that new ones share.

A wallet's code runs inside the settlement. Unless it is predictable, it can pass a simulation and then burn
gas when mined.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from surefill_matcher.domain.records import Records

BUDGET_GAS = 3_000_000
BUDGET_PERIOD_S = 86_400

# fmt: off
_ENVIRONMENT_OPCODES = frozenset({
    "ORIGIN", "GASPRICE", "BLOCKHASH", "COINBASE", "TIMESTAMP", "NUMBER", "DIFFICULTY", "PREVRANDAO",
    "RANDOM", "GASLIMIT", "BASEFEE", "BLOBHASH", "BLOBBASEFEE", "BALANCE", "SELFBALANCE", "TLOAD",
})
# fmt: on
_CALL_OPCODES = frozenset({"CALL", "CALLCODE", "DELEGATECALL", "STATICCALL"})
_MAX_DEPTH = 10


class TraceStep(NamedTuple):
    """One instruction of a trace."""

    opcode: str
    gas_left: int
    depth: int


def is_predictable(trace: Sequence[TraceStep]) -> bool:
    """Return whether a signature check has the same result in any transaction on the same state.

    The banned opcodes follow ERC-4337's rules for validation. An inner call that runs out of gas would also
    reveal the gas limit, but at these depths it cannot leave a quarter of the gas unused.
    """
    if trace and trace[-1].gas_left < trace[0].gas_left // 4:
        return False
    return not any(
        step.opcode in _ENVIRONMENT_OPCODES
        or (step.opcode == "GAS" and following.opcode not in _CALL_OPCODES)
        or step.depth > _MAX_DEPTH
        for step, following in itertools.pairwise(trace)
    )


class Waste(NamedTuple):
    gas: int
    wasted_at: float


class Wallets:
    def __init__(self) -> None:
        self.settled = Records(int)
        """For each signer that has code, the number of its matches that settled since its last fault."""
        self.waste = Records(Waste)
        """By reservation id."""

    def is_new(self, signer: str) -> bool:
        return self.settled.get(signer) == 0

    def filter_wallets(self, signers: Iterable[str]) -> set[str]:
        return self.settled.keys() & signers

    def has_budget(self, gas: int, now: float) -> bool:
        used_gas = sum(waste.gas for waste in self.waste.values() if waste.wasted_at > now - BUDGET_PERIOD_S)
        return not used_gas or used_gas + gas <= BUDGET_GAS

    def add_waste(self, wallets: Iterable[str], reservation_id: str, gas: int, now: float) -> None:
        """Charge a mined failure to the budget, and halve the in-flight limit of each wallet in it."""
        for expired in [id for id, waste in self.waste.items() if waste.wasted_at <= now - BUDGET_PERIOD_S]:
            del self.waste[expired]
        self.waste[reservation_id] = Waste(gas, now)
        for wallet in wallets:
            self.settled[wallet] -= self.settled[wallet] // 2
