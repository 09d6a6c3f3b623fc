"""Checks each of the matcher's commits against the journal, and its final state against the chain."""

import json
from collections import Counter

from surefill_contracts.derive import calldata
from surefill_infra.evm.values import ONE
from tests.simulation import venue
from tests.simulation.accounts import SESSION_KEY, TRADERS, UNDERFUNDED
from tests.simulation.execution import compute_tag
from tests.simulation.journal_checker import FAILED_STATES
from tests.simulation.venue import BASE, QUOTE

EXPIRY_LEAD_S = 40
"""The matcher expires an order up to three slow blocks early."""

_STATES_BY_STAGE = {
    "filled": ("success",),
    "failed": FAILED_STATES,
    "released": FAILED_STATES,
    "written_off": ("released",),
}
_AMOUNT_FIELD_BY_STAGE = {
    "reserved": "reserved",
    "failed": "reserved",
    "filled": "filled",
    "written_off": "written_off",
}


class MatcherChecker:
    def __init__(self, world, chain, store, journal_checker):
        self._world, self._chain, self._store, self._journal_checker = world, chain, store, journal_checker
        self._require, self._last_rows = world.require, None
        self._stages, self._order_ids, self._trades, self._orders = {}, {}, [], {}
        self._restored_orders, self._lost_reservations, self._was_rolled_back = set(), set(), False
        self.live_ids = []
        """The ids of the reservations that may still change."""
        self.acknowledged, self.lost_orders = set(), set()
        self.cancelled, self._restored_reservations = set(), set()
        """Orders whose cancel was acknowledged, and reservations that must not be submitted."""

    def take_snapshot(self):
        return dict(self._stages), self._orders

    def roll_back(self, snapshot):
        stages, orders = snapshot or ({}, {})
        self._lost_reservations |= self._stages.keys() - stages.keys()
        self.lost_orders |= self._orders.keys() - orders.keys()
        uncancelled = {id for id, order in orders.items() if not order.cancel_reason}
        if (self.acknowledged & self._orders.keys()) - orders.keys() or self.cancelled & uncancelled:
            self._restored_orders = set(orders)
            self._restored_reservations = {id for id, stage in stages.items() if stage == "reserved"}
        self._stages, self._orders, self._last_rows, self.live_ids = (
            dict(stages),
            orders,
            None,
            ["of the restored store"],
        )
        self._was_rolled_back = True

    def list_suspended(self):
        return [id for id, order in self._orders.items() if order.is_suspended]

    def on_repost(self, order_id):
        self._restored_orders.discard(order_id)

    def on_submit(self, id):
        is_restored = id in self._restored_reservations and self._stages.get(id) == "reserved"
        self._require(not is_restored, f"promise 8: reservation {id} was posted after a rollback")

    async def check_commit(self):
        """Check the store after a commit. Return False if no checked row changed."""
        rows = await self._store.select(
            "SELECT id, stage, taker_id, fills, is_live FROM matcher_reservations ORDER BY number",
            "SELECT id, owner, nonce, subaccount_id, expiry, filled_before, filled, reserved, written_off,"
            " cancel_reason, is_suspended FROM matcher_orders",
            "SELECT * FROM matcher_trades",
            "SELECT anchor_number, anchor_hash FROM matcher_state",
        )
        if rows == self._last_rows:
            return False
        reservations, orders, self._trades, anchors = self._last_rows = rows
        for anchor in anchors:
            self._require(self._chain.is_finalized(*anchor), "promise 9: the matcher's anchor is not final")
        amounts = Counter()
        for id, stage, taker_id, fills, _ in reservations:
            fills = json.loads(fills) if isinstance(fills, str) else fills
            if self._stages.get(id) != stage:
                self._on_stage(id, stage, [taker_id, *(fill[0] for fill in fills)])
            for maker_id, amount, *_ in fills:
                amounts.update(
                    {
                        (order_id, _AMOUNT_FIELD_BY_STAGE.get(stage)): int(amount)
                        for order_id in (taker_id, maker_id)
                    }
                )
        for order in orders:
            self._check_order(order, amounts)
        self._orders, self.live_ids = {o.id: o for o in orders}, [r.id for r in reservations if r.is_live]
        for trade in self._trades:
            proven = self._journal_checker.has_reported(
                trade.settlement_id, trade.tx_hash, trade.block_number
            )
            self._require(proven, f"promise 1: trade {trade.trade_id} has no receipt")
        return True

    def check_final_state(self):
        """Compare fills and balances with the chain, excluding fills of reservations that the store lost."""
        chain, require = self._chain, self._require
        require(self.acknowledged <= self._orders.keys() | self.lost_orders, "an acknowledged order is lost")
        state, lost, unbooked = chain.head.state, set(map(compute_tag, self._lost_reservations)), Counter()
        covered = [receipt for _, receipt in self._journal_checker.list_covered_effects()]
        booked = {(compute_tag(trade.settlement_id), trade.tx_hash) for trade in self._trades}
        for effect, receipt in chain.list_canonical_effects():
            is_uncovered = receipt not in covered and (effect.tag, receipt.transaction.hash) not in booked
            unbooked.update(effect.changes if effect.tag in lost or is_uncovered else {})
        for order in self._orders.values():
            key = calldata.encode_filled(order.owner, int(order.nonce))
            booked, on_chain = int(order.filled) - int(order.filled_before), state.get(key, 0) - unbooked[key]
            require(booked == on_chain, f"order {order.id} has filled amount {booked}, expected {on_chain}")
            require(not int(order.reserved), f"promise 5: order {order.id} is still reserved")
        balances = Counter({(t.account, asset): amount for t in TRADERS for asset, amount in t.funds.items()})
        for trade in self._trades:
            sign = 1 if trade.aggressor_side == "buy" else -1
            for order_id, side, fee in (
                (trade.taker_order_id, sign, trade.taker_fee),
                (trade.maker_order_id, -sign, trade.maker_fee),
            ):
                account = int(self._orders[order_id].subaccount_id)
                balances[account, BASE] += side * int(trade.size)
                balances[account, QUOTE] -= side * (int(trade.price) * int(trade.size) // ONE) + int(fee)
        for holding, amount in balances.items():
            key = venue.get_balance_key(*holding)
            on_chain = state[key] + state.get(("withdrawn", *holding), 0) - unbooked[key]
            require(amount == on_chain, f"{holding}: balance from trades {amount}, expected {on_chain}")

    def _check_order(self, order, amounts):
        reason, before = order.cancel_reason, self._orders.get(order.id)
        self._world.event_kinds.add(f"order_{reason or 'open'}")
        if order.is_suspended:
            self._world.event_kinds.add("order_suspended")
            # A rolled-back journal cannot verify the store of a matcher that has just started.
            has_cause = (
                self._was_rolled_back
                or self._journal_checker.rolled_back_at
                or "clock_stepped" in self._world.event_kinds
            )
            self._require(has_cause, f"order {order.id} is suspended with no cause")
        if reason and not (before and before.cancel_reason):
            self._world.record_event("order_cancelled", order.id, reason)
            self._require(
                self._is_valid_reason(reason, order),
                f"promise 9: order {order.id} was cancelled as {reason} without cause",
            )
        for field in ("filled", "reserved", "written_off"):
            amount = int(getattr(order, field)) - (int(order.filled_before) if field == "filled" else 0)
            self._require(
                amount == amounts[order.id, field],
                f"{field} of order {order.id} is not the sum of its reservations",
            )

    def _is_valid_reason(self, reason, order):
        chain, account = self._chain, int(order.subaccount_id)
        match reason:
            case "expired":
                return self._world.get_time() + EXPIRY_LEAD_S >= int(order.expiry)
            case "insufficient_funds":
                withdrew = any(
                    venue.get_balance_key(account, asset) in chain.injected_keys for asset in (BASE, QUOTE)
                )
                return withdrew or account == UNDERFUNDED.account
            case "key_revoked":
                return SESSION_KEY in chain.injected_keys
            case "overfilled":
                return (
                    chain.deep_reorg_count
                    or self._was_rolled_back
                    or self._journal_checker.rolled_back_at is not None
                )
        return reason not in ("subaccount_moved", "nonce_used", "signature_invalid", "market_closed")

    def _on_stage(self, id, stage, order_ids):
        world, journal_checker, before = self._world, self._journal_checker, self._stages.get(id)
        world.record_event(f"reservation_{stage}", id, *order_ids)
        if len(order_ids) > 2:
            world.event_kinds.add("multi_maker")
        if before is None:
            revived = (self._restored_orders | self.cancelled).intersection(order_ids)
            self._require(not revived, f"promise 8: {revived} traded after a cancel or a rollback")
        elif before == "filled":
            world.event_kinds.add("fill_reversed")
        elif before in ("released", "written_off") and stage == "filled":
            world.event_kinds.add("booked_late")
        self._stages[id], self._order_ids[id] = stage, order_ids
        if stage != "reserved":
            is_reported = any(journal_checker.has_reported(id, state) for state in _STATES_BY_STAGE[stage])
            self._require(
                is_reported, f"promise 3: reservation {id} is {stage}, which the journal never reported"
            )
