"""Limits the matches that each owner has in flight, so that one bad account fails one match and not fifty.

An owner with a proven shortfall for all of its matches together is limited to one. A wallet is limited to
one plus the number that it has settled, and all new wallets share a limit of one.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain

from surefill_infra.errors import Unavailable
from surefill_matcher.domain import failures
from surefill_matcher.domain.backoffs import Backoff, Kind, Scope
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.probes import Leg, list_legs, sum_legs
from surefill_matcher.domain.reservations import RESERVING, Reservation
from surefill_matcher.risk.validator import Validator
from surefill_matcher.risk.wallet_checks import WalletChecker
from surefill_matcher.store.command_loop import CommandLoop

CHECK_TIMEOUT_S = 2
"""After this, matches are posted with only the executor's simulation to protect them."""
FUNDS_TTL_S = 1
OVER_BUDGET_BACKOFF = Backoff(duration_s=3600)

_Legs = list[tuple[Order, Leg]]


class InFlightLimiter:
    def __init__(self, commands: CommandLoop, validator: Validator, wallet_checker: WalletChecker) -> None:
        self._commands, self._ledger = commands, commands.ledger
        self._validator, self._wallet_checker = validator, wallet_checker
        self._in_flight: dict[str, _Legs] = {}
        """By reservation id, from its post until its fill or release."""

    async def partition_reservations(
        self, reservations: Sequence[Reservation]
    ) -> tuple[list[str], list[str], list[str]]:
        """Return the ids of unsent reservations to post, to withdraw, and to retry later."""
        ledger, get_diagnosis = self._ledger, partial(failures.get_known_diagnosis, self._ledger)
        new = {r.id: list_legs(r, ledger.orders) for r in reservations if get_diagnosis(r) is None}
        in_flight = [legs for id, legs in self._in_flight.items() if id not in new]
        underfunded = await self._find_underfunded(list(chain(*new.values())), list(chain(*in_flight)))
        counts = Counter(key for legs in in_flight for key in self._get_limits(legs, underfunded))
        to_post, to_withdraw, to_retry = list[str](), list[str](), list[str]()
        for reservation in reservations:
            limits = self._get_limits(legs := new.get(reservation.id, []), underfunded)
            may_post = all(counts[key] < limit for key, limit in limits.items()) and await self._check_budget(
                legs
            )
            if not legs or get_diagnosis(reservation) is not None:
                to_withdraw.append(reservation.id)
                continue
            counts.update(limits.keys())  # A waiting match counts too, so that no later one overtakes it.
            (to_post if may_post else to_retry).append(reservation.id)
            if may_post and reservation.id in ledger.unsent:
                self._in_flight[reservation.id] = legs
        return to_post, to_withdraw, to_retry

    def on_commit(self, ledger: Ledger) -> None:
        for reservation in map(ledger.reservations.__getitem__, ledger.changes.reservations):
            if reservation.stage not in RESERVING:
                self._in_flight.pop(reservation.id, None)
        if ledger.changes.journal and ledger.journal.position is None:  # Orphans may never end.
            self._in_flight.clear()

    def _get_limits(self, legs: _Legs, underfunded: set[str]) -> dict[str, int]:
        """Return the limit of each owner and wallet in a match that has one."""
        limits = {order.owner: 1 for order, _ in legs if order.owner in underfunded}
        for wallet in self._ledger.wallets.filter_wallets(order.signed.action.signer for order, _ in legs):
            settled_count = self._ledger.wallets.settled[wallet]
            limits[f"wallet {wallet}" if settled_count else "new wallets"] = 1 + settled_count
        return limits

    async def _check_budget(self, legs: _Legs) -> bool:
        with contextlib.suppress(Unavailable):
            for order, _ in legs:
                if not await self._wallet_checker.is_within_budget(order.signed):
                    backoffs = {Scope(order.signed.symbol, Kind.ORDER, order.id): OVER_BUDGET_BACKOFF}
                    await self._commands.run(partial(failures.start_backoffs, backoffs=backoffs))
                    return False
            return True
        return False

    async def _find_underfunded(self, new: _Legs, in_flight: _Legs) -> set[str]:
        by_owner: dict[str, _Legs] = {order.owner: [] for order, _ in new}
        for order, leg in (*in_flight, *new):
            by_owner.get(order.owner, []).append((order, leg))
        busy_owners, underfunded = {order.owner for order, _ in in_flight}, set[str]()

        async def check_owner(owner: str, legs: _Legs) -> None:
            # A probe trades in one market. Funds that cover n times the total of each of n markets also
            # cover their sum, since spot and margin requirements are convex.
            totals = sum_legs(leg for _, leg in legs)
            market_counts = Counter(account for account, _ in {(p.subaccount_id, p.symbol) for p in totals})
            for party, total in totals.items():
                leg = total.with_amount(total.amount * market_counts[party.subaccount_id])
                if await self._validator.check_funds(leg, FUNDS_TTL_S):
                    underfunded.add(owner)
            # The shortfall is a fault only if no other match of the owner can change its funds.
            if owner in underfunded and owner not in busy_owners and len(totals) == 1:
                faults = await self._validator.find_faults(legs)
                await self._commands.run(partial(failures.cancel_invalid_orders, faults=faults))

        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(CHECK_TIMEOUT_S):
                await self._wallet_checker.classify_signers(order.signed for order, _ in new)
                # The executor's simulation is the same check for an owner with a single fill.
                await asyncio.gather(
                    *(check_owner(owner, legs) for owner, legs in by_owner.items() if legs[1:])
                )
        return underfunded
