"""Turns the signed actions of any module into a call of `verifyAndMatch`."""

import contextlib

from surefill_contracts.derive import calldata
from surefill_contracts.derive.decoding import decode_match
from surefill_contracts.derive.match import TradeData, encode_verify_and_match
from surefill_executor.adapters.derive import trades
from surefill_executor.adapters.derive.venue import Venue
from surefill_executor.domain.call import NO_EXPIRY, Call, Limit
from surefill_executor.interface.requests import ActionRequest
from surefill_infra import compact_json
from surefill_infra.evm import words
from surefill_infra.evm.values import keccak
from surefill_infra.http import HttpError

_DEFAULT_MAX_GAS_BASE = 1_500_000
_DEFAULT_MAX_GAS_PER_ACTION = 1_500_000
"""A fill has two actions and costs up to 3M gas. Its default cap of 4.5M leaves the usual 50% headroom."""


def build_action_call(request: ActionRequest, venue: Venue) -> Call:
    """Raise an `HttpError` that names the field, if `request` is inconsistent. See also `check_policy`."""
    actions, module = request.actions, request.actions[0].module
    if len(request.signatures) != len(actions):
        raise HttpError(400, "must have one for each of actions", field="signatures")
    for index, action in enumerate(actions):
        if action.module != module:
            raise HttpError(400, "differs from actions[0].module", field=f"actions[{index}].module")
    data = encode_verify_and_match(actions, request.signatures, request.action_data)
    identity, limits = _identify_as_trade(request, data, venue.chain_id) or _identify_single_use(
        request, venue.chain_id
    )
    # Modules call addresses that the user signed, so without a cap any user can burn the operator's gas.
    max_gas = request.max_gas or _DEFAULT_MAX_GAS_BASE + _DEFAULT_MAX_GAS_PER_ACTION * len(actions)
    return Call(
        to=venue.matching or "",
        data=data,
        digest=identity,
        identity=identity,
        terms=(),
        summary=compact_json.encode_json({"kind": "action", "to": venue.matching, "module": module}),
        expiry=min(NO_EXPIRY, *[action.expiry for action in actions]),
        limits=limits,
        batched=True,
        keeps_logs=True,
        max_gas=min(max_gas, NO_EXPIRY),
    )


def check_policy(request: ActionRequest, venue: Venue) -> HttpError | None:
    """Return the error if the settings forbid these actions. Earlier settings may have admitted them."""
    if request.actions[0].module not in venue.action_modules:
        return HttpError(400, "is not in ACTION_MODULES", field="actions[0].module")
    return venue.check_policy(request.actions)


def _identify_single_use(request: ActionRequest, chain_id: int) -> tuple[bytes, tuple[Limit, ...]]:
    """Each action consumes its nonce. Signatures and `action_data` are omitted: a retry may refresh them."""
    actions = request.actions
    identity = keccak(words.encode_uint(chain_id) + b"".join(action.encode() for action in actions))
    return identity, tuple(
        Limit(action.module, calldata.encode_used_nonces(action.owner, action.nonce), 1, 1)
        for action in actions
    )


def _identify_as_trade(
    request: ActionRequest, data: bytes, chain_id: int
) -> tuple[bytes, tuple[Limit, ...]] | None:
    """A trade's orders can fill many times, so it keeps a trade's identity and limits on this route too."""
    if len(request.actions) > 1 and request.action_data:
        with contextlib.suppress(ValueError):
            orders = [TradeData.decode(action.data) for action in request.actions]
            match = decode_match(data)
            return trades.compute_identity(match, chain_id), trades.build_limits(match, orders)
    return None
