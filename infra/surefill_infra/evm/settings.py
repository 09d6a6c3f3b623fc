"""Settings that override the chain's profile. Each defaults to a detected value."""

from decimal import Decimal
from typing import Annotated, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator

from surefill_infra.settings import Settings

Depth: TypeAlias = int | Literal["safe", "finalized"]
Stack: TypeAlias = Literal["ethereum", "op", "arbitrum"]


def _parse_depth(value: object) -> Depth:
    match str(value).lower():
        case "safe":
            return "safe"
        case "finalized":
            return "finalized"
        case digits if digits.isdecimal() and int(digits) >= 1:
            return int(digits)
    raise ValueError("must be a number of blocks from 1, safe or finalized")


Confirmations = Annotated[Depth, PlainValidator(_parse_depth)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ChainSettings(Settings):
    development_node: bool | None = None
    chain_stack: Annotated[Stack, BeforeValidator(str.lower)] | None = None
    confirmations: Confirmations | None = None
    max_fee_per_gas_gwei: Annotated[Decimal, Field(gt=0, le=10**6)] | None = None
    min_priority_fee_gwei: Annotated[Decimal, Field(ge=0, le=10**6)] | None = None
    max_transaction_fee_eth: Annotated[Decimal, Field(gt=0, le=10**9)] | None = None
    max_transaction_bytes: Annotated[int, Field(ge=4096)] | None = None
    max_transaction_gas: Annotated[int, Field(ge=200_000, lt=2**63)] | None = None
    cancel_gas: Annotated[int, Field(ge=21_000, lt=2**63)] | None = None
    data_gas_per_byte: Annotated[int, Field(ge=0, le=10**9)] | None = None
    resend_after_s: Seconds | None = None
    lower_head_after_s: Seconds | None = None
