"""Atomically cancels one order and places another. No I/O."""

from surefill_matcher.domain import cancellation, trading
from surefill_matcher.domain.errors import ConflictError
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import CancelReason, Order, SignedOrder


def replace_order(ledger: Ledger, old_order: Order, signed: SignedOrder) -> tuple[Order, Order]:
    """Return the old order and the new one. This is idempotent."""
    if signed.key in ledger.ids_by_key:
        trading.check_placement(ledger, signed)
        existing = ledger.orders[ledger.ids_by_key[signed.key]]
        if old_order.cancel_reason is not CancelReason.REPLACED:
            raise ConflictError("belongs to an order that has been placed already", field="action_json.nonce")
        return old_order, existing
    if reason := ledger.pending_cancels.get(old_order.id):
        old_order = old_order._replace(cancel_reason=reason)
    if not old_order.free:
        # The owner intended to move a quote, not to add to an amount that has just traded.
        state = "matched in full" if old_order.status == "open" else old_order.status
        raise ConflictError(
            f"belongs to an order that is {state}, so nothing was placed", field="cancel_nonce"
        )
    trading.check_placement(ledger, signed, replaces=old_order)
    return cancellation.cancel_order(
        ledger, old_order.id, CancelReason.REPLACED
    ), trading.place_checked_order(ledger, signed)
