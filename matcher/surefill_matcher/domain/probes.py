"""Probes, which are simulated trades that nobody has signed, and the venue errors with a known meaning."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from surefill_contracts.abi import compute_selector
from surefill_matcher.domain.orders import Order, Party
from surefill_matcher.domain.reservations import Reservation

BALANCE_ERRORS = {compute_selector("TM_InsufficientBalance()"), compute_selector("WERC_CannotBeNegative()")}
FUNDS_ERRORS = BALANCE_ERRORS | {
    compute_selector("SRM_PortfolioBelowMargin()"),
    compute_selector("SRM_NoNegativeCash()"),
}
ACCOUNT_ERRORS = FUNDS_ERRORS | {
    compute_selector("BM_AccountUnderLiquidation()"),
    compute_selector("MW_UnknownManager()"),
    compute_selector("NotEnoughSubIdOrAssetAllowances(address,uint256,int256,uint256,uint256)"),
}
"""The only errors for which a probe can count against an owner."""
CAP_ERRORS = {compute_selector("BM_AssetCapExceeded()"), compute_selector("PT_CapExceeded()")}
BAND_ERROR = compute_selector("FA_FillOutsideIndexBand()")
INCREMENT_ERROR = compute_selector("DFXF_InvalidTradeIncrement()")
SIGNATURE_ERROR = compute_selector("OV_InvalidSignature()")


class Leg(NamedTuple):
    """One party's side of a trade."""

    party: Party
    amount: int
    price: int
    fee: int = 0

    def with_amount(self, amount: int) -> "Leg":
        return self._replace(amount=amount, fee=self.fee * amount // self.amount)


class Probe(NamedTuple):
    """`counterparty` takes the opposite side of `leg`, whatever its own `is_bid`, and pays no fee."""

    leg: Leg
    counterparty: Party


def list_legs(reservation: Reservation, orders: Mapping[str, Order]) -> list[tuple[Order, Leg]]:
    """Return the taker's and the maker's leg of each fill, with their orders."""
    return [
        (orders[order_id], Leg(orders[order_id].signed.party, fill.amount, fill.price, fee))
        for fill in reservation.fills
        for order_id, fee in ((reservation.taker_id, fill.taker_fee), (fill.maker_id, fill.maker_fee))
    ]


def sum_legs(legs: Iterable[Leg]) -> dict[Party, Leg]:
    """Return each party's total, at its average price."""
    totals: dict[Party, tuple[int, int, int]] = {}
    for leg in legs:
        amount, value, fee = totals.get(leg.party, (0, 0, 0))
        totals[leg.party] = amount + leg.amount, value + leg.amount * leg.price, fee + leg.fee
    return {party: Leg(party, amount, value // amount, fee) for party, (amount, value, fee) in totals.items()}
