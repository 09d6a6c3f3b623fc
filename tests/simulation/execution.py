"""Runs calldata against the model contracts: one call, a batch through either Batcher, or the Lens."""

from collections import namedtuple

from surefill_contracts import batcher
from surefill_contracts.batcher import Status, Version
from surefill_contracts.compiled import load_artifact
from surefill_infra.evm import words
from surefill_infra.evm.values import from_hex, keccak, to_hex
from tests.simulation import sample_contracts, venue
from tests.simulation.venue import Revert

BATCHER = to_hex(b"\xa3" * 20)
MAX_GAS = 2**24

Call = namedtuple("Call", "to data value")
Effect = namedtuple("Effect", "call tag changes")
"""A call that changed state, with its tag from the transaction."""

_SUFFIX_BYTES_BY_MARKER = {bytes.fromhex("5ef111"): 5, bytes.fromhex("5ef112"): 12}
_EVENTS = {
    Status.SETTLED: "Settled(bytes32)",
    Status.REVERTED: "Reverted(bytes32,bytes)",
    Status.STARVED: "Starved(bytes32)",
    Status.ALREADY_SETTLED: "AlreadySettled(bytes32,uint256)",
    Status.KEY_TAKEN: "KeyTaken(bytes32,uint256)",
}


def compute_tag(id):
    return keccak(id.encode())[:12]


def split_tags(data):
    """Return the calldata that the contract decodes, and the tags that follow it."""
    if not (suffix_bytes := _SUFFIX_BYTES_BY_MARKER.get(data[-3:])):
        return data, []
    end = len(data) - suffix_bytes
    start = end - 12 * int.from_bytes(data[-5:-3])
    return data[:start], [data[offset : offset + 12] for offset in range(start, end, 12)]


class Execution:
    """Applies calls to `state` and collects their effects. `gas_factor` scales the gas that each needs."""

    def __init__(self, state, number, timestamp, gas_factor=1, base_fee_wei=1, gas_price_wei=1):
        self._state, self._number, self._timestamp, self._gas_factor = state, number, timestamp, gas_factor
        self._fees = base_fee_wei, gas_price_wei
        self.gas_used, self.logs, self.effects, self.calls = 21_000, [], [], []

    def execute_direct(self, to, data, value, gas=MAX_GAS, access_list=()):
        """Return the call's result, or raise `Revert` with no change. The contract sees all of `data`."""
        return self._execute_call(
            Call(to, data, value), gas, from_hex(access_list[0])[1:13] if access_list else None
        )

    def execute_batch(self, data, value, decode):
        """Execute a batch, and return each item's result."""
        data, tags = split_tags(data)
        version, items = decode(data)
        assert value == sum(item.value for item in items)
        results = []
        for item, tag in zip(items, tags or [None] * len(items), strict=True):
            results.append(result := self._execute_item(version, item, tag))
            fields = words.encode_uint(result.block_number) if result.block_number else b""
            if result.status is Status.REVERTED:
                fields = words.encode_uint(32) + words.encode_bytes(result.data)
            topics = [to_hex(keccak(_EVENTS[result.status].encode())), to_hex(item.key)]
            self.logs.append(venue.build_log(BATCHER, topics, fields))
        return results

    def _execute_item(self, version, item, tag):
        state, call = self._state, Call(item.to or venue.MATCHING, item.call, item.value)
        call_hash = batcher.compute_call_hash(call.to, call.value, call.data)
        if settled_block := state.get(batcher.encode_settled_at(item.key)):
            is_same = version is Version.FIRST or state[batcher.encode_settled_call(item.key)] == call_hash
            return batcher.Result(
                Status.ALREADY_SETTLED if is_same else Status.KEY_TAKEN, block_number=settled_block
            )
        try:
            returned = self._execute_call(call, item.gas, tag)
        except Revert as revert:
            return batcher.Result(Status.REVERTED if revert.data else Status.STARVED, data=revert.data)
        state[batcher.encode_settled_at(item.key)], state[batcher.encode_settled_call(item.key)] = (
            self._number,
            call_hash,
        )
        return batcher.Result(Status.SETTLED, returned.gas, returned.data)

    def _execute_call(self, call, gas, tag):
        state = self._state
        self.calls.append(call)
        if call.to == venue.MATCHING:
            returned = venue.execute_match(state, call.data, self._timestamp)
        else:
            returned = sample_contracts.execute_call(state, *call, sample_contracts.Context(gas, *self._fees))
        if returned.gas * self._gas_factor > gas:
            self.gas_used += max(0, gas - 21_000)
            raise Revert
        for key, change in returned.changes.items():
            state[key] = state.get(key, 0) + change
        if returned.changes:
            self.effects.append(Effect(call, tag, returned.changes))
        self.gas_used += returned.gas
        self.logs += returned.logs
        return returned


def run_alone(call, block, timestamp):
    """Return the outcome of `call` alone on the state of `block`, with ample gas and real fees."""
    try:
        returned = Execution(dict(block.state), block.number, timestamp).execute_direct(*call)
    except Revert:
        return "reverts"
    return "has its effect" if returned.changes else "has no effect"


def encode_results(results):
    heads = (map(words.encode_uint, (r.status.value, r.gas_used, r.block_number, 128)) for r in results)
    return words.encode_uint(32) + words.encode_array(
        [b"".join(h) + words.encode_bytes(r.data) for h, r in zip(heads, results, strict=True)]
    )


def read_through_lens(state, code):
    packed, results = code[len(load_artifact("Lens").bytecode) + 32 :], b""
    offset, end = 32, 32 + int.from_bytes(packed[:32])
    while offset < end:
        size = packed[offset + 20]
        results += b"\x01" + words.encode_uint(state.get(packed[offset + 21 : offset + 21 + size], 0))
        offset += 21 + size
    return results
