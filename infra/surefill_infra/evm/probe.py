"""Probes one node's features and limits with read-only calls, and reports their consequences."""

from dataclasses import dataclass
from typing import Any

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.finality import ASSUMED_FINAL_AGE_S, ASSUMED_FINAL_DEPTH, fetch_tagged_block
from surefill_infra.evm.heads import HeadReader
from surefill_infra.evm.log_pager import FIRST_PAGE_BLOCKS, LogPager
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Limit, Nodes, RpcError
from surefill_infra.evm.rpc.throttle import MAX_BATCH_CALLS

OLD_STATE_BLOCKS = 64
_UNUSED_ADDRESS = "0x" + "00" * 18 + "dead"
_RETURNS_GAS_LEFT = "0x5a60005260206000f3"


@dataclass(frozen=True, slots=True)
class Capability:
    name: str
    found: str
    consequence: str = ""
    """Empty if the feature is fully supported."""
    ok: bool = True
    """False if an operator should act on it."""


async def probe_capabilities(nodes: Nodes) -> list[Capability]:
    """Probe the only endpoint of `nodes`. Raise `Unavailable` on an outage or a rate limit."""
    head = await HeadReader(nodes).fetch_head()
    checks = (
        _probe_simulation,
        _probe_overrides,
        _probe_receipts,
        _probe_fee_history,
        _probe_finalized_tag,
        _probe_historical_state,
        _probe_logs,
        _probe_batches,
    )
    return [await check(nodes, head) for check in checks]


async def _try_rpc_call(nodes: Nodes, method: str, *params: Any) -> Any:
    """Return the result, or None if the node rejects the call."""
    try:
        return await nodes.rpc_call(method, *params)
    except RpcError as error:
        if error.limit in (Limit.RATE, Limit.QUOTA):
            raise
        return None


def _describe_optional_method(name: str, reply: Any, consequence: str) -> Capability:
    return Capability(name, "missing", consequence) if reply is None else Capability(name, "supported")


async def _probe_simulation(nodes: Nodes, head: Block) -> Capability:
    request = {"blockStateCalls": [{"calls": [{"from": _UNUSED_ADDRESS, "to": _UNUSED_ADDRESS}]}]}
    reply = await _try_rpc_call(nodes, "eth_simulateV1", request, "latest")
    return _describe_optional_method(
        "eth_simulateV1", reply, "each direct call costs an eth_estimateGas of its own"
    )


async def _probe_overrides(nodes: Nodes, head: Block) -> Capability:
    """Probe state overrides. The injected code also reports the gas cap of `eth_call`."""
    name, gas = "eth_call", Profile().get_max_gas(head)
    call, override = {"to": _UNUSED_ADDRESS, "gas": hex(gas)}, {_UNUSED_ADDRESS: {"code": _RETURNS_GAS_LEFT}}
    reply = await _try_rpc_call(nodes, "eth_call", call, "latest", override)
    if reply in (None, "0x"):
        consequence = "the matcher cannot check a trader's funds; the executor needs no overrides"
        return Capability(name, f"refuses state overrides, or {gas} gas", consequence, ok=False)
    if (gas_cap := replies.parse_quantity(reply) + 21_000) < gas * 9 // 10:
        consequence = "simulations go in smaller groups, and a call that needs more gas cannot be simulated"
        return Capability(name, f"capped at about {round(gas_cap, -4)} gas", consequence, ok=False)
    return Capability(name, "takes state overrides and a whole transaction's gas")


async def _probe_receipts(nodes: Nodes, head: Block) -> Capability:
    reply = await _try_rpc_call(nodes, "eth_getBlockReceipts", hex(head.number))
    return _describe_optional_method(
        "eth_getBlockReceipts", reply, "each transaction costs a call for its receipt"
    )


async def _probe_fee_history(nodes: Nodes, head: Block) -> Capability:
    if head.base_fee_wei is None:
        return Capability("eth_feeHistory", "blocks have no base fee", "prices come from eth_gasPrice")
    reply = await _try_rpc_call(nodes, "eth_feeHistory", "0x1", "latest", [50])
    return _describe_optional_method("eth_feeHistory", reply, "tips come from the node's own suggestion")


async def _probe_finalized_tag(nodes: Nodes, head: Block) -> Capability:
    if block := await fetch_tagged_block(nodes, "finalized"):
        return Capability("finalized block", f"{max(0, head.number - block.number)} blocks behind the head")
    rule = f"{ASSUMED_FINAL_DEPTH} deep and {ASSUMED_FINAL_AGE_S // 60} minutes old"
    return Capability("finalized block", "missing", f"a block counts as finalized once it is {rule}")


async def _probe_historical_state(nodes: Nodes, head: Block) -> Capability:
    name, method = "state by block", "eth_getTransactionCount"
    if await _try_rpc_call(nodes, method, _UNUSED_ADDRESS, hex(head.number)) is None:
        return Capability(name, "refused", "nothing can settle through this node", ok=False)
    if await _try_rpc_call(nodes, method, _UNUSED_ADDRESS, hex(head.number + 10**6)) is not None:
        consequence = "if the node lags, a call that needs an earlier fill may be rejected"
        return Capability(name, "the block number is ignored", consequence, ok=False)
    if (
        await _try_rpc_call(nodes, method, _UNUSED_ADDRESS, hex(max(0, head.number - OLD_STATE_BLOCKS)))
        is None
    ):
        consequence = "finding who used a nonce reads whole blocks, and a revert may lack its reason"
        return Capability(name, f"fewer than {OLD_STATE_BLOCKS} blocks", consequence)
    return Capability(name, f"at least {min(OLD_STATE_BLOCKS, head.number)} blocks")


async def _probe_logs(nodes: Nodes, head: Block) -> Capability:
    first = max(0, head.number - FIRST_PAGE_BLOCKS + 1)
    try:
        page = await anext(LogPager(nodes).fetch_pages({"address": _UNUSED_ADDRESS}, first, head.number))
    except Unavailable:
        return Capability("eth_getLogs", "refused", "audits and searches for earlier fills fail", ok=False)
    consequence = "" if page.last == head.number else "a long search takes more calls"
    return Capability("eth_getLogs", f"takes {page.last - first + 1} blocks in one call", consequence)


async def _probe_batches(nodes: Nodes, head: Block) -> Capability:
    """Probe the batch size. This runs last, since it may trigger a rate limit."""
    rpc_replies = await nodes.rpc_batch([("eth_chainId", ())] * MAX_BATCH_CALLS)
    if error := next((reply for reply in rpc_replies if isinstance(reply, Unavailable)), None):
        found = f"{MAX_BATCH_CALLS} calls are refused ({error})"
        return Capability("batches", found, "a burst is slowed to what the node allows", ok=False)
    calls = nodes.endpoints[0].throttle.batch_calls
    consequence = "" if calls == MAX_BATCH_CALLS else "a burst takes more round trips"
    return Capability("batches", f"takes {calls} calls in one request", consequence)
