"""Simulates calls after those in flight, until each has run with the gas limit that will be signed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from surefill_executor.chain.simulator import Environment, SequenceRejectedError, Simulator
from surefill_executor.domain import preflight_results, sequences
from surefill_executor.domain.gas_limits import GasLimits, Trial, is_same_function
from surefill_executor.domain.preflight_results import Rejection
from surefill_executor.domain.sequences import Message, SequenceLimits, TrialGroup
from surefill_executor.domain.simulation import BatchReverted, Failed, Passed, SimulationResult
from surefill_executor.sending.pending_calls import Prefix
from surefill_infra.errors import Unavailable

MAX_ROUNDS = 48
"""Calls that are undecided after this many round trips wait, and resume from the cached limits."""


@dataclass(slots=True)
class SearchResult:
    passed: list[Trial] = field(default_factory=list)
    """In the order in which they must be signed."""
    failed: list[Trial] = field(default_factory=list)
    """A failure may be caused by other calls of ours, so it is not yet a rejection."""
    rejections: list[Rejection] = field(default_factory=list)
    outages: dict[int, Unavailable] = field(default_factory=dict)
    """By `seq`."""
    waiting: list[Trial] = field(default_factory=list)
    """They were not simulated, because too much is in flight."""
    is_complete: bool = True
    """Each of `passed` was simulated after every call of ours that can mine before it."""


@dataclass(frozen=True, slots=True)
class _Runs:
    """One call's results in one round."""

    signed: SimulationResult | None
    """With its candidate limit, after all calls in flight."""
    ample: SimulationResult | None
    """With ample gas, after the same calls."""
    ordered: SimulationResult | None
    """With its candidate limit, after only the calls that are certain to mine before it."""


class GasSearch:
    """One search. Each round is one round trip, and repeats only the groups in which something changed."""

    def __init__(
        self, simulator: Simulator, gas_limits: GasLimits, environment: Environment, sequence_gas: int
    ) -> None:
        self._simulator, self._gas_limits, self._environment = simulator, gas_limits, environment
        self._sequence_gas, self._result = sequence_gas, SearchResult()

    async def run(
        self, trials: Sequence[Trial], prefix: Prefix | None, windows: Counter[str]
    ) -> SearchResult:
        """Search the gas limits of `trials`. See `plan_groups` for `windows`.

        `prefix` is None to simulate without the calls in flight.
        """
        result, indexes = self._result, {trial.call.seq: index for index, trial in enumerate(trials)}
        for _ in range(MAX_ROUNDS):
            limits = SequenceLimits(
                self._sequence_gas, self._environment.max_gas, self._simulator.allows_several_messages
            )
            groups, waiting = sequences.plan_groups(trials, prefix and prefix.trials, limits, windows)
            undecided: list[Trial] = []
            for group, runs in zip(groups, await self._simulate_groups(groups, prefix, limits), strict=True):
                remaining, is_decided = self._evaluate_group(group, runs, limits)
                if not is_decided:
                    undecided += remaining
                    continue
                result.passed += remaining
                result.is_complete &= group.is_complete
                windows = windows - Counter(trial.call.to for trial in remaining)
                if prefix and group.is_complete:
                    prefix = prefix._replace(ordered=[*prefix.ordered, *remaining])
            self._gas_limits.record_trials(t for t in (*result.passed, *undecided) if t.limit)
            trials = sorted([*undecided, *waiting], key=lambda trial: indexes[trial.call.seq])
            if not undecided:
                break
            create_trial = self._gas_limits.create_trial
            trials = [t if t.limit else create_trial(t.call, t.sender, t.route) for t in trials]
        result.waiting = list(trials)
        result.passed.sort(key=lambda trial: indexes[trial.call.seq])
        return result

    async def _simulate_groups(
        self, groups: Sequence[TrialGroup], prefix: Prefix | None, limits: SequenceLimits
    ) -> list[list[_Runs]]:
        plans = [self._build_sequences(group, prefix, limits) for group in groups]
        requested = [messages for plan in plans for messages in plan if messages]
        responses = iter(await self._simulator.run_sequences(requested, self._environment))
        runs = []
        for group, plan in zip(groups, plans, strict=True):
            count, columns = len(group.trials), list[Sequence[SimulationResult | None]]()
            for messages in plan:
                response = next(responses) if messages else None
                columns.append(response[-count:] if isinstance(response, list) else [response] * count)
            runs.append(list(map(_Runs, *columns)))
        return runs

    def _build_sequences(
        self, group: TrialGroup, prefix: Prefix | None, limits: SequenceLimits
    ) -> list[list[Message]]:
        """Return the sequence for each field of `_Runs`. One that is not needed is empty."""
        max_gas, trials = self._environment.max_gas, group.trials
        candidates = {trial.call.seq for trial in trials}

        def get_limit(trial: Trial) -> int:
            return trial.get_limit(max_gas)

        def get_ample_gas(trial: Trial) -> int:
            return trial.get_ample_gas(max_gas) if trial.call.seq in candidates else get_limit(trial)

        steps = list(sequences.build_steps([*group.prefix, *trials], limits))
        signed, ample, ordered = list[Message](), list[Message](), list[Message]()
        if any(trial.limit for trial in trials):
            signed = sequences.build_messages(steps, get_limit)
            if prefix and prefix.unordered and group.is_complete:
                ordered_steps = sequences.build_steps([*prefix.ordered, *trials], limits)
                ordered = sequences.build_messages(ordered_steps, get_limit)
        if any(trial.is_compared for trial in trials):
            ample = sequences.build_messages(steps, get_ample_gas)
        return [signed, ample, ordered]

    def _evaluate_group(
        self, group: TrialGroup, runs: Sequence[_Runs], limits: SequenceLimits
    ) -> tuple[list[Trial], bool]:
        """Return the trials that may still pass, and whether this round was exactly what they will sign."""
        result, first = self._result, runs[0]
        if any(isinstance(run, SequenceRejectedError) for run in (first.signed, first.ample, first.ordered)):
            if self._simulator.allows_several_messages == limits.allows_several_messages:
                gas = sum(trial.gas_used for trial in (*group.prefix, *group.trials))
                self._sequence_gas = max(1, min(self._sequence_gas, gas // 2))
            return list(group.trials), False
        remaining, is_decided = [], True
        is_sendable, max_gas = self._gas_limits.is_sendable, self._environment.max_gas
        diverged: Trial | None = None
        for trial, run in zip(group.trials, runs, strict=True):
            call, reference = trial.call, run.ample or run.signed
            if outage := _find_outage(run):
                result.outages[call.seq] = outage
            elif isinstance(reference, Failed) and not run.ample and not reference.revert_data:
                trial.is_compared, is_decided = True, False
                remaining.append(trial)
            elif not isinstance(reference, Passed) or not is_sendable(trial, reference, max_gas):
                result.failed.append(trial)
                is_decided &= isinstance(reference, Failed) and not isinstance(run.signed, Passed)
            elif not self._gas_limits.fit_limit(trial, reference.gas_used):
                remaining.append(trial)
                diverged, is_decided = diverged or trial, False
            elif run.signed and run.ample and not reference.has_same_effect(run.signed):
                # After the first difference the two runs have different states, which may explain others.
                diverged, is_decided = diverged or trial, False
                if not is_same_function(call, diverged.call) or self._raise_limit(trial, diverged):
                    remaining.append(trial)
            elif run.ordered and not diverged and not is_sendable(trial, run.ordered, max_gas):
                result.failed.append(trial)
                is_decided = False
            else:
                trial.has_shown_logs = reference.logs is not None
                remaining.append(trial)
        return remaining, is_decided

    def _raise_limit(self, trial: Trial, diverged: Trial) -> bool:
        """Return False if `trial` is rejected, because no limit that it may have is enough."""
        if trial is not diverged and not diverged.is_raised:
            return True
        if self._gas_limits.raise_limit(trial, trial.get_ample_gas(self._environment.max_gas)):
            return True
        if trial is diverged:
            self._result.rejections.append(
                preflight_results.reject_too_large(trial.call, f"over {trial.limit} gas")
            )
        return trial is not diverged


def _find_outage(runs: _Runs) -> Unavailable | None:
    """Return any node error in `runs`. A Batcher revert is a failure instead: a permission may be revoked."""
    for run in (runs.signed, runs.ample, runs.ordered):
        if isinstance(run, Unavailable) and not isinstance(run, BatchReverted):
            return run
    return None
