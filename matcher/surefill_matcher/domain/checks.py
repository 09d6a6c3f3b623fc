"""Validation of a new order. Each rejection names the invalid field."""

from collections.abc import Iterable
from typing import NamedTuple

from surefill_infra.evm.values import ONE, keccak
from surefill_infra.rollback import Rollback
from surefill_matcher.domain.amounts import to_text
from surefill_matcher.domain.errors import ConflictError, InvalidRequestError, RejectionError
from surefill_matcher.domain.markets import WHOLE_BPS, Market
from surefill_matcher.domain.orders import CancelReason, SignedOrder

MAX_AMOUNT = 10**20 * ONE
"""For price and for size, so that their product fits the contract's int256."""

SIGNING_MARGIN_S = 120
"""How long before it is posted an order may have been signed, including any error of its signer's clock."""

NONCE_CLOCKS = {10**9: 365 * 86400, 10**6: 30 * 86400, 10**3: 365 * 86400}
"""A nonce may be a time with this many ticks a second, up to this many seconds old.

Seconds are left out, and microseconds reach back less far, as random nonces of 32 or 53 bits look like them.
"""

_REPLAY_ADVICE = ", so the order may have been cancelled since; sign it again with a new nonce"

DATA_FIELD = "action_json.data"
PRESENT_DAY_S = range(1_500_000_000, 4_200_000_000)
"""The years 2017 to 2103. A larger expiry that is no such date in a finer unit means "never"."""


class OnChainOrderState(NamedTuple):
    """The venue's state for one order."""

    owns_subaccount: bool
    owns_recipient: bool
    key_expiry: int | None
    """None when the owner signed."""
    filled: int
    data_hash: int
    """The hash of the terms that its nonce is bound to, or zero."""


class ValidationFailure(NamedTuple):
    """Why the venue would reject an order with any counterparty."""

    reason: CancelReason
    field: str
    problem: str
    kind: type[RejectionError] = InvalidRequestError


def check_expiry_unit(expiry: int, field: str) -> None:
    if expiry < PRESENT_DAY_S.stop:
        return
    for unit, per_second in (("milliseconds", 10**3), ("microseconds", 10**6), ("nanoseconds", 10**9)):
        if expiry // per_second in PRESENT_DAY_S:
            raise InvalidRequestError(f"must be in Unix seconds, not {unit}", field=field)


def check_terms(signed: SignedOrder, market: Market) -> None:
    check_expiry_unit(signed.action.expiry, "action_json.expiry")
    price, size = signed.terms.limit_price, signed.terms.desired_amount
    bps = market.maker_fee_bps if signed.post_only else max(market.maker_fee_bps, market.taker_fee_bps)
    if market.closed:
        problem = f"the market {market.symbol} is closed"
    elif not 0 < price <= MAX_AMOUNT:
        problem = f"limitPrice must be above 0 and at most {to_text(MAX_AMOUNT)}"
    elif not 0 < size <= MAX_AMOUNT:
        problem = f"desiredAmount must be above 0 and at most {to_text(MAX_AMOUNT)}"
    elif price % market.tick:
        problem = f"limitPrice {to_text(price)} is not a multiple of the tick, {to_text(market.tick)}"
    elif size % market.lot:
        problem = f"desiredAmount {to_text(size)} is not a multiple of the lot, {to_text(market.lot)}"
    elif size < market.min_size:
        problem = f"desiredAmount {to_text(size)} is below the minimum size, {to_text(market.min_size)}"
    elif signed.terms.worst_fee < (fee := price * bps // WHOLE_BPS):
        problem = f"worstFee must cover the market's fee of {to_text(fee)} a unit at this price"
    else:
        return
    raise InvalidRequestError(problem, field=DATA_FIELD)


def find_validation_failure(
    signed: SignedOrder, state: OnChainOrderState, now: float
) -> ValidationFailure | None:
    """Called at intake, and again after a settlement has failed."""
    if signed.action.expiry <= now:
        return ValidationFailure(CancelReason.EXPIRED, "action_json.expiry", "has passed")
    if not state.owns_subaccount:
        return ValidationFailure(
            CancelReason.SUBACCOUNT_MOVED, "action_json.subaccount_id", "is not the owner's"
        )
    if not state.owns_recipient:
        return ValidationFailure(
            CancelReason.SUBACCOUNT_MOVED, DATA_FIELD, "recipientId is not a subaccount of the owner"
        )
    if state.key_expiry is not None and state.key_expiry < now:
        problem = "is neither the owner nor an unexpired session key of the owner"
        return ValidationFailure(CancelReason.KEY_REVOKED, "action_json.signer", problem)
    if state.data_hash and state.data_hash != int.from_bytes(keccak(signed.action.data)):
        return ValidationFailure(
            CancelReason.NONCE_USED, "action_json.nonce", "is bound on chain to other terms", ConflictError
        )
    return None


def check_on_chain_state(signed: SignedOrder, state: OnChainOrderState, now: float) -> None:
    if failure := find_validation_failure(signed, state, now):
        raise failure.kind(failure.problem, field=failure.field)


def check_not_traded(state: OnChainOrderState) -> None:
    """Anyone can copy an order that has traded from the chain, so posting it proves nothing of its owner."""
    if state.filled or state.data_hash:
        raise ConflictError(f"has already traded on chain{_REPLAY_ADVICE}", field="action_json.nonce")


def check_nonce_not_lost(nonce: int, rollbacks: Iterable[Rollback], now: float) -> None:
    """Reject an unknown order whose nonce is a time in an interval that the store may have lost."""
    for rollback in rollbacks:
        # If the clock has been set back since then, newly signed orders must still be accepted.
        until = rollback.detected_at if rollback.detected_at <= now else now - SIGNING_MARGIN_S
        for per_second, range_s in NONCE_CLOCKS.items():
            since = max(rollback.lost_since - SIGNING_MARGIN_S, until - range_s)
            if since * per_second < nonce < int(until * per_second):
                problem = "is a time that a rollback of this matcher's store may have lost"
                raise ConflictError(problem + _REPLAY_ADVICE, field="action_json.nonce")
