"""The adapters that the settings enable. They run at intake and at start, and nowhere else."""

from surefill_contracts.abi import load_abi
from surefill_contracts.decoder import Decoder
from surefill_contracts.derive import interface
from surefill_executor.adapters.abi import calls
from surefill_executor.adapters.abi.allow_list import AllowList
from surefill_executor.adapters.derive import actions, trades
from surefill_executor.adapters.derive.venue import Venue
from surefill_executor.chain.requirements import Requirement, require_batcher_sender
from surefill_executor.domain import ids
from surefill_executor.domain.ids import NewSettlement
from surefill_executor.domain.routes import ENVELOPE_BYTES, BatchedRoute
from surefill_executor.interface.requests import ActionRequest, CallRequest, Request
from surefill_executor.settings import ExecutorSettings
from surefill_infra.errors import SetupError
from surefill_infra.evm.profile import Profile
from surefill_infra.http import HttpError


class Adapters:
    def __init__(self, settings: ExecutorSettings, profile: Profile) -> None:
        """Raises `SetupError` if a file that the settings name cannot be used, or nothing may be called."""
        self._chain_id, self._fills_never_repeat = settings.chain_id, settings.fills_never_repeat
        self._max_calldata_bytes = profile.max_transaction_bytes - 2 * ENVELOPE_BYTES
        self._max_transaction_gas = profile.max_transaction_gas
        self.venue = Venue(
            chain_id=settings.chain_id,
            matching=settings.matching_address,
            trade_modules=settings.trade_module_address,
            action_modules=settings.action_modules,
            owners=settings.expected_action_owner,
            signers=settings.expected_action_signer,
        )
        self.allow_list = AllowList()
        if settings.contracts_file:
            from surefill_executor.adapters.abi import contracts_file  # eth-abi is slow to import.

            self.allow_list = contracts_file.load_allow_list(settings.contracts_file)
        if not self.allow_list and not self.venue.matching:
            raise SetupError(
                "CONTRACTS_FILE: there is nothing to settle; list a contract in contracts.toml,"
                " or set MATCHING_ADDRESS and TRADE_MODULE_ADDRESS"
            )
        own_abis = {address: contract.abi for address, contract in self.allow_list.by_address.items()}
        try:
            self.decoder = Decoder([interface.ABI, *map(load_abi, settings.error_abi_files)], own_abis)
        except ValueError as error:
            raise SetupError(f"ERROR_ABI_FILES: {error}") from None

    def prepare_settlement(
        self, request: Request, key: str | None = None
    ) -> tuple[NewSettlement, HttpError | None]:
        """Return the settlement, and the policy error to send unless it is already stored.

        `key` is the `Idempotency-Key`. Raises an `HttpError` if no call can be made from the request.
        """
        if key and request.id and key != request.id:
            raise HttpError(400, "differs from the Idempotency-Key header", field="id")
        match request:
            case CallRequest():
                calls.check_size(request, self._max_calldata_bytes)
                call, policy_error = calls.build_contract_call(request, self.allow_list, self._chain_id), None
            case ActionRequest():
                call = actions.build_action_call(request, self.venue)
                policy_error = actions.check_policy(request, self.venue)
            case _:
                call = trades.build_trade_call(request, self.venue)
                policy_error = trades.check_policy(request, self.venue)
        if (size := len(call.data)) > self._max_calldata_bytes:
            problem = f"the call is {size} bytes, and a transaction holds {self._max_calldata_bytes}"
            policy_error = policy_error or HttpError(413, problem, field=_find_largest_field(request, size))
        if (call.min_gas or 0) > self._max_transaction_gas:
            problem = f"is above the gas limit of a transaction, {self._max_transaction_gas}"
            policy_error = policy_error or HttpError(400, problem, field="gas")
        new = ids.build_new_settlement(
            call, key or request.id, request.depends_on, calls_never_repeat=self._fills_never_repeat
        )
        if isinstance(request, CallRequest):
            new = new._replace(fingerprint=new.fingerprint + calls.hash_request(request))
        return new, policy_error

    def list_requirements(self, batched: BatchedRoute | None) -> list[Requirement]:
        """Return the contracts' on-chain requirements. Raise `SetupError` if one needs another Batcher."""
        return [*self.venue.list_requirements(batched), *self.allow_list.list_requirements(batched)]

    def list_key_requirements(self, sender: str, batched: BatchedRoute | None) -> list[Requirement]:
        """Return the on-chain requirements of the key `sender`."""
        return (
            [require_batcher_sender(batched, sender)] if batched else self.venue.list_key_requirements(sender)
        )


def _find_largest_field(request: Request, size: int) -> str:
    match request:
        case CallRequest():
            return "args"
        case ActionRequest():
            return "action_data" if 2 * len(request.action_data) > size else "actions"
        case _:
            return "order_data.manager_data" if 2 * len(request.order_data.manager_data) > size else "actions"
