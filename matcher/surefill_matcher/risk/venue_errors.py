"""Finds the smallest scope that explains a venue error, by varying one term of the failed fill at a time."""

import itertools

from surefill_matcher.domain.backoffs import Backoff, Kind, Scope, get_pair_scope
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.markets import Market
from surefill_matcher.domain.orders import Order
from surefill_matcher.domain.probes import ACCOUNT_ERRORS, BAND_ERROR, CAP_ERRORS, INCREMENT_ERROR, Leg, Probe
from surefill_matcher.risk.simulator import Simulator
from surefill_matcher.risk.validator import Validator

SAMPLED_PRICE_LEVELS = 16


class ScopeFinder:
    def __init__(self, ledger: Ledger, simulator: Simulator, validator: Validator) -> None:
        self._ledger, self._run_probes, self._validator = ledger, simulator.run_probes, validator
        self.markets_with_invalid_lot: set[Market] = set()

    async def find_backoffs(self, taker: Order, maker: Order, amount: int) -> dict[Scope, Backoff]:
        """Return no backoffs if a probe of this fill passes."""
        probe = Probe(Leg(maker.signed.party, amount, maker.signed.terms.limit_price), taker.signed.party)
        [revert] = await self._run_probes([probe])
        if revert is None or (market := self._ledger.markets.get(maker.signed.symbol)) is None:
            return {}
        if revert == INCREMENT_ERROR and amount % market.lot == 0:
            self.markets_with_invalid_lot.add(market)
        if revert in CAP_ERRORS:  # Only a trade in which both sides add to their positions raises the total.
            scopes = {Scope(market.symbol, Kind.CAPPED_ORDER, order.id): probe for order in (taker, maker)}
        elif revert == BAND_ERROR:
            return await self._find_price_range(probe, taker)
        elif revert[:4] in ACCOUNT_ERRORS:
            scopes = {get_pair_scope(taker, maker): probe}
        else:
            scopes = await self._find_scopes(probe, revert, market, taker, maker)
        return {scope: Backoff(probe=failing, revert=revert) for scope, failing in scopes.items()}

    async def _find_price_range(self, probe: Probe, taker: Order) -> dict[Scope, Backoff]:
        """The band is an interval: seen from a valid price, all prices beyond an invalid one are invalid."""
        (symbol, is_bid, *_), price = probe.leg.party, probe.leg.price
        levels = [level for level, _ in self._ledger.books[symbol].get_side(is_bid).list_levels()]
        levels = [level for level in levels if (level < price) == is_bid]
        sample = levels[:: len(levels) // SAMPLED_PRICE_LEVELS + 1]
        prices = [
            price,
            *sample,
            taker.signed.terms.limit_price,
            self._validator.valid_prices.get(symbol, price),
        ]
        probes = [probe._replace(leg=probe.leg._replace(price=each)) for each in sorted(set(prices))]
        results = zip(probes, await self._run_probes(probes), strict=True)
        valid = [index for index, (_, revert) in enumerate(results) if revert != BAND_ERROR]
        scope, control = Scope(symbol, Kind.PRICE, price), None
        if valid and probes.index(probe) < valid[0]:
            scope, probe, control = Scope(symbol, Kind.LOW_PRICES), probes[valid[0] - 1], probes[valid[0]]
        elif valid and probes.index(probe) > valid[-1]:
            scope, probe, control = Scope(symbol, Kind.HIGH_PRICES), probes[valid[-1] + 1], probes[valid[-1]]
        return {scope: Backoff(probe=probe, revert=BAND_ERROR, control=control)}

    async def _find_scopes(
        self, probe: Probe, revert: bytes, market: Market, taker: Order, maker: Order
    ) -> dict[Scope, Probe]:
        leg, symbol, pair = probe.leg, market.symbol, {get_pair_scope(taker, maker): probe}
        others = self._validator.list_counterparties(leg.party, [probe.counterparty])[1:]
        valid_price = self._validator.valid_prices.get(symbol, leg.price)

        # The size: each order's own unfilled amount, and the market's minimum.
        sized = [
            probe._replace(leg=leg.with_amount(max(o.size - o.filled, leg.amount))) for o in (taker, maker)
        ]
        reverts = await self._run_probes(
            [*sized, probe._replace(leg=leg.with_amount(market.min_order_amount))]
        )
        if revert == INCREMENT_ERROR or None in reverts:
            failing = zip((taker, maker), sized, reverts, strict=False)
            scopes = {Scope(symbol, Kind.ORDER, order.id): p for order, p, r in failing if r == revert}
            return scopes if len(scopes) < 2 else pair

        # The accounts: each party against other traders.
        legs = leg, leg._replace(party=probe.counterparty)
        results = [await self._validator.run_probes(each, others) for each in legs]
        if any(None in result for result in results):
            for each, result in zip(legs, results, strict=True):
                if None not in result and revert in result:
                    return {
                        Scope(symbol, Kind.ACCOUNT, each.party): Probe(each, others[result.index(revert)])
                    }
            return pair

        prices = dict.fromkeys((taker.signed.terms.limit_price, valid_price, leg.price + market.tick))
        if None in await self._run_probes([probe._replace(leg=leg._replace(price=p)) for p in prices]):
            return {Scope(symbol, Kind.PRICE, leg.price): probe}

        # The market: traders outside this fill get the same error, on these terms or on ordinary ones.
        terms = (leg.amount, leg.price), (market.min_order_amount, valid_price)
        pairs = itertools.permutations(others, 2)
        reverts = await self._run_probes(
            [Probe(Leg(a._replace(is_bid=True), *t), b) for a, b in pairs for t in terms]
        )
        return {Scope(symbol, Kind.MARKET): probe} if revert in reverts and None not in reverts else pair
