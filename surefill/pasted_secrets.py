"""Detect a configured key or token that was passed to a command by mistake."""

import contextlib
import os
from functools import cache

_SECRET_SETTINGS = (
    "PRIVATE_KEY",
    "API_TOKEN",
    "READ_TOKEN",
    "OPERATOR_TOKEN",
    "OPERATOR_TOKENS",
    "WEBHOOK_SECRET",
)
_MIN_SECRET_LENGTH = 8
"""A shorter secret would also be found in ordinary ids."""


def find_secret_setting(text: str) -> str | None:
    """Return the name of the secret setting whose value `text` contains, if there is one."""
    text = text.lower()
    return next((name for secret, name in _load_secrets().items() if secret in text), None)


@cache
def _load_secrets() -> dict[str, str]:
    from dotenv import dotenv_values

    variables: list[tuple[str, str | None]] = list(os.environ.items())
    with contextlib.suppress(OSError, UnicodeError):  # Loading the settings reports an unreadable file.
        variables += dotenv_values(".env", encoding="utf-8-sig").items()
    return {
        secret: name.upper()
        for name, value in variables
        if name.upper() in _SECRET_SETTINGS
        for entry in (value or "").lower().split(",")
        if len(secret := entry.rpartition(":")[2].strip().removeprefix("0x")) >= _MIN_SECRET_LENGTH
    }
