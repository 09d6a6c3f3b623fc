"""The two ways to send calls: one in each transaction, or many in one through the Batcher."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, assert_never

from surefill_contracts import batcher
from surefill_contracts.batcher import Status, Version
from surefill_executor.domain import tags
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.evidence import Inclusion, Receipt
from surefill_executor.domain.results import (
    CallResult,
    Displaced,
    KeyTaken,
    Logs,
    NotRun,
    Reverted,
    Settled,
    SettledBefore,
    Unproven,
    Unreadable,
    is_proven,
)
from surefill_executor.domain.simulation import (
    BatchReverted,
    Failed,
    Output,
    Passed,
    SimulationResult,
    is_out_of_gas,
)
from surefill_executor.domain.states import Reason
from surefill_executor.domain.tags import Tag, TaggedInput, Tagger

ENVELOPE_BYTES = 512
"""Bytes reserved for a transaction's own fields, its signature, and the Batcher's framing of one item."""
_TAG_GAS = 40 * (tags.TAG_BYTES + tags.SUFFIX_BYTES)


class BatchItem(NamedTuple):
    """A call in a transaction. A direct transaction has exactly one."""

    call: StoredCall
    gas: int
    """The gas limit of this call alone."""
    data_gas: int = 0
    """The calldata charge on a chain that deducts it from the gas limit."""
    data_fee_wei: int = 0
    """The calldata charge on a chain that deducts it from the balance."""
    has_shown_logs: bool = False
    """Its simulation reported logs, which included any proof."""


class Payload(NamedTuple):
    to: str
    data: bytes
    """Without the tags."""
    value: int


class SimulatedTransaction(NamedTuple):
    to: str
    data: bytes
    value: int
    gas: int
    access_list: tuple[str, ...] = ()


class ReplayCheck(NamedTuple):
    """The items whose replay key must be looked up, because another transaction may have settled them."""

    route: "BatchedRoute"
    indexes: list[int]


class Route(Protocol):
    """All that differs between direct and batched transactions. No other code branches on the route."""

    @property
    def batcher_version(self) -> int | None:
        """The value from which `get_signed_route` restores the route of a stored transaction."""

    @property
    def typical_item_count(self) -> int:
        """The initial estimate of how many items a full transaction has."""

    @property
    def measures_gas(self) -> bool:
        """Whether the return data of a simulated transaction holds each item's gas."""

    def get_caller(self, sender: str) -> str:
        """Return the `msg.sender` that contracts see when the key `sender` signs."""

    def encode_simulation(
        self, items: Sequence[BatchItem], tagger: Tagger, max_gas: int
    ) -> SimulatedTransaction:
        """Return a transaction that makes each item's call exactly as the signed one will."""

    def decode_simulation(self, output: Output, items: Sequence[BatchItem]) -> list[SimulationResult]:
        """Return a result for each item. Raise `ValueError` if `output` is malformed."""

    def build_payload(self, items: Sequence[BatchItem]) -> Payload: ...

    def tag_input(self, data: bytes, tag: Tag, nonce: int, tagger: Tagger) -> TaggedInput: ...

    def compute_splittable_gas(self, items: Sequence[BatchItem]) -> int:
        """Return the gas of `items` that `pack_items` can divide to stay within its `max_gas`."""

    def compute_gas_limit(self, items: Sequence[BatchItem]) -> int:
        """Return the gas limit of a transaction with `items`."""

    def pack_items(
        self, items: Iterable[BatchItem], max_gas: int, max_bytes: int
    ) -> Iterator[list[BatchItem]]:
        """Split `items` into transactions, in order. Each item must fit into one by itself."""

    def decode_results(self, receipt: Receipt, items: Sequence[BatchItem]) -> list[CallResult]:
        """Return the result that `receipt` shows for each item."""

    def build_cancel_result(self, cancel: Inclusion, reason: Reason, is_cause: bool) -> CallResult:
        """Return an item's result after our own cancel. `is_cause` is True if that item triggered it."""

    def plan_replay_check(self, results: Sequence[CallResult], has_run: bool) -> ReplayCheck | None:
        """Select the `results` to verify. `has_run` is False if a cancel or another sender used the nonce."""


PackedTransaction: TypeAlias = tuple[Route, list[BatchItem]]
"""The route and the items of one transaction."""


@dataclass(frozen=True, slots=True)
class DirectRoute:
    batcher_version = None
    typical_item_count = 1
    measures_gas = False

    def get_caller(self, sender: str) -> str:
        return sender

    def encode_simulation(
        self, items: Sequence[BatchItem], tagger: Tagger, max_gas: int
    ) -> SimulatedTransaction:
        [(call, gas, *_)] = items
        data, access_list = tagger.tag_for_simulation(call.data, call.tag)
        return SimulatedTransaction(call.to, data, call.value, max(gas, _get_min_gas(call)), access_list)

    def decode_simulation(self, output: Output, items: Sequence[BatchItem]) -> list[SimulationResult]:
        [item] = items
        if not output.succeeded:
            return [Failed(output.returned, is_out_of_gas(output.gas_used or 0, item.gas))]
        if output.gas_used is None or (
            output.logs is not None and output.gas_used > max(item.gas, _get_min_gas(item.call))
        ):
            raise ValueError(f"gas_used is {output.gas_used} with a limit of {item.gas}")
        return [Passed(output.gas_used, output.returned, output.logs, output.trace_gas)]

    def build_payload(self, items: Sequence[BatchItem]) -> Payload:
        [item] = items
        return Payload(item.call.to, item.call.data, item.call.value)

    def tag_input(self, data: bytes, tag: Tag, nonce: int, tagger: Tagger) -> TaggedInput:
        return tagger.tag_input(data, tag, nonce)

    def compute_splittable_gas(self, items: Sequence[BatchItem]) -> int:
        return 0

    def compute_gas_limit(self, items: Sequence[BatchItem]) -> int:
        return sum(item.gas + item.data_gas for item in items)

    def pack_items(
        self, items: Iterable[BatchItem], max_gas: int, max_bytes: int
    ) -> Iterator[list[BatchItem]]:
        return ([item] for item in items)

    def decode_results(self, receipt: Receipt, items: Sequence[BatchItem]) -> list[CallResult]:
        if receipt.succeeded:
            return [build_success_result(item.call, receipt.inclusion, receipt.logs) for item in items]
        return [
            _get_out_of_gas_result(item, receipt.inclusion)
            if is_out_of_gas(receipt.gas_used, item.gas)
            else Reverted(receipt.inclusion)
            for item in items
        ]

    def build_cancel_result(self, cancel: Inclusion, reason: Reason, is_cause: bool) -> CallResult:
        return NotRun(cancel) if reason is Reason.NOT_RUN else Displaced(cancel, reason)

    def plan_replay_check(self, results: Sequence[CallResult], has_run: bool) -> ReplayCheck | None:
        return None


@dataclass(frozen=True, slots=True)
class BatchedRoute:
    address: str
    version: Version
    typical_item_count = 50
    measures_gas = True

    @property
    def batcher_version(self) -> int:
        return self.version.value

    def get_caller(self, sender: str) -> str:
        return self.address

    def encode_simulation(
        self, items: Sequence[BatchItem], tagger: Tagger, max_gas: int
    ) -> SimulatedTransaction:
        # With more than `max_gas`, storage is paid from a reservoir that goes unmeasured (EIP-8037).
        data = batcher.encode_simulate(
            [build_batcher_item(item.call, item.gas) for item in items], self.version
        )
        return SimulatedTransaction(self.address, data, sum(item.call.value for item in items), max_gas)

    def decode_simulation(self, output: Output, items: Sequence[BatchItem]) -> list[SimulationResult]:
        if not output.succeeded:
            return [
                BatchReverted(f"the Batcher reverted in simulation with 0x{output.returned[:4].hex()}")
            ] * len(items)
        logged = batcher.parse_results(list(output.logs), self.address) if output.logs else {}
        return [
            _decode_item(result, logged.get(item.call.replay_key))
            for item, result in zip(items, batcher.decode_simulation(output.returned), strict=True)
        ]

    def build_payload(self, items: Sequence[BatchItem]) -> Payload:
        data = batcher.encode_settle(
            [build_batcher_item(item.call, item.gas) for item in items], self.version
        )
        return Payload(self.address, data, sum(item.call.value for item in items))

    def tag_input(self, data: bytes, tag: Tag, nonce: int, tagger: Tagger) -> TaggedInput:
        """Append a trailer, which the Batcher ignores."""
        return TaggedInput(data + tags.encode_trailer(tag, nonce))

    def compute_splittable_gas(self, items: Sequence[BatchItem]) -> int:
        return sum(item.gas + item.data_gas for item in items)

    def compute_gas_limit(self, items: Sequence[BatchItem]) -> int:
        return batcher.get_base_gas(self.version) + sum(map(self._compute_item_gas, items))

    def pack_items(
        self, items: Iterable[BatchItem], max_gas: int, max_bytes: int
    ) -> Iterator[list[BatchItem]]:
        batch: list[BatchItem] = []
        remaining_gas = remaining_bytes = 0
        for item in items:
            gas = self._compute_item_gas(item)
            size = batcher.compute_item_size(item.call.data, self.version) + tags.TAG_BYTES
            if gas > remaining_gas or size > remaining_bytes:
                if batch:
                    yield batch
                batch = []
                remaining_gas = max_gas - self.compute_gas_limit([])
                remaining_bytes = max_bytes - ENVELOPE_BYTES
            batch.append(item)
            remaining_gas, remaining_bytes = remaining_gas - gas, remaining_bytes - size
        if batch:
            yield batch

    def decode_results(self, receipt: Receipt, items: Sequence[BatchItem]) -> list[CallResult]:
        if not receipt.succeeded:
            return [NotRun()] * len(items)
        logged = batcher.parse_results(receipt.logs, self.address)
        return [
            _build_item_result(item, logged.get(item.call.replay_key), receipt.inclusion) for item in items
        ]

    def build_cancel_result(self, cancel: Inclusion, reason: Reason, is_cause: bool) -> CallResult:
        return Displaced(cancel, reason) if is_cause else NotRun(cancel)

    def plan_replay_check(self, results: Sequence[CallResult], has_run: bool) -> ReplayCheck | None:
        indexes = [
            index
            for index, result in enumerate(results)
            if not has_run or isinstance(result, SettledBefore | Unreadable)
        ]
        return ReplayCheck(self, indexes) if indexes else None

    def _compute_item_gas(self, item: BatchItem) -> int:
        call = item.call
        return (
            batcher.compute_item_gas(call.data, item.gas, call.value, self.version) + item.data_gas + _TAG_GAS
        )


def select_route(call: StoredCall, batched: BatchedRoute | None) -> Route:
    """Return the route for signing `call`. `batched` is None if no Batcher is configured."""
    return batched if batched and call.policy.batched else DirectRoute()


def get_signed_route(target: str, batcher_version: int | None) -> Route:
    return BatchedRoute(target, Version(batcher_version)) if batcher_version else DirectRoute()


def compute_max_cost_wei(route: Route, items: Sequence[BatchItem], max_fee_wei: int) -> int:
    """Return the maximum that a transaction with `items` can deduct from the sender's balance."""
    return route.compute_gas_limit(items) * max_fee_wei + sum(
        item.call.value + item.data_fee_wei for item in items
    )


def build_batcher_item(call: StoredCall, gas: int) -> batcher.Item:
    return batcher.Item(call.replay_key, gas, call.data, call.to, call.value)


def build_success_result(call: StoredCall, inclusion: Inclusion, logs: Logs) -> CallResult:
    """Return the result of a call that did not revert. `logs` are that call's own."""
    if not is_proven(call.policy.proof, logs):
        return Unproven(inclusion)
    return Settled(inclusion, logs if call.policy.keeps_logs else None)


def _build_item_result(item: BatchItem, logged: batcher.Result | None, inclusion: Inclusion) -> CallResult:
    if logged is None:
        return Unreadable()
    match logged.status:
        case Status.SETTLED:
            return build_success_result(item.call, inclusion, logged.logs)
        case Status.REVERTED:
            return Reverted(inclusion, logged.data)
        case Status.STARVED:
            return _get_out_of_gas_result(item, inclusion)
        case Status.ALREADY_SETTLED:
            return SettledBefore()
        case Status.KEY_TAKEN:
            return KeyTaken()
        case _:
            assert_never(logged.status)


def _get_min_gas(call: StoredCall) -> int:
    """A node refuses a whole sequence if one direct call has less than its calldata's floor (EIP-7623)."""
    return 25_000 + 10 * (4 * len(call.data) - 3 * call.data.count(0))


def _get_out_of_gas_result(item: BatchItem, inclusion: Inclusion) -> CallResult:
    """Requeue the call, which had no effect, unless its `max_gas` rules out another attempt.

    A trade's `max_gas` bounds all that its traders can waste, so it allows one attempt.
    """
    policy = item.call.policy
    is_capped = policy.max_gas and (policy.is_status_only or item.gas >= policy.max_gas)
    return Reverted(inclusion) if is_capped else NotRun()


def _decode_item(result: batcher.Result, logged: batcher.Result | None) -> SimulationResult:
    match result.status:
        case Status.SETTLED:
            return Passed(result.gas_used, result.data, logged.logs if logged else None, result.gas_used)
        case Status.REVERTED | Status.STARVED:
            return Failed(result.data, is_out_of_gas=result.status is Status.STARVED)
        case Status.ALREADY_SETTLED | Status.KEY_TAKEN:
            # It is still sent, so that a receipt proves this status.
            return Passed(0)
        case _:
            assert_never(result.status)
