"""Assembles the risk checks for one term of the active matcher, checks new orders, and raises the alerts."""

import asyncio
import contextlib
from collections import deque
from functools import partial

from surefill_contracts.decoder import Decoder
from surefill_executor.interface.client import ExecutorClient
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.domain.amounts import to_text
from surefill_matcher.domain.backoffs import Kind, Scope
from surefill_matcher.domain.errors import ConflictError
from surefill_matcher.domain.failures import end_backoffs, start_backoffs
from surefill_matcher.domain.markets import compute_fee
from surefill_matcher.domain.orders import Order, SignedOrder
from surefill_matcher.domain.probes import ACCOUNT_ERRORS, BAND_ERROR, INCREMENT_ERROR, Leg
from surefill_matcher.domain.trading import find_best_counterpart
from surefill_matcher.risk.failure_attribution import FailureAttribution
from surefill_matcher.risk.in_flight_limiter import FUNDS_TTL_S, InFlightLimiter
from surefill_matcher.risk.simulator import Simulator
from surefill_matcher.risk.validator import Validator
from surefill_matcher.risk.venue_errors import ScopeFinder
from surefill_matcher.risk.wallet_checks import WalletChecker
from surefill_matcher.store.command_loop import CommandLoop

CACHE_TTL_S = 10
MAX_RECHECKS_PER_SECOND = 32
MAX_MAKERS_PROBED = 4
ALERT_PERIOD_S = 600
ALERT_FAILURE_COUNT = 10
_NON_TRADER_REASONS = ("executor", "unexamined", "gas_cap", "market_halted", "backed_off")
_ROUTINE_ERRORS = {*ACCOUNT_ERRORS, BAND_ERROR, INCREMENT_ERROR}


class RiskManager:
    def __init__(
        self,
        commands: CommandLoop,
        chain: ChainReader,
        executor: ExecutorClient,
        alerts: Alerts,
        decoder: Decoder,
    ) -> None:
        self._commands, self._ledger, self._chain, self._alerts = commands, commands.ledger, chain, alerts
        self._simulator = simulator = Simulator(self._ledger, chain, executor, alerts)
        self._validator = validator = Validator(self._ledger, chain, simulator, decoder)
        self._scope_finder = scope_finder = ScopeFinder(self._ledger, simulator, validator)
        self._wallet_checker = wallet_checker = WalletChecker(self._ledger, chain, simulator)
        attribution = FailureAttribution(commands, simulator, validator, scope_finder, wallet_checker, alerts)
        self.limiter = InFlightLimiter(commands, validator, wallet_checker)
        commands.listeners += attribution.on_commit, self.limiter.on_commit
        own_steps = self._recheck_backoffs, self._update_alerts, self._refresh_caches
        self.steps = attribution.release_failed, attribution.validate_next_makers, *own_steps
        """The caller runs each of these in a loop."""
        self.unfunded_order_count = 0
        self._recheck_queue: list[Scope] = []
        self._wallet_rejected_at = -float(ALERT_PERIOD_S)
        self._failure_totals = deque([self._get_failure_totals()], maxlen=ALERT_PERIOD_S)

    async def check_order(self, signed: SignedOrder, *, by_wallet: bool) -> None:
        """Raise `ConflictError` if a new order provably cannot settle, or its wallet is over the budget."""
        self._ledger.owners.check_not_suspended(signed.action.owner, self._chain.now())
        with contextlib.suppress(Unavailable):
            order = Order(signed, self._ledger.last_order_seq + 1, created_at=0, filled_before=0, filled=0)
            await self._update_backoffs(order)
            await self._check_funds(order)
        await self._wallet_checker.classify_signers([signed], refresh=by_wallet)
        if not await self._wallet_checker.is_within_budget(signed):
            self._wallet_rejected_at = self._chain.now()
            raise ConflictError(
                "is a contract with no fill here yet whose signature check is not provably predictable, and"
                " the gas budget for such signers is spent; sign with a plain session key, or retry later",
                field="action_json.signer",
            )

    async def _update_backoffs(self, order: Order) -> None:
        """Probe before matching where a failed match would come too late to protect an order."""
        validator, party = self._validator, order.signed.party
        if self._ledger.backoffs.is_halted(party.symbol):
            leg = Leg(
                party, order.size, validator.valid_prices.get(party.symbol, order.signed.terms.limit_price)
            )
            if None in await validator.run_probes(leg, validator.list_counterparties(party)):
                await self._commands.run(partial(end_backoffs, scopes=[Scope(party.symbol, Kind.MARKET)]))
        for _ in range(MAX_MAKERS_PROBED):
            if not (maker := find_best_counterpart(self._ledger, order)):
                break
            # The cap hides empty accounts, whose matches would reserve the makers that reducing orders need.
            is_capped = Scope(party.symbol, Kind.CAPPED_ORDER, maker.id) in self._ledger.backoffs
            if not (is_capped or order.signed.post_only):
                break
            if not (
                found := await self._scope_finder.find_backoffs(order, maker, min(order.size, maker.free))
            ):
                break
            await self._commands.run(partial(start_backoffs, backoffs=found))

    async def _check_funds(self, order: Order) -> None:
        signed, market = order.signed, self._ledger.markets.get(order.signed.symbol)
        maker = find_best_counterpart(self._ledger, order)
        price = (maker or order).signed.terms.limit_price
        bps = min(market.maker_fee_bps, market.taker_fee_bps) if market else 0
        min_fee = compute_fee(bps, price=price, amount=order.size, worst_fee=signed.terms.worst_fee)
        # A taker reserves other traders' orders until it fails, so its result must be more recent.
        ttl_s = FUNDS_TTL_S if maker else CACHE_TTL_S
        if shortfall := await self._validator.check_funds(
            Leg(signed.party, order.size, price, min_fee), ttl_s
        ):
            self.unfunded_order_count += 1
            problem = f"insufficient_funds: {shortfall}; fund it, or send a smaller order"
            raise ConflictError(problem, field="action_json.subaccount_id")

    async def _recheck_backoffs(self) -> None:
        """End each backoff whose probe no longer fails with its error. Halts go first, then round-robin."""
        await asyncio.sleep(1)
        backoffs, markets = self._ledger.backoffs.copy(), self._ledger.markets
        probes = {scope: b.probe for scope, b in backoffs.items() if b.probe and scope.symbol in markets}
        queue = [scope for scope in self._recheck_queue if scope in probes] or list(probes)
        due = [scope for scope in probes if scope.kind is Kind.MARKET] + queue[:MAX_RECHECKS_PER_SECOND]
        due, self._recheck_queue = list(dict.fromkeys(due)), queue[MAX_RECHECKS_PER_SECOND:]
        checks = [(scope, probes[scope], True) for scope in due]
        checks += [(scope, control, False) for scope in due if (control := backoffs[scope].control)]
        reverts = await self._simulator.run_probes([probe for _, probe, _ in checks])
        if ended := [
            scope
            for (scope, _, must_fail), revert in zip(checks, reverts, strict=True)
            if must_fail != (revert is not None and revert[:4] == backoffs[scope].revert[:4])
        ]:
            await self._commands.run(partial(end_backoffs, scopes=ended))

    async def _update_alerts(self) -> None:
        await asyncio.sleep(1)
        halt_causes, skip_causes = dict[str, str](), dict[str, str]()
        for scope, backoff in self._ledger.backoffs.items():
            if backoff.probe and backoff.revert[:4] not in _ROUTINE_ERRORS:
                causes = halt_causes if scope.kind is Kind.MARKET else skip_causes
                causes[scope.symbol] = f"fills fail with {self._validator.get_error_name(backoff.revert)}"
        for symbol, market in self._ledger.markets.items():
            self._alerts.update_alert("market_halted", symbol, halt_causes.get(symbol))
            self._alerts.update_alert("orders_skipped", symbol, skip_causes.get(symbol))
            cause = f"lot = {to_text(market.lot)} in MARKETS_FILE is not a multiple of the venue's increment"
            is_invalid = market in self._scope_finder.markets_with_invalid_lot
            self._alerts.update_alert("lot_invalid", symbol, cause if is_invalid else None)
        self._failure_totals.append(totals := self._get_failure_totals())
        count, gas = (last - first for first, last in zip(self._failure_totals[0], totals, strict=True))
        cause = f"{count} matches failed in ten minutes and wasted {gas} gas; /v1/owners lists the owners"
        self._alerts.update_alert(
            "traders_failing", "books", cause if count >= ALERT_FAILURE_COUNT or gas else None
        )
        cause = "a new wallet was refused, since the gas budget for unpredictable wallets is spent"
        is_recent = self._chain.now() - self._wallet_rejected_at < ALERT_PERIOD_S
        self._alerts.update_alert("new_wallets_refused", "books", cause if is_recent else None)

    async def _refresh_caches(self) -> None:
        await asyncio.sleep(CACHE_TTL_S)
        self._validator.clear_cache()
        self._wallet_checker.plain_keys.clear()
        await self._simulator.refresh_sender()

    def _get_failure_totals(self) -> tuple[int, int]:
        totals = [
            total for reason, total in self._ledger.owners.totals.items() if reason not in _NON_TRADER_REASONS
        ]
        return sum(total.failures for total in totals), sum(total.wasted_gas for total in totals)
