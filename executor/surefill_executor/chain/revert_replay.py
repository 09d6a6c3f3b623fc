"""Replays mined transactions to learn their revert data, which a receipt does not contain."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from surefill_executor.chain.simulator import build_simulation, parse_outputs
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.rpc import Nodes, RpcError

REPLAY_TIMEOUT_S = 2
"""A revert's reason must not delay the successes that are written with it."""

_FIELDS = ("from", "to", "gas", "value", "accessList", "authorizationList")
_DYNAMIC_FEES = ("maxFeePerGas", "maxPriorityFeePerGas")


class RevertReplay:
    """One replay, with each transaction's own sender, gas and fees."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._in_position: dict[str, bytes] = {}
        self._after_block: dict[str, bytes] = {}

    async def fetch_revert_data(self, hashes_by_block: Mapping[int, Collection[str]]) -> dict[str, bytes]:
        """Return the revert data by transaction hash, for those that a node could replay in time."""
        with contextlib.suppress(TimeoutError):
            # Not `wait_for`, which on Python 3.11 can swallow the cancellation that stops this key.
            async with asyncio.timeout(REPLAY_TIMEOUT_S):
                await asyncio.gather(*(self._replay_block(*each) for each in hashes_by_block.items()))
        return self._after_block | self._in_position

    async def _replay_block(self, number: int, hashes: Collection[str]) -> None:
        with contextlib.suppress(Unavailable), replies.guard_parsing("block"):
            response = await self._nodes.rpc_call("eth_getBlockByNumber", hex(number), True)
            block = replies.parse_block(response)
            requests = {fields["hash"].lower(): _build_request(fields) for fields in response["transactions"]}
            # A rollup's system transactions pay no fee, and cannot be simulated.
            ordered = [(h, r) for h, r in requests.items() if h in hashes or r.get("gasPrice") != "0x0"]
            while ordered and ordered[-1][0] not in hashes:
                ordered.pop()
            reverted = [(tx_hash, request) for tx_hash, request in ordered if tx_hash in hashes]
            await asyncio.gather(
                self._replay_in_position(block, ordered), self._replay_after_block(block, reverted)
            )

    async def _replay_in_position(self, block: Block, requests: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Re-execute the start of `block`, which is exact. It needs `eth_simulateV1`."""
        simulation = build_simulation([request for _, request in requests], block, block.timestamp, {})
        with contextlib.suppress(Unavailable), replies.guard_parsing("simulation"):
            outputs = parse_outputs(
                await self._nodes.rpc_call("eth_simulateV1", simulation, hex(block.number - 1))
            )
            for (tx_hash, _), output in zip(requests, outputs, strict=True):
                if not output.succeeded:
                    self._in_position[tx_hash] = output.returned

    async def _replay_after_block(self, block: Block, requests: Sequence[tuple[str, dict[str, Any]]]) -> None:
        responses = await self._nodes.rpc_batch(
            [("eth_call", (request, hex(block.number))) for _, request in requests]
        )
        for (tx_hash, _), response in zip(requests, responses, strict=True):
            if isinstance(response, RpcError):
                self._after_block[tx_hash] = response.revert_data


def _build_request(fields: dict[str, Any]) -> dict[str, Any]:
    request = {name: fields[name] for name in _FIELDS if fields.get(name)} | {"data": fields["input"]}
    if all(fields.get(name) for name in _DYNAMIC_FEES):
        return request | {name: fields[name] for name in _DYNAMIC_FEES}
    return request | {"gasPrice": fields.get("gasPrice") or "0x0"}
