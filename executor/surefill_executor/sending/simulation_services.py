"""The parts of preflight that all keys share."""

from dataclasses import dataclass

from surefill_executor.chain.data_costs import DataCosts
from surefill_executor.chain.simulator import Simulator
from surefill_executor.domain.failures import FailureRecord
from surefill_executor.domain.gas_limits import GasLimits
from surefill_executor.domain.limits import InFlightLimits
from surefill_executor.domain.routes import BatchedRoute
from surefill_executor.domain.settlement import Decoder
from surefill_executor.sending.pending_calls import PendingCalls
from surefill_infra.evm.rpc import Nodes


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulationServices:
    nodes: Nodes
    simulator: Simulator
    data_costs: DataCosts
    gas_limits: GasLimits
    pending_calls: PendingCalls
    in_flight: InFlightLimits
    failures: dict[int, FailureRecord]
    """By `seq`."""
    unaffordable_gas: dict[int, int]
    """See `WorkQueue.unaffordable_gas`."""
    batched: BatchedRoute | None
    decoder: Decoder
