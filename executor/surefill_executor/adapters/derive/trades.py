"""Turns a match into a call of `verifyAndMatch`."""

from collections.abc import Sequence

from surefill_contracts.derive import calldata
from surefill_contracts.derive.match import Match, TradeData
from surefill_executor.adapters.derive.venue import Venue
from surefill_executor.domain.call import NO_EXPIRY, Call, Limit
from surefill_executor.interface.wire import SettlementRequest
from surefill_infra import compact_json
from surefill_infra.evm import words
from surefill_infra.evm.values import keccak
from surefill_infra.http import HttpError


def build_trade_call(request: SettlementRequest, venue: Venue) -> Call:
    """Raise an `HttpError` that names the field, if `request` is inconsistent. See also `check_policy`."""
    orders, identity = _decode_orders(request), compute_identity(request, venue.chain_id)
    summary = {
        "kind": "trade",
        "market": request.market,
        "taker_order_id": request.taker_order_id,
        "maker_order_id": request.maker_order_id,
        "fills": [
            {
                "filled_account": str(fill.filled_account),
                "amount_filled": str(fill.amount_filled),
                "price": str(fill.price),
            }
            for fill in request.order_data.fill_details
        ],
    }
    return Call(
        to=venue.matching or "",
        data=request.calldata(),
        digest=identity,
        identity=identity,
        terms=(request.market, request.taker_order_id, request.maker_order_id),
        summary=compact_json.encode_json(summary),
        expiry=min(NO_EXPIRY, *[action.expiry for action in request.actions]),
        references=(request.taker_order_id, request.maker_order_id),
        limits=build_limits(request, orders),
        batched=True,
        max_gas=min(request.max_gas, NO_EXPIRY) if request.max_gas else None,
    )


def compute_identity(match: Match, chain_id: int) -> bytes:
    """Fees, signatures and manager data are omitted, since a retry may refresh them."""
    actions, fills = match.actions, match.order_data.fill_details
    return keccak(
        words.encode_uint(chain_id)
        + words.encode_address(actions[0].module)
        + b"".join(
            [words.encode_address(action.owner) + words.encode_uint(action.nonce) for action in actions]
        )
        + b"".join([words.encode_uint(fill.amount_filled) + words.encode_int(fill.price) for fill in fills])
    )


def build_limits(match: Match, orders: Sequence[TradeData]) -> tuple[Limit, ...]:
    """Return the amount filled of each order. Raises `ValueError` unless each maker has one fill."""
    amounts = [fill.amount_filled for fill in match.order_data.fill_details]
    return tuple(
        Limit(action.module, calldata.encode_filled(action.owner, action.nonce), amount, order.desired_amount)
        for action, order, amount in zip(match.actions, orders, (sum(amounts), *amounts), strict=True)
    )


def check_policy(request: SettlementRequest, venue: Venue) -> HttpError | None:
    """Return the error if the settings forbid this match. Earlier settings may have admitted it."""
    if request.module_address not in venue.trade_modules:
        return HttpError(400, "is not this executor's trade module", field="module_address")
    return venue.check_policy(request.actions)


def _decode_orders(request: SettlementRequest) -> list[TradeData]:
    actions, order_data = request.actions, request.order_data
    if len(request.signatures) != len(actions):
        raise HttpError(400, "must have one for each of actions", field="signatures")
    if len(order_data.fill_details) != len(actions) - 1:
        raise HttpError(
            400, "must have one for each of actions after the first", field="order_data.fill_details"
        )
    accounts = (order_data.taker_account, *(fill.filled_account for fill in order_data.fill_details))
    orders = []
    for index, (action, account) in enumerate(zip(actions, accounts, strict=True)):
        if action.module != request.module_address:
            if all(other.module == action.module for other in actions):
                raise HttpError(400, "is not the module of the actions", field="module_address")
            raise HttpError(400, "differs from module_address", field=f"actions[{index}].module")
        if account != action.subaccount_id:
            field = f"fill_details[{index - 1}].filled_account" if index else "taker_account"
            raise HttpError(400, f"differs from actions[{index}].subaccount_id", field=f"order_data.{field}")
        try:
            orders.append(TradeData.decode(action.data))
        except ValueError as error:
            raise HttpError(400, str(error), field=f"actions[{index}].data") from None
    if orders[0].asset != request.asset_address:
        raise HttpError(400, "is not the asset in actions[0].data", field="asset_address")
    return orders
