"""Loading of settings from the environment and `.env`, and the settings common to both services."""

import ipaddress
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

from dotenv import dotenv_values
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from surefill_infra.env_file import check_env_file
from surefill_infra.errors import SetupError
from surefill_infra.logs import extract_url_secrets

T = TypeVar("T")

_SECRET_PATTERN = re.compile(r"[0-9a-fA-F]{64}|whsec_")
_FILE_NAME = re.compile(r"[^:@]+\.(json|toml|abi|txt)")


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _build_url_validator(*schemes: str) -> AfterValidator:
    def validate_url(url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(url.get_secret_value())
            if parts.scheme in schemes and parts.hostname and parts.port != 0:
                return url
        except ValueError:
            pass
        raise ValueError(f"must be a URL that starts with {' or '.join(f'{s}://' for s in schemes)}")

    return AfterValidator(validate_url)


def _parse_named_token(entry: SecretStr) -> SecretStr:
    name, _, token = (part.strip() for part in entry.get_secret_value().partition(":"))
    if not name or not token:
        raise ValueError("must be name:token")
    return SecretStr(f"{name}:{token}")


CommaSeparated = Annotated[list[T], NoDecode, BeforeValidator(_split_commas)]
NodeUrl = Annotated[SecretStr, _build_url_validator("http", "https", "ws", "wss")]
WebUrl = Annotated[SecretStr, _build_url_validator("http", "https")]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _to_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _find_misplaced_value(value: object) -> str | None:
    """Detect a secret in the wrong setting, before an error message or a request can expose it."""
    if isinstance(value, str) and _SECRET_PATTERN.search(value):
        return "looks like a secret, which belongs in another setting"
    if isinstance(value, Path) and not os.path.exists(os.path.expanduser(value)):
        is_file_name = _FILE_NAME.fullmatch(str(value)) and not _SECRET_PATTERN.search(str(value))
        return f"{value} does not exist" if is_file_name else "names no file"
    return None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_file=".env", env_file_encoding="utf-8-sig", env_ignore_empty=True, extra="ignore", frozen=True
    )

    @model_validator(mode="before")
    @classmethod
    def _strip_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        trimmed = {name: v.strip() if isinstance(v, str) else v for name, v in values.items()}
        return {name: value for name, value in trimmed.items() if value != ""}

    @classmethod
    def load(cls) -> Self:
        """Load the settings, or raise `SetupError` that names each invalid setting without its value."""
        check_env_file(Path(".env"), cls.model_fields)
        try:
            settings = cls()
        except ValidationError as validation_error:
            lines = []
            for error in validation_error.errors(include_input=False):
                name = f"{error['loc'][0]}: ".upper() if error["loc"] else ""
                message = "not set" if error["type"] == "missing" else error["msg"]
                lines.append(name + message.removeprefix("Value error, "))
            raise SetupError("; ".join(dict.fromkeys(lines))) from None
        for name in sorted(settings.model_fields_set):
            for item in _to_list(getattr(settings, name)):
                if error_message := _find_misplaced_value(item):
                    raise SetupError(f"{name.upper()}: {error_message}")
        return settings

    def find_misspelled_names(self) -> list[str]:
        """Return a warning for each name similar to a setting. Other programs may use such names."""
        known_names = [name.upper() for name in (*type(self).model_fields, "operator_token")]
        given_names = {name.upper() for name in (*os.environ, *dotenv_values(".env", encoding="utf-8-sig"))}
        suggestions = {
            name: get_close_matches(name, known_names, 1, 0.88)
            for name in sorted(given_names.difference(known_names))
        }
        return [
            f"{name} is no setting; did you mean {suggestion[0]}?"
            for name, suggestion in suggestions.items()
            if suggestion
        ]

    def list_secrets(self) -> Iterator[str]:
        for _, value in self:
            for item in _to_list(value):
                if isinstance(item, SecretStr):
                    text = item.get_secret_value()
                    if "://" not in text:
                        yield text.rpartition(":")[2].removeprefix("0x")
                    elif not text.startswith("sqlite:"):
                        yield text
                        yield from (
                            component for component in extract_url_secrets(text) if len(component) >= 20
                        )


class ServiceSettings(Settings):
    rpc_url: Annotated[CommaSeparated[NodeUrl], Field(min_length=1)]
    chain_id: Annotated[int, Field(gt=0, lt=2**63)]
    database_url: SecretStr | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=1, le=65535)]
    allowed_hosts: CommaSeparated[str] = Field(default_factory=list)
    api_token: SecretStr | None = None
    read_token: SecretStr | None = None
    operator_tokens: CommaSeparated[Annotated[SecretStr, AfterValidator(_parse_named_token)]] = Field(
        default_factory=list
    )
    max_connections: Annotated[int, Field(ge=1)] = 20_000
    max_requests_per_s: Annotated[int, Field(ge=1)] = 20_000
    alert_webhook_url: WebUrl | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    @model_validator(mode="after")
    def _check_tokens_differ(self) -> Self:
        if self.read_token and not self.api_token:
            raise ValueError("READ_TOKEN: needs API_TOKEN, as without one every caller may write")
        if self.read_token and self.read_token == self.api_token:
            raise ValueError("READ_TOKEN: must differ from API_TOKEN")
        for name, token in (("API_TOKEN", self.api_token), ("READ_TOKEN", self.read_token)):
            if token and token.get_secret_value() in self.get_operators_by_token():
                raise ValueError(f"{name}: must differ from every token in OPERATOR_TOKENS")
        if len(self.get_operators_by_token()) < len(self.operator_tokens):
            raise ValueError("OPERATOR_TOKENS: each operator needs a token of their own")
        return self

    def get_operators_by_token(self) -> dict[str, str]:
        """Return the operators' names by token."""
        pairs = (entry.get_secret_value().partition(":") for entry in self.operator_tokens)
        return {token: name for name, _, token in pairs}

    def get_store_url(self, service: str, *, local: bool) -> str:
        if self.database_url:
            return self.database_url.get_secret_value()
        if local:
            return f"sqlite:///{service}.db"
        raise SetupError(
            "DATABASE_URL: must be set when the node is not Anvil, "
            "since the default file is lost with its container"
        )
