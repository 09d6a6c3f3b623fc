"""Parses Solidity-style signatures, the "human-readable ABI" of ethers and viem, into JSON ABI entries."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

_TOKEN = re.compile(r"[\w$]+|\[\s*\d*\s*\]|\S")
_STRUCT = re.compile(r"\s*struct\s+([\w$]+)\s*\{(.*?)[;\s]*\}[;\s]*", re.DOTALL)
_IDENTIFIER = re.compile(r"[A-Za-z_$][\w$]*", re.ASCII)
_ELEMENTARY_TYPE = re.compile(r"address|bool|string|function|bytes\d*|u?int\d+|u?fixed\d+x\d+")
_TYPE_ALIASES = {"uint": "uint256", "int": "int256", "byte": "bytes1"}
_PARAMETER_MODIFIERS = {"indexed", "memory", "calldata", "storage", "payable"}
_MUTABILITIES = {"pure", "view", "constant", "payable", "nonpayable"}
_MODIFIERS = _MUTABILITIES | {"external", "public", "virtual", "override", "anonymous"}


def parse_signatures(signatures: Sequence[str], default_kind: str) -> list[dict[str, Any]]:
    """A signature with no keyword has the type `default_kind`. Raises `ValueError`, which quotes it.

    A function with no `returns` gets no `outputs` key, since people often leave that clause out.
    """
    structs = {match[1]: match[2] for text in signatures if (match := _STRUCT.fullmatch(text))}
    entries = []
    for text in signatures:
        if not _STRUCT.fullmatch(text) and not re.match(r"\s*(constructor|fallback|receive)\s*\(", text):
            try:
                entries.append(_Parser(text.strip().removesuffix(";"), structs).parse_entry(default_kind))
            except (ValueError, RecursionError) as error:
                raise ValueError(f"has the invalid signature {text[:200]!r}: {error}") from None
    return entries


class _Parser:
    def __init__(self, text: str, structs: Mapping[str, str]) -> None:
        self._tokens, self._structs = deque[str](_TOKEN.findall(text)), structs

    def parse_entry(self, default_kind: str) -> dict[str, Any]:
        keyword = self._accept("function", "event", "error")
        entry: dict[str, Any] = {"type": keyword or default_kind, "name": self._read_identifier()}
        entry["inputs"] = self._parse_parameters()
        while modifier := self._accept(*_MODIFIERS):
            if modifier in _MUTABILITIES:
                entry["stateMutability"] = "view" if modifier == "constant" else modifier
            elif modifier == "anonymous":
                entry["anonymous"] = True
        # Foundry's cast writes `balanceOf(address)(uint256)`.
        if self._accept("returns") or self._peek() == "(":
            entry["outputs"] = self._parse_parameters()
        if self._tokens:
            raise ValueError(f"unexpected {self._peek()!r}")
        return entry

    def _parse_parameters(self) -> list[dict[str, Any]]:
        self._expect("(")
        if self._accept(")"):
            return []
        parameters = [self._parse_parameter()]
        while self._accept(","):
            parameters.append(self._parse_parameter())
        self._expect(")")
        return parameters

    def _parse_parameter(self) -> dict[str, Any]:
        parameter = self._parse_base_type()
        self._accept("payable")
        while self._peek().startswith("["):
            parameter["type"] += "".join(self._tokens.popleft().split())
        while modifier := self._accept(*_PARAMETER_MODIFIERS):
            if modifier == "indexed":
                parameter["indexed"] = True
        return parameter | {"name": "" if self._peek() in (",", ")", "") else self._read_identifier()}

    def _parse_base_type(self) -> dict[str, Any]:
        if self._accept("tuple") or self._peek() == "(":
            return {"type": "tuple", "components": self._parse_parameters()}
        name = self._read_identifier()
        if _ELEMENTARY_TYPE.fullmatch(name := _TYPE_ALIASES.get(name, name)):
            return {"type": name}
        if name not in self._structs:
            raise ValueError(f"unknown type {name}; declare the struct, or write its ABI type")
        # Leaving the struct out of its own scope makes a recursive one an unknown type.
        others = {other: members for other, members in self._structs.items() if other != name}
        members = _Parser(f"({self._structs[name].replace(';', ',')})", others)
        return {"type": "tuple", "components": members._parse_parameters()}

    def _peek(self) -> str:
        return self._tokens[0] if self._tokens else ""

    def _accept(self, *choices: str) -> str | None:
        return self._tokens.popleft() if self._peek() in choices else None

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise ValueError(f"expected {token!r}, found {self._peek() or 'the end'!r}")

    def _read_identifier(self) -> str:
        if not _IDENTIFIER.fullmatch(self._peek()):
            raise ValueError(f"expected a name, found {self._peek() or 'the end'!r}")
        return self._tokens.popleft()
