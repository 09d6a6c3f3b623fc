"""Parse the file of `resolve --file`. Every row yields a hash, or an error with its location."""

import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surefill.pasted_secrets import find_secret_setting
from surefill_infra.errors import SetupError
from surefill_infra.evm.hash_input import describe_malformed_hash

_HASH = re.compile(r"(?<![0-9a-z])(?:0x)?([0-9a-f]{64})(?![0-9a-z])", re.IGNORECASE)
_PARTIAL_HASH = re.compile(r"0x[0-9a-f]+(?:\.\.\.|\u2026)[0-9a-f]*|(?<!\w)\w{50,70}(?!\w)", re.IGNORECASE)
_HEADING = re.compile(r"\W*(?:(?:tx|txn|transaction)[ _.-]*(?:hash|id)|hash|tx)(?:e?s)?\W*", re.IGNORECASE)
_OTHER_VALUE = re.compile(r"(?:block[ _-]?hash|private[ _-]?key|secret)\W+[\w,]+", re.IGNORECASE)
_SPREADSHEET_NUMBER = re.compile(r"\d[.,]?\d*E\+?\d+", re.IGNORECASE)
# A spreadsheet's errors, such as #N/A and #REF!, are values and not comments.
_COMMENT = re.compile(r"^\s*#(?![A-Z][A-Z/0]*[!?]?\s*(?:$|[,;\t|])).*|\s#\s.*")
_TITLE = re.compile(r"[^\W\d]{2}\W+[^\W\d]{2}|:\s*$|^sep=")


@dataclass
class HashList:
    hashes: dict[str, None] = field(default_factory=dict)
    """Each hash once, in the file's order."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Errors by location. They never quote the row, since the file may contain secrets."""


def read_hashes(file: Path) -> HashList:
    """Parse `file` as a list, a table, JSON or JSON lines. `-` is standard input."""
    hash_list = HashList()
    try:
        content = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
        for location, row in _parse_rows(content.decode(json.detect_encoding(content), errors="replace")):
            row = _OTHER_VALUE.sub(" ", row) if _HASH.search(row) else row
            if message := _find_row_error(row):
                hash_list.unreadable[location] = message
            else:
                hash_list.hashes |= dict.fromkeys(f"0x{digits.lower()}" for digits in _HASH.findall(row))
    except OSError as error:
        raise SetupError(f"--file: {error.strerror}") from None
    except (csv.Error, RecursionError) as error:
        raise SetupError(f"--file: {error}") from None
    if not hash_list.hashes:
        first_error = "".join(
            f" ({location}: {message})" for location, message in list(hash_list.unreadable.items())[:1]
        )
        raise SetupError(
            f"--file: holds no transaction hash{first_error}; give a text file with one on each line"
        )
    return hash_list


def _find_row_error(row: str) -> str | None:
    if setting := find_secret_setting(row):
        return f"it holds the value of {setting}"
    remainder = _HASH.sub(" ", row)
    partial_hash = _PARTIAL_HASH.search(remainder)
    if remainder != row and not partial_hash:
        return None
    if defect := describe_malformed_hash(partial_hash[0] if partial_hash else row):
        return f"it is {defect}"
    if _SPREADSHEET_NUMBER.search(row):
        return "a spreadsheet has turned it into a number; export that column as text"
    if partial_hash:
        return "it is a hash with a character that is not a hex digit"
    return "it holds no transaction hash" if row.strip() else "its hash is empty"


def _parse_rows(text: str) -> Iterator[tuple[str, str]]:
    """Yield the location of each row, and the text that should contain its hash."""
    try:
        document = json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        lines = text.splitlines()
        return _parse_table(lines) or _parse_lines(lines)
    return ((f"item {number}", value) for number, value in enumerate(_extract_json_values(document), 1))


def _extract_json_values(node: object) -> list[str]:
    if isinstance(node, list):
        return [value for item in node for value in _extract_json_values(item) or [""]]
    if not isinstance(node, dict):
        return [str(node or "")]
    named = [value for name, value in node.items() if _HEADING.fullmatch(name)]
    nested = [value for value in node.values() if isinstance(value, list | dict)]
    values = [value for inner in named or nested for value in _extract_json_values(inner)]
    return values if named or any(map(_HASH.search, values)) else [json.dumps(node)]


def _parse_table(lines: Sequence[str]) -> Iterator[tuple[str, str]] | None:
    """Return the column whose heading, above the first hash, names a transaction hash, if there is one."""
    for start, line in enumerate(lines):
        if _HASH.search(line):
            break
        for delimiter in ",;\t|":
            headings = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            column = next(
                (index for index, heading in enumerate(headings) if _HEADING.fullmatch(heading)), None
            )
            if column is not None and len(headings) > 1:
                return _extract_column(lines, start, delimiter, headings, column)
    return None


def _extract_column(
    lines: Sequence[str], start: int, delimiter: str, headings: list[str], column: int
) -> Iterator[tuple[str, str]]:
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if "".join(row).strip(" -:") and row != headings and not row[0].startswith("# "):
            yield f"line {start + 1 + reader.line_num}", row[column] if column < len(row) else ""


def _parse_lines(lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    in_title = True
    for number, line in enumerate(lines, 1):
        line = _COMMENT.sub("", line).strip()
        has_data = _HASH.search(line) or _PARTIAL_HASH.search(line) or "#" in line
        is_title = in_title and not has_data and (_HEADING.fullmatch(line) or _TITLE.search(line))
        if line.strip(",;|[]{}` ") and not is_title:
            in_title = False
            yield f"line {number}", line
