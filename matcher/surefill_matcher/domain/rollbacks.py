"""What the matcher holds after its store is or may be rolled back, and what releases it. No I/O."""

from itertools import islice

from surefill_matcher.domain import trading
from surefill_matcher.domain.cancellation import BULK_CANCELS_PER_COMMIT, is_cancelling_or_expired
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.reservations import Reservation


def is_held(ledger: Ledger, reservation: Reservation) -> bool:
    """Return whether a restored reservation waits for an operator, and is neither posted nor withdrawn.

    It is withdrawn once one of its orders is posted again, cancelled or expired.
    """
    orders = (ledger.orders[id] for id in reservation.amounts)
    return reservation.restored and all(
        o.is_suspended and not is_cancelling_or_expired(ledger, o) for o in orders
    )


def release_reservations(ledger: Ledger) -> None:
    for reservation in list(ledger.reservations.values()):
        if is_held(ledger, reservation):
            ledger.put_reservation(reservation._replace(restored=False))
            ledger.reposts.add(reservation.id)


def resume_orders(ledger: Ledger) -> None:
    """Resume as many suspended orders as fit in one commit, oldest first."""
    for order_id in list(islice(ledger.suspended_ids, BULK_CANCELS_PER_COMMIT)):
        trading.resume_order(ledger, order_id)


def count_suspended_orders(ledger: Ledger) -> int:
    return sum(ledger.orders[id].is_live for id in ledger.suspended_ids)
