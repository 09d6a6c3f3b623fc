"""Decodes revert data and logs. The bytes come from any contract, so decoding never raises."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from surefill_contracts import standard
from surefill_contracts.abi import (
    Abi,
    Entry,
    compute_selector,
    declare_errors,
    decode_values,
    format_signature,
    list_types,
)
from surefill_contracts.compiled import load_artifact
from surefill_infra.evm.values import from_hex, keccak, to_hex

MAX_REVERT_BYTES = 8192
MAX_LOG_BYTES = 32_768

_EventKey = tuple[str, int]
"""The first topic and the number of topics. ERC-20 and ERC-721 transfers differ only in the second."""


@dataclass(frozen=True, slots=True)
class Revert:
    name: str | None
    args: tuple[str, ...]
    data: bytes

    def __str__(self) -> str:
        name = self.name or (to_hex(self.data[:4]) if self.data else "Reverted")
        return f"{name}({', '.join(self.args)})"


class Decoder:
    """Decodes the errors and events of Solidity, OpenZeppelin, the Batcher and `abis`.

    `by_address` adds ABIs. A contract's own ABI comes first for its logs, since two contracts may declare
    one event with different parameter names.
    """

    def __init__(self, abis: Iterable[Abi] = (), by_address: Mapping[str, Abi] | None = None) -> None:
        by_address = by_address or {}
        entries = [entry for abi in (*by_address.values(), *abis) for entry in abi]
        self._errors = _index_errors(entries) | _load_default_errors()
        self._events = _load_default_events() | _index_events(entries)
        self._own_events = {address.lower(): _index_events(abi) for address, abi in by_address.items()}

    def decode_revert(self, data: bytes) -> Revert:
        """Decode revert `data`. Malformed arguments are omitted."""
        if not (error := self._errors.get(data[:4])):
            return Revert(None, (), data)
        try:
            values = _decode_parameters(error.get("inputs") or [], data[4:MAX_REVERT_BYTES])
        except ValueError:
            values = ()
        return Revert(error["name"], tuple(map(_format_value, values)), data)

    def decode_log(self, raw_log: Any) -> dict[str, Any]:
        """Decode `raw_log` into the JSON fields `address`, `name`, `args`, `topics` and `data`.

        `name` and `args` are None if no known event fits. Integers are decimal strings, a struct is an
        object, and an indexed string, array or struct is its hash.
        """
        log: dict[str, Any] = {"address": "", "name": None, "args": None, "topics": [], "data": "0x"}
        try:
            log["address"] = raw_log["address"].lower()
            topics = [from_hex(topic) for topic in raw_log.get("topics") or ()]
            log["topics"] = list(map(to_hex, topics))
            log["data"] = to_hex(data := from_hex(raw_log.get("data") or "0x"))
            key = (log["topics"][0], len(topics))
            event = self._own_events.get(log["address"], {}).get(key) or self._events[key]
            log["args"] = _decode_event_args(event.get("inputs") or [], topics[1:], data[:MAX_LOG_BYTES])
            log["name"] = event["name"]
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        return log


def _load_default_entries() -> Abi:
    own_entries = [entry for name in ("Batcher", "Lens") for entry in load_artifact(name).abi]
    first_batcher = declare_errors("B_NotVerifyAndMatch")
    return [*own_entries, *first_batcher, *standard.ERRORS, *standard.EVENTS]


@cache
def _load_default_errors() -> dict[bytes, Entry]:
    return _index_errors(_load_default_entries())


@cache
def _load_default_events() -> dict[_EventKey, Entry]:
    return _index_events(_load_default_entries())


def _index_errors(abi: Abi) -> dict[bytes, Entry]:
    return {compute_selector(format_signature(entry)): entry for entry in abi if entry.get("type") == "error"}


def _index_events(abi: Abi) -> dict[_EventKey, Entry]:
    def build_key(event: Entry) -> _EventKey:
        indexed = sum(bool(parameter.get("indexed")) for parameter in event.get("inputs") or ())
        return to_hex(keccak(format_signature(event).encode())), 1 + indexed

    return {
        build_key(entry): entry
        for entry in abi
        if entry.get("type") == "event" and not entry.get("anonymous")
    }


def _decode_event_args(parameters: list[dict[str, Any]], topics: list[bytes], data: bytes) -> dict[str, Any]:
    in_topics = iter(topics)
    in_data = iter(_decode_parameters([each for each in parameters if not each.get("indexed")], data))

    def decode_argument(parameter: dict[str, Any]) -> Any:
        if not parameter.get("indexed"):
            return next(in_data)
        kind, topic = parameter["type"], next(in_topics)
        is_hashed = kind in ("string", "bytes", "tuple") or kind.endswith("]")
        return to_hex(topic) if is_hashed else _decode_parameters([parameter], topic)[0]

    return _name_values(parameters, map(decode_argument, parameters))


def _name_values(parameters: list[dict[str, Any]], values: Iterable[Any]) -> dict[str, Any]:
    """Key `values` by parameter name, or by index for an unnamed parameter."""
    return {
        parameter.get("name") or str(index): _to_json_value(parameter["type"], parameter, value)
        for index, (parameter, value) in enumerate(zip(parameters, values, strict=True))
    }


def _to_json_value(kind: str, parameter: dict[str, Any], value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if not isinstance(value, tuple):
        return _format_value(value)
    if kind.endswith("]"):
        return [_to_json_value(kind.rpartition("[")[0], parameter, member) for member in value]
    return _name_values(parameter["components"], value)


def _decode_parameters(parameters: list[dict[str, Any]], data: bytes) -> tuple[Any, ...]:
    return decode_values(list_types(parameters), data, strict=False)


def _format_value(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case bytes():
            return to_hex(value)
        case tuple():
            return f"[{', '.join(map(_format_value, value))}]"
        case _:
            return str(value)
