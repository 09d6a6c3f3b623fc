"""A ledger without a store or chain, and simulated executor updates."""

import itertools

from surefill_contracts.derive.match import Action, TradeData
from surefill_executor.interface.wire import SettlementStatus
from surefill_infra.evm.values import ONE
from surefill_matcher.domain import cancellation, failures, trading
from surefill_matcher.domain.failures import Cause
from surefill_matcher.domain.ledger import Clock, Ledger
from surefill_matcher.domain.markets import Market
from surefill_matcher.domain.orders import CancelReason, SignedOrder, build_order_key
from surefill_matcher.domain.owners import Fault
from surefill_matcher.domain.reservations import Stage
from surefill_matcher.read_model import views
from surefill_matcher.settings import MatcherSettings
from surefill_matcher.settlement import updates

ADDRESS = "0x" + "11" * 20
SYMBOL = "BASE-QUOTE"


def format_address(owner):
    return f"0x{owner:040x}"


def build_insufficient_funds(order_id):
    return [Fault(order_id, CancelReason.INSUFFICIENT_FUNDS, "it has nothing")]


class OfflineMatcher:
    def __init__(self, *, max_makers=8, **fees):
        settings = MatcherSettings.model_construct(max_makers_per_match=max_makers)
        market = Market(symbol=SYMBOL, asset=ADDRESS, tick=1, lot=1, **fees)
        self.ledger = Ledger(settings.build_rules(), {SYMBOL: market}, Clock(wall=0, chain=0, block=0))
        self._nonces, self._seqs = itertools.count(), itertools.count(1)

    def place_order(self, owner, is_bid, price, size, *, kind="gtc", expiry=10**9, worst_fee=ONE):
        """Place an order and return its id."""
        nonce, address = next(self._nonces), format_address(owner)
        terms = TradeData(
            asset=ADDRESS,
            sub_id=0,
            limit_price=price,
            desired_amount=size,
            worst_fee=worst_fee,
            recipient_id=owner,
            is_bid=is_bid,
        )
        parties = {"subaccount_id": owner, "owner": address, "signer": address}
        signed = SignedOrder(
            id=str(nonce),
            key=build_order_key(address, nonce),
            symbol=SYMBOL,
            action=Action(nonce=nonce, module=ADDRESS, data=terms.encode(), expiry=expiry, **parties),
            signature=b"",
            terms=terms,
            post_only=kind == "post_only",
            time_in_force=kind if kind in ("ioc", "fok") else "gtc",
        )
        return trading.place_order(self.ledger, signed).id

    @property
    def newest(self):
        return [*self.ledger.reservations.values()][-1]

    @property
    def in_flight(self):
        return [r for r in self.ledger.reservations.values() if r.stage is Stage.RESERVED]

    def get_amounts(self, id):
        order = views.build_order(self.ledger.orders[id])
        return order.filled_amount, order.reserved_amount, order.remaining_amount, order.cancelled_amount

    def apply_status(self, id, state, *, seq=None, tx_hash="0xaa", block=1, final=False, **overrides):
        defaults = dict.fromkeys(SettlementStatus.model_fields) | {"fills": (), "recovered": False}
        fields = {"id": id, "state": state, "final": final, "tx_hash": tx_hash, "block_number": block}
        position = f"journal.{seq or next(self._seqs)}.0"
        updates.apply_response(
            self.ledger,
            self.ledger.journal.epoch,
            [SettlementStatus(**defaults | fields | overrides)],
            position,
        )

    def fail_reservation(self, id, diagnosis=Cause.UNKNOWN, *, state="reverted", **overrides):
        self.apply_status(id, state, **overrides)
        failures.release_reservation(self.ledger, id, diagnosis)

    def settle(self, failing_ids=(), diagnosis=Cause.UNKNOWN):
        """Settle until nothing is in flight. A match with an order in `failing_ids` fails."""
        while reservations := self.in_flight:
            for reservation in reservations:
                if reservation.amounts.keys() & set(failing_ids):
                    self.fail_reservation(reservation.id, diagnosis)
                else:
                    self.apply_status(reservation.id, "success")

    def advance_clock(self, seconds):
        now = self.ledger.clock.wall + seconds
        self.ledger.clock = self.ledger.clock._replace(wall=now, chain=now)
        cancellation.process_cancel_backlog(self.ledger)
        expired = [scope for scope, b in self.ledger.backoffs.items() if b.started_at + b.duration_s <= now]
        failures.end_backoffs(self.ledger, expired)
