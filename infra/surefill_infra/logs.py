"""JSON logs on standard error, with secrets redacted from every line."""

import logging
import re
import sys
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import orjson
import structlog

REDACTED = "[hidden]"
_URL = re.compile(r"\b(?:https?|wss?)://[^\s\"'<>]+", re.IGNORECASE)
_CREDENTIALS = re.compile(r"[^/]*//([^:/?]*)(?::(.*))?@")
_UNSAFE_CHARACTER = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
"""DEL, the C1 controls, line separators and bidirectional controls. JSON encoders leave these unescaped."""


def extract_url_secrets(url: str) -> list[str]:
    """Return `url` and each component of it that may be an API key, longest first."""
    # A password is often pasted unescaped, and `urlsplit` quotes what it finds in brackets when it raises.
    credentials = _CREDENTIALS.match(url)
    user, password = credentials.groups("") if credentials else ("", "")
    try:
        parts = urlsplit("//" + url[credentials.end() :] if credentials else url)
    except ValueError:
        parts = urlsplit("")
    # An `@` in the query makes the part before it look like credentials.
    query = parse_qsl(parts.query) + parse_qsl(url.partition("?")[2])
    components = [*parts.path.split("/"), *(value for _, value in query), user]
    secrets_found = {
        url,
        parts.netloc,
        password,
        *(component for component in components if len(component) >= 6),
    }
    return sorted((secrets_found | set(map(unquote, secrets_found))) - {""}, key=len, reverse=True)


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
    """Redact `secrets` and all URLs from external `text`."""
    text = _URL.sub(REDACTED, text)
    for secret in secrets:
        text = text.replace(secret, REDACTED)
    return text


class _LibraryLogHandler(logging.Handler):
    """Forwards libraries' warnings without exception text, since aiohttp's contains request headers."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else None
        message = redact_secrets(record.getMessage(), ())
        structlog.get_logger().warning("library", logger=record.name, message=message, cause=cause)


def _escape_controls(line: bytes) -> bytes:
    """Write each `_UNSAFE_CHARACTER` as a JSON escape, so that logged text cannot control a terminal."""
    if line.isascii() and b"\x7f" not in line:
        return line
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", line.decode()).encode()


def configure_logging(level: str, secrets: Iterable[str]) -> None:
    """Configure structlog. An entry with `each=[fields, ...]` emits one line per element, in one write."""
    encoded_secrets = [secret.encode() for secret in secrets if len(secret) >= 8]

    def render_event(_logger: object, _method: str, event: Any) -> bytes:
        line = b"\n".join([orjson.dumps(fields | event, default=str) for fields in event.pop("each", [{}])])
        for secret in encoded_secrets:
            line = line.replace(secret, REDACTED.encode())
        return _escape_controls(line)

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            structlog.processors.format_exc_info,
            render_event,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.BytesLoggerFactory(sys.stderr.buffer),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLogHandler()], force=True)
