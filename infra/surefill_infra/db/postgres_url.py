"""Parses PostgreSQL URLs in the dialects of libpq, Prisma, JDBC and node-postgres."""

import os
import re
import ssl
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

import structlog

from surefill_infra.errors import SetupError

log = structlog.get_logger()

CONNECT_TIMEOUT_S = 5

# As in libpq, the credentials end before the first `/`. An `@` after it belongs to the query.
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d+)?"
_LIBPQ_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^:/]*?)(?::(?P<password>[^/]*?))?@)?"
    rf"(?P<target>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)(?:\?(?P<query>\w+=.*))?"
)
# For a URL that libpq would reject, whose password may contain any character unescaped.
_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^:/?]*)(?::(?P<password>.*?))?@)?"
    r"(?P<target>[\w.:,%\[\]-]*(?:/[^@?]*)?)(?:\?(?P<query>.*))?"
)
_QUERY_CREDENTIAL = re.compile(r"(?:^|&)(?:user|password|sslpassword)=[^&]*")
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_ALIASES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
# Options of other drivers and pools, which the server would reject as unknown.
_IGNORED_PARAMETERS = re.compile(
    r"pgbouncer|keepalives\w*|(pool|socket|tcp_user)_timeout|connection_limit|(prepared_)?statement_cache_size"
    r"|gssencmode|supa|workaround|uselibpqcompat|sslsni|sslcompression|fallback_application_name"
)


@dataclass(frozen=True, kw_only=True)
class PostgresUrl:
    arguments: dict[str, Any]
    """Arguments for `asyncpg.connect()`, including the password."""
    schema: str | None
    display_name: str
    """The host and the database, without credentials."""


def parse_url(url: str) -> PostgresUrl:
    """Parse `url`, or raise `SetupError`, whose message contains no part of it."""
    if not (parts := _LIBPQ_URL.fullmatch(url) or _URL.fullmatch(url)):
        raise SetupError("DATABASE_URL: cannot be parsed")
    # libpq does not decode `+` as a space. Other drivers do, so only credentials keep it.
    query_text = _QUERY_CREDENTIAL.sub(lambda match: match[0].replace("+", "%2B"), parts["query"] or "")
    query = {k: v for k, v in parse_qsl(query_text) if not _IGNORED_PARAMETERS.fullmatch(k)}
    schema = query.pop("schema", None) or query.pop("currentSchema", None)
    timeout_s = query.pop("connect_timeout", "0")
    if not timeout_s.isdecimal():
        raise SetupError("DATABASE_URL: connect_timeout must be a whole number of seconds")
    if query.pop("channel_binding", None) == "require":
        log.warning("setting_ignored", cause="channel_binding is not supported; use sslmode=verify-full")
    arguments = _build_tls_arguments(query) | {"timeout": int(timeout_s) or CONNECT_TIMEOUT_S}
    credentials = ":".join(
        quote(query.pop(name, "") or unquote(parts[name] or ""), safe="") for name in ("user", "password")
    )
    arguments["dsn"] = f"postgresql://{credentials}@{parts['target']}?{urlencode(query)}"
    return PostgresUrl(arguments=arguments, schema=schema, display_name=parts["target"])


def _build_tls_arguments(query: dict[str, str]) -> dict[str, Any]:
    """Return the TLS arguments for `asyncpg.connect()`. Options that asyncpg parses remain in `query`."""
    flag, factory = query.pop("ssl", None), query.pop("sslfactory", "")
    if flag and flag.lower() in ("true", "1"):
        # JDBC and node-postgres verify the server's certificate and name for `ssl=true`.
        flag = "require" if factory.endswith("NonValidatingFactory") else "verify-full"
    if mode := query.get("sslmode", flag):
        query["sslmode"] = mode = _SSL_ALIASES.get(mode.lower(), mode.lower())
        if mode not in _SSL_MODES:
            raise SetupError(f"DATABASE_URL: sslmode must be one of {', '.join(_SSL_MODES)}")
    root = query.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    has_own_root = root or os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
    use_system_roots = root == "system" or (mode == "verify-full" and not has_own_root)
    if use_system_roots:
        query.pop("sslrootcert", None)
    for name in ("sslrootcert", "sslcert", "sslkey"):
        if name in query and not os.access(query[name], os.R_OK):
            raise SetupError(f"DATABASE_URL: TLS failed: {name} names no file that can be read")
    if not use_system_roots:
        return {}
    context = ssl.create_default_context()
    if "sslcert" in query:
        context.load_cert_chain(query["sslcert"], query.get("sslkey"), query.get("sslpassword"))
    return {"ssl": context}
