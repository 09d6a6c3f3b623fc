"""Runs sequences of transactions on a node, with the sender, value, fees and gas that will be signed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from surefill_executor.domain.sequences import Message
from surefill_executor.domain.simulation import Output, SimulationResult
from surefill_executor.domain.tags import Tagger
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.rpc import Nodes, RpcCall, RpcError, RpcReply
from surefill_infra.evm.rpc.errors import Limit, extract_revert_data
from surefill_infra.evm.transaction import Fees
from surefill_infra.evm.values import from_hex, to_hex

FALLBACK_DURATION_S = 60
"""How long to use `eth_call` after it ran a call that the node rejected with `eth_simulateV1`."""
MIN_BLOCK_GAS = 50_000_000
"""The gas limit of a simulated block, which must hold a whole sequence and the last call's ample gas."""

_BALANCE_OVERRIDE = {"balance": hex(2**128)}
_FEE_FIELDS = ("gasPrice", "maxFeePerGas", "maxPriorityFeePerGas")

_Request: TypeAlias = dict[str, Any]


class SequenceRejectedError(Unavailable):
    """The node rejected this sequence, but runs a shorter one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    """The state and prices with which transactions are simulated."""

    head: Block
    fees: Fees
    max_gas: int
    """The highest gas limit of a transaction."""
    sender: str
    balance_wei: int = 0
    """The spendable balance of `sender`. It is overridden only if it does not cover the simulation."""
    is_pinned: bool = True
    """If False, the node uses its own latest block, which may be newer or older than `head`."""

    @property
    def block_tag(self) -> str:
        return hex(self.head.number) if self.is_pinned else "latest"


class Simulator:
    def __init__(self, nodes: Nodes, tagger: Tagger) -> None:
        self._nodes, self._tagger = nodes, tagger
        self._fallback_until = 0.0

    @property
    def allows_several_messages(self) -> bool:
        """Without `eth_simulateV1`, a sequence is one message, and no logs are shown."""
        return time.monotonic() > self._fallback_until

    async def run_sequences(
        self, sequences: Sequence[Sequence[Message]], environment: Environment
    ) -> list[list[SimulationResult] | Unavailable]:
        """Return a result for each item of each sequence. All sequences share one round trip."""
        methods = [self.allows_several_messages and not _needs_only_eth_call(each) for each in sequences]
        results = await self._run_with_methods(list(zip(sequences, methods, strict=True)), environment)
        rejected = [index for index, result in enumerate(results) if _is_node_rejection(result)]
        if rejected and await self._probe_node(sequences[rejected[0]][0], environment):
            for index in rejected:
                results[index] = SequenceRejectedError(str(results[index]))
        return results

    async def _probe_node(self, message: Message, environment: Environment) -> bool:
        """Run one call with each method. Return True if the node ran it, and record which method works."""
        single = [message._replace(items=message.items[:1])]
        simulated, call_response = await self._run_with_methods(
            [(single, True), (single, False)], environment
        )
        if _is_node_rejection(simulated) and not isinstance(call_response, Unavailable):
            self._fallback_until = time.monotonic() + FALLBACK_DURATION_S
        return not isinstance(simulated, Unavailable) or not isinstance(call_response, Unavailable)

    async def _run_with_methods(
        self, sequences: Sequence[tuple[Sequence[Message], bool]], environment: Environment
    ) -> list[list[SimulationResult] | Unavailable]:
        """Run each sequence with `eth_simulateV1` if its flag is True, and otherwise with `eth_call`."""
        rpc_calls = [
            self._build_rpc_calls(messages, uses_simulate, environment)
            for messages, uses_simulate in sequences
        ]
        responses = iter(await self._send_rpc_calls([rpc_call for each in rpc_calls for rpc_call in each]))
        results: list[list[SimulationResult] | Unavailable] = []
        for (messages, uses_simulate), sequence_calls in zip(sequences, rpc_calls, strict=True):
            sequence_responses = [next(responses) for _ in sequence_calls]
            try:
                with replies.guard_parsing("simulation"):
                    outputs = (
                        parse_outputs(*sequence_responses)
                        if uses_simulate
                        else [_parse_call(*sequence_responses)]
                    )
                    decoded = (
                        message.route.decode_simulation(output, message.items)
                        for message, output in zip(messages, outputs, strict=True)
                    )
                    results.append([result for each in decoded for result in each])
            except Unavailable as outage:
                results.append(outage)
        return results

    async def _send_rpc_calls(self, rpc_calls: list[RpcCall]) -> list[RpcReply]:
        """Send `rpc_calls`.

        If a node rejects a state override, retry without fees, which needs no balance.
        """
        responses = await self._nodes.rpc_batch(rpc_calls)
        rejected = [
            i for i, (_, params) in enumerate(rpc_calls) if params[2:] and _is_node_rejection(responses[i])
        ]
        retries = []
        for method, (request, block_tag, _) in (rpc_calls[index] for index in rejected):
            retries.append((method, ({k: v for k, v in request.items() if k not in _FEE_FIELDS}, block_tag)))
        for index, response in zip(rejected, await self._nodes.rpc_batch(retries), strict=True):
            responses[index] = response
        return responses

    def _build_rpc_calls(
        self, messages: Sequence[Message], uses_simulate: bool, environment: Environment
    ) -> list[RpcCall]:
        head, block_tag = environment.head, environment.block_tag
        requests = [self._build_request(message, environment) for message in messages]
        overrides = _build_overrides(requests, environment)
        if uses_simulate:
            # By default geth adds twelve seconds, so a call that is about to expire would fail.
            timestamp = head.timestamp + 1 if environment.is_pinned else None
            return [("eth_simulateV1", (build_simulation(requests, head, timestamp, overrides), block_tag))]
        (_, route, items), request = messages[0], requests[0]
        params = (request, block_tag, overrides) if overrides else (request, block_tag)
        rpc_calls: list[RpcCall] = [("eth_call", params)]
        if not route.measures_gas:
            rpc_calls.append(("eth_estimateGas", params))
            if not items[0].call.policy.is_status_only:
                # Its `gasUsed` is the only trace of a run that such a node shows.
                rpc_calls.append(("eth_createAccessList", params))
        return rpc_calls

    def _build_request(self, message: Message, environment: Environment) -> _Request:
        simulated = message.route.encode_simulation(message.items, self._tagger, environment.max_gas)
        request = {"from": message.sender, "to": simulated.to, "data": to_hex(simulated.data)}
        request |= {"gas": hex(simulated.gas), **encode_fees(environment.fees)}
        if simulated.value:
            request["value"] = hex(simulated.value)
        access_list = [{"address": address, "storageKeys": []} for address in simulated.access_list]
        return request | {"accessList": access_list} if access_list else request


def encode_fees(fees: Fees) -> dict[str, str]:
    if fees.tip_wei is None:
        return {"gasPrice": hex(fees.max_fee_wei)}
    return {"maxFeePerGas": hex(fees.max_fee_wei), "maxPriorityFeePerGas": hex(fees.tip_wei)}


def build_simulation(
    requests: Sequence[_Request], block: Block, timestamp: int | None, state_overrides: _Request
) -> _Request:
    """Return the first parameter of `eth_simulateV1`, for one block with the base fee of `block`."""
    block_overrides = {} if timestamp is None else {"time": hex(timestamp)}
    if block.base_fee_wei is not None:
        block_overrides["baseFeePerGas"] = hex(block.base_fee_wei)
    if block.gas_limit < MIN_BLOCK_GAS:
        block_overrides["gasLimit"] = hex(MIN_BLOCK_GAS)
    simulated = {"calls": requests, "blockOverrides": block_overrides, "stateOverrides": state_overrides}
    # Without validation, Anvil ignores the base fee.
    return {"blockStateCalls": [simulated], "validation": True}


def parse_outputs(response: RpcReply) -> list[Output]:
    """Parse the reply to `build_simulation`. Use it inside `replies.reading`."""
    if isinstance(response, Unavailable):
        raise response
    return [
        Output(
            replies.parse_integer(call["status"]) == 1,
            from_hex(call.get("returnData") or "0x") or extract_revert_data(call.get("error")),
            replies.parse_integer(call.get("maxUsedGas") or call["gasUsed"]),
            call.get("logs") or [],
        )
        for call in response[0]["calls"]
    ]


def _parse_call(call_response: RpcReply, estimate: RpcReply = None, access_list: RpcReply = None) -> Output:
    if isinstance(call_response, RpcError) and call_response.reverted:
        return Output(False, call_response.revert_data)
    returned = replies.parse_data(call_response)
    gas_used = None if estimate is None else replies.parse_quantity(estimate)
    trace_gas = replies.parse_integer(access_list["gasUsed"]) if isinstance(access_list, dict) else None
    return Output(True, returned, gas_used, None, trace_gas)


def _needs_only_eth_call(messages: Sequence[Message]) -> bool:
    """Return whether `messages` is one batch with no reported logs, so the cheaper `eth_call` suffices."""
    (_, route, items), *others = messages
    return not others and route.measures_gas and all(item.call.policy.is_status_only for item in items)


def _build_overrides(requests: Sequence[_Request], environment: Environment) -> _Request:
    """Override balances, since a node requires funds for the whole gas limit, which many keys lack."""
    senders = {request["from"] for request in requests}
    value_wei = sum(int(request["value"], 16) for request in requests if "value" in request)
    gas = sum(int(request["gas"], 16) for request in requests)
    if gas * environment.fees.max_fee_wei + value_wei <= environment.balance_wei:
        senders.discard(environment.sender)
    return dict.fromkeys(sorted(senders), _BALANCE_OVERRIDE)


def _is_node_rejection(result: object) -> bool:
    return isinstance(result, RpcError) and not result.reverted and result.limit in (None, Limit.SIZE)
