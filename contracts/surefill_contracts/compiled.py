"""The committed output of `python -m surefill_contracts.build`."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from surefill_contracts.abi import Abi, Entry, compute_selector, format_signature, list_types
from surefill_infra.evm.values import from_hex

ARTIFACT_DIRECTORY = Path(__file__).parent / "artifacts"


@dataclass(frozen=True, slots=True)
class Artifact:
    abi: Abi
    bytecode: bytes
    slots: dict[str, int]
    """The storage slot of each state variable."""

    def encode_deployment(self, *args: Any) -> bytes:
        """Return the data of a transaction that deploys the contract with constructor arguments `args`."""
        constructor = next((entry for entry in self.abi if entry["type"] == "constructor"), {})
        return self.bytecode + _encode_arguments(constructor, args)

    def encode_call(self, function: str, *args: Any) -> bytes:
        (entry,) = (entry for entry in self.abi if entry["type"] == "function" and entry["name"] == function)
        return compute_selector(format_signature(entry)) + _encode_arguments(entry, args)


@cache
def load_artifact(name: str, directory: Path = ARTIFACT_DIRECTORY) -> Artifact:
    stored = json.loads((directory / f"{name}.json").read_bytes())
    return Artifact(stored["abi"], from_hex(stored["bytecode"]), stored["slots"])


def _encode_arguments(entry: Entry, args: tuple[Any, ...]) -> bytes:
    import eth_abi.abi  # Slow to import, and not needed on the settlement path.

    return eth_abi.abi.encode(list_types(entry.get("inputs", [])), args)
