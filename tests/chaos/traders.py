"""Traders whose orders all cross: each bid is one settlement against a larger ask."""

import asyncio
import itertools
from dataclasses import dataclass

import aiohttp

from surefill_contracts.derive import eip712
from surefill_contracts.derive.match import Action
from surefill_infra.evm.values import ONE, to_hex
from surefill_matcher.interface import messages
from tests.support.service import OPERATOR_HEADERS

BIDS_PER_ASK = 10
MAX_CONCURRENT_REQUESTS = 8


@dataclass
class PlacedOrder:
    action: Action
    size: int
    is_bid: bool
    rollback_count: int
    """The number of rollbacks of the matcher's store before the order was created."""
    body: dict
    is_cancelled: bool = False


class Traders:
    def __init__(self, net, matchers):
        self._net, self._matchers = net, matchers
        self._nonces, self._semaphore = itertools.count(1), asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._active_index = self.rollback_count = 0
        self.orders, self.tasks = {}, []

    def start_orders(self, count):
        for start in range(0, count, BIDS_PER_ASK):
            size = min(BIDS_PER_ASK, count - start)
            bodies = [
                self._sign_order(size, is_bid=False),
                *(self._sign_order(1, is_bid=True) for _ in range(size)),
            ]
            self.tasks += [asyncio.create_task(self._post_order(body)) for body in bodies]

    async def place_resting_order(self):
        """Place an ask that no bid crosses, and return its id."""
        await self._post_order(body := self._sign_order(1, is_bid=False, price=1000))
        return body["order_id"]

    async def resolve_suspended_orders(self):
        """Post each suspended order again, or cancel it if that fails. Skip those cancelled earlier."""
        for id, placed in self.orders.items():
            order = (await self.send_request("GET", f"/v1/audit/orders/{id}", headers=OPERATOR_HEADERS)).body
            is_due = order.get("suspended") and not placed.is_cancelled
            if is_due and (await self.send_request("POST", "/v1/orders", placed.body)).status >= 300:
                await self._send_cancel(id)
                # The rollback of a journal suspends orders too, if no matcher ran meanwhile.
                self.rollback_count += placed.rollback_count == self.rollback_count

    async def cancel_order(self, id):
        await self._send_cancel(id)
        self.orders[id].is_cancelled = True

    async def _send_cancel(self, id):
        net, placed = self._net, self.orders[id]
        owner, nonce = placed.action.owner, placed.action.nonce
        digest = messages.hash_cancel(eip712.domain_separator(net.chain_id, net.matching), owner, nonce)
        body = {
            "owner_address": owner,
            "nonce": str(nonce),
            "signature": to_hex(net.traders[2].signer.sign(digest)),
        }
        reply = await self.send_request("POST", "/v1/orders/cancel", body)
        assert reply.status == 200, reply

    def _sign_order(self, size, *, is_bid, price=100):
        nonce, trader = next(self._nonces), self._net.traders[2 + is_bid]
        action, signature = self._net.sign_order(
            trader, nonce=nonce, price=price * ONE, amount=size * ONE, is_bid=is_bid
        )
        id = f"order-{nonce}"
        body = {"order_id": id, "action_json": action.model_dump(mode="json"), "signature": to_hex(signature)}
        self.orders[id] = PlacedOrder(action, size, is_bid, self.rollback_count, body)
        return body

    async def _post_order(self, body):
        """Post an order with retries, since a corrupt RPC response can get a valid order rejected."""
        for _ in range(3):
            if (reply := await self.send_request("POST", "/v1/orders", body)).status < 300:
                break
        assert reply.status in (200, 201, 409), reply

    async def send_request(self, method, path, body=None, **options):
        """Try each matcher in rotation until the active one responds."""
        async with self._semaphore:
            while True:
                index = self._active_index
                try:
                    reply = await self._matchers[index].request(method, path, body, timeout_s=10, **options)
                    if reply.status < 500 and reply.status != 429:
                        return reply
                except (aiohttp.ClientError, TimeoutError):
                    pass
                self._active_index = (index + 1) % len(self._matchers)
                await asyncio.sleep(0.3)
