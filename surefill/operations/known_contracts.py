"""The contracts that the settings declare, for decoding transactions without an executor."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from surefill.operations.settings import OperatorSettings
from surefill_contracts.abi import load_abi
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import interface
from surefill_executor.adapters.abi import contracts_file
from surefill_executor.adapters.abi.allow_list import AllowList
from surefill_infra.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class KnownContracts:
    allowed: AllowList
    decoder: Decoder
    trade_modules: Collection[str]

    @classmethod
    def load(cls, settings: OperatorSettings) -> Self:
        file = settings.contracts_file
        allowed = contracts_file.load_allow_list(file) if file else AllowList()
        abis = {address: contract.abi for address, contract in allowed.by_address.items()}
        try:
            decoder = Decoder([interface.ABI, *map(load_abi, settings.error_abi_files)], abis)
        except ValueError as error:
            raise SetupError(f"ERROR_ABI_FILES: {error}") from None
        return cls(allowed=allowed, decoder=decoder, trade_modules=settings.trade_module_address)
