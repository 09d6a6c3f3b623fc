"""Market conditions that fail honest trades. Each is a key of the chain's state, and 0 turns it off."""

from surefill_infra.evm.values import ONE
from tests.simulation.venue import BASE, Revert, get_balance_key

INDEX = "index"
BAND_PERCENT = 3
INDEX_PRICES = (95, 99, 100, 100, 101, 105)
"""At 95 and 105, one side's best level and all of the other side are outside the band."""
MARKET_CONDITIONS = {"stale_feed": "BLF_DataTooOld", "unknown_market_error": "XX_MarketClosed"}
ACCOUNT_CONDITIONS = {"stale_other_feed": "BLF_DataTooOld", "unknown_account_error": "XX_AccountFrozen"}
"""Their value is a subaccount id."""
CAP, UNKNOWN_PRICE_ERROR, UNKNOWN_SIZE_ERROR = "cap", "unknown_price_error", "unknown_size_error"
CONDITIONS = (*MARKET_CONDITIONS, *ACCOUNT_CONDITIONS, CAP, UNKNOWN_PRICE_ERROR, UNKNOWN_SIZE_ERROR)


def check_conditions(state, buyer, seller, price, amount):
    """Raise `Revert` if a condition fails this fill. As on a real venue, this precedes the margin check."""
    if (index := state.get(INDEX)) and price and abs(price - index) * 100 > index * BAND_PERCENT:
        raise Revert("FA_FillOutsideIndexBand")
    if price and price == state.get(UNKNOWN_PRICE_ERROR):
        raise Revert("XX_PriceRefused")
    if amount == state.get(UNKNOWN_SIZE_ERROR):
        raise Revert("XX_SizeRefused")
    if state.get(CAP) and get_open_interest_change(state, buyer, seller, amount) > 0:
        raise Revert("BM_AssetCapExceeded")
    for condition, error in MARKET_CONDITIONS.items():
        if state.get(condition):
            raise Revert(error)
    for condition, error in ACCOUNT_CONDITIONS.items():
        if state.get(condition) in (buyer, seller):
            raise Revert(error)


def get_open_interest_change(state, buyer, seller, amount):
    positions = (
        (state.get(get_balance_key(buyer, BASE), 0), amount),
        (state.get(get_balance_key(seller, BASE), 0), -amount),
    )
    return sum(max(0, position + change) - max(0, position) for position, change in positions)


def choose_value(condition, rng, maker_account):
    if condition in ACCOUNT_CONDITIONS:
        return maker_account
    values = {UNKNOWN_PRICE_ERROR: rng.choice((99, 101)) * ONE, UNKNOWN_SIZE_ERROR: 3 * ONE}
    return values.get(condition, 1)
