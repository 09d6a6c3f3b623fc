"""Arranges calls into sequences that a node can simulate in one request each."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from surefill_executor.domain.gas_limits import Trial
from surefill_executor.domain.routes import BatchItem, Route

SEQUENCE_GAS = 32_000_000
"""geth's default cap of 50M for one request, less the ample gas of the last call."""
MAX_SEQUENCE_BYTES = 500_000
MAX_MESSAGE_BYTES = 250_000
_MESSAGE_OVERHEAD_BYTES = 170


class Message(NamedTuple):
    """One transaction of a sequence. Each item has the gas with which it is simulated."""

    sender: str
    route: Route
    items: Sequence[BatchItem]


class Step(NamedTuple):
    """The trials that share one message, with its estimated gas and size in bytes."""

    trials: Sequence[Trial]
    gas: int
    size: int


class SequenceLimits(NamedTuple):
    """The bounds on one sequence."""

    gas: int
    max_transaction_gas: int
    allows_several_messages: bool

    @property
    def message_gas(self) -> int:
        """The last item of a batch must still find ample gas."""
        return min(self.gas, self.max_transaction_gas * 3 // 4)


class TrialGroup(NamedTuple):
    """Trials that are simulated together, after `prefix`."""

    trials: Sequence[Trial]
    prefix: Sequence[Trial] = ()
    is_complete: bool = False
    """`prefix` holds every call of ours that can mine before these."""


def plan_groups(
    trials: Sequence[Trial], prefix: Sequence[Trial] | None, limits: SequenceLimits, windows: Counter[str]
) -> tuple[list[TrialGroup], list[Trial]]:
    """Return the groups to simulate, and the trials that must wait.

    The first group follows `prefix`, the calls in flight, if that is known and fits `limits`. The other
    trials are simulated without the calls before them. Such a trial needs limits that account for those
    calls, or capacity in `windows`, which is by contract.
    """
    groups = []
    if prefix is not None:
        first = next(_split_sequences(build_steps([*prefix, *trials], limits), limits), [])
        if (count := sum(len(step.trials) for step in first) - len(prefix)) > 0:
            groups.append(TrialGroup(trials[:count], prefix, is_complete=True))
            windows = windows - Counter(trial.call.to for trial in trials[:count])
            trials = trials[count:]
    admitted, waiting, windows = list[Trial](), list[Trial](), windows.copy()
    for trial in trials:
        if trial.call.limits:
            admitted.append(trial)
        else:
            (admitted if windows[trial.call.to] > 0 else waiting).append(trial)
            windows[trial.call.to] -= 1
    for steps in _split_sequences(build_steps(admitted, limits), limits._replace(gas=limits.message_gas)):
        groups.append(TrialGroup([trial for step in steps for trial in step.trials]))
    return groups, waiting


def build_steps(trials: Iterable[Trial], limits: SequenceLimits) -> Iterator[Step]:
    """Pack `trials`, in order, by the gas that they are expected to use."""
    for (_, route), run in itertools.groupby(trials, lambda trial: (trial.sender, trial.route)):
        remaining = list(run)
        estimates = (BatchItem(trial.call, trial.gas_used) for trial in remaining)
        start = 0
        for items in route.pack_items(estimates, limits.message_gas, MAX_MESSAGE_BYTES):
            size = _MESSAGE_OVERHEAD_BYTES + sum(len(item.call.data) for item in items)
            yield Step(remaining[start : start + len(items)], route.compute_gas_limit(items), size)
            start += len(items)


def build_messages(steps: Iterable[Step], get_gas: Callable[[Trial], int]) -> list[Message]:
    return [
        Message(trials[0].sender, trials[0].route, [BatchItem(t.call, get_gas(t)) for t in trials])
        for trials, _, _ in steps
    ]


def fits_one_sequence(steps: Iterable[Step], limits: SequenceLimits) -> bool:
    return len(list(itertools.islice(_split_sequences(steps, limits), 2))) < 2


def _split_sequences(steps: Iterable[Step], limits: SequenceLimits) -> Iterator[list[Step]]:
    sequence: list[Step] = []
    gas = size = 0
    for step in steps:
        gas, size = gas + step.gas, size + step.size
        if sequence and (gas > limits.gas or size > MAX_SEQUENCE_BYTES or not limits.allows_several_messages):
            yield sequence
            sequence, gas, size = [], step.gas, step.size
        sequence.append(step)
    if sequence:
        yield sequence
