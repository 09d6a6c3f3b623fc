"""Diagnoses each failed settlement and releases its reservation. After a fault, validates the next makers."""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from surefill_executor.interface.wire import Reason, State
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.tasks import Wakeup
from surefill_matcher.domain import failures
from surefill_matcher.domain.failures import Cause, Diagnosis
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import Order, Party
from surefill_matcher.domain.probes import Leg, list_legs
from surefill_matcher.domain.reservations import Reservation, Stage, build_match
from surefill_matcher.risk.simulator import Simulator
from surefill_matcher.risk.validator import Validator
from surefill_matcher.risk.venue_errors import ScopeFinder
from surefill_matcher.risk.wallet_checks import WalletChecker
from surefill_matcher.store.command_loop import CommandLoop

MAX_CONCURRENT_DIAGNOSES = 32
DIAGNOSIS_TIMEOUT_S = 5
MAX_MAKERS_PER_ROUND = 128


@dataclass
class FailureAttribution:
    commands: CommandLoop
    simulator: Simulator
    validator: Validator
    scope_finder: ScopeFinder
    wallet_checker: WalletChecker
    alerts: Alerts
    _sides_to_validate: dict[tuple[str, bool], None] = field(default_factory=dict)
    _failure_wakeup: Wakeup = field(default_factory=Wakeup)
    _fault_wakeup: Wakeup = field(default_factory=Wakeup)

    def on_commit(self, ledger: Ledger) -> None:
        if any(ledger.reservations[id].stage is Stage.FAILED for id in ledger.changes.reservations):
            self._failure_wakeup.set()

    async def release_failed(self) -> None:
        async with self.commands.lock_ledger() as ledger:
            failed = (r for r in ledger.reservations.values() if r.stage is Stage.FAILED)
            batch = list(itertools.islice(failed, MAX_CONCURRENT_DIAGNOSES))
            releases = [self._release(r, {id: ledger.orders[id] for id in r.amounts}) for r in batch]
        await (asyncio.gather(*releases) if releases else self._failure_wakeup.wait(60))

    async def validate_next_makers(self) -> None:
        """Many accounts can be emptied at once, so each round with a fault is followed by a larger one."""
        if not self._sides_to_validate:
            return await self._fault_wakeup.wait(60)
        (symbol, is_bid), _ = self._sides_to_validate.popitem()
        ledger, maker_count = self.commands.ledger, 4
        while True:
            makers: dict[tuple[Party, str], Order] = {}
            for order in (
                ledger.orders[id] for id in ledger.books[symbol].get_side(is_bid) if id not in ledger.faults
            ):
                makers.setdefault((order.signed.party, order.signed.action.signer), order)
                if len(makers) == maker_count:
                    break
            orders = {order.id: order for order in makers.values()}
            legs = [(o, Leg(o.signed.party, o.free, o.signed.terms.limit_price)) for o in orders.values()]
            if not (faults := await self.validator.find_faults(legs) if legs else []):
                return None
            # A match made during the validation may have used the funds that the order seems to lack.
            faults = [f for f in faults if ledger.orders.get(f.order_id) == orders[f.order_id]]
            await self.commands.run(partial(failures.cancel_invalid_orders, faults=faults))
            maker_count = min(4 * maker_count, MAX_MAKERS_PER_ROUND)

    async def _release(self, failed: Reservation, orders: Mapping[str, Order]) -> None:
        ledger, was_mined = self.commands.ledger, failed.state == State.REVERTED
        diagnosis: Diagnosis = Cause.EXECUTOR
        try:
            if (known := failures.get_known_diagnosis(ledger, failed)) is not None:
                diagnosis = known
            elif was_mined or failed.reason in (Reason.SIMULATION, Reason.TOO_LARGE):
                async with asyncio.timeout(DIAGNOSIS_TIMEOUT_S):
                    diagnosis = await self._diagnose_failure(failed, orders)
            elif failed.reason == Reason.TOMBSTONE and not failed.restored:
                diagnosis = Cause.UNKNOWN
        except (Unavailable, TimeoutError):
            diagnosis = Cause.UNKNOWN if was_mined else Cause.UNEXAMINED
        except Exception as bug:
            self.alerts.report_bug("diagnosis", bug)
        await self.commands.run(
            partial(failures.release_reservation, reservation_id=failed.id, diagnosis=diagnosis)
        )
        if isinstance(diagnosis, list) and any(fault.order_id != failed.taker_id for fault in diagnosis):
            self._sides_to_validate[failed.symbol, not orders[failed.taker_id].signed.terms.is_bid] = None
            self._fault_wakeup.set()

    async def _diagnose_failure(self, failed: Reservation, orders: Mapping[str, Order]) -> Diagnosis:
        taker, min_block = orders[failed.taker_id], failed.block_number or 0
        if faults := await self.validator.find_faults(list_legs(failed, orders), min_block):
            return faults
        match = build_match(taker, failed.fills, orders, failed.manager_data)
        block = await self.validator.fetch_head_number(min_block)
        if await self.simulator.replay_match(match, block) is None:
            return await self.wallet_checker.diagnose_failure(failed, list(orders.values()), match, block)
        searches = (
            self.scope_finder.find_backoffs(taker, orders[f.maker_id], f.amount) for f in failed.fills
        )
        backoffs = {scope: b for found in await asyncio.gather(*searches) for scope, b in found.items()}
        return backoffs or Cause.UNKNOWN
