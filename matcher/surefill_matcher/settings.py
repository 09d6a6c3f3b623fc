"""The matcher's settings."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from surefill_contracts.abi import load_abi
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import interface
from surefill_contracts.derive.match import MAX_MAKERS
from surefill_infra.errors import SetupError
from surefill_infra.evm.settings import ChainSettings
from surefill_infra.evm.values import Address, HexData
from surefill_infra.settings import CommaSeparated, ServiceSettings, WebUrl
from surefill_matcher.domain.ledger import MatchingRules

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60}


def _parse_duration(value: object) -> object:
    parts = re.fullmatch(r"([0-9.]+) ?(ms|s|m)", value) if isinstance(value, str) else None
    return float(parts[1]) * _SECONDS_PER_UNIT[parts[2]] if parts else value


class MatcherSettings(ServiceSettings, ChainSettings):
    port: Annotated[int, Field(ge=1, le=65535)] = 8080
    matching_address: Address
    trade_module_address: Annotated[CommaSeparated[Address], Field(min_length=1)]
    markets_file: Path = Path("markets.toml")
    executor_url: WebUrl = SecretStr("http://127.0.0.1:8081")
    executor_timeout: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_parse_duration)] = (
        10
    )
    executor_manager_data: HexData = b""
    error_abi_files: CommaSeparated[Path] = Field(default_factory=list)
    max_makers_per_match: Annotated[int, Field(ge=1, le=MAX_MAKERS)] = 8
    max_open_orders_per_owner: Annotated[int, Field(ge=1)] = 100_000
    max_open_orders: Annotated[int, Field(ge=1)] = 500_000

    def load_error_decoder(self) -> Decoder:
        try:
            return Decoder([interface.ERRORS, *map(load_abi, self.error_abi_files)])
        except ValueError as error:
            raise SetupError(f"ERROR_ABI_FILES: {error}") from None

    def build_rules(self) -> MatchingRules:
        return MatchingRules(
            max_makers_per_match=self.max_makers_per_match,
            max_open_orders_per_owner=self.max_open_orders_per_owner,
            max_open_orders=self.max_open_orders,
            manager_data=self.executor_manager_data,
        )
