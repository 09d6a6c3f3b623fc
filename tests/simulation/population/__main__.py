"""python -m tests.simulation.population --seeds A:B"""

import argparse
import asyncio
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

from surefill_contracts.derive import calldata
from surefill_infra.evm.values import ONE
from surefill_matcher.domain.reservations import RESERVING
from surefill_matcher.read_model import views
from surefill_matcher.store import loading
from tests.simulation import accounts, run, services, venue
from tests.simulation.chain import Chain
from tests.simulation.network import Client
from tests.simulation.population import conditions
from tests.simulation.population.market import Market, MarketNode
from tests.simulation.population.traders import BLOCK_S, Traders
from tests.simulation.runner import parse_seed_range, pin_hash_seed, run_seeds
from tests.simulation.stores import StoreHost
from tests.simulation.world import EPOCH

TRADING_S, CONDITION_PERIOD_S, INDEX_PERIOD_S = 48, 12, 12
TAKER_COUNT, ATTACK_COUNT = 40, 5
MIN_FILL_RATE = 0.95
TIMEOUT_S = 120

totals = Counter()


class _NullChecker:
    async def check_commit(self):
        return False


class PopulationSimulation:
    def __init__(self, world, journal, matcher_store):
        overrides = {
            "keys": 1,
            "confirmations": 1,
            "pool_limit": 64,
            "deadline_s": 1800,
            "has_rollbacks": False,
        }
        world.plan = plan = replace(world.plan, **overrides)
        world.loop.timer_resolution_s = 0.05
        self._world, self._market = world, Market(is_margined=world.draw_bool(0.5))
        self._chain = chain = Chain(world, accounts.build_genesis_state(plan.batcher_version))
        self._store_hosts = {
            "executor": StoreHost(world, journal, _NullChecker()),
            "matcher": StoreHost(world, matcher_store, _NullChecker()),
        }
        service = partial(services.Service, world, nodes=[MarketNode(world, chain, self._market)], on_send=id)
        self._executor = service("executor", run_service=partial(services.run_executor, plan))
        client = Client(world, [self._executor], id)
        self._matcher = service("matcher", run_service=partial(services.run_matcher, client))
        self._traders = Traders(world, chain, self._market, self._matcher)

    async def open_database(self, url, schema, on_stale=lambda connection, cause: None):
        return await self._store_hosts[url].open(on_stale)

    async def simulate(self):
        world, traders, spawn = self._world, self._traders, self._world.external.spawn
        world.record_event("margined" if self._market.is_margined else "spot")
        with mock.patch.object(venue, "execute_match", self._market.execute_match):
            for store_host in self._store_hosts.values():
                await store_host.store.load({})
            traders.pending_changes[conditions.INDEX] = 100 * ONE
            for task in (self._executor.supervise(), self._matcher.supervise(), self._mine_blocks()):
                spawn(task)
            await self._wait_until(
                lambda: self._executor.is_up and self._matcher.is_up, "the services did not start"
            )
            await traders.open_market()
            # The gas budget admits only the first few bad wallets, so one comes before any taker.
            await traders.use_bad_wallet(world.draw_bool(0.5))
            actions = [traders.place_honest_taker] * TAKER_COUNT + [traders.run_attack] * ATTACK_COUNT
            tasks = [*map(self._run_at_random_time, actions), self._move_index(), self._apply_conditions()]
            await asyncio.wait(list(map(spawn, tasks)))
            await self._wait_until(lambda: not self._is_halted, "the market did not resume")
            await self._wait_until(self._is_drained, "some reservations never finished")
            await self._check_outcomes()

    @property
    def _ledger(self):
        return self._matcher.api.commands.ledger

    @property
    def _is_halted(self):
        return any(map(self._ledger.backoffs.is_halted, self._ledger.markets))

    def _is_drained(self):
        return not any(r.stage in RESERVING for r in self._ledger.reservations.values())

    async def _mine_blocks(self):
        while True:
            await asyncio.sleep(BLOCK_S)
            if self._matcher.is_up and self._is_halted:
                self._world.record_event("halted")
                is_explained = any(map(self._chain.head.state.get, conditions.MARKET_CONDITIONS))
                self._world.require(
                    is_explained, "the market is halted, though no condition fails every trade"
                )
            changes, self._traders.pending_changes = self._traders.pending_changes, {}
            self._chain.mine(changes=changes)

    async def _move_index(self):
        for _ in range(TRADING_S // INDEX_PERIOD_S):
            await asyncio.sleep(INDEX_PERIOD_S)
            self._traders.pending_changes[conditions.INDEX] = (
                self._world.rng.choice(conditions.INDEX_PRICES) * ONE
            )

    async def _apply_conditions(self):
        rng, traders = self._world.rng, self._traders
        names = [name for name in conditions.CONDITIONS if name != conditions.CAP or self._market.is_margined]
        for name in rng.sample(names, TRADING_S // CONDITION_PERIOD_S):
            self._world.record_event(name)
            traders.pending_changes[name] = conditions.choose_value(name, rng, traders.makers[0].account)
            await asyncio.sleep(CONDITION_PERIOD_S)
            traders.pending_changes[name] = 0

    async def _run_at_random_time(self, action):
        await asyncio.sleep(self._world.rng.uniform(0, TRADING_S))
        await action()

    async def _wait_until(self, predicate, message):
        deadline = self._world.loop.now + TIMEOUT_S
        while not predicate():
            self._world.require(self._world.loop.now < deadline, message)
            await asyncio.sleep(0.5)

    async def _read_orders(self, placed):
        read = partial(loading.read_orders, ids=[order.order_id for order in placed])
        orders = await self._matcher.process.spawn(self._matcher.api.database.read(read))
        assert len(orders) == len(placed), f"the store has {len(orders)} of {len(placed)} orders"
        return list(map(views.build_order, orders))

    async def _check_outcomes(self):
        world, traders, owners = self._world, self._traders, self._ledger.owners
        for order in await self._read_orders(traders.honest_orders):
            reason, filled_key = order.cancel_reason, calldata.encode_filled(order.owner_address, order.nonce)
            # Both reasons end only the unfilled remainder of an IOC order.
            allowed_reasons = (None, "ioc", "market_halted") if order.time_in_force == "ioc" else (None,)
            world.require(reason in allowed_reasons, f"an honest order was cancelled as {reason}")
            filled_on_chain = self._chain.head.state.get(filled_key, 0)
            world.require(
                order.filled_amount == filled_on_chain, "an order's filled amount differs from the chain"
            )
        world.require(traders.honest_owners.isdisjoint(owners.records), "an honest owner was blamed")
        world.event_kinds.update(f"failed_{reason}" for reason in owners.totals)
        takers = await self._read_orders(traders.fillable_takers)
        for order in takers:
            if order.status != "filled":
                world.record_event(
                    "honest_taker_unfilled", order.order_id[:8], order.side, order.created_at - EPOCH
                )
        filled_count = sum(order.status == "filled" for order in takers)
        totals.update(takers=TAKER_COUNT, fillable=len(takers), filled=filled_count)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.population")
    parser.add_argument("--seeds", type=parse_seed_range, default="0:20", help="one seed, or A:B without B")
    parser.add_argument("--trace", action="store_true", help="print every step")
    options = parser.parse_args()
    pin_hash_seed()
    run.Simulation = PopulationSimulation
    failed, reached = 0, Counter()
    for seed, world in run_seeds(options.seeds, print_trace=options.trace):
        reached.update(world.event_kinds)
        if world.failure:
            failed += 1
            print(f"seed {seed}: {world.failure}", flush=True)
    print("seeds that reached:", ", ".join(f"{kind} {count}" for kind, count in sorted(reached.items())))
    print(
        "{filled} of the {fillable} honest takers who could fill did, of {takers} in all".format_map(totals)
    )
    print(f"{len(options.seeds)} seeds, {failed} failed")
    sys.exit(failed or totals["filled"] < MIN_FILL_RATE * totals["fillable"])


main()
