"""Rejects a `.env` file that python-dotenv would parse only partially."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from surefill_infra.errors import SetupError

_ASSIGNMENT = re.compile(r"\n\s*(?:export\s+)?(\w+)\s*=")


def check_env_file(path: Path, setting_names: Collection[str]) -> None:
    """Raise `SetupError` for an invalid line, since a skipped one could set `DRY_RUN` or a token.

    The error has the line's number, never its text.
    """
    if not path.is_file():
        return
    try:
        with path.open(encoding="utf-8-sig") as file:
            bindings = list(parse_stream(file))
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    for binding in bindings:
        if message := _find_syntax_error(binding, setting_names):
            text = binding.original.string
            blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
            raise SetupError(f"{path}, line {binding.original.line + blank_lines}: {message}")


def _find_syntax_error(binding: Binding, setting_names: Collection[str]) -> str | None:
    # Docker treats a name without a value as inherited from the environment.
    if binding.error or (binding.key and binding.value is None and binding.key not in os.environ):
        return "must be NAME=value, with any quote closed, or a comment that starts with #"
    if any(name.lower() in setting_names for name in _ASSIGNMENT.findall(binding.value or "")):
        return "opens a quote that takes in the settings below it"
    if (
        binding.key
        and re.split(r"\W", binding.key)[0].lower() in setting_names
        and not binding.key.isidentifier()
    ):
        return "must be NAME=value"
    return None
