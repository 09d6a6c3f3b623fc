"""JSON ABIs: loading them, and the signatures and selectors of their entries."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from surefill_contracts.abi_formats import extract_abis
from surefill_contracts.abi_signatures import parse_signatures
from surefill_infra.evm.values import keccak

Entry: TypeAlias = dict[str, Any]
"""A function, event or error."""
Abi: TypeAlias = list[Entry]


def load_abis(path: Path, default_kind: str = "function") -> dict[str, Abi]:
    """Return the ABI of each contract in the file, named as by `extract_abis`.

    A signature with no keyword has the type `default_kind`. Raises `ValueError`, which names the file.
    """
    try:
        abis = extract_abis(path.read_bytes())
        return {name: _parse_entries(items, default_kind) for name, items in abis.items()}
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


def load_abi(path: Path) -> Abi:
    """Return the entries of all contracts in one of `ERROR_ABI_FILES`. A bare signature is an error."""
    return [entry for abi in load_abis(path, default_kind="error").values() for entry in abi]


def _parse_entries(items: list[Any], default_kind: str) -> Abi:
    entries = parse_signatures([item for item in items if isinstance(item, str)], default_kind)
    for index, item in enumerate(items):
        if isinstance(item, str):
            continue
        try:
            entry = {"type": "function", **item}
            if entry["type"] in ("function", "event", "error"):
                format_signature(entry)
                list_types(entry.get("outputs") or [])
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError(f"has an invalid ABI entry at index {index}") from None
        entries.append(entry)
    return entries


def list_types(parameters: list[dict[str, Any]]) -> list[str]:
    """Return the canonical type of each parameter, with a struct written as `(uint256,address)`."""
    return [
        parameter["type"].replace("tuple", f"({','.join(list_types(parameter.get('components') or []))})")
        for parameter in parameters
    ]


def format_signature(entry: Entry) -> str:
    """Return the canonical signature, such as `transfer(address,uint256)`."""
    name: str = entry["name"]
    return name + f"({','.join(list_types(entry.get('inputs') or []))})"


@cache
def compute_selector(signature: str) -> bytes:
    return keccak(signature.encode())[:4]


def decode_values(abi_types: Sequence[str], data: bytes, *, strict: bool = True) -> tuple[Any, ...]:
    """Decode untrusted `data`, or raise `ValueError`. `strict` rejects invalid padding."""
    if not abi_types:
        return ()
    import eth_abi.abi  # Slow to import, and most settlements do not need it.

    try:
        return eth_abi.abi.decode(abi_types, data, strict=strict)
    except Exception as error:  # On malformed input, eth-abi raises more than its own errors.
        raise ValueError("is not validly ABI-encoded") from error


def declare_entry(kind: str, name: str, *parameters: str | dict[str, Any]) -> Entry:
    """Build an ABI entry from Solidity-style `parameters`: `address indexed owner`, or only a type."""
    inputs = [parse_parameter(each) if isinstance(each, str) else each for each in parameters]
    return {"type": kind, "name": name, "inputs": inputs}


def parse_parameter(declaration: str) -> dict[str, Any]:
    kind, *modifiers = declaration.split()
    return {"type": kind, "name": modifiers[-1] if modifiers else "", "indexed": "indexed" in modifiers}


def declare_errors(signatures: str) -> Abi:
    """Build error entries from whitespace-separated `signatures`, such as `Paused Short(address,uint256)`."""
    parts = (each.rstrip(")").replace("(", ",").split(",") for each in signatures.split())
    return [declare_entry("error", *each) for each in parts]
