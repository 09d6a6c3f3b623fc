"""Traders who place and cancel orders at the matcher."""

import asyncio
import itertools

from surefill_infra.errors import Unavailable
from surefill_infra.http import HttpError
from surefill_matcher.interface import messages
from surefill_matcher.interface.wire import CancelRequest, OrderRequest
from tests.simulation import venue
from tests.simulation.accounts import TRADERS


class Traders:
    def __init__(self, world, matcher, matcher_checker):
        self._world, self._matcher, self._matcher_checker, self._nonces = (
            world,
            matcher,
            matcher_checker,
            itertools.count(1),
        )
        self._placed = {}
        self._makers_bid = world.draw_bool(0.5)

    async def place_random_order(self):
        """Place one order. Typically two small orders rest on one side, and a larger one takes them."""
        world, rng, nonce = self._world, self._world.rng, next(self._nonces)
        is_taker, trader = nonce % 3 == 0 or world.draw_bool(0.2), rng.choice(TRADERS)
        is_bid = is_taker != self._makers_bid
        action, signature = trader.sign_order(
            nonce=nonce,
            price=100 + (1 if is_bid else -1) * rng.randint(0, 1),
            amount=rng.randint(2, 4) if is_taker else rng.randint(1, 2),
            is_bid=is_bid,
            expiry=int(world.get_time()) + rng.choice((8, *[1800] * 5)),
        )
        in_force = "ioc" if is_taker and world.draw_bool(0.15) else "gtc"
        request = OrderRequest(
            action_json=action, signature=signature, order_id=f"o{nonce}", time_in_force=in_force
        )
        if (order := await self._place_order(trader, request)) is None:
            return
        self._matcher_checker.acknowledged.add(order.order_id)
        if world.draw_bool(0.2):
            await asyncio.sleep(3 * rng.random())
            is_done = (
                await self._cancel_order(order.order_id)
                or order.order_id in self._matcher_checker.lost_orders
            )
            world.require(is_done, f"order o{nonce} could not be cancelled")

    async def resolve_suspended_orders(self):
        """Each owner posts a suspended order again, or cancels it."""
        while True:
            await asyncio.sleep(2)
            for id in self._matcher_checker.list_suspended():
                if id in self._matcher_checker.cancelled or self._world.draw_bool(0.3):
                    await self._cancel_order(id)
                else:
                    self._matcher_checker.on_repost(id)
                    await self._place_order(*self._placed[id])

    async def place_crossing_orders(self):
        """Place a bid and an ask that would take every resting order."""
        for trader, is_bid in zip(TRADERS[1:3], (True, False), strict=True):
            nonce, expiry = next(self._nonces), int(self._world.get_time()) + 1800
            action, signature = trader.sign_order(
                nonce=nonce, price=102 if is_bid else 98, amount=2, is_bid=is_bid, expiry=expiry
            )
            await self._place_order(
                trader, OrderRequest(action_json=action, signature=signature, order_id=f"o{nonce}")
            )

    async def _place_order(self, trader, request):
        self._placed[request.order_id] = trader, request
        return await self._call_matcher("place_order", request)

    async def _cancel_order(self, id):
        trader, placed = self._placed[id]
        owner, nonce = placed.action_json.owner, placed.action_json.nonce
        signature = trader.owner.sign(messages.hash_cancel(venue.SEPARATOR, owner, nonce))
        request = CancelRequest(owner_address=owner, nonce=nonce, signature=signature)
        if reply := await self._call_matcher("cancel_orders", request):
            self._matcher_checker.cancelled.add(id)
        return reply

    async def _call_matcher(self, method, request):
        """Call `method` of the matcher until it responds. Return None if it rejects the request."""

        async def call_method(exchange):
            try:
                return await getattr(exchange, method)(request)
            except HttpError:
                return None
            except Unavailable:
                raise asyncio.CancelledError from None

        while True:
            if self._matcher.is_up:
                await asyncio.wait([handler := self._matcher.process.spawn(call_method(self._matcher.api))])
                if not handler.cancelled():
                    return handler.result()
            await asyncio.sleep(0.5)
