"""Describes a call that was found on chain, as its adapter would have from the original request."""

import contextlib

from surefill_contracts.derive import eip712
from surefill_contracts.derive.decoding import decode_match, decode_module
from surefill_executor.adapters.abi.allow_list import AllowList
from surefill_executor.adapters.derive.venue import Venue
from surefill_executor.domain.call import Policy
from surefill_executor.domain.history import CallDescription, FoundCall


def describe_call(allow_list: AllowList, venue: Venue, call: FoundCall) -> CallDescription:
    summary = {"to": call.to or venue.matching}
    if contract := allow_list.by_address.get(call.to):
        for function in contract.functions:
            if function.selector == call.data[:4]:
                names = {"contract": contract.name, "function": function.name, "value": str(call.value)}
                return CallDescription(
                    summary | {"kind": "call", **names}, Policy(function.proof, keeps_logs=True)
                )
    if venue.matching and call.to in ("", venue.matching):
        with contextlib.suppress(ValueError):
            if (module := decode_module(call.data)) in venue.trade_modules:
                return _describe_trade(call, eip712.domain_separator(venue.chain_id, venue.matching))
            summary |= {"kind": "action", "module": module}
    return CallDescription(summary, Policy(keeps_logs=True))


def _describe_trade(call: FoundCall, domain_separator: bytes) -> CallDescription:
    """Order ids are not on chain. The references are the two usual forms, which follow from the orders."""
    match = decode_match(call.data)
    digests = ["0x" + eip712.action_digest(domain_separator, action).hex() for action in match.actions]
    fills = [
        {
            "filled_account": str(fill.filled_account),
            "amount_filled": str(fill.amount_filled),
            "price": str(fill.price),
        }
        for fill in match.order_data.fill_details
    ]
    references = (*digests, *(f"{action.subaccount_id}-{action.nonce}" for action in match.actions))
    return CallDescription({"kind": "trade", "fills": fills}, Policy(keeps_logs=True), references)
