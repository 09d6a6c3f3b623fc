"""The contracts and functions that may be called. Nothing outside them is signed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from surefill_contracts import batcher
from surefill_contracts.abi import Abi
from surefill_executor.chain.requirements import Requirement, require_code
from surefill_executor.domain.call import Proof
from surefill_executor.domain.routes import BatchedRoute
from surefill_infra.errors import SetupError

if TYPE_CHECKING:
    from surefill_executor.adapters.abi.arguments import Parameters


@dataclass(frozen=True, slots=True, kw_only=True)
class Function:
    name: str
    """What a request calls it: its name, or its signature if the name is overloaded."""
    signature: str
    selector: bytes
    parameters: "Parameters"
    payable: bool
    returns_bool: bool
    """See `Call.returns_bool`."""
    proof: Proof | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Contract:
    name: str
    source: str
    """Its file and table, for messages."""
    address: str
    abi: Abi
    functions: tuple[Function, ...]
    max_value_wei: int
    batched: bool
    gas_budget_wei: int | None
    max_gas: int | None


class AllowList:
    def __init__(self, contracts: Iterable[Contract] = ()) -> None:
        self.by_name = {contract.name: contract for contract in contracts}
        self.by_address = {contract.address: contract for contract in self.by_name.values()}

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def list_requirements(self, batched: BatchedRoute | None) -> Iterator[Requirement]:
        """Raises `SetupError` if a contract is batched and there is no Batcher that can call it."""
        for contract in self.by_name.values():
            to, source = contract.address, contract.source
            # A call to an address with no code would succeed, and do nothing.
            yield require_code(to, f"{source}.address: there is no contract at {to} on this chain")
            if not contract.batched:
                continue
            if not batched:
                raise SetupError(f"{source}.batched: needs BATCHER_ADDRESS")
            if batched.version is batcher.Version.FIRST:
                raise SetupError(f"{source}.batched: needs a new Batcher; that of 0.1.0 cannot call it")
            for function in contract.functions:
                problem = (
                    f"{source}.functions: the Batcher may not call {function.signature};"
                    " its owner must call setAllowed"
                )
                yield Requirement(
                    batched.address, batcher.encode_allowed(to, function.selector), 1, problem, to
                )
