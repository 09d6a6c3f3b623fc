"""A matcher process through its JSON API, and the check of its books against the chain."""

import asyncio
import itertools
from dataclasses import dataclass, field
from decimal import Decimal

from surefill_contracts.derive import eip712
from surefill_infra.evm.values import ONE, to_hex
from surefill_matcher.interface import messages
from surefill_matcher.interface.client import MatcherClient
from tests.support.chain import Chain
from tests.support.service import OPERATOR_HEADERS
from tests.support.waiting import wait_until

SYMBOL = "BASE-QUOTE"
IOC = {"time_in_force": "ioc"}


def to_wei(units):
    whole, _, fraction = str(units).partition(".")
    return int(whole + fraction.ljust(18, "0"))


def format_market_toml(symbol, asset, **fields):
    values = {"symbol": symbol, "asset": asset, "tick": "0.01", "lot": "0.001"} | fields
    return "[[markets]]\n" + "".join(f'{name} = "{value}"\n' for name, value in values.items())


@dataclass
class RunningMatcher:
    net: object
    matcher: object
    executor: object
    executor_proxy: object
    """The proxy between the matcher and the executor."""
    node: object
    """The proxy between the matcher and the chain."""
    nonces: object = field(default_factory=lambda: itertools.count(1))

    @classmethod
    async def open(cls, cluster, *, with_executor=True, **settings):
        executor = await cluster.add_executor(start=False)
        link, node = await cluster.start_http_proxy(executor.url), await cluster.start_node_proxy()
        matcher = await cluster.add_matcher(link.url, start=False, RPC_URL=node.url, **settings)
        await asyncio.gather(matcher.start(), *([executor.start()] if with_executor else []))
        return cls(cluster.net, matcher, executor, link, node)

    @property
    def chain(self):
        return Chain(self.net)

    @property
    def separator(self):
        return eip712.domain_separator(self.net.chain_id, self.net.matching)

    def get_trader(self, trader_or_index):
        return self.net.traders[trader_or_index] if isinstance(trader_or_index, int) else trader_or_index

    def create_client(self, trader_or_index):
        trader = self.get_trader(trader_or_index)
        return MatcherClient(self.matcher.url, key=trader.key, subaccount_id=trader.subaccount_id)

    def build_order_body(self, trader_or_index, side, price, size, *, nonce=None, extra=None, **terms):
        action, signature = self.net.sign_order(
            self.get_trader(trader_or_index),
            nonce=next(self.nonces) if nonce is None else nonce,
            price=int(Decimal(price) * ONE),
            amount=int(Decimal(size) * ONE),
            is_bid=side == "buy",
            **terms,
        )
        return {
            "action_json": action.model_dump(mode="json"),
            "signature": to_hex(signature),
            **(extra or {}),
        }

    async def post(self, body):
        reply = await self.matcher.post("/v1/orders", body)
        assert reply.status == 201, reply
        return reply["order"]

    async def place_order(self, *arguments, **terms):
        return await self.post(self.build_order_body(*arguments, **terms))

    async def place_pair(self, **taker_terms):
        """Place a maker of size 10 and a taker of size 1, so that a duplicate fill would be detected."""
        return await self.place_order(0, "sell", 100, 10), await self.place_order(
            1, "buy", 100, 1, **taker_terms
        )

    async def cancel(self, order, key):
        digest = messages.hash_cancel(self.separator, order["owner_address"], int(order["nonce"]))
        body = {"owner_address": order["owner_address"], "nonce": order["nonce"]}
        return await self.matcher.post("/v1/orders/cancel", body | {"signature": to_hex(key.sign(digest))})

    async def get_order(self, order):
        return await self.matcher.get(f"/v1/orders/{order['order_id']}")

    async def wait_for_order(self, order, **fields):
        """Wait until `order` has `fields`. Amounts are named without their `_amount` suffix."""
        amounts = ("filled", "reserved", "remaining", "cancelled")
        expected = {
            f"{k}_amount" if k in amounts else k: str(v) if k in amounts else v for k, v in fields.items()
        }

        async def assert_fields():
            found = await self.get_order(order)
            assert {name: found[name] for name in expected} == expected, found
            return found

        return await wait_until(assert_fields)

    async def get_book(self, symbol=SYMBOL):
        book = await self.matcher.get("/v1/book", symbol=symbol)
        return [[(level["price"], level["size"]) for level in book[side]] for side in ("bids", "asks")]

    async def get_trades(self, **query):
        """Return the trades, oldest first."""
        return (await self.matcher.get("/v1/trades", **query))["trades"][::-1]

    async def get_reservations(self):
        return (await self.matcher.get("/v1/reservations", headers=OPERATOR_HEADERS))["reservations"]

    async def get_audit_kinds(self):
        return [
            row["kind"] for row in (await self.matcher.get("/v1/audit/log", headers=OPERATOR_HEADERS))["rows"]
        ]

    async def get_owners(self):
        return await self.matcher.get("/v1/owners", headers=OPERATOR_HEADERS)

    async def get_alerts(self):
        return {alert["name"] for alert in (await self.matcher.get("/healthz"))["alerts"]}

    async def wait_for_alert(self, name):
        async def is_active():
            return name in await self.get_alerts()

        await wait_until(is_active)

    async def wait_for_pooled_reservation(self):
        """Return the first reservation, once its transaction is in Anvil's pool."""

        async def find_pooled():
            found = await self.get_reservations()
            return (
                found and found[0]["tx_hash"] and self.chain.has_transaction(found[0]["tx_hash"]) and found[0]
            )

        return await wait_until(find_pooled)

    def fetch_filled_amount(self, order):
        return self.net.filled(order["owner_address"], int(order["nonce"]))

    async def assert_matches_chain(self, *orders, trades):
        """Wait for `trades` trades and no reservations, and compare `orders` with the chain."""

        async def assert_settled():
            assert await self.get_reservations() == []
            found = await self.get_trades()
            assert len(found) == trades, found
            return [found]

        [found] = await wait_until(assert_settled)
        for order in orders:
            assert to_wei((await self.get_order(order))["filled_amount"]) == self.fetch_filled_amount(order)
        for trade in found:
            receipt = self.chain.fetch_receipt(trade["tx_hash"])
            assert (receipt["status"], int(receipt["blockNumber"], 16)) == ("0x1", int(trade["block_number"]))
        assert "unexpected_error" not in self.matcher.log
        return found
