"""Decode the calls in a transaction's input: direct, batched, or nested in another contract's call."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from surefill_contracts.batcher import Version
from surefill_contracts.derive.decoding import decode_match, decode_module
from surefill_contracts.derive.match import VERIFY_AND_MATCH, Match, TradeData
from surefill_executor.adapters.abi.allow_list import AllowList
from surefill_executor.domain.call import NO_EXPIRY, Policy, Proof, StoredCall
from surefill_executor.domain.evidence import NonceUse
from surefill_executor.domain.history import FoundCall, decode_calls
from surefill_executor.domain.routes import BatchedRoute, BatchItem, DirectRoute, Route

MAX_SEARCHED_MATCHES = 256


@dataclass(frozen=True, slots=True)
class DecodedCall:
    found: FoundCall
    kind: Literal["trade", "action", "call"] | None = None
    """None if no known ABI has the function."""
    match: Match | None = None
    module: str | None = None
    function: str | None = None
    proof: Proof | None = None

    def to_batch_item(self) -> BatchItem:
        """Return the call as the executor would have stored it."""
        to, data, value, gas, tag, key = self.found
        return BatchItem(
            StoredCall(0, 0, NO_EXPIRY, tag or b"", key or b"", Policy(self.proof), to, value, data), gas
        )


def decode_input(use: NonceUse, allowed: AllowList) -> tuple[Route | None, list[DecodedCall]]:
    """Return the route and the calls. The route is None unless they are direct or through a Batcher."""
    version, found = decode_calls(use)
    calls = [_decode_call(call, allowed) for call in found]
    if version and use.to:
        return BatchedRoute(use.to, Version(version)), calls
    if all(call.kind or call.found.tag for call in calls):
        return DirectRoute(), calls
    return None, list(_find_inner_matches(found[0]))


def _decode_call(found: FoundCall, allowed: AllowList) -> DecodedCall:
    if match := _try_decode_match(found.data):
        return DecodedCall(found, "trade", match, match.actions[0].module)
    with contextlib.suppress(ValueError):
        return DecodedCall(found, "action", module=decode_module(found.data))
    if contract := allowed.by_address.get(found.to):
        for function in contract.functions:
            if function.selector == found.data[:4]:
                name = f"{contract.name}.{function.name}"
                return DecodedCall(found, "call", function=name, proof=function.proof)
    return DecodedCall(found)


def _try_decode_match(data: bytes) -> Match | None:
    try:
        match = decode_match(data)
        for action in match.actions:
            TradeData.decode(action.data)
    except ValueError:
        return None
    return match if len(match.actions) == len(match.order_data.fill_details) + 1 else None


def _find_inner_matches(outer: FoundCall) -> Iterator[DecodedCall]:
    """Search the input of `outer`: a Safe, forwarder or multicall embeds each call's calldata unchanged."""
    offset = 0
    for _ in range(MAX_SEARCHED_MATCHES):
        if (offset := outer.data.find(VERIFY_AND_MATCH, offset + 1)) < 0:
            return
        if match := _try_decode_match(outer.data[offset:]):
            yield DecodedCall(outer, "trade", match, match.actions[0].module)
