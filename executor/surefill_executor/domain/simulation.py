"""The results of simulating a call."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from surefill_executor.domain.results import Logs
from surefill_infra.errors import Unavailable


class Output(NamedTuple):
    """A node's output for one simulated message. A field is None if the node does not report it."""

    succeeded: bool
    returned: bytes
    gas_used: int | None = None
    logs: Logs | None = None
    trace_gas: int | None = None
    """Without `logs`: the gas that this run used. `gas_used` is then an estimate."""


@dataclass(slots=True)
class Passed:
    """The call did not revert. The fields are those of `Output`."""

    gas_used: int
    returned: bytes | None = None
    logs: Logs | None = None
    trace_gas: int | None = None

    def has_same_effect(self, other: "SimulationResult") -> bool:
        """Return whether `other`, a run of the same call with another gas limit, is indistinguishable."""
        return isinstance(other, Passed) and self._get_effect() == other._get_effect()

    def _get_effect(self) -> object:
        if self.logs is None:
            return self.returned, self.trace_gas
        return self.returned, [(log.get("address"), log.get("topics"), log.get("data")) for log in self.logs]


@dataclass(slots=True)
class Failed:
    """The call reverted, so it changed no state."""

    revert_data: bytes
    is_out_of_gas: bool = False


class BatchReverted(Unavailable):
    """The Batcher itself reverted, which says nothing about the calls in the batch."""


SimulationResult: TypeAlias = Passed | Failed | Unavailable


def is_out_of_gas(gas_used: int, gas_limit: int) -> bool:
    """Return whether a call that reverted ran out of gas. The Batcher applies the same threshold.

    Each frame retains 1/64 of its gas, and may report an inner out-of-gas as an error of its own.
    """
    return gas_used >= gas_limit - gas_limit // 4
