"""Decides whether an order is at fault, from the venue's state and from probes against other traders.

A probe that passes shows that both sides can pay. A party has a shortfall only if its probe fails with one
of `ACCOUNT_ERRORS`, while a control probe shows that the counterparty can take its own side.
"""

import asyncio
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from surefill_contracts.decoder import Decoder
from surefill_infra.errors import Unavailable
from surefill_infra.evm.double_read import fetch_twice
from surefill_infra.tasks import RequestCoalescer
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.domain.amounts import to_text
from surefill_matcher.domain.checks import find_validation_failure
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import CancelReason, Order, Party
from surefill_matcher.domain.owners import Fault
from surefill_matcher.domain.probes import ACCOUNT_ERRORS, BALANCE_ERRORS, FUNDS_ERRORS, Leg, Probe, sum_legs
from surefill_matcher.risk.simulator import Simulator

MAX_COUNTERPARTIES = 4
MAX_SCANNED_ORDERS = 200
SHORTFALL_TTL_S = 1


class _FundsResult(NamedTuple):
    leg: Leg
    shortfall: str | None
    expires_at: float


class Validator:
    def __init__(self, ledger: Ledger, chain: ChainReader, simulator: Simulator, decoder: Decoder) -> None:
        self._ledger, self._chain, self._simulator, self._decoder = ledger, chain, simulator, decoder
        self._fetch_head: RequestCoalescer[None, int] = RequestCoalescer(self._fetch_heads)
        self._solvent_parties: defaultdict[str, list[Party]] = defaultdict(list)
        """By symbol, the parties that passed a probe most recently, newest first."""
        self._results: defaultdict[Party, dict[float, _FundsResult]] = defaultdict(dict)
        self._locks: defaultdict[Party, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.valid_prices: dict[str, int] = {}
        """By symbol, the price of the last probe that passed."""

    async def find_faults(self, legs: Sequence[tuple[Order, Leg]], min_block: int = 0) -> list[Fault]:
        """Two consecutive reads must agree, since a node that is mining can show an inconsistent state."""
        fetch = partial(self._fetch_faults, legs, min_block)
        first, second = await fetch_twice(fetch, unless=operator.not_)
        confirmed = _intersect_faults(first, second)
        return _intersect_faults(second, await fetch()) if second and not confirmed else confirmed

    async def check_funds(self, leg: Leg, ttl_s: float) -> str | None:
        """Describe the party's shortfall, if one is proven. A pass is cached for `ttl_s`."""
        async with self._locks[leg.party]:
            cached, now = self._results[leg.party].get(ttl_s), time.monotonic()
            if cached and cached.expires_at > now:
                smaller, larger = (cached.leg, leg) if cached.shortfall else (leg, cached.leg)
                price_excess = (smaller.price - larger.price) * (1 if leg.party.is_bid else -1)
                if smaller.amount <= larger.amount and price_excess <= 0:
                    return cached.shortfall
            shortfall, counterparties = None, self.list_counterparties(leg.party)
            if None in await self.run_probes(leg.with_amount(4 * leg.amount), counterparties[:1]):
                # Funds for four times the amount also cover twice the amount at a 10% worse price.
                leg = leg.with_amount(2 * leg.amount)._replace(
                    price=leg.price * (11 if leg.party.is_bid else 9) // 10
                )
            elif counterparties:
                shortfall = await self._find_shortfall(leg, counterparties, await self.fetch_head_number())
            expires_at = now + (SHORTFALL_TTL_S if shortfall else ttl_s)
            self._results[leg.party][ttl_s] = _FundsResult(leg, shortfall, expires_at)
            return shortfall

    async def run_probes(
        self, leg: Leg, others: Sequence[Party], block: int | None = None
    ) -> list[bytes | None]:
        reverts = await self._simulator.run_probes([Probe(leg, other) for other in others], block)
        if None in reverts:
            self._record_solvent(leg.party.symbol, others[reverts.index(None)], leg.party)
            self.valid_prices[leg.party.symbol] = leg.price
        return reverts

    def list_counterparties(self, party: Party, preferred: Iterable[Party] = ()) -> list[Party]:
        """Return parties that are likely to be able to take the other side, no two with a common account."""
        book, orders = self._ledger.books[party.symbol], self._ledger.orders
        ids = (
            itertools.islice(book.get_side(side), MAX_SCANNED_ORDERS)
            for side in (not party.is_bid, party.is_bid)
        )
        resting = (orders[id].signed.party for id in itertools.chain(*ids))
        found, accounts = list[Party](), {party.subaccount_id, party.recipient_id}
        for other in itertools.chain(preferred, self._solvent_parties[party.symbol], resting):
            if accounts.isdisjoint(other_accounts := (other.subaccount_id, other.recipient_id)):
                accounts.update(other_accounts)
                found.append(other)
            if len(found) == MAX_COUNTERPARTIES:
                break
        return found

    async def fetch_head_number(self, min_block: int = 0) -> int:
        """Require a recent head: in an older state, an order may lack funds that a fill has since added."""
        min_block = max(self._ledger.last_fill_block, min_block)
        if (head := await self._fetch_head(None)) < min_block:
            self._chain.nodes.rotate_endpoint()
            raise Unavailable(f"head {head} is below min_block {min_block}")
        return head

    def get_error_name(self, revert: bytes) -> str:
        """Omit the error's arguments, which a trader's wallet could choose."""
        return (
            (self._decoder.decode_revert(revert).name or "0x" + revert[:4].hex())
            if revert
            else "an empty revert"
        )

    def clear_cache(self) -> None:
        self._results.clear()
        self._locks.clear()

    async def _fetch_faults(self, legs: Sequence[tuple[Order, Leg]], min_block: int) -> list[Fault]:
        block, now = await self.fetch_head_number(min_block), self._chain.get_clock().chain
        states = await self._chain.fetch_order_states([order.signed for order, _ in legs], block)
        faults, valid_orders = dict[str, Fault](), dict[Party, Order]()
        for (order, leg), state in zip(legs, states, strict=True):
            # An excess that this matcher's own settlements explain is not the order's fault.
            max_filled = max(order.size, order.filled + order.reserved + order.written_off) - leg.amount
            if failure := find_validation_failure(order.signed, state, now):
                faults[order.id] = Fault(order.id, failure.reason, f"{failure.field} {failure.problem}")
            elif state.filled > max_filled:
                faults[order.id] = Fault(
                    order.id,
                    CancelReason.OVERFILLED,
                    f"it was filled elsewhere: the chain has filled {to_text(state.filled)}",
                )
            else:
                valid_orders[leg.party] = order

        async def check_total(leg: Leg) -> None:
            opposite = [party for party in valid_orders if party.is_bid != leg.party.is_bid][:1]
            if detail := await self._find_shortfall(
                leg, self.list_counterparties(leg.party, opposite), block
            ):
                order_id = valid_orders[leg.party].id
                faults.setdefault(order_id, Fault(order_id, CancelReason.INSUFFICIENT_FUNDS, detail))

        await asyncio.gather(
            *map(check_total, sum_legs(leg for o, leg in legs if o.id not in faults).values())
        )
        return list(faults.values())

    async def _find_shortfall(self, total: Leg, others: Sequence[Party], block: int) -> str | None:
        """If `total` is too large for every counterparty, the book's depth or less may still prove it."""
        party, market = total.party, self._ledger.markets.get(total.party.symbol)
        sizes = [
            size for _, size in self._ledger.books[party.symbol].get_side(not party.is_bid).list_levels(100)
        ]
        amounts = {total.amount, sum(sizes), *sizes[:1], market.min_order_amount if market else 0}
        for amount in sorted((amount for amount in amounts if 0 < amount <= total.amount), reverse=True):
            leg, has_account_error = total.with_amount(amount), False
            for other in others:
                [revert] = await self.run_probes(leg, [other], block)
                if revert is None:
                    return None
                if revert[:4] not in ACCOUNT_ERRORS:
                    continue
                has_account_error = True
                if await self._is_attributable(Probe(leg, other), revert, others, block):
                    self._results.pop(party, None)
                    self._solvent_parties[party.symbol] = [
                        p for p in self._solvent_parties[party.symbol] if p != party
                    ]
                    terms = f"{'buy' if party.is_bid else 'sell'} {to_text(amount)} at {to_text(leg.price)}"
                    error = self.get_error_name(revert)
                    return f"subaccount {party.subaccount_id} cannot {terms}: the venue reverts with {error}"
            if not has_account_error:
                break
        return None

    async def _is_attributable(
        self, probe: Probe, revert: bytes, others: Sequence[Party], block: int
    ) -> bool:
        """Return whether `revert` provably concerns the probe's party, and not its counterparty."""
        (party, amount, price, _), other = probe
        if revert in BALANCE_ERRORS and not party.is_bid:
            # At a price of zero the buyer pays nothing, so only the seller can lack a balance.
            free_probe = Probe(Leg(party, amount, 0), other)
            if await self._simulator.run_probes([free_probe], block) == [revert]:
                return True
        opposite_leg = Leg(other._replace(is_bid=not party.is_bid), amount, price)
        controls = [Probe(opposite_leg, third) for third in others if third != other]
        if revert in FUNDS_ERRORS:  # A counterparty that can pay at a worse price can also pay at this one.
            percents = (0, 75, 100) if party.is_bid else (200, 125, 100)
            controls[:0] = (Probe(Leg(party, amount, price * percent // 100), other) for percent in percents)
        for batch in (controls[:1], controls[1:]):  # The first control usually suffices.
            if None in await self._simulator.run_probes(batch, block):
                self._record_solvent(other.symbol, other)
                return True
        return False

    def _record_solvent(self, symbol: str, *parties: Party) -> None:
        newest = dict.fromkeys((*parties, *self._solvent_parties[symbol]))
        self._solvent_parties[symbol] = list(newest)[:MAX_COUNTERPARTIES]

    async def _fetch_heads(self, callers: list[None]) -> list[int | Exception]:
        return [(await self._chain.fetch_head()).number] * len(callers)


def _intersect_faults(earlier: Sequence[Fault], later: Sequence[Fault]) -> list[Fault]:
    keys = {(fault.order_id, fault.reason) for fault in earlier}
    return [fault for fault in later if (fault.order_id, fault.reason) in keys]
