"""Reads `contracts.toml`. Every error is one line that names the file and the key."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    StringConstraints,
    ValidationError,
)

from surefill_contracts.abi import Abi, Entry, compute_selector, format_signature, list_types, load_abis
from surefill_executor.adapters.abi import proofs
from surefill_executor.adapters.abi.allow_list import AllowList, Contract, Function
from surefill_executor.adapters.abi.arguments import Parameters
from surefill_executor.domain.call import Proof
from surefill_executor.interface.requests import CheckedAddress
from surefill_infra.errors import SetupError
from surefill_infra.evm.values import Uint256


def _parse_proof_event(value: object) -> str | None:
    if value is False:
        return None
    if not isinstance(value, str):
        raise ValueError("must be an event's name, or false for no proof")
    return value


def _parse_proof_table(value: object) -> object:
    if value is False:
        return None
    if not isinstance(value, dict):
        raise ValueError('must be a table such as { pay = "Paid" }, or false for no proofs')
    return value


_ProofTable = dict[str, Annotated[str | None, PlainValidator(_parse_proof_event)]]


class _ContractSection(BaseModel, frozen=True, extra="forbid"):
    address: CheckedAddress
    abi: str
    abi_contract: str | None = None
    functions: Annotated[list[str], Field(min_length=1)]
    max_value_wei: Uint256 = 0
    batched: StrictBool = False
    proof: Annotated[_ProofTable | None, BeforeValidator(_parse_proof_table)] = Field(default_factory=dict)
    """None stands for `false`, here and in the table."""
    max_gas: Uint256 | None = None
    max_gas_wei_per_hour: Uint256 | None = None


class _ContractsFile(BaseModel, frozen=True, extra="forbid"):
    contracts: dict[Annotated[str, StringConstraints(min_length=1, max_length=256)], _ContractSection] = (
        Field(default_factory=dict)
    )


def load_allow_list(file: Path) -> AllowList:
    """Raises `SetupError`."""
    contracts: dict[str, Contract] = {}
    for name, section in _parse_file(file).contracts.items():
        with _locate_errors(file, f"contracts.{name}.address"):
            if other := contracts.get(section.address):
                raise ValueError(f"is also the address of contracts.{other.name}")
        contracts[section.address] = _build_contract(file, name, section)
    return AllowList(contracts.values())


def _parse_file(file: Path) -> _ContractsFile:
    try:
        return _ContractsFile.model_validate(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise SetupError(f"CONTRACTS_FILE: {file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{file}: is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{file}: is not TOML: {error}") from None
    except ValidationError as error:
        # A misspelt key is both unknown and missing, and the first error is more useful.
        problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        messages = {"missing": "is missing", "extra_forbidden": "is not a known key"}
        text = messages.get(problem["type"], problem["msg"].removeprefix("Value error, "))
        raise SetupError(f"{file}: {'.'.join(map(str, problem['loc']))}: {text}") from None


@contextmanager
def _locate_errors(file: Path, key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SetupError(f"{file}: {key}: {error}") from None


def _build_contract(file: Path, name: str, section: _ContractSection) -> Contract:
    key = f"contracts.{name}"
    with _locate_errors(file, f"{key}.abi"):
        abi = _select_abi(load_abis(file.parent / section.abi), name, section)
    with _locate_errors(file, f"{key}.functions"):
        entries = {
            format_signature(item): item
            for item in (_select_function(abi, function_name) for function_name in section.functions)
        }
    stated_topics: dict[str, tuple[str, ...]] = dict.fromkeys(entries, ()) if section.proof is None else {}
    for function, event in (section.proof or {}).items():
        with _locate_errors(file, f"{key}.proof.{function}"):
            if (listed_signature := format_signature(_select_function(abi, function))) not in entries:
                raise ValueError("is not in `functions`")
            stated_topics[listed_signature] = () if event is None else proofs.find_stated_topics(abi, event)
    with _locate_errors(file, f"{key}.functions"):
        functions = tuple(
            _build_function(abi, entry, section.address, stated_topics.get(listed_signature))
            for listed_signature, entry in entries.items()
        )
    with _locate_errors(file, f"{key}.proof"):
        for built_function, (listed_signature, entry) in zip(functions, entries.items(), strict=True):
            if (
                proofs.can_return_false(entry)
                and not built_function.proof
                and listed_signature not in stated_topics
            ):
                raise ValueError(_describe_missing_proof(abi, built_function.name))
    with _locate_errors(file, f"{key}.max_gas"):
        if section.max_gas == 0:
            raise ValueError("must be above 0; leave it out for no cap")
    with _locate_errors(file, f"{key}.max_gas_wei_per_hour"):
        if section.max_gas_wei_per_hour == 0:
            raise ValueError("must be above 0; leave it out for no budget")
    return Contract(
        name=name,
        source=f"{file}: {key}",
        address=section.address,
        abi=abi,
        functions=functions,
        max_value_wei=section.max_value_wei,
        batched=section.batched,
        gas_budget_wei=section.max_gas_wei_per_hour,
        max_gas=section.max_gas,
    )


def _select_abi(abis: dict[str, Abi], table_name: str, section: _ContractSection) -> Abi:
    """Select among several contracts by `abi_contract`, else by `functions` and then the table's name."""
    names = list(abis)
    if section.abi_contract and names != [""]:
        names = [name for name in abis if section.abi_contract in (name, name.rpartition(":")[2])]
    elif len(names) > 1:
        names = [
            name for name in abis if all(_find_functions(abis[name], item) for item in section.functions)
        ]
        names = [name for name in names if name.rpartition(":")[2].lower() == table_name.lower()] or names
    if not names:
        criterion = f"the name {section.abi_contract!r}" if section.abi_contract else "all of `functions`"
        raise ValueError(f"no contract in {section.abi} has {criterion}; it has {', '.join(abis)}")
    if len(names) > 1:
        raise ValueError(
            f"{section.abi} has several contracts that match: {', '.join(names)};"
            f' choose one, as in abi_contract = "{names[-1]}"'
        )
    return abis[names[0]]


def _describe_missing_proof(abi: Abi, function_name: str) -> str:
    toml_key = f'"{function_name}"' if "(" in function_name else function_name
    events = ", ".join(dict.fromkeys(entry["name"] for entry in abi if entry["type"] == "event"))
    return (
        f"{function_name} returns a bool, and a receipt does not show whether it was false;"
        f' write proof = {{ {toml_key} = "EventName" }} with an event that only a successful call emits'
        f" (the ABI has {events or 'no events'}),"
        f" or proof = {{ {toml_key} = false }} if the function reverts on every failure"
    )


def _find_functions(abi: Abi, name: str) -> dict[str, Entry]:
    """Return the functions with this name or signature, by signature."""
    normalized_name = "".join(name.split())
    by_signature = {format_signature(entry): entry for entry in abi if entry["type"] == "function"}
    return {
        function_signature: entry
        for function_signature, entry in by_signature.items()
        if normalized_name in (function_signature, entry["name"])
    }


def _select_function(abi: Abi, name: str) -> Entry:
    matches = _find_functions(abi, name)
    if len(matches) > 1:
        raise ValueError(f"{name!r} is overloaded; write one of {', '.join(matches)}")
    if not matches:
        similar = _find_functions(abi, name.partition("(")[0])
        raise ValueError(
            f"the ABI has no function {name!r}" + "".join(f"; it has {item}" for item in similar)
        )
    return next(iter(matches.values()))


def _build_function(abi: Abi, entry: Entry, address: str, stated_topics: tuple[str, ...] | None) -> Function:
    """`stated_topics` is None if the file states no proof for the function, and empty for `false`."""
    function_signature = format_signature(entry)
    # Compilers before Solidity 0.4.16 wrote `constant` and `payable` only.
    mutability = entry.get("stateMutability") or (
        "view" if entry.get("constant") else "payable" if entry.get("payable") else "nonpayable"
    )
    if mutability in ("view", "pure"):
        raise ValueError(f"{function_signature} is {mutability}, so a transaction would do nothing")
    try:
        parameters = Parameters(entry.get("inputs") or [])
    except ValueError as error:
        raise ValueError(f"{function_signature} {error}") from None
    topics = proofs.find_standard_topics(abi, entry) if stated_topics is None else stated_topics
    return Function(
        name=entry["name"] if len(_find_functions(abi, entry["name"])) == 1 else function_signature,
        signature=function_signature,
        selector=compute_selector(function_signature),
        parameters=parameters,
        payable=mutability == "payable",
        returns_bool=list_types(entry.get("outputs") or []) == ["bool"] and not stated_topics,
        proof=Proof(address, topics) if topics else None,
    )
