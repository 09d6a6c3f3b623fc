"""Selects the events that prove a function's success. A receipt does not contain the return value."""

from collections.abc import Iterable

from surefill_contracts.abi import Abi, Entry, format_signature, list_types
from surefill_infra.evm.values import keccak, to_hex

_TRANSFER = ("Transfer(address,address,uint256)", "Transfer(address,address,uint256,bytes)")
"""ERC-20's event, and the overload of ERC-223 and ERC-677."""
_SAFE_MODULE_SUCCESS = ("ExecutionFromModuleSuccess(address)",)
_STANDARD_EVENTS = {
    "transfer(address,uint256)": _TRANSFER,
    "transferFrom(address,address,uint256)": _TRANSFER,
    "approve(address,uint256)": ("Approval(address,address,uint256)",),
    "execTransaction(address,uint256,bytes,uint8,uint256,uint256,uint256,address,address,bytes)": (
        "ExecutionSuccess(bytes32,uint256)",
    ),
    "execTransactionFromModule(address,uint256,bytes,uint8)": _SAFE_MODULE_SUCCESS,
    "execTransactionFromModuleReturnData(address,uint256,bytes,uint8)": _SAFE_MODULE_SUCCESS,
}


def can_return_false(function: Entry) -> bool:
    """Whether the first output is a `bool`, as in `returns (bool success, bytes result)`."""
    return list_types(function.get("outputs") or [])[:1] == ["bool"]


def find_stated_topics(abi: Abi, event: str) -> tuple[str, ...]:
    """Return the topic of the event with this signature, or of every overload with this name.

    Raises `ValueError` if `abi` has no such event, or only an anonymous one.
    """
    events = _find_events(abi, event)
    if not events:
        overloads = _find_events(abi, event.partition("(")[0])
        hint = "".join(f"; it has {format_signature(overload)}" for overload in overloads)
        raise ValueError(f"the ABI has no event {event!r}{hint}")
    if topics := _hash_signatures(format_signature(entry) for entry in events if not entry.get("anonymous")):
        return topics
    raise ValueError(f"event {event!r} is anonymous, so its logs have no topic that identifies it")


def find_standard_topics(abi: Abi, function: Entry) -> tuple[str, ...]:
    """Return the topics that ERC-20 or Safe defines for `function`, plus their overloads in `abi`.

    The result is empty for other functions, and for one that is declared to return no `bool`.
    """
    standard = _STANDARD_EVENTS.get(format_signature(function))
    if not standard or ("outputs" in function and not can_return_false(function)):
        return ()
    overloads = _find_events(abi, standard[0].partition("(")[0])
    return _hash_signatures([*standard, *map(format_signature, overloads)])


def _find_events(abi: Abi, event: str) -> list[Entry]:
    event = "".join(event.split())
    return [
        entry
        for entry in abi
        if entry["type"] == "event" and event in (entry["name"], format_signature(entry))
    ]


def _hash_signatures(signatures: Iterable[str]) -> tuple[str, ...]:
    return tuple(to_hex(keccak(text.encode())) for text in dict.fromkeys(signatures))
