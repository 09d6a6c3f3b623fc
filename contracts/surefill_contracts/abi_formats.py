"""Finds the ABIs in a file that a compiler, a block explorer or a person wrote."""

import json
import re
from typing import Any

_SOLC_SECTION = re.compile(r"^=+ (.+) =+\s+Contract JSON ABI\s+(\[.*\])", re.MULTILINE)
_COMMENT = re.compile(r"/\*[\s\S]*?\*/|(?://|#).*")
_NO_ABI = "is neither an ABI, a list of signatures, a compiler's output nor an explorer's reply"


def extract_abis(content: bytes) -> dict[str, list[Any]]:
    """Return each contract's JSON entries or signatures, by `path:Name`. A lone ABI has the name "".

    Raises `ValueError` with a message that follows the file's name.
    """
    try:
        text = content.decode(json.detect_encoding(content)).strip()
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None
    if sections := _SOLC_SECTION.findall(text):
        return {name: _unwrap_abi(abi) for name, abi in sections}
    if not re.match(r'[{]|\[\s*[]{"]|"\[', text):
        return {"": _split_signatures(text)}
    document = _parse_json(text)
    if isinstance(document, dict):
        # Solidity's metadata.json and Hardhat's build-info nest the compiler's output.
        output = document.get("output")
        document = output if isinstance(output, dict) else document
        if "abi" not in document and isinstance(contracts := document.get("contracts"), dict):
            return _extract_compiled(contracts)
    return {"": _unwrap_abi(document)}


def _split_signatures(text: str) -> list[str]:
    """One signature per line. Lines that were copied from an array keep their quotes and commas."""
    lines = (line.strip(" \t\"'`,;") for line in _COMMENT.sub("", text).splitlines())
    signatures = [line for line in lines if line not in ("", "[", "]")]
    if not signatures or not re.match(r"[\w$\s]+[({]", signatures[0]):
        raise ValueError(_NO_ABI)
    return signatures


def _extract_compiled(contracts: dict[str, Any]) -> dict[str, list[Any]]:
    """solc's combined JSON has the key `path:Name`. Its standard JSON has `path`, and then `Name`."""
    by_name = dict(contracts)
    for path, members in contracts.items():
        if isinstance(members, dict):
            by_name |= {f"{path}:{name}": member for name, member in members.items()}
    abis = {
        name: _unwrap_abi(contract["abi"])
        for name, contract in by_name.items()
        if isinstance(contract, dict) and "abi" in contract
    }
    if not abis:
        raise ValueError("is a compiler's output with no `abi`; run solc with --combined-json abi")
    return abis


def _unwrap_abi(value: object) -> list[Any]:
    match value:
        case {"abi": abi} | {"ABI": abi} | [{"ABI": abi}]:
            return _unwrap_abi(abi)
        case {"result": result}:  # Etherscan's getabi and getsourcecode
            return _unwrap_abi(result)
        case list():
            return value
        case str() if value.lstrip().startswith("["):
            return _unwrap_abi(_parse_json(value))
        case str():
            raise ValueError(f"has the message {value[:100]!r} in place of an ABI")
    raise ValueError(_NO_ABI)


def _parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
