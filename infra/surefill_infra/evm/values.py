"""EVM values in JSON. Addresses and hashes are always lower-case text with `0x`."""

import copy
from collections.abc import Callable
from typing import Annotated, Any

import sha3
from pydantic import GetPydanticSchema, PlainSerializer, PlainValidator, WithJsonSchema
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

ONE = 10**18
"""Prices and amounts have 18 decimals."""

ZERO_HASH = "0x" + "00" * 32


def keccak(data: bytes) -> bytes:
    digest: bytes = sha3.keccak_256(data).digest()
    return digest


def to_hex(data: bytes) -> str:
    return "0x" + data.hex()


def from_hex(value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or (text := value.strip())[:2] not in ("0x", "0X"):
        raise ValueError("must be hex text that starts with 0x")
    try:
        return bytes.fromhex(text[2:])
    except ValueError:
        raise ValueError("must be an even number of hex digits after 0x") from None


def _build_hex_schema(size: int, type_name: str) -> CoreSchema:
    pattern = f"^0[xX][0-9a-fA-F]{{{2 * size}}}$"
    text = core_schema.str_schema(pattern=pattern, strip_whitespace=True, to_lower=True, strict=True)
    return _set_error_message(f"must be {type_name}: 0x and {2 * size} hex digits", text)


def _build_integer_schema(low: int, high: int, type_name: str) -> CoreSchema:
    decimal = core_schema.str_schema(pattern="^[+-]?[0-9]{1,80}$", strip_whitespace=True, strict=True)
    integer = core_schema.union_schema([decimal, core_schema.int_schema(strict=True)], mode="left_to_right")
    in_range = core_schema.int_schema(ge=low, lt=high, strict=False)
    return core_schema.chain_schema(
        [
            _set_error_message("must be a whole number, as a decimal string", integer),
            _set_error_message(f"is out of range for {type_name}", in_range),
        ]
    )


def _set_error_message(message: str, schema: CoreSchema) -> CoreSchema:
    return core_schema.custom_error_schema(schema, "evm_value", custom_error_message=message)


def _build_parser(schema: CoreSchema) -> Callable[[object], Any]:
    """Build a parser for use outside a model. Its `ValueError` does not include the value."""
    validate = SchemaValidator(schema).validate_python

    def parse_value(value: object) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"]) from None

    return parse_value


def build_integer_parser(low: int, high: int, type_name: str) -> Callable[[object], int]:
    return _build_parser(_build_integer_schema(low, high, type_name))


_ADDRESS, _HASH = _build_hex_schema(20, "an address"), _build_hex_schema(32, "a hash")
parse_address: Callable[[object], str] = _build_parser(_ADDRESS)
parse_hash: Callable[[object], str] = _build_parser(_HASH)


def _build_annotation(schema: CoreSchema) -> GetPydanticSchema:
    """Validate in pydantic-core without a Python call, since a match has about twenty such fields."""
    return GetPydanticSchema(lambda _type, _handler: copy.copy(schema))


def _build_json_schema(pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "pattern": f"^{pattern}$"})


_AS_DECIMAL = PlainSerializer(str, when_used="json")

Address = Annotated[str, _build_annotation(_ADDRESS), _build_json_schema("0x[0-9a-fA-F]{40}")]
Hash = Annotated[str, _build_annotation(_HASH), _build_json_schema("0x[0-9a-fA-F]{64}")]
HexData = Annotated[
    bytes,
    PlainValidator(from_hex),
    PlainSerializer(to_hex, when_used="json"),
    _build_json_schema("0x([0-9a-fA-F]{2})*"),
]
Uint256 = Annotated[
    int,
    _build_annotation(_build_integer_schema(0, 2**256, "uint256")),
    _AS_DECIMAL,
    _build_json_schema("[0-9]{1,78}"),
]
Int256 = Annotated[
    int,
    _build_annotation(_build_integer_schema(-(2**255), 2**255, "int256")),
    _AS_DECIMAL,
    _build_json_schema("-?[0-9]{1,77}"),
]
