"""Computes the fees of a first attempt and of a replacement.

Where blocks have no base fee, the gas price is treated as the tip.
"""

from collections.abc import Iterable

from surefill_infra.evm.transaction import Fees

GWEI = 10**9


def compute_market_fees(base_fee_wei: int | None, tip_wei: int, ceiling_wei: int) -> Fees:
    if base_fee_wei is None:
        return Fees(min(tip_wei, ceiling_wei), None)
    # Twice the base fee covers six consecutive full blocks.
    return Fees(min(2 * base_fee_wei + tip_wei, ceiling_wei), min(tip_wei, ceiling_wei))


def compute_replacement_fees(
    previous: Iterable[Fees], market_fees: Fees, ceiling_wei: int, *, may_exceed_ceiling: bool = False
) -> Fees | None:
    """Return fees that outbid all of `previous`, or None if they would exceed `ceiling_wei`.

    With `may_exceed_ceiling`, as for a cancel, the minimum bump is allowed above the ceiling.
    """
    previous = list(previous)
    min_fee_wei = _bump_fee(max(fees.max_fee_wei for fees in previous))
    if min_fee_wei > ceiling_wei and not may_exceed_ceiling:
        return None
    max_fee_wei = max(min_fee_wei, market_fees.max_fee_wei)
    if market_fees.tip_wei is None:
        return Fees(max_fee_wei, None)
    return Fees(max_fee_wei, max(_bump_fee(get_max_tip_wei(previous)), market_fees.tip_wei))


def compute_fees_after_rejection(
    rejected_tip_wei: int, min_tip_wei: int, market_fees: Fees, base_fee_wei: int | None, ceiling_wei: int
) -> Fees | None:
    """Return fees to follow a tip that a node rejected, or None if the tip would exceed `ceiling_wei`.

    `min_tip_wei` is the node's reported minimum, or 0. No pool holds the rejected attempt, so the max fee
    needs no bump.
    """
    if min_tip_wei > ceiling_wei or rejected_tip_wei >= ceiling_wei:
        return None
    tip_wei = min_tip_wei if min_tip_wei > rejected_tip_wei else max(2 * rejected_tip_wei, 1)
    return compute_market_fees(base_fee_wei, max(tip_wei, get_max_tip_wei([market_fees])), ceiling_wei)


def estimate_min_tip_wei(failed_tip_wei: int, base_fee_wei: int | None, ceiling_wei: int) -> int:
    """Return the tip to try after `failed_tip_wei`, when no node reports a minimum.

    The cause may be an outage and not the price. So the estimate rises quickly, but is capped at the larger
    of `base_fee_wei` and 1% of `ceiling_wei`.
    """
    max_tip_wei = max(base_fee_wei or 0, ceiling_wei // 100)
    return min(max(4 * failed_tip_wei, max_tip_wei // 16), max_tip_wei)


def get_max_tip_wei(attempts: Iterable[Fees]) -> int:
    return max(fees.max_fee_wei if fees.tip_wei is None else fees.tip_wei for fees in attempts)


def _bump_fee(wei: int) -> int:
    """Add 10%, rounded up: a pool rejects a bump that is one wei short."""
    return max(wei + 1, -(-wei * 11 // 10))
