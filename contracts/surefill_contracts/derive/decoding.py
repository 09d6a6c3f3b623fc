"""Decodes `verifyAndMatch` calldata and the venue's trade events."""

from dataclasses import dataclass
from typing import Any

from surefill_contracts.abi import decode_values
from surefill_contracts.derive.match import VERIFY_AND_MATCH, Action, FillDetail, Match, OrderData
from surefill_infra.evm.values import from_hex, keccak, to_hex

ORDER_MATCHED_TOPIC = to_hex(keccak(b"OrderMatched(address,uint256,uint256,bool,int256,uint256)"))
FEE_CHARGED_TOPIC = to_hex(keccak(b"FeeCharged(uint256,uint256,uint256)"))

_ARGUMENTS = ("(uint256,uint256,address,bytes,uint256,address,address)[]", "bytes[]", "bytes")
_ORDER_DATA = "(uint256,uint256,(uint256,uint256,int256,uint256)[],bytes)"
_ORDER_MATCHED = ("address", "uint256", "uint256", "bool", "int256", "uint256")


@dataclass(frozen=True, slots=True)
class OrderMatched:
    """One fill. `taker` and `maker` are subaccounts."""

    asset: str
    taker: int
    maker: int
    taker_is_bid: bool
    quote_amount: int
    base_amount: int


def decode_match(calldata: bytes) -> Match:
    """Decode a trade's `verifyAndMatch` call, or raise `ValueError`."""
    if calldata[:4] != VERIFY_AND_MATCH:
        raise ValueError("is not a call of verifyAndMatch")
    actions, signatures, action_data = decode_values(_ARGUMENTS, calldata[4:])
    ((taker_account, taker_fee, fills, manager_data),) = decode_values((_ORDER_DATA,), action_data)
    return Match(
        actions=tuple(Action(**dict(zip(Action.model_fields, action, strict=True))) for action in actions),
        signatures=signatures,
        order_data=OrderData(
            taker_account=taker_account,
            taker_fee=taker_fee,
            fill_details=tuple(
                FillDetail(filled_account=account, amount_filled=amount, price=price, fee=fee)
                for account, amount, price, fee in fills
            ),
            manager_data=manager_data,
        ),
    )


def decode_module(calldata: bytes) -> str:
    """Return the first action's module. Raise `ValueError` unless this is `verifyAndMatch` with an action."""
    if calldata[:4] != VERIFY_AND_MATCH or not (actions := decode_values(_ARGUMENTS, calldata[4:])[0]):
        raise ValueError("is not a call of verifyAndMatch")
    return str(actions[0][2]).lower()


def decode_order_matches(logs: list[dict[str, Any]], module: str) -> list[OrderMatched]:
    """Return the fills that `module` emitted in `logs`, in order. Malformed logs are skipped."""
    matches = []
    for log in logs:
        try:
            if log["address"].lower() == module and log["topics"][0].lower() == ORDER_MATCHED_TOPIC:
                asset, *values = decode_values(_ORDER_MATCHED, from_hex(log["data"]))
                matches.append(OrderMatched(asset.lower(), *values))
        except (AttributeError, LookupError, TypeError, ValueError):
            continue
    return matches


def decode_fee_charged(log: dict[str, Any]) -> tuple[int, int] | None:
    """Return the paying subaccount and the fee if `log` is a `FeeCharged` event, or else None."""
    try:
        if log["topics"][0].lower() == FEE_CHARGED_TOPIC and len(data := from_hex(log["data"])) == 96:
            return int.from_bytes(data[:32]), int.from_bytes(data[64:])
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    return None
