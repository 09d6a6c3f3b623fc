"""Signed actions, and the `verifyAndMatch` call that settles them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BaseModel, Field

from surefill_infra.evm import words
from surefill_infra.evm.values import Address, HexData, Int256, Uint256, to_hex

VERIFY_AND_MATCH = bytes.fromhex("74d906c3")
MAX_MAKERS = 128

_DATA_OFFSET = words.encode_uint(7 * 32)


@dataclass(frozen=True, slots=True, kw_only=True)
class TradeData:
    """The terms of an order, as signed in an action's `data`."""

    asset: str
    sub_id: int
    limit_price: int
    desired_amount: int
    worst_fee: int
    """The highest fee per unit filled."""
    recipient_id: int
    is_bid: bool

    def encode(self) -> bytes:
        return (
            words.encode_address(self.asset)
            + words.encode_uint(self.sub_id)
            + words.encode_int(self.limit_price)
            + words.encode_int(self.desired_amount)
            + words.encode_uint(self.worst_fee)
            + words.encode_uint(self.recipient_id)
            + words.encode_uint(self.is_bid)
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Decode exactly what Solidity's `abi.decode` accepts. Raise `ValueError` for anything else."""
        is_bid = int.from_bytes(data[192:224])
        if len(data) < 224 or data[:12] != bytes(12) or is_bid > 1:
            raise ValueError("is not the ABI encoding of an order's seven terms")
        return cls(
            asset=to_hex(data[12:32]),
            sub_id=int.from_bytes(data[32:64]),
            limit_price=int.from_bytes(data[64:96], signed=True),
            desired_amount=int.from_bytes(data[96:128], signed=True),
            worst_fee=int.from_bytes(data[128:160]),
            recipient_id=int.from_bytes(data[160:192]),
            is_bid=bool(is_bid),
        )


class Action(BaseModel, frozen=True):
    """What a trader signs."""

    subaccount_id: Uint256
    nonce: Uint256
    module: Address
    data: HexData
    expiry: Uint256
    owner: Address
    signer: Address

    def encode(self) -> bytes:
        return b"".join(
            (
                words.encode_uint(self.subaccount_id),
                words.encode_uint(self.nonce),
                words.encode_address(self.module),
                _DATA_OFFSET,
                words.encode_uint(self.expiry),
                words.encode_address(self.owner),
                words.encode_address(self.signer),
                words.encode_bytes(self.data),
            )
        )


class FillDetail(BaseModel, frozen=True):
    """One maker's part of a match."""

    filled_account: Uint256
    amount_filled: Uint256
    price: Int256
    fee: Uint256


class OrderData(BaseModel, frozen=True):
    """The call's `actionData`."""

    taker_account: Uint256
    taker_fee: Uint256
    fill_details: Annotated[tuple[FillDetail, ...], Field(min_length=1, max_length=MAX_MAKERS)]
    manager_data: HexData = b""

    def encode(self) -> bytes:
        fills = words.encode_uint(len(self.fill_details)) + b"".join(
            words.encode_uint(fill.filled_account)
            + words.encode_uint(fill.amount_filled)
            + words.encode_int(fill.price)
            + words.encode_uint(fill.fee)
            for fill in self.fill_details
        )
        head = (32, self.taker_account, self.taker_fee, 4 * 32, 4 * 32 + len(fills))
        return b"".join(map(words.encode_uint, head)) + fills + words.encode_bytes(self.manager_data)


class Match(BaseModel, frozen=True):
    """The arguments of one `verifyAndMatch`. The first action is the taker's, the rest are makers'."""

    actions: Annotated[tuple[Action, ...], Field(min_length=2, max_length=MAX_MAKERS + 1)]
    signatures: Annotated[tuple[HexData, ...], Field(max_length=MAX_MAKERS + 1)]
    order_data: OrderData

    def calldata(self) -> bytes:
        return encode_verify_and_match(self.actions, self.signatures, self.order_data.encode())


def encode_verify_and_match(
    actions: Sequence[Action], signatures: Sequence[bytes], action_data: bytes
) -> bytes:
    """Return the calldata of `verifyAndMatch`, for any module."""
    return VERIFY_AND_MATCH + words.encode_tuple(
        [
            words.encode_array([action.encode() for action in actions]),
            words.encode_array([words.encode_bytes(signature) for signature in signatures]),
            words.encode_bytes(action_data),
        ]
    )
