"""The settings of the operator's commands. None is required until a command needs it."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, Field, SecretStr, field_validator

from surefill_executor.settings import find_default_contracts_file
from surefill_infra.evm.settings import ChainSettings
from surefill_infra.evm.values import Address
from surefill_infra.settings import CommaSeparated, NodeUrl, WebUrl

ServiceName = Literal["executor", "matcher"]


def _parse_none(value: object) -> object:
    return None if str(value).lower() == "none" else value


class OperatorSettings(ChainSettings):
    executor_url: WebUrl = SecretStr("http://127.0.0.1:8081")
    matcher_url: Annotated[WebUrl | None, BeforeValidator(_parse_none)] = SecretStr("http://127.0.0.1:8080")
    """`none` declares that there is no matcher."""
    operator_token: SecretStr | None = None
    api_token: SecretStr | None = None
    read_token: SecretStr | None = None
    database_url: SecretStr | None = None
    matcher_database_url: SecretStr | None = None
    rpc_url: CommaSeparated[NodeUrl] = Field(default_factory=list)
    chain_id: Annotated[int, Field(gt=0)] | None = None
    trade_module_address: CommaSeparated[Address] = Field(default_factory=list)
    contracts_file: Path | None = Field(default_factory=find_default_contracts_file)
    error_abi_files: CommaSeparated[Path] = Field(default_factory=list)

    @field_validator("operator_token", "api_token", "read_token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token and not token.get_secret_value().isprintable():
            raise ValueError("must be one line of text")
        return token

    def get_url_and_token(self, url: SecretStr) -> tuple[str, str | None]:
        """Return `url` without its credentials, and the most privileged token that is configured."""
        parts = urlsplit(url.get_secret_value())
        plain_url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        token = self.operator_token or self.api_token or self.read_token
        url_token = unquote(parts.password) if parts.password else None
        return plain_url.rstrip("/").removesuffix(
            "/execute"
        ), token.get_secret_value() if token else url_token
