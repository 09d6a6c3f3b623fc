"""Checks JSON arguments and calldata against a function's parameters. Each error names the field."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import eth_abi.abi
from eth_abi.codec import ABIDecoder
from eth_abi.decoding import ContextFramesBytesIO
from eth_abi.registry import registry

from surefill_contracts import abi
from surefill_executor.interface.requests import parse_checked_address
from surefill_infra.evm.values import build_integer_parser, from_hex
from surefill_infra.http import HttpError

Parameter: TypeAlias = dict[str, Any]
_Parser: TypeAlias = Callable[[object, str], object]
"""Takes a JSON value and the path of its field, and returns the value for eth-abi to encode."""


class Parameters:
    """The inputs of one function. Raises `ValueError` for a type that Solidity does not have."""

    def __init__(self, inputs: Sequence[Parameter]) -> None:
        self._parse_arguments = _build_struct_parser(inputs)
        self._types = abi.list_types(list(inputs))
        if not all(map(eth_abi.abi.is_encodable_type, self._types)):
            raise ValueError("has a parameter of a type that cannot be encoded")

    def encode_arguments(self, args: object) -> bytes:
        return eth_abi.abi.encode(self._types, self._parse_arguments(args, "args"))

    def check_encoding(self, data: bytes) -> None:
        """Accept only the canonical encoding, so that one call has one calldata."""
        try:
            canonical = eth_abi.abi.encode(self._types, _BoundedDecoder(registry).decode(self._types, data))
        except Exception:  # On bad bytes, eth-abi raises more than its own errors.
            canonical = None
        if canonical != data:
            problem = f"is not the ABI encoding of ({','.join(self._types)}), with nothing after it"
            raise HttpError(400, problem, field="data")


class _BoundedStream(ContextFramesBytesIO):
    """Offsets that all point at one array would make a few kilobytes decode into gigabytes."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)  # type: ignore[no-untyped-call]
        self._remaining_bytes = 16 * len(data) + 2**18

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        self._remaining_bytes -= len(chunk)
        if self._remaining_bytes < 0:
            raise ValueError("the data decodes to more than 16 times its size")
        return chunk


class _BoundedDecoder(ABIDecoder):
    stream_class = _BoundedStream


def _build_parser(type_name: str, parameter: Parameter) -> _Parser:
    if array := re.fullmatch(r"(.+)\[([0-9]*)\]", type_name):
        return _build_array_parser(_build_parser(array[1], parameter), int(array[2]) if array[2] else None)
    if type_name == "tuple":
        return _build_struct_parser(parameter.get("components") or ())
    parse = _build_scalar_parser(type_name)

    def parse_field(value: object, field: str) -> object:
        try:
            return parse(value)
        except ValueError as error:
            raise HttpError(400, str(error), field=field) from None

    return parse_field


def _build_array_parser(parse_member: _Parser, length: int | None) -> _Parser:
    def parse_field(value: object, field: str) -> list[object]:
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            raise HttpError(400, "must be a list" + (f" of {length}" if length else ""), field=field)
        return [parse_member(member, f"{field}[{index}]") for index, member in enumerate(value)]

    return parse_field


def _build_struct_parser(parameters: Sequence[Parameter]) -> Callable[[object, str], list[object]]:
    parsers = [_build_parser(parameter["type"], parameter) for parameter in parameters]
    names = [parameter.get("name") or "" for parameter in parameters]
    all_named = all(names) and len(set(names)) == len(names)
    declared = ", ".join(
        f"{parameter['type']} {name}".strip() for parameter, name in zip(parameters, names, strict=True)
    )

    def parse_field(value: object, field: str) -> list[object]:
        if isinstance(value, dict) and all_named:
            if unknown := [name for name in value if name not in names]:
                raise HttpError(400, f"is not among ({declared})", field=f"{field}.{unknown[0]:.64}")
            if missing := [name for name in names if name not in value]:
                raise HttpError(400, "is missing", field=f"{field}.{missing[0]}")
            return [
                parser(value[name], f"{field}.{name}") for parser, name in zip(parsers, names, strict=True)
            ]
        if not isinstance(value, list | tuple) or len(value) != len(parsers):
            by_name = ", or an object by name" if all_named else ""
            raise HttpError(400, f"must be a list of {len(parsers)}{by_name}: ({declared})", field=field)
        return [parser(value[index], f"{field}[{index}]") for index, parser in enumerate(parsers)]

    return parse_field


def _build_scalar_parser(type_name: str) -> Callable[[object], object]:
    if integer := re.fullmatch("(u?)int([0-9]+)", type_name):
        size = 2 ** int(integer[2])
        low = 0 if integer[1] else -size // 2
        return build_integer_parser(low, low + size, type_name)
    if fixed := re.fullmatch("bytes([0-9]+)", type_name):
        return _build_fixed_bytes_parser(int(fixed[1]))
    parsers: dict[str, Callable[[object], object]] = {
        "address": parse_checked_address,
        "bool": _build_instance_parser(bool, "true or false"),
        "bytes": from_hex,
        "function": _build_fixed_bytes_parser(24),
        "string": _build_instance_parser(str, "a string"),
    }
    if type_name not in parsers:
        raise ValueError(f"has a parameter of the unknown type {type_name}")
    return parsers[type_name]


def _build_fixed_bytes_parser(size: int) -> Callable[[object], bytes]:
    def parse(value: object) -> bytes:
        if len(data := from_hex(value)) != size:
            raise ValueError(f"must be {size} bytes, not {len(data)}")
        return data

    return parse


def _build_instance_parser(expected_type: type, description: str) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if not isinstance(value, expected_type):
            raise ValueError(f"must be {description}")
        return value

    return parse
