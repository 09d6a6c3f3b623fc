"""Order placement and matching. No I/O: a rejection is raised before any state changes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from surefill_matcher.domain.backoffs import Kind
from surefill_matcher.domain.cancellation import cancel_order, is_cancelling_or_expired
from surefill_matcher.domain.errors import CapacityError, ConflictError
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.markets import compute_fee
from surefill_matcher.domain.orders import REMAINDER_REASONS, CancelReason, Order, SignedOrder, assign_roles
from surefill_matcher.domain.reservations import Fill, Reservation, Stage

RETRY_WINDOW_S = 10
"""How long after it was placed an immediate order may be matched again, besides the time to mine."""
MAX_STUCK_PER_OWNER = 8
"""Bounds the work that `uncross_book` does for an owner whose orders are skipped."""


def check_placement(ledger: Ledger, signed: SignedOrder, replaces: Order | None = None) -> Order | None:
    """Raise what `place_order` would with `replaces` cancelled. Return the order if it already exists.

    Any stored order with the new order's key or id must have been loaded.
    """
    if existing_id := ledger.ids_by_key.get(signed.key):
        if ledger.orders[existing_id].signed.action != signed.action:
            raise ConflictError("already belongs to another order of this owner", field="action_json.nonce")
        return ledger.orders[existing_id]
    if signed.id in ledger.orders:
        raise ConflictError("already belongs to another order", field="order_id")
    ledger.owners.check_not_suspended(signed.action.owner, ledger.clock.wall)
    freed_count = int(bool(replaces and replaces.free and not replaces.reserved))
    if ledger.live_counts_by_owner[signed.action.owner] - freed_count >= (
        limit := ledger.rules.max_open_orders_per_owner
    ):
        raise ConflictError(f"has {limit} open orders, which is the limit", field="action_json.owner")
    if ledger.live_order_count - freed_count >= (limit := ledger.rules.max_open_orders):
        raise CapacityError(f"{limit} orders are open, which is the limit")
    return None


def place_order(ledger: Ledger, signed: SignedOrder) -> Order:
    if (existing := check_placement(ledger, signed)) is None:
        return place_checked_order(ledger, signed)
    return (
        resume_order(ledger, existing.id) if existing.is_suspended and existing.status == "open" else existing
    )


def resume_order(ledger: Ledger, order_id: str) -> Order:
    """Return a suspended order to the book, with the time priority that it had."""
    ledger.put_order(ledger.orders[order_id]._replace(is_suspended=False))
    _match_order(ledger, order_id)
    return ledger.orders[order_id]


def place_checked_order(ledger: Ledger, signed: SignedOrder) -> Order:
    ledger.last_order_seq += 1
    order = Order(
        signed=signed,
        seq=ledger.last_order_seq,
        created_at=ledger.clock.wall,
        filled_before=0,
        filled=0,
    )
    if signed.action.expiry <= ledger.clock.horizon:
        return ledger.put_order(order._replace(cancel_reason=CancelReason.EXPIRED))
    if signed.post_only and find_best_counterpart(ledger, order):
        return ledger.put_order(order._replace(cancel_reason=CancelReason.POST_ONLY))
    if signed.time_in_force == "fok" and not _can_fill_in_one_match(ledger, order):
        return ledger.put_order(order._replace(cancel_reason=_get_remainder_reason(ledger, order)))
    ledger.put_order(order)
    if ledger.books[signed.symbol].get_side(not signed.terms.is_bid).reaches_price(signed.terms.limit_price):
        _match_order(ledger, signed.id)
    _cancel_immediate_remainder(ledger, signed.id)
    return ledger.orders[signed.id]


def rematch_orders(ledger: Ledger, order_ids: Iterable[str]) -> None:
    """Match orders again after an amount was released, or a backoff ended."""
    order_ids = list(order_ids)
    for order_id in order_ids:
        _cancel_immediate_remainder(ledger, order_id)
    for order_id in order_ids:
        _match_order(ledger, order_id)


def uncross_book(ledger: Ledger, symbol: str) -> None:
    """Match the orders that a backoff or a restart has left crossed."""
    book, stuck_counts = ledger.books[symbol], Counter[tuple[str, bool]]()
    for is_bid in (True, False):
        for best_price, _ in book.get_side(not is_bid).list_levels(1):
            for order_id in list(book.get_side(is_bid).iterate_up_to(best_price)):
                if stuck_counts[owner := ledger.orders[order_id].owner, is_bid] < MAX_STUCK_PER_OWNER:
                    _match_order(ledger, order_id)
                    stuck_counts[owner, is_bid] += bool(ledger.orders[order_id].free)


def retry_immediate_order(ledger: Ledger, order_id: str, amount: int) -> None:
    """Match `amount` again after a failed match freed it, if its order is IOC or FOK."""
    order, clock = ledger.orders[order_id], ledger.clock
    if order.signed.time_in_force == "gtc" or order.cancel_reason not in (None, *REMAINDER_REASONS):
        return
    if order.created_at < clock.wall - RETRY_WINDOW_S - clock.lead_s or is_cancelling_or_expired(
        ledger, order
    ):
        return
    if order.signed.time_in_force == "fok" and not _can_fill_in_one_match(ledger, order):
        return
    # Only `amount` is made free for this match: the rest has been reported as cancelled.
    cancelled_amount = max(0, order._replace(cancel_reason=None).free - amount)
    ledger.put_order(order._replace(cancel_reason=None, written_off=order.written_off + cancelled_amount))
    _match_order(ledger, order_id)
    ledger.put_order(ledger.orders[order_id]._replace(written_off=order.written_off, cancel_reason=None))
    _cancel_immediate_remainder(ledger, order_id)


def _cancel_immediate_remainder(ledger: Ledger, order_id: str) -> None:
    if (order := ledger.orders[order_id]).signed.time_in_force != "gtc" and order.free:
        cancel_order(ledger, order_id, _get_remainder_reason(ledger, order))


def _get_remainder_reason(ledger: Ledger, order: Order) -> CancelReason:
    is_halted = ledger.backoffs.is_halted(order.signed.symbol)
    return CancelReason.MARKET_HALTED if is_halted else CancelReason(order.signed.time_in_force)


def _can_fill_in_one_match(ledger: Ledger, taker: Order) -> bool:
    """Only a single match is atomic on chain, so a fill-or-kill order must not need a second one."""
    unfilled = taker.size
    for maker in islice(_iterate_counterparts(ledger, taker), ledger.rules.max_makers_per_match):
        is_whole = unfilled == taker.size <= maker.free
        if maker.owner == taker.owner or (_needs_separate_match(ledger, taker, maker) and not is_whole):
            return False
        if (unfilled := unfilled - maker.free) <= 0:
            return True
    return False


def _needs_separate_match(ledger: Ledger, taker: Order, maker: Order) -> bool:
    """A fill that is likely to fail gets its own match, so that other fills do not fail with it."""
    if maker.id in ledger.retry_causes.get(taker.id, ()):
        return True
    return any(ledger.wallets.is_new(order.signed.action.signer) for order in (taker, maker))


def find_best_counterpart(ledger: Ledger, order: Order) -> Order | None:
    return next(_iterate_counterparts(ledger, order), None)


def _iterate_counterparts(ledger: Ledger, order: Order) -> Iterator[Order]:
    """Yield the orders that `order` may trade with, best first."""
    symbol, terms, backoffs = order.signed.symbol, order.signed.terms, ledger.backoffs
    if (backoffs and backoffs.is_halted(symbol)) or is_cancelling_or_expired(ledger, order):
        return
    bound = (
        backoffs.get_price_bound(symbol, Kind.LOW_PRICES if terms.is_bid else Kind.HIGH_PRICES)
        if backoffs
        else None
    )
    for other_id in (
        ledger.books[symbol].get_side(not terms.is_bid).iterate_up_to(terms.limit_price, worse_than=bound)
    ):
        if other_id in ledger.pending_cancels or is_cancelling_or_expired(
            ledger, other := ledger.orders[other_id]
        ):
            continue
        if not (backoffs and backoffs.is_blocked(*assign_roles(order, other))):
            yield other


def _match_order(ledger: Ledger, order_id: str) -> None:
    taker_id, fills, max_fills = order_id, list[Fill](), 0
    while (order := ledger.orders[order_id]).free and (other := find_best_counterpart(ledger, order)):
        # When several orders are released at once, another may have priority over this one.
        taker, maker = assign_roles(other, find_best_counterpart(ledger, other) or order)
        if taker.owner == maker.owner:
            cancel_order(ledger, taker.id, CancelReason.SELF_TRADE)
            continue
        if taker.signed.post_only:
            cancel_order(ledger, taker.id, CancelReason.POST_ONLY)
            continue
        is_separate = _needs_separate_match(ledger, taker, maker)
        if is_separate or taker.id != taker_id or len(fills) == max_fills:
            _create_reservation(ledger, taker_id, fills)
            taker_id, fills, max_fills = taker.id, [], 1 if is_separate else ledger.rules.max_makers_per_match
        fills.append(fill := _build_fill(ledger, taker, maker))
        ledger.move_amount(taker.id, fill.amount, Stage.RELEASED, Stage.RESERVED)
        ledger.move_amount(maker.id, fill.amount, Stage.RELEASED, Stage.RESERVED)
    _create_reservation(ledger, taker_id, fills)


def _build_fill(ledger: Ledger, taker: Order, maker: Order) -> Fill:
    market = ledger.markets[taker.signed.symbol]
    amount, price = min(taker.free, maker.free), maker.signed.terms.limit_price
    maker_fee = compute_fee(
        market.maker_fee_bps, price=price, amount=amount, worst_fee=maker.signed.terms.worst_fee
    )
    taker_fee = compute_fee(
        market.taker_fee_bps, price=price, amount=amount, worst_fee=taker.signed.terms.worst_fee
    )
    return Fill(maker.id, amount, price, maker_fee, taker_fee)


def _create_reservation(ledger: Ledger, taker_id: str, fills: Sequence[Fill]) -> None:
    if not fills:
        return
    symbol = ledger.orders[taker_id].signed.symbol
    reservation = Reservation(
        id=ledger.generate_reservation_id(),
        symbol=symbol,
        taker_id=taker_id,
        fills=tuple(fills),
        manager_data=ledger.rules.manager_data,
        created_at=ledger.clock.wall,
        created_block=ledger.clock.block,
        epoch=ledger.journal.epoch,
        max_gas=ledger.gas_caps.get_cap(symbol, len(fills)),
    )
    ledger.put_reservation(reservation)
    ledger.unsent.add(reservation.id)
