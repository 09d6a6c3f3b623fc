"""Chooses the gas limit of a call. A limit is signed only after a simulation has run with it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from surefill_executor.domain import preflight_results
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.routes import BatchItem, Route
from surefill_executor.domain.simulation import Passed, SimulationResult

MAX_FUNCTIONS = 4096
RAISED_LIMIT_USES = 256
"""A raised limit is searched for again after this many calls, since one outlier may have caused it."""
UNMEASURED_GAS = 600_000
"""Sizes the simulation of a function that has not been measured."""

_FunctionKey: TypeAlias = tuple[str, bytes, bool, int]


@dataclass(slots=True)
class Trial:
    """A call in a simulation, with the current candidate for its gas limit."""

    call: StoredCall
    sender: str
    route: Route
    gas_used: int
    """The latest measurement, or that of an earlier call of the same function."""
    limit: int | None
    """None until the function has been measured."""
    is_raised: bool = False
    """`limit` exceeds the usual headroom, because the call behaved differently with less."""
    is_compared: bool = False
    """It must behave at `limit` as it does with ample gas."""
    has_shown_logs: bool = False

    def get_limit(self, max_transaction_gas: int) -> int:
        return self.limit or self.get_ample_gas(max_transaction_gas)

    def get_ample_gas(self, max_transaction_gas: int) -> int:
        """Return 7/8 of a transaction's gas. The rest is for the Batcher and a rollup's calldata charge."""
        ample_gas, policy = max(self.limit or 0, max_transaction_gas * 7 // 8), self.call.policy
        return min(ample_gas, policy.max_gas) if policy.max_gas and policy.is_status_only else ample_gas


class _Measurement(NamedTuple):
    gas_used: int
    raised_limit: int = 0
    raised_uses: int = 0


class GasLimits:
    """Caches each function's gas use, so that the first candidate limit is usually the signed one."""

    def __init__(self) -> None:
        self.bills_gas_limit = False
        """The chain charges for the whole limit, and not for the gas used."""
        self._measurements: dict[_FunctionKey, _Measurement] = {}

    def create_trial(self, call: StoredCall, sender: str, route: Route) -> Trial:
        key = _get_key(call)
        is_compared = not call.policy.is_status_only or key not in self._measurements
        if not (measured := self._measurements.get(key) or self._measurements.get((*key[:3], -1))):
            return Trial(call, sender, route, UNMEASURED_GAS, None, False, True)
        limit = self.choose_limit(call, measured.gas_used)
        is_raised = measured.raised_limit > limit and not self.bills_gas_limit
        if is_raised:
            limit = _clamp(call, measured.raised_limit)
        return Trial(call, sender, route, measured.gas_used, limit, is_raised, is_compared)

    def choose_limit(self, call: StoredCall, gas_used: int) -> int:
        """Return 1/16 more than the minimum, so that similar calls can share one candidate."""
        return _clamp(call, self._add_headroom(gas_used * 17 // 16))

    def is_sendable(self, trial: Trial, run: SimulationResult, max_transaction_gas: int) -> bool:
        """Return whether `run` had its effect, with gas that fits a transaction and the call's `max_gas`."""
        if not isinstance(run, Passed) or not preflight_results.has_effect(trial.call, run):
            return False
        limit = self.choose_limit(trial.call, run.gas_used)
        return (
            run.gas_used <= limit
            and trial.route.compute_gas_limit([BatchItem(trial.call, limit)]) <= max_transaction_gas
        )

    def fit_limit(self, trial: Trial, gas_used: int) -> bool:
        """Record `gas_used`. Return True if `trial.limit` suits it; otherwise choose a new one."""
        call, limit, trial.gas_used = trial.call, trial.limit, gas_used
        minimum = self._add_headroom(gas_used)
        maximum = (gas_used if self.bills_gas_limit else minimum) * 3 // 2
        if limit and limit >= _clamp(call, minimum) and (trial.is_raised or limit <= _clamp(call, maximum)):
            return True
        trial.limit, trial.is_raised = self.choose_limit(call, gas_used), False
        return False

    def raise_limit(self, trial: Trial, ample_gas: int) -> bool:
        """Raise `trial.limit` by one step. Return False if `max_gas` or `ample_gas` prevents it."""
        assert trial.limit
        step = trial.limit // 8 if self.bills_gas_limit else trial.limit
        limit = _clamp(trial.call, min(trial.limit + step, ample_gas))
        has_risen, trial.limit, trial.is_raised = limit > trial.limit, limit, True
        return has_risen

    def record_trials(self, trials: Iterable[Trial]) -> None:
        """Keep the largest measurement of each function among `trials`, which have all been measured."""
        largest: dict[_FunctionKey, _Measurement] = {}
        for trial in trials:
            gas_used, raised_limit, uses = largest.get(key := _get_key(trial.call)) or (0, 0, 0)
            if trial.is_raised:
                raised_limit, uses = max(raised_limit, trial.limit or 0), uses + 1
            largest[key] = _Measurement(max(gas_used, trial.gas_used), raised_limit, uses)
        if len(self._measurements) > MAX_FUNCTIONS:
            self._measurements.clear()
        for key, measured in largest.items():
            if (previous := self._measurements.get(key)) and previous.raised_limit == measured.raised_limit:
                measured = measured._replace(raised_uses=measured.raised_uses + previous.raised_uses)
                if previous.raised_uses > RAISED_LIMIT_USES:
                    measured = _Measurement(measured.gas_used)
            self._measurements[key] = self._measurements[*key[:3], -1] = measured

    def _add_headroom(self, gas_used: int) -> int:
        """Add 50%, since gas at inclusion has been 48% above the estimate. Add 30% if the limit is billed."""
        if self.bills_gas_limit:
            return gas_used * 13 // 10
        return max(-(-gas_used * 3 // 2), gas_used + 100_000)


def is_same_function(first: StoredCall, second: StoredCall) -> bool:
    return _get_key(first) == _get_key(second)


def _get_key(call: StoredCall) -> _FunctionKey:
    """Include the calldata size, which separates a match with one maker from a match with ten."""
    return call.to, call.data[:4], call.policy.batched, len(call.data)


def _clamp(call: StoredCall, limit: int) -> int:
    limit = max(limit, call.policy.min_gas or 0)
    return min(limit, call.policy.max_gas or limit)
