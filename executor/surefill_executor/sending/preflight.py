"""Partitions claimed calls into those to sign, those to reject, and those to retry."""

import asyncio
import contextlib
import operator
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from surefill_contracts import lens
from surefill_executor.chain.data_costs import DataPrice
from surefill_executor.chain.simulator import Environment
from surefill_executor.domain import preflight_results, routes
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.gas_limits import Trial
from surefill_executor.domain.limits import LimitDecision, LimitKey
from surefill_executor.domain.preflight_results import WAITS_FOR_CALLS_DETAIL, PreflightResult
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.sequences import SEQUENCE_GAS
from surefill_executor.journal.in_flight import Snapshot
from surefill_executor.sending.failure_review import FailureReviewer
from surefill_executor.sending.gas_search import GasSearch
from surefill_executor.sending.pending_calls import Prefix
from surefill_executor.sending.simulation_services import SimulationServices
from surefill_executor.sending.work_queue import Claim
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.evm.transaction import Fees

ALERT_AFTER_S = 10
MAX_EARLY_CALLS = 64
"""A larger claim waits for the head, since one failure in it would have it simulated twice."""


class EarlyPass(NamedTuple):
    """Calls that passed on the node's latest block, before the head was known."""

    trials: Sequence[Trial]
    price: DataPrice
    assumed_nonce: int | None
    """The key's mined nonce, if the simulation depends on it."""
    is_complete: bool
    """They ran after every call in flight."""
    fees: Fees


class Preflight:
    def __init__(
        self, sender: str, services: SimulationServices, reviewer: FailureReviewer, alerts: Alerts
    ) -> None:
        self._sender, self._services, self._reviewer, self._alerts = sender, services, reviewer, alerts
        self._outage_since: float | None = None
        self._ambiguous_seqs: set[int] = set()
        self._unreadable_contracts: set[str] = set()
        """Those that do not report a balance. Their calls are handled as if they had no limits."""

    async def simulate_early(
        self, calls: Sequence[StoredCall], snapshot: Snapshot, environment: Environment, nonce: int
    ) -> EarlyPass | None:
        """Simulate a small claim without waiting for the head. `nonce` is the key's last known mined nonce.

        Return None unless all pass. A failure may come from a node that lags, so `run` simulates again.
        """
        services = self._services
        if len(calls) > MAX_EARLY_CALLS or any(call.value or call.policy.must_be_unique for call in calls):
            return None
        trials = self._create_trials(calls)
        gas = _get_sequence_gas(trials, environment)
        unmined = services.pending_calls.guess_unmined(snapshot, self._sender, nonce)
        prefix = await services.pending_calls.load_prefix(
            self._sender, snapshot, unmined, environment.head, gas
        )
        shares_limits = bool(services.in_flight.get_keys_to_read(map(_get_call_and_caller, trials)))
        if shares_limits and prefix is None:
            return None
        search = GasSearch(services.simulator, services.gas_limits, environment, gas)
        result, price = await asyncio.gather(
            search.run(trials, prefix, services.in_flight.get_windows(calls)), self._get_data_price()
        )
        if len(result.passed) < len(calls) or (shares_limits and not result.is_complete):
            return None
        has_own = any(transaction.sender == self._sender for transaction in snapshot.transactions)
        return (
            EarlyPass(result.passed, price, nonce if has_own else None, result.is_complete, environment.fees)
            if isinstance(price, DataPrice)
            else None
        )

    def accept_early(
        self, early: EarlyPass, claim: Claim, environment: Environment
    ) -> PreflightResult | None:
        """Return None unless all of `early` can be signed. Otherwise mark its calls as in flight."""
        if not self._is_current(early, environment):
            return None
        result, calls = PreflightResult(), {call.seq: call for call in claim.calls}
        for trial in early.trials:
            trial.call = calls[trial.call.seq]
        self._select_affordable(early.trials, early.price, environment, result)
        if len(result.items) < len(calls):
            return None
        for trial in early.trials:
            self._services.in_flight.add_call(*_get_call_and_caller(trial))
        self._report_outages([])
        return result

    def _is_current(self, early: EarlyPass, environment: Environment) -> bool:
        """Return False if the fees have moved, or another key has since admitted a call that may conflict."""
        in_flight, calls = self._services.in_flight, [trial.call for trial in early.trials]
        fee_change_wei = abs(environment.fees.max_fee_wei - early.fees.max_fee_wei)
        # An eighth is what the base fee can move before the transaction mines anyway.
        if 8 * fee_change_wei > early.fees.max_fee_wei and not all(c.policy.is_status_only for c in calls):
            return False
        return early.is_complete or not (
            in_flight.get_keys_to_read(map(_get_call_and_caller, early.trials))
            or Counter(call.to for call in calls if not call.limits) - +in_flight.get_windows(calls)
        )

    async def run(self, claim: Claim, environment: Environment) -> PreflightResult:
        """Simulate `claim` and mark its calls as in flight.

        The caller must remove those that it does not sign.
        """
        services, result = self._services, PreflightResult()
        trials = self._create_trials(claim.calls)
        gas = _get_sequence_gas(trials, environment)
        values, prefix, price = await asyncio.gather(
            self._fetch_limits(trials, environment),
            self._load_prefix(trials, claim.snapshot, environment, gas),
            self._get_data_price(),
        )
        if isinstance(price, Unavailable):
            self._report_outages([price])
            raise price
        if any(trial.call.limits and trial.call.to in self._unreadable_contracts for trial in trials):
            return await self.run(claim, environment)
        windows = services.in_flight.get_windows(claim.calls)
        claimed, trials = trials, self._admit_trials(trials, values, environment, result)
        failed: list[Trial] = []
        while trials:
            search = GasSearch(services.simulator, services.gas_limits, environment, gas)
            found = await search.run(trials, prefix, windows)
            failed += found.failed
            result.rejections += found.rejections
            result.deferred |= {trial.call.seq: WAITS_FOR_CALLS_DETAIL for trial in found.waiting}
            result.deferred |= {seq: str(outage) for seq, outage in found.outages.items()}
            self._report_outages(list(found.outages.values()))
            trials = self._select_affordable(found.passed, price, environment, result)
            # A call that was simulated after one which will not be signed is simulated again.
            if all(map(operator.is_, trials, found.passed)):
                break
        if failed:
            unfunded = [trial for trial in claimed if trial.call.seq in result.unaffordable]
            review = await self._reviewer.review_failures(failed, trials, unfunded, claim, environment)
            result.rejections += review.rejections
            result.deferred |= review.deferred
        for call in claim.calls:
            if call.expiry < environment.head.timestamp and call.seq in result.deferred:
                del result.deferred[call.seq]
                result.rejections.append(preflight_results.reject_expired(call))
        return result

    def _create_trials(self, calls: Sequence[StoredCall]) -> list[Trial]:
        """Return a trial for each call, grouped by route as they will be in transactions."""
        services, trials = self._services, []
        for call in sorted(calls, key=lambda call: call.policy.batched != calls[0].policy.batched):
            if call.to in self._unreadable_contracts:
                call = call._replace(limits=())
            trial = services.gas_limits.create_trial(
                call, self._sender, routes.select_route(call, services.batched)
            )
            trial.is_compared |= call.seq in services.failures
            trials.append(trial)
        return trials

    async def _get_data_price(self) -> DataPrice | Unavailable:
        try:
            return await self._services.data_costs.get_price(self._sender)
        except Unavailable as outage:
            return outage

    async def _fetch_limits(self, trials: Sequence[Trial], environment: Environment) -> dict[LimitKey, int]:
        with contextlib.suppress(Unavailable):
            if keys := self._services.in_flight.get_keys_to_read(map(_get_call_and_caller, trials)):
                words = await lens.fetch_words(self._services.nodes, keys, environment.head.number)
                tokens = {t.call.to for t in trials for limit in t.call.limits if limit.kind != "used"}
                unreadable = {key[0] for key, word in zip(keys, words, strict=True) if word is None}
                self._unreadable_contracts |= tokens & unreadable
                return {key: word or 0 for key, word in zip(keys, words, strict=True)}
        return {}

    async def _load_prefix(
        self, trials: Sequence[Trial], snapshot: Snapshot, environment: Environment, gas: int
    ) -> Prefix | None:
        """Load the calls in flight. Skip that if all `trials` have limits and exceed one sequence's `gas`."""
        if all(trial.call.limits for trial in trials) and sum(trial.gas_used for trial in trials) > gas:
            return None
        pending_calls, head = self._services.pending_calls, environment.head
        unmined = await pending_calls.find_unmined(snapshot, head)
        return await pending_calls.load_prefix(self._sender, snapshot, unmined, head, gas)

    def _admit_trials(
        self,
        trials: Sequence[Trial],
        values: dict[LimitKey, int],
        environment: Environment,
        result: PreflightResult,
    ) -> list[Trial]:
        admitted, ambiguous_seqs, spendable_wei = [], set(), environment.balance_wei
        unaffordable_gas = self._services.unaffordable_gas
        for trial in trials:
            call, caller = _get_call_and_caller(trial)
            min_cost_wei = call.value + unaffordable_gas.get(call.seq, 0) * environment.fees.max_fee_wei
            if min_cost_wei and min_cost_wei >= spendable_wei:
                result.defer_unaffordable(call, min_cost_wei + 1)
            elif (fit := self._services.in_flight.admit_call(call, caller, values)) is LimitDecision.SEND:
                admitted.append(trial)
                spendable_wei -= call.value
            elif fit is LimitDecision.FITS_TWICE and call.seq in self._ambiguous_seqs:
                result.rejections.append(preflight_results.reject_without_id(call))
            else:
                # An ambiguous call is checked again, since the fills before it may still be unmined.
                ambiguous_seqs |= {call.seq} if fit is LimitDecision.FITS_TWICE else set()
                result.deferred[call.seq] = "it waits for calls in flight that use the same order or balance"
        self._ambiguous_seqs = (
            self._ambiguous_seqs.difference(trial.call.seq for trial in trials) | ambiguous_seqs
        )
        return admitted

    def _select_affordable(
        self, trials: Sequence[Trial], price: DataPrice, environment: Environment, result: PreflightResult
    ) -> list[Trial]:
        """Set `result.items` to the trials that can be signed, and return those trials."""
        result.items = []
        selected, fee_wei, spendable_wei = [], environment.fees.max_fee_wei, environment.balance_wei
        for trial in trials:
            assert trial.limit
            call, route = trial.call, trial.route
            item = BatchItem(
                call, trial.limit, *price.compute_cost(call.data, trial.limit), trial.has_shown_logs
            )
            if call.expiry < environment.head.timestamp:
                result.rejections.append(preflight_results.reject_expired(call))
            elif item.data_gas and route.compute_gas_limit([item]) > environment.max_gas:
                result.rejections.append(preflight_results.reject_too_large(call, f"{trial.gas_used} gas"))
            elif (cost_wei := routes.compute_max_cost_wei(route, [item], fee_wei)) > spendable_wei:
                result.defer_unaffordable(call, cost_wei)
                self._services.unaffordable_gas[call.seq] = route.compute_gas_limit([item])
            else:
                spendable_wei -= cost_wei - route.compute_gas_limit([]) * fee_wei
                selected.append(trial)
                result.items.append(item)
        self._reviewer.report_accepted(trial.call.to for trial in selected)
        return selected

    def _report_outages(self, outages: Sequence[Unavailable]) -> None:
        """Alert on lasting `outages`.

        A node that serves blocks and no simulations otherwise looks healthy.
        """
        now = time.monotonic()
        self._outage_since = (self._outage_since or now) if outages else None
        is_lasting = now - (self._outage_since or now) > ALERT_AFTER_S
        self._alerts.update_alert("node_down", "simulation", str(outages[0]) if is_lasting else None)


def _get_call_and_caller(trial: Trial) -> tuple[StoredCall, str]:
    return trial.call, trial.route.get_caller(trial.sender)


def _get_sequence_gas(trials: Sequence[Trial], environment: Environment) -> int:
    """Return a sequence's gas. It bounds the calls in flight that have no limits, so it must fill a block."""
    has_limits = all(trial.call.limits for trial in trials)
    return SEQUENCE_GAS if has_limits else max(SEQUENCE_GAS, environment.head.gas_limit // 2)
