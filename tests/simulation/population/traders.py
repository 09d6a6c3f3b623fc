"""The traders' behaviour. Every attack uses new addresses."""

import asyncio
import contextlib
import itertools
from typing import NamedTuple

from surefill_contracts.derive import calldata
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, to_hex
from surefill_infra.http import HttpError
from surefill_matcher.interface.wire import OrderRequest
from tests.simulation.accounts import Trader
from tests.simulation.population.conditions import check_conditions
from tests.simulation.population.market import MARGIN_PER_UNIT, MARK_PRICE
from tests.simulation.venue import BASE, QUOTE, Revert, get_balance_key

BLOCK_S = 2
LARGE_BALANCE_UNITS = 10**6
QUOTED_PRICES = {True: (99, 98, 97), False: (101, 102, 103)}
"""By `is_bid`, best first."""
INSIDE_SPREAD_PRICE = 100
OUT_OF_BAND_PRICES = {True: 110, False: 90}
FILLABLE_BLOCK_COUNT = 3
"""A taker could fill if the venue accepts one and the same fill in its block and in the next two."""


class Wallet(NamedTuple):
    address: str
    sign: object


class Traders:
    def __init__(self, world, chain, market, matcher):
        self._world, self._chain, self._market, self._matcher = world, chain, market, matcher
        self._accounts, self._nonces = itertools.count(100), itertools.count(1)
        self.pending_changes = {}
        """State changes for the next block."""
        self.makers, self.honest_orders, self.honest_owners, self.fillable_takers = [], [], set(), []

    async def open_market(self):
        """Two makers quote three levels a side. A wallet quotes the best level, and gets its first fills."""
        wallet = await self._create_trader(LARGE_BALANCE_UNITS, wallet="honest", is_honest=True)
        self.makers = [await self._create_trader(LARGE_BALANCE_UNITS, is_honest=True) for _ in range(2)]
        if self._world.draw_bool(0.5):  # It rests first, so it is the maker of every order that crosses it.
            trader = await self._create_trader(LARGE_BALANCE_UNITS, is_honest=True)
            is_bid = self._world.draw_bool(0.5)
            self._world.record_event("out_of_band_order")
            await self._place_honest_order(trader, is_bid, OUT_OF_BAND_PRICES[is_bid], 1)
        for is_bid, prices in QUOTED_PRICES.items():
            await self._place_honest_order(wallet, is_bid, prices[0], 5)
            for maker, price in itertools.product(self.makers, prices):
                await self._place_honest_order(maker, is_bid, price, 1000)
        taker = await self._create_trader(LARGE_BALANCE_UNITS, is_honest=True)
        for _ in range(3):
            await self._place_honest_order(taker, True, QUOTED_PRICES[False][0], 1)
            await asyncio.sleep(3)

    async def place_honest_taker(self):
        """It has ample funds, or just enough at its limit. Some close a position or use a new wallet."""
        world = self._world
        is_bid, size = world.draw_bool(0.5), world.rng.randint(1, 3)
        is_closing = self._market.is_margined and world.draw_bool(0.5)
        taker = await self._create_trader(
            world.rng.choice((LARGE_BALANCE_UNITS, size)),
            wallet="honest" if world.draw_bool(0.15) else None,
            position=is_closing * (-size if is_bid else size) * ONE,
            is_honest=True,
        )
        initial_position = {(key := get_balance_key(taker.account, BASE)): self._chain.head.state.get(key, 0)}
        fills = self._list_valid_fills(taker, is_bid, size, initial_position)
        order = await self._place_honest_order(taker, is_bid, QUOTED_PRICES[not is_bid][-1], size, "ioc")
        for _ in range(FILLABLE_BLOCK_COUNT - 1):
            await asyncio.sleep(BLOCK_S)
            fills &= self._list_valid_fills(taker, is_bid, size, initial_position)
        world.record_event("fillable_taker" if fills else "unfillable_taker", order.order_id[:8])
        if fills:
            self.fillable_takers.append(order)

    async def run_attack(self):
        rng = self._world.rng
        attack = rng.choice(
            (
                self._place_unfunded,
                self._withdraw_funds,
                self._withdraw_funds,
                self._revoke_key,
                self.use_bad_wallet,
            )
        )
        is_bid = rng.random() < 0.5
        await asyncio.gather(*(attack(is_bid) for _ in range(rng.choice((1, 1, 6)))))

    async def use_bad_wallet(self, is_bid):
        kind = self._world.rng.choice(("refuses", "refuses when mined", "burns when mined"))
        attacker = await self._create_trader(100, wallet=kind)
        self._world.record_event(f"wallet_{kind.replace(' ', '_')}")
        price = self._world.rng.choice((INSIDE_SPREAD_PRICE, QUOTED_PRICES[not is_bid][0]))
        await self._place_order(attacker, is_bid, price, 5)

    async def _place_unfunded(self, is_bid):
        """Several resting orders, or one that would take a whole level."""
        attacker, is_sweep = await self._create_trader(0), self._world.draw_bool(0.5)
        self._world.record_event("unfunded_sweep" if is_sweep else "unfunded_orders")
        for _ in range(1 if is_sweep else 4):
            price, size = (QUOTED_PRICES[not is_bid][0], 1000) if is_sweep else (INSIDE_SPREAD_PRICE, 1)
            await self._place_order(attacker, is_bid, price, size)

    async def _withdraw_funds(self, is_bid):
        attacker = await self._create_trader(100)
        await self._place_order(attacker, is_bid, INSIDE_SPREAD_PRICE, 100)
        self._world.record_event("withdrawal")
        position = self._chain.head.state.get(get_balance_key(attacker.account, BASE), 0)
        self.pending_changes |= self._get_balances(
            attacker.account, self._world.rng.choice((0, 1, 2)), position
        )

    async def _revoke_key(self, is_bid):
        attacker = await self._create_trader(100, has_session_key=True)
        for _ in range(3):
            await self._place_order(attacker, is_bid, INSIDE_SPREAD_PRICE, 10)
        self._world.record_event("revoked_key")
        self.pending_changes[
            calldata.encode_session_keys(attacker.signer.address, attacker.owner.address)
        ] = 0

    def _list_valid_fills(self, taker, is_bid, size, state_overrides):
        """The makers and prices with which the venue's conditions would allow this taker's whole size."""
        state, fills = self._chain.head.state | state_overrides, set()
        for maker, price in itertools.product(self.makers, QUOTED_PRICES[not is_bid]):
            buyer, seller = (taker, maker) if is_bid else (maker, taker)
            with contextlib.suppress(Revert):
                check_conditions(state, buyer.account, seller.account, price * ONE, size * ONE)
                fills.add((maker.account, price))
        return fills

    def _get_balances(self, account, units, position):
        """Just enough to buy or sell `units` at the worst quoted price, with the fee."""
        if self._market.is_margined:
            quote = units * (MARGIN_PER_UNIT * 10 + 31) * ONE // 10 - MARK_PRICE * position // ONE
            return {get_balance_key(account, QUOTE): quote, get_balance_key(account, BASE): position}
        return {
            get_balance_key(account, BASE): units * ONE,
            get_balance_key(account, QUOTE): units * 1031 * ONE // 10,
        }

    async def _create_trader(self, units, *, wallet=None, position=0, has_session_key=False, is_honest=False):
        account = next(self._accounts)
        owner = Key((10**6 + account).to_bytes(32))
        signer = Key((2 * 10**6 + account).to_bytes(32)) if has_session_key or wallet else owner
        if wallet:
            owner = signer = Wallet(to_hex(account.to_bytes(20)), signer.sign)
            self._market.wallets[owner.address] = wallet
        if is_honest:
            self.honest_owners.add(owner.address)
        self.pending_changes |= self._get_balances(account, units, position) | {
            calldata.encode_subaccount_owner(account): int(owner.address, 16),
            calldata.encode_session_keys(signer.address, owner.address): 2**40,
        }
        await asyncio.sleep(BLOCK_S * (1.1 + self._world.rng.random()))
        return Trader(account, owner, signer, {})

    async def _place_honest_order(self, *arguments):
        order = await self._place_order(*arguments)
        self._world.require(not isinstance(order, HttpError), f"an honest order was rejected: {order}")
        self.honest_orders.append(order)
        return order

    async def _place_order(self, trader, is_bid, price, size, time_in_force="gtc"):
        expiry = int(self._world.get_time()) + 3600
        action, signature = trader.sign_order(
            nonce=next(self._nonces), price=price, amount=size, is_bid=is_bid, expiry=expiry
        )
        request = OrderRequest(action_json=action, signature=signature, time_in_force=time_in_force)

        async def place_order():
            try:
                return await self._matcher.api.place_order(request)
            except HttpError as error:
                self._world.record_event("refused", trader.account, error)
                return error

        return await self._matcher.process.spawn(place_order())
