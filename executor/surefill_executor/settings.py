"""The executor's settings."""

import base64
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from surefill_executor.interface.wire import MAX_WAIT_MS
from surefill_infra.evm.settings import ChainSettings, Seconds
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import Address
from surefill_infra.settings import CommaSeparated, NodeUrl, ServiceSettings, WebUrl, is_loopback


def parse_private_key(secret: SecretStr) -> Key:
    try:
        key_bytes = bytes.fromhex(secret.get_secret_value().lower().removeprefix("0x"))
        if len(key_bytes) == 32:
            return Key(key_bytes)
    except ValueError:
        pass
    raise ValueError("must be 64 hex digits, with or without 0x")


def _validate_private_key(secret: SecretStr) -> SecretStr:
    parse_private_key(secret)
    return secret


def parse_webhook_secret(secret: SecretStr) -> bytes:
    try:
        key = base64.b64decode(secret.get_secret_value().removeprefix("whsec_"), validate=True)
        if len(key) >= 24:
            return key
    except ValueError:
        pass
    raise ValueError(
        "must be 24 bytes or more in base64, such as from: echo whsec_$(openssl rand -base64 32)"
    )


def _validate_webhook_secret(secret: SecretStr) -> SecretStr:
    parse_webhook_secret(secret)
    return secret


def find_default_contracts_file() -> Path | None:
    return file if (file := Path("contracts.toml")).exists() else None


class ExecutorSettings(ServiceSettings, ChainSettings):
    port: Annotated[int, Field(ge=1, le=65535)] = 8081
    send_rpc_url: CommaSeparated[NodeUrl] = Field(default_factory=list)
    contracts_file: Path | None = Field(default_factory=find_default_contracts_file)
    matching_address: Address | None = None
    trade_module_address: CommaSeparated[Address] = Field(default_factory=list)
    action_modules: CommaSeparated[Address] = Field(default_factory=list)
    batcher_address: Address | None = None
    private_key: CommaSeparated[Annotated[SecretStr, AfterValidator(_validate_private_key)]] = Field(
        default_factory=list
    )
    keystore_file: CommaSeparated[Path] = Field(default_factory=list)
    keystore_password: SecretStr | None = None
    keystore_password_file: Path | None = None
    kms_key_id: CommaSeparated[str] = Field(default_factory=list)
    # boto3 reads the environment by itself, but not `.env`.
    aws_region: str | None = None
    aws_endpoint_url: SecretStr | None = None
    aws_access_key_id: SecretStr | None = None
    aws_secret_access_key: SecretStr | None = None
    aws_session_token: SecretStr | None = None
    webhook_urls: CommaSeparated[WebUrl] = Field(default_factory=list)
    webhook_secret: CommaSeparated[Annotated[SecretStr, AfterValidator(_validate_webhook_secret)]] = Field(
        default_factory=list
    )
    receipt_timeout_ms: Annotated[int, Field(ge=1, le=MAX_WAIT_MS)] = 60_000
    error_abi_files: CommaSeparated[Path] = Field(default_factory=list)
    expected_action_owner: CommaSeparated[Address] = Field(default_factory=list)
    expected_action_signer: CommaSeparated[Address] = Field(default_factory=list)
    fills_never_repeat: bool = False
    dry_run: bool = False
    wait_for_receipt: bool = True
    max_queued: Annotated[int, Field(ge=1)] = 250_000
    pending_deadline_s: Seconds = 1800
    uncertain_after_s: Seconds = 30
    stalled_after_s: Seconds = 60
    force_release_after_s: Seconds = 3600

    @model_validator(mode="after")
    def _require_complete_venue(self) -> Self:
        has_modules = bool(self.trade_module_address or self.action_modules)
        if has_modules and not self.matching_address:
            raise ValueError("MATCHING_ADDRESS: must be set with TRADE_MODULE_ADDRESS or ACTION_MODULES")
        if self.matching_address and not has_modules:
            raise ValueError("TRADE_MODULE_ADDRESS: not set, and MATCHING_ADDRESS needs it or ACTION_MODULES")
        return self

    @model_validator(mode="after")
    def _require_credentials(self) -> Self:
        if not is_loopback(self.host) and not self.api_token:
            raise ValueError("API_TOKEN: must be set to listen beyond loopback")
        if self.allowed_hosts and not self.api_token:
            raise ValueError("API_TOKEN: must be set with ALLOWED_HOSTS, as anyone may come through a proxy")
        if self.webhook_urls and not self.webhook_secret:
            raise ValueError("WEBHOOK_SECRET: must be set to sign what goes to WEBHOOK_URLS")
        if self.keystore_file and bool(self.keystore_password) == bool(self.keystore_password_file):
            raise ValueError("KEYSTORE_FILE: needs one of KEYSTORE_PASSWORD and KEYSTORE_PASSWORD_FILE")
        return self
