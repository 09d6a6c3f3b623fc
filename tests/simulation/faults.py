"""One-off faults. Each targets the work that is in flight."""

import asyncio
import dataclasses

from surefill_executor.interface import wire
from tests.simulation import sample_contracts, venue
from tests.simulation.accounts import CALLERS, SENDERS, SESSION_KEY, TRADERS
from tests.simulation.chain import BASE_FEE_WEI, TIP_WEI, Transaction
from tests.support import corrupt_responses

WEIGHTS = {
    "crash": 5,
    "terminate": 1,
    "freeze": 1,
    "store_outage": 1,
    "node_outage": 1,
    "lagging_node": 3,
    "missing_receipts": 2,
    "false_send_replies": 2,
    "congestion": 3,
    "eviction": 2,
    "withheld_transaction": 1,
    "fee_spike": 3,
    "gas_surge": 1,
    "empty_wallet": 1,
    "foreign_nonce": 3,
    "external_replacement": 1,
    "withdrawal": 1,
    "reorg": 6,
    "operator": 4,
    "operator_race": 3,
    "release_during_outage": 1,
    "corrupt_response": 6,
    "clock_step": 2,
    "contract_failure": 1,
    "restore": 8,
    "lost_store": 3,
    "failover": 8,
}

_SEND_EVENTS, _TERMINAL_EVENTS = ("send",), ("success", "dropped", "reverted", "corrected")
_DEFAULT_TRIGGERS = (
    ("queued",),
    ("pending",),
    _SEND_EVENTS,
    ("mined",),
    _TERMINAL_EVENTS,
    ("replaced", "reorged", "cancel_requested", *_TERMINAL_EVENTS),
)
TRIGGERS = {
    **dict.fromkeys(
        (
            "eviction",
            "withheld_transaction",
            "fee_spike",
            "external_replacement",
            "operator_race",
            "release_during_outage",
        ),
        (_SEND_EVENTS,),
    ),
    **dict.fromkeys(
        ("congestion", "gas_surge", "withdrawal", "foreign_nonce", "contract_failure"),
        (("queued",), _SEND_EVENTS, _SEND_EVENTS),
    ),
    "reorg": (("mined",), _TERMINAL_EVENTS, _TERMINAL_EVENTS),
    **dict.fromkeys(
        ("restore", "lost_store", "failover"),
        (_SEND_EVENTS, ("mined",), _TERMINAL_EVENTS, _TERMINAL_EVENTS, ("rejected",)),
    ),
}
"""The trace events after which each fault is injected. Unlisted faults follow any of them."""
INTERCEPTED_METHODS = ("eth_getTransactionCount", "eth_getTransactionReceipt", "eth_getBlockByNumber")


class Faults:
    def __init__(self, world, chain, nodes, services, store_hosts, client, journal_checker):
        self._world, self._rng, self._chain, self._nodes = world, world.rng, chain, nodes
        self._services, self._store_hosts, self._client, self._journal_checker = (
            services,
            store_hosts,
            client,
            journal_checker,
        )
        self._senders = SENDERS[: world.plan.keys]
        # Each run boosts a few weights, so that repeated faults also hit one settlement.
        self._weights = {name: weight * world.rng.choice((1, 1, 1, 8)) for name, weight in WEIGHTS.items()}
        plan = world.plan
        self._weights |= dict.fromkeys(plan.frequent_faults, 50)
        applies = {
            "contract_failure": plan.has_sample_calls,
            "restore": plan.has_rollbacks,
            "lost_store": plan.has_rollbacks,
            "failover": plan.has_rollbacks and plan.shared_stores,
        }
        self._weights = {name: weight for name, weight in self._weights.items() if applies.get(name, True)}
        self._corruptions = list(plan.corruptions)

    async def inject_random_fault(self):
        [name] = self._rng.choices(list(self._weights), list(self._weights.values()))
        await self._world.wait_for_event(
            *self._rng.choice(TRIGGERS.get(name, (*_DEFAULT_TRIGGERS, *_DEFAULT_TRIGGERS, ("block",))))
        )
        if self._world.draw_bool(0.25):
            self._inject_during_rpc(self._rng.choice(INTERCEPTED_METHODS), name)
        else:
            await self._inject_fault(name)

    async def inject_crash(self):
        self._rng.choice(self._services).process.crash_countdown = self._rng.randrange(6)

    async def inject_terminate(self):
        self._rng.choice(self._services).terminated.set()

    async def inject_freeze(self):
        self._rng.choice(self._services).process.frozen_until = self._world.loop.now + self._rng.uniform(1, 8)

    async def inject_store_outage(self):
        self._rng.choice(self._store_hosts).unwritable_until = self._draw_end_time()

    async def inject_node_outage(self):
        self._rng.choice(self._nodes).down_until = self._draw_end_time()

    async def inject_lagging_node(self):
        node, path = self._rng.choice(self._nodes), self._chain.head.path
        node.lagging_head, node.lagging_until = self._rng.choice(path[-3:]), self._draw_end_time()
        node.lagging_probability = self._rng.choice((1, 0.5))

    async def inject_missing_receipts(self):
        until = self._draw_end_time()
        for node in self._nodes:
            node.hide_receipts_until = until

    async def inject_false_send_replies(self):
        self._rng.choice(self._nodes).false_replies_until = self._draw_end_time()

    async def inject_congestion(self):
        self._chain.congested_until = self._draw_end_time()

    async def inject_eviction(self):
        for slot in [slot for slot in self._chain.pool if self._world.draw_bool(0.7)]:
            del self._chain.pool[slot]

    async def inject_withheld_transaction(self):
        self._chain.withheld_hashes |= {pooled.hash for pooled in list(self._chain.pool.values())[:1]}

    async def inject_fee_spike(self):
        """The highest base fee is above the executor's ceiling."""
        if self._world.draw_bool(0.3):
            await self._override_temporarily("min_tip_wei", TIP_WEI * 11 // 10)
        else:
            await self._override_temporarily("base_fee_wei", BASE_FEE_WEI * self._rng.choice((3, 10, 100)))

    async def inject_gas_surge(self):
        await self._override_temporarily("gas_factor", 2)

    async def inject_empty_wallet(self):
        await self._override_temporarily("empty_wallets", {self._rng.choice(self._senders)})

    async def inject_foreign_nonce(self):
        self._chain.mine([self._build_foreign_transaction(self._rng.choice(self._senders))])

    async def inject_external_replacement(self):
        for pooled in list(self._chain.pool.values())[:1]:
            self._chain.add_to_pool(
                dataclasses.replace(pooled, hash=self._chain.draw_hash(), **_double_fees(pooled))
            )

    async def inject_withdrawal(self):
        """Remove what a settlement in flight needs: a trader's funds or session key."""
        holding = self._rng.choice((*CALLERS, *TRADERS)).account, self._rng.choice((venue.BASE, venue.QUOTE))
        state, withdrawn = self._chain.head.state, ("withdrawn", *holding)
        total = state.get(withdrawn, 0) + state[venue.get_balance_key(*holding)]
        changes = (
            {SESSION_KEY: 0}
            if self._world.draw_bool(0.2)
            else {withdrawn: total, venue.get_balance_key(*holding): 0}
        )
        self._chain.mine(changes=changes)

    async def inject_reorg(self):
        """The new fork has the same transactions, none, earlier attempts, or a foreign transaction."""
        chain, rng = self._chain, self._rng
        removed = chain.rewind(rng.randint(1, 4))
        transactions = [receipt.transaction for block in removed for receipt in block.receipts]
        chain.pool |= {t.slot: t for t in transactions if self._world.draw_bool(0.4)}
        first_transactions = rng.choice(
            (
                [],
                [],
                list(chain.seen_transactions.values()),
                [self._build_foreign_transaction(rng.choice(self._senders))],
            )
        )
        for _ in range(len(removed) + rng.choice((-1, 0, 1, 1, 1))):
            chain.mine(first_transactions if self._world.draw_bool(0.6) else ())

    async def inject_operator(self):
        client, rng = self._client, self._rng
        if not (ids := [id for id, s in self._journal_checker.settlements.items() if not s.row.final]):
            return
        id = rng.choice(ids[-3:])
        match rng.choice(("release", "release", "cancel", "cancel", "resolve", "pause")):
            case "release":
                await client.release(id, "checked the explorer")
            case "cancel":
                await client.cancel(id)
            case "resolve":
                await client.resolve(wire.ResolveRequest(id=id))
            case "pause":
                self._world.record_event("paused")
                await client.set_paused(True)

    async def inject_operator_race(self):
        """The operator acts after the resolver has read a transaction, and before it re-prices it."""
        self._chain.base_fee_wei = 3 * BASE_FEE_WEI
        self._chain.mine()
        self._inject_during_rpc("eth_getTransactionCount", "operator")

    async def inject_release_during_outage(self):
        """Release while no node can show a receipt: the only case in which a release needs no proof."""
        until = self._world.loop.now + 6
        for node in self._nodes:
            setattr(node, self._rng.choice(("down_until", "hide_receipts_until")), until)
        for id in [id for id, s in self._journal_checker.settlements.items() if s.row.state == "pending"]:
            await self._client.release(id, "no node knows of it")

    async def inject_corrupt_response(self):
        """Use each kind at most once per run, since two equal responses may be trusted."""
        if kinds := self._corruptions:
            name = kinds.pop(self._rng.randrange(len(kinds)))
            self._rng.choice(self._nodes).corruptions.append(corrupt_responses.Corruption.from_name(name))

    async def inject_clock_step(self):
        """Step one host's clock by an hour for two seconds, or back by an hour permanently."""
        offsets, rng = self._world.clock_offsets, self._rng
        if "clock_stepped" not in self._world.event_kinds:
            host = rng.choice(
                [*self._services, *(store_host for store_host in self._store_hosts if store_host.shared)]
            ).name
            offsets[host] = rng.choice((3600, 3600, -3600))
            self._world.record_event("clock_stepped", host, offsets[host])
            if offsets[host] > 0 or self._world.draw_bool(0.5):
                self._world.loop.call_later(2, offsets.clear)
            else:
                self._world.event_kinds.add("clock_set_back")

    async def inject_contract_failure(self):
        """Pause the counter, or make the token return false, until the recovery phase."""
        self._chain.mine(changes={self._rng.choice(sample_contracts.SWITCHES): 1})

    async def inject_restore(self):
        """Kill the store's services, and restore an earlier backup."""
        store_host = self._rng.choice(self._store_hosts)
        if await store_host.roll_back(self._rng.choice(self._world.plan.rollback_signals)):
            self._kill_services(store_host)

    async def inject_lost_store(self):
        await (store_host := self._rng.choice(self._store_hosts)).erase_store()
        self._kill_services(store_host)

    async def inject_failover(self):
        """Roll back one or both stores under the running services."""
        for store_host in self._rng.sample(self._store_hosts, self._rng.randint(1, len(self._store_hosts))):
            await store_host.roll_back("location")

    def _kill_services(self, store_host):
        if self._chain.pool and self._world.draw_bool(0.5):
            # Keep the lost journal's transactions in the pool for longer than a restart takes.
            self._chain.congested_until = self._world.loop.now + 6
        for service in self._services:
            if service.name.startswith(store_host.store.schema.service):
                service.process.kill()

    async def _inject_fault(self, name):
        self._world.record_event(f"fault_{name}")
        await getattr(self, f"inject_{name}")()

    def _inject_during_rpc(self, method, name):
        def start_fault():
            self._world.delayed_tasks.append(task := self._world.external.spawn(self._inject_fault(name)))
            return task

        self._world.pending_rpc_faults[method] = start_fault

    def _draw_end_time(self):
        return self._world.loop.now + self._rng.uniform(1, 5)

    def _build_foreign_transaction(self, sender):
        nonce = self._chain.head.get_nonce(sender)
        return Transaction(hash=self._chain.draw_hash(), sender=sender, nonce=nonce, to=sender)

    async def _override_temporarily(self, name, value):
        setattr(self._chain, name, value)
        await asyncio.sleep(self._rng.uniform(1, 5))
        self._chain.clear_faults()


def _double_fees(transaction):
    return {"max_fee_wei": 2 * transaction.max_fee_wei, "tip_wei": 2 * transaction.tip_wei}
