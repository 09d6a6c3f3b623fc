"""Applies a change of the market list to the orders. No I/O."""

from collections.abc import Mapping

from surefill_matcher.domain import cancellation, checks
from surefill_matcher.domain.errors import ConflictError, InvalidRequestError
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.markets import Market
from surefill_matcher.domain.orders import CancelReason, SignedOrder


def apply_markets(ledger: Ledger, markets: Mapping[str, Market]) -> None:
    """Replace the markets. A new tick, lot or fee leaves resting orders unchanged."""
    if find_removed_symbols(ledger.markets, markets):
        check_orders_listed(ledger, markets)
    ledger.markets = markets
    cancel_closed_market_orders(ledger)


def find_removed_symbols(before: Mapping[str, Market], after: Mapping[str, Market]) -> set[str]:
    """Return the symbols that were removed, or that now denote another asset."""
    return {s for s, market in before.items() if s not in after or after[s].key != market.key}


def check_orders_listed(ledger: Ledger, markets: Mapping[str, Market]) -> None:
    """A mistake in the file must not cancel a market's orders, nor match them with another asset's."""
    for order in ledger.orders.values():
        if not order.cancel_reason and not _find_market(signed := order.signed, markets):
            raise ConflictError(
                f"{signed.symbol} (module {signed.action.module}, asset {signed.terms.asset}, sub_id"
                f" {signed.terms.sub_id}) still has orders; list it again, with closed = true to cancel them"
            )


def cancel_closed_market_orders(ledger: Ledger) -> None:
    if closed_symbols := {symbol for symbol, market in ledger.markets.items() if market.closed}:
        ids = [id for id, order in ledger.orders.items() if order.signed.symbol in closed_symbols]
        cancellation.cancel_orders(ledger, ids, CancelReason.MARKET_CLOSED)


def recheck_terms(ledger: Ledger, signed: SignedOrder, checked_markets: Mapping[str, Market]) -> None:
    """The market of a new order may have changed while intake waited for the chain."""
    if ledger.markets is checked_markets or signed.key in ledger.ids_by_key:
        return
    if (market := _find_market(signed, ledger.markets)) is None:
        raise InvalidRequestError(f"the market {signed.symbol} is no longer listed", field=checks.DATA_FIELD)
    checks.check_terms(signed, market)


def _find_market(signed: SignedOrder, markets: Mapping[str, Market]) -> Market | None:
    market, terms = markets.get(signed.symbol), signed.terms
    return market if market and market.key == (signed.action.module, terms.asset, terms.sub_id) else None
