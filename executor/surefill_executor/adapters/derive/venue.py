"""A deployment of Derive's contracts, and its on-chain requirements."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from surefill_contracts import batcher
from surefill_contracts.batcher import Version
from surefill_contracts.derive import calldata, eip712
from surefill_contracts.derive.match import VERIFY_AND_MATCH, Action
from surefill_executor.chain.requirements import Requirement
from surefill_executor.domain.routes import BatchedRoute
from surefill_infra.http import HttpError

_NOT_AN_EXECUTOR = "is not a trade executor; the venue's owner must call setTradeExecutor"


@dataclass(frozen=True, slots=True, kw_only=True)
class Venue:
    chain_id: int
    matching: str | None
    """None when the executor has no venue. It then has no modules, so every new request is rejected."""
    trade_modules: Sequence[str]
    action_modules: Sequence[str] = ()
    owners: Collection[str] = ()
    """If any, the only ones allowed."""
    signers: Collection[str] = ()

    def check_policy(self, actions: Sequence[Action]) -> HttpError | None:
        for index, action in enumerate(actions):
            if self.owners and action.owner not in self.owners:
                return HttpError(400, "is not EXPECTED_ACTION_OWNER", field=f"actions[{index}].owner")
            if self.signers and action.signer not in self.signers:
                return HttpError(400, "is not EXPECTED_ACTION_SIGNER", field=f"actions[{index}].signer")
        return None

    def list_requirements(self, batched: BatchedRoute | None) -> list[Requirement]:
        if not (matching := self.matching):
            return []
        separator = int.from_bytes(eip712.domain_separator(self.chain_id, matching))
        problem = "MATCHING_ADDRESS: is no Matching contract on this chain"
        required = [Requirement(matching, calldata.encode_domain_separator(), separator, problem)]
        by_setting = {"TRADE_MODULE_ADDRESS": self.trade_modules, "ACTION_MODULES": self.action_modules}
        for setting, modules in by_setting.items():
            for module in modules:
                problem = f"{setting}: the venue does not allow {module}"
                required.append(Requirement(matching, calldata.encode_allowed_modules(module), 1, problem))
        if not batched:
            return required
        address = batched.address
        if batched.version is Version.FIRST:
            problem = "BATCHER_ADDRESS: is no Batcher of this venue"
            required.append(Requirement(address, batcher.encode_venue(), int(matching, 16), problem))
        else:
            problem = "BATCHER_ADDRESS: it may not call this venue; its owner must call setAllowed"
            required.append(
                Requirement(address, batcher.encode_allowed(matching, VERIFY_AND_MATCH), 1, problem, matching)
            )
        problem = f"BATCHER_ADDRESS: {address} {_NOT_AN_EXECUTOR}"
        return [
            *required,
            Requirement(matching, calldata.encode_trade_executors(address), 1, problem, matching),
        ]

    def list_key_requirements(self, sender: str) -> list[Requirement]:
        """For a key that calls the venue directly."""
        if not (matching := self.matching):
            return []
        problem = f"PRIVATE_KEY: {sender} {_NOT_AN_EXECUTOR}"
        return [Requirement(matching, calldata.encode_trade_executors(sender), 1, problem, permits=matching)]
