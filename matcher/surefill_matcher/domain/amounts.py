"""Prices and sizes: integers with 18 decimals internally, exact decimal strings on the wire."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from surefill_infra.evm.values import ONE

_DECIMAL = re.compile(r"([0-9]{1,60})(?:\.([0-9]{0,18})0*)?")


@lru_cache(maxsize=4096)
def to_text(amount: int) -> str:
    whole, fraction = divmod(amount, ONE)
    return f"{whole}.{fraction:018}".rstrip("0") if fraction else str(whole)


def from_text(value: object) -> int:
    """Parse whole units from a `str`, `int` or `Decimal`. Reject a float, since it is not exact."""
    if isinstance(value, Decimal) and abs(value.adjusted()) < 100:
        value = f"{value:f}"
    if type(value) in (str, int) and (parts := _DECIMAL.fullmatch(str(value).strip())):
        return int(parts[1]) * ONE + int((parts[2] or "").ljust(18, "0"))
    raise ValueError('must be a decimal such as "100.5", not a float, not negative, with at most 18 places')


Amount = Annotated[
    int,
    PlainValidator(from_text),
    PlainSerializer(to_text, when_used="json"),
    WithJsonSchema({"type": "string", "pattern": r"^[0-9]+(\.[0-9]{1,18})?$"}),
]
