"""Cancels and expires orders. No I/O.

A cancel of thousands of orders in one commit would block every other trader. So its orders stop matching
immediately, and are then cancelled in batches, one per commit.
"""

from collections.abc import Iterable
from itertools import islice, takewhile

from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import REMAINDER_REASONS, CancelReason, Order

BULK_CANCELS_PER_COMMIT = 500


def cancel_order(ledger: Ledger, order_id: str, reason: CancelReason) -> Order:
    """Cancel the free amount. Even a filled order is marked, so that a correction cannot reopen it."""
    order = ledger.orders[order_id]
    # The reserved amount of an immediate order may be matched again, unless a later cancel forbids it.
    if order.cancel_reason and not (order.cancel_reason in REMAINDER_REASONS and order.reserved):
        if not order.is_suspended:
            return order
        reason = order.cancel_reason
    return ledger.put_order(order._replace(cancel_reason=reason, is_suspended=False))


def cancel_orders(ledger: Ledger, order_ids: Iterable[str], reason: CancelReason) -> None:
    """Cancel as many as fit in this commit, and add the rest to `ledger.pending_cancels`."""
    remaining_ids = iter(order_ids)
    for order_id in islice(remaining_ids, _get_remaining_capacity(ledger)):
        _cancel_counted(ledger, order_id, reason)
    ledger.pending_cancels.update(dict.fromkeys(remaining_ids, reason))


def cancel_owner_orders(ledger: Ledger, owner: str, symbol: str | None, reason: CancelReason) -> int:
    """Cancel the orders of `owner` in `symbol`, or in all markets, and return how many were open."""
    owned = (
        ledger.orders[id] for id in ledger.ids_by_owner.get(owner, ()) if id not in ledger.pending_cancels
    )
    orders = [order for order in owned if symbol in (None, order.signed.symbol)]
    cancel_orders(ledger, [order.signed.id for order in orders], reason)
    return sum(order.status == "open" for order in orders)


def cancel_all(ledger: Ledger, owner: str, digest: str, expiry: int, symbol: str | None = None) -> int:
    """Apply `digest` once, so that a replay spares later orders. Return how many orders were open."""
    if digest in ledger.spent_digests:
        return 0
    ledger.spent_digests[digest] = expiry
    ledger.unsaved_digests[digest] = owner, expiry
    cancelled_count = cancel_owner_orders(ledger, owner, symbol, CancelReason.REQUESTED)
    _save_digests(ledger)
    return cancelled_count


def is_cancelling_or_expired(ledger: Ledger, order: Order) -> bool:
    """Return whether `order` has a pending cancel or has expired, though it may still be in the book."""
    return order.signed.action.expiry <= ledger.clock.horizon or order.signed.id in ledger.pending_cancels


def has_cancel_backlog(ledger: Ledger, horizon: float) -> bool:
    """Return whether `process_cancel_backlog` has work to do."""
    has_expired = bool(ledger.expiries) and ledger.expiries[0][0] <= horizon
    return has_expired or bool(ledger.pending_cancels or ledger.unsaved_digests)


def has_pending_cancels(ledger: Ledger, owner: str) -> bool:
    """Return whether a bulk cancel has yet to reach some orders of `owner`."""
    return not ledger.pending_cancels.keys().isdisjoint(ledger.ids_by_owner.get(owner, {}).keys())


def process_cancel_backlog(ledger: Ledger) -> None:
    """Process pending cancels and then expiries, up to this commit's capacity."""
    for order_id in list(islice(ledger.pending_cancels, _get_remaining_capacity(ledger))):
        _cancel_counted(ledger, order_id, ledger.pending_cancels.pop(order_id))
    _save_digests(ledger)
    expired = takewhile(lambda entry: entry[0] <= ledger.clock.horizon, ledger.expiries)
    for _, _, order_id in list(islice(expired, _get_remaining_capacity(ledger))):
        _cancel_counted(ledger, order_id, CancelReason.EXPIRED)


def _get_remaining_capacity(ledger: Ledger) -> int:
    return BULK_CANCELS_PER_COMMIT - ledger.changes.bulk_cancels


def _cancel_counted(ledger: Ledger, order_id: str, reason: CancelReason) -> None:
    ledger.changes.bulk_cancels += 1
    cancel_order(ledger, order_id, reason)


def _save_digests(ledger: Ledger) -> None:
    """Store each digest with its last cancel. After a crash before then, the request must apply again."""
    for digest, (owner, expiry) in list(ledger.unsaved_digests.items()):
        if not has_pending_cancels(ledger, owner):
            ledger.changes.spent_digests[digest] = expiry
            del ledger.unsaved_digests[digest]
