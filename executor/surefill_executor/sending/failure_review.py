"""Gathers the evidence about calls that failed a simulation, and applies `decide_failure`."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from surefill_executor.chain import requirements
from surefill_executor.chain.requirements import Requirement
from surefill_executor.chain.simulator import Environment
from surefill_executor.domain import preflight_results, sequences
from surefill_executor.domain.failures import FailureDecision, FailureEvidence, FailureRecord, decide_failure
from surefill_executor.domain.gas_limits import Trial
from surefill_executor.domain.preflight_results import WAITS_FOR_CALLS_DETAIL, PreflightResult
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.sequences import SEQUENCE_GAS, Message, SequenceLimits
from surefill_executor.domain.simulation import SimulationResult
from surefill_executor.sending.simulation_services import SimulationServices
from surefill_executor.sending.work_queue import Claim
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable

MAX_INTERLEAVED_RUNS = 512
"""Bounds one review: failed calls, times keys, times calls in flight."""

_RunsByKey: TypeAlias = dict[str, Sequence[SimulationResult]]
"""One call's results for each key. The first of each ran alone."""


class FailureReviewer:
    def __init__(
        self, sender: str, permissions: Sequence[Requirement], services: SimulationServices, alerts: Alerts
    ) -> None:
        self._sender, self._permissions, self._services, self._alerts = sender, permissions, services, alerts
        self._rejecting_contracts: set[str] = set()

    def report_accepted(self, contracts: Iterable[str]) -> None:
        """Clear `key_unauthorized` once every contract that rejected this key has accepted a call from it."""
        self._rejecting_contracts.difference_update(contracts)
        if not self._rejecting_contracts:
            self._alerts.clear_alert("key_unauthorized", self._sender)

    def _report_unauthorized(self, contract: str, cause: str) -> None:
        self._rejecting_contracts.add(contract)
        self._alerts.raise_alert("key_unauthorized", self._sender, cause)

    async def review_failures(
        self,
        failed: Sequence[Trial],
        accepted: Sequence[Trial],
        unfunded: Sequence[Trial],
        claim: Claim,
        environment: Environment,
    ) -> PreflightResult:
        """Reject or defer each of `failed`.

        `accepted` are the calls of `claim` that will be signed now, and `unfunded` those that await funds.
        """
        services, pending_calls, head = self._services, self._services.pending_calls, environment.head
        result = PreflightResult(deferred={trial.call.seq: WAITS_FOR_CALLS_DETAIL for trial in failed})
        revoked, unmined = await asyncio.gather(
            self._find_revoked(failed, environment), pending_calls.find_unmined(claim.snapshot, head)
        )
        result.deferred |= revoked
        prefix = await pending_calls.load_prefix(self._sender, claim.snapshot, unmined, head, SEQUENCE_GAS)
        seqs = [await pending_calls.find_oldest_seq(claim.snapshot, unmined), *(t.call.seq for t in accepted)]
        oldest_seq, horizon_seq = min(filter(None, seqs), default=None), claim.newest_seq
        records = {
            t.call.seq: services.failures.setdefault(t.call.seq, FailureRecord(horizon_seq)) for t in failed
        }
        blocked = {seq for seq, record in records.items() if record.is_blocked(oldest_seq)}
        in_flight = prefix and self._build_messages(
            [*prefix.trials, *accepted], len(blocked) * len(claim.work.keys), environment
        )
        later = self._build_messages(unfunded, len(failed) * len(claim.work.keys), environment) or []
        probes = {
            trial.call.seq: self._build_probes(trial, [*earlier, *later], claim.work.keys, environment)
            for trial in failed
            if trial.call.seq not in revoked
            and (earlier := in_flight if trial.call.seq in blocked else []) is not None
        }
        runs = await self._run_probes(probes, environment)
        viable_seqs = [
            seq for seq, record in services.failures.items() if record.is_viable and seq not in runs
        ]
        viable_seq = min(viable_seqs, default=claim.newest_seq)
        for trial in failed:
            seq, record = trial.call.seq, records[trial.call.seq]
            if seq in runs:
                evidence = FailureEvidence(
                    sender=self._sender,
                    passing_keys=self._find_passing_keys(trial, runs[seq], None, environment),
                    passing_alone_keys=self._find_passing_keys(trial, runs[seq], 1, environment),
                    is_blocked=seq in blocked,
                    has_unclaimed_calls=claim.work.unsigned_count > len(claim.calls),
                    has_earlier_viable_call=viable_seq < seq,
                )
                self._apply_decision(trial, record, evidence, runs[seq], environment, result)
                viable_seq = min(viable_seq, seq) if record.is_viable else viable_seq
            record.is_first_failure = False
        return result

    def _apply_decision(
        self,
        trial: Trial,
        record: FailureRecord,
        evidence: FailureEvidence,
        runs: _RunsByKey,
        environment: Environment,
        result: PreflightResult,
    ) -> None:
        call, alone, decision = trial.call, runs[self._sender][0], decide_failure(record, evidence)
        record.is_viable = bool(evidence.passing_keys)
        outage = next((run for each in runs.values() for run in each if isinstance(run, Unavailable)), None)
        if outage or isinstance(alone, Unavailable):
            result.deferred[call.seq] = str(outage)
        elif decision is not FailureDecision.WAIT:
            gas = _get_probe_gas(trial, environment)
            rejection = preflight_results.explain_failure(call, alone, gas, self._services.decoder)
            if decision is FailureDecision.REJECT:
                result.rejections.append(rejection)
                del result.deferred[call.seq]
            else:
                other_key = min(evidence.passing_alone_keys)
                cause = (
                    f"{call.to} rejects a call from this key that {other_key} can make: {rejection.detail}"
                )
                result.deferred[call.seq] = cause
                self._report_unauthorized(call.to, cause)

    async def _find_revoked(self, failed: Sequence[Trial], environment: Environment) -> dict[int, str]:
        """Return the cause for each call that needs a revoked permission, by `seq`.

        Such a call stays queued.
        """
        targets = [(trial.call, {trial.call.to, trial.route.get_caller(self._sender)}) for trial in failed]
        relevant = [p for p in self._permissions if any(p.permits in each for _, each in targets)]
        revoked: dict[int, str] = {}
        for permission in await requirements.find_unmet(
            self._services.nodes, relevant, environment.block_tag
        ):
            calls = [call for call, each in targets if permission.permits in each]
            revoked |= {call.seq: permission.problem for call in calls}
            for contract in {call.to for call in calls}:
                self._report_unauthorized(contract, permission.problem)
        return revoked

    def _build_messages(
        self, in_flight: Sequence[Trial], probe_count: int, environment: Environment
    ) -> list[Message] | None:
        """Return one message per call, or None if running each probe after each would exceed the limits."""
        limits = SequenceLimits(SEQUENCE_GAS // 2, environment.max_gas, allows_several_messages=True)
        is_possible = self._services.simulator.allows_several_messages
        if not is_possible or len(in_flight) * probe_count > MAX_INTERLEAVED_RUNS:
            return None
        steps = [step for trial in in_flight for step in sequences.build_steps([trial], limits)]
        if not sequences.fits_one_sequence(steps, limits):
            return None
        return sequences.build_messages(steps, lambda trial: trial.get_limit(environment.max_gas))

    def _build_probes(
        self, trial: Trial, earlier: Sequence[Message], keys: Sequence[str], environment: Environment
    ) -> dict[str, list[Message]]:
        """Return a sequence for each key that the contract can distinguish. A failed run changes no state."""
        item, probes = BatchItem(trial.call, _get_probe_gas(trial, environment)), {}
        for key in {trial.route.get_caller(key): key for key in (*keys, self._sender)}.values():
            probe = Message(key, trial.route, [item])
            probes[key] = [probe, *(each for message in earlier for each in (message, probe))]
        return probes

    async def _run_probes(
        self, probes: Mapping[int, Mapping[str, Sequence[Message]]], environment: Environment
    ) -> dict[int, _RunsByKey]:
        requested = [(seq, key) for seq, by_key in probes.items() for key in by_key]
        responses = await self._services.simulator.run_sequences(
            [probes[s][k] for s, k in requested], environment
        )
        runs: dict[int, _RunsByKey] = {seq: {} for seq in probes}
        for (seq, key), response in zip(requested, responses, strict=True):
            runs[seq][key] = response[::2] if isinstance(response, list) else [response]
        return runs

    def _find_passing_keys(
        self, trial: Trial, runs: _RunsByKey, run_count: int | None, environment: Environment
    ) -> list[str]:
        """Return the keys with which one of the first `run_count` runs passed."""
        is_sendable, max_gas = self._services.gas_limits.is_sendable, environment.max_gas
        return [
            key for key, each in runs.items() if any(is_sendable(trial, r, max_gas) for r in each[:run_count])
        ]


def _get_probe_gas(trial: Trial, environment: Environment) -> int:
    return replace(trial, limit=trial.call.policy.min_gas).get_ample_gas(environment.max_gas)
