"""Compares the services' records with the chain."""

import asyncio
from collections import Counter, defaultdict
from contextlib import aclosing
from decimal import Decimal

from surefill_executor.interface.wire import Position
from surefill_infra.evm.values import ONE
from tests.support.service import OPERATOR_HEADERS

VIOLATION_KINDS = {
    "duplicated": "a request that settled more than once, or an order filled beyond its size",
    "invented": "a fill that the chain lacks, or not where it was reported",
    "revived": "a cancelled settlement or order that became active again",
    "lost": "an unrecorded fill, a request that never settled, or a reported state that the feed lacks",
    "stranded": "a settlement not yet final, or an order that is still suspended or reserved",
}


class Audit:
    def __init__(self, net, node):
        self._net, self._node = net, node
        self._hashes_by_block = {}
        self.ids_by_violation = {name: [] for name in VIOLATION_KINDS}
        self.events = Counter()

    @property
    def violations(self):
        return {name: ids for name, ids in self.ids_by_violation.items() if ids}

    async def check_executor(self, executor, tracked_requests):
        status, successes = await executor.get_status(), Counter()
        histories = await self._fetch_histories(executor, Position.parse(status["position"]).seq)
        for id, (*_, last) in histories.items():
            if not last["final"]:
                self.ids_by_violation["stranded"].append(id)
            if last["state"] == "success":
                successes[last["taker_order_id"] if id.startswith("derived-") else id.partition(".")[0]] += 1
                if not await self._is_mined(last):
                    self.ids_by_violation["invented"].append(id)
        if any(status["open"].values()) and not self.ids_by_violation["stranded"]:
            self.ids_by_violation["stranded"].append("a settlement that was recovered from the chain")
        for tracked in tracked_requests:
            request, last_status = tracked.request, tracked.last_status
            on_chain, booked = (
                request.count_fills(),
                successes[request.body["taker_order_id"] if tracked.keyless else request.id],
            )
            is_recorded = not last_status or last_status["state"] in (
                event["state"] for event in histories.get(last_status["id"], ())
            )
            if on_chain > 1:
                self.ids_by_violation["duplicated"].append(request.id)
            elif on_chain and tracked.released:
                self.ids_by_violation["revived"].append(request.id)
            elif booked > on_chain:
                self.ids_by_violation["invented"].append(request.id)
            elif booked < on_chain or not is_recorded or not (on_chain or tracked.cancelled):
                self.ids_by_violation["lost"].append(request.id)

    async def check_matcher(self, traders):
        """Audit the orders. One that predates the last rollback of the store may lack some fills."""
        booked, open_sides = await self._fetch_booked_amounts(traders), {}
        for id, placed in traders.orders.items():
            order = (
                await traders.send_request("GET", f"/v1/audit/orders/{id}", headers=OPERATOR_HEADERS)
            ).body
            on_chain = Decimal(self._net.filled(placed.action.owner, placed.action.nonce)) / ONE
            recorded_amounts = booked[id], Decimal(order.get("filled_amount", 0))
            is_open = order.get("status") == "open" and not order["suspended"]
            has_full_history = placed.rollback_count == traders.rollback_count
            if placed.is_cancelled:
                self.ids_by_violation["revived"] += [id] * bool(is_open or on_chain)
            elif order.get("suspended") or Decimal(order.get("reserved_amount", 0)):
                self.ids_by_violation["stranded"].append(id)
            elif max(recorded_amounts) > on_chain:
                self.ids_by_violation[
                    "duplicated" if max(recorded_amounts) > placed.size else "invented"
                ].append(id)
            elif is_open and traders.rollback_count:
                open_sides[placed.is_bid] = id
            elif has_full_history and min(recorded_amounts) < placed.size:
                self.ids_by_violation["lost"].append(id)
            if is_open and has_full_history and min(recorded_amounts) < on_chain:
                self.ids_by_violation["lost"].append(id)
        if len(open_sides) > 1:  # A rollback can leave one side unmatched, but never both.
            self.ids_by_violation["lost"] += open_sides.values()

    async def _fetch_booked_amounts(self, traders):
        booked, query = Counter(), {"symbol": "BASE-QUOTE", "limit": 500}
        while query.get("before_trade_id", True):
            page = (await traders.send_request("GET", "/v1/trades", **query)).body
            query["before_trade_id"] = page["next_before_trade_id"]
            for trade in page["trades"]:
                for side in ("taker_order_id", "maker_order_id"):
                    booked[trade[side]] += Decimal(trade["size"])
                if not await self._is_mined(trade):
                    self.ids_by_violation["invented"].append(f"trade {trade['trade_id']}")
        return booked

    async def _fetch_histories(self, executor, last_seq):
        histories = defaultdict(list)
        async with asyncio.timeout(300), aclosing(executor.stream_events()) as feed:
            for seq in range(1, last_seq + 1):
                event = await anext(feed)
                assert event["seq"] == seq, f"the feed skipped event {seq}"
                histories[event["id"]].append(event)
                self.events[event["type"]] += 1
        return histories

    async def _is_mined(self, fill):
        number = hex(int(fill["block_number"]))
        if number not in self._hashes_by_block:
            receipts = await self._node.call_upstream("eth_getBlockReceipts", number) or ()
            self._hashes_by_block[number] = {
                receipt["transactionHash"] for receipt in receipts if receipt["status"] == "0x1"
            }
        return fill["tx_hash"] in self._hashes_by_block[number]
