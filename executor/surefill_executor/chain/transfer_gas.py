"""The gas limit of a transaction that carries no call: a no-op, a cancel, or a transfer between keys."""

import contextlib

from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.profile import Profile
from surefill_infra.evm.rpc import Nodes

MIN_GAS = 21_000
TAG_GAS = 3_000
FALLBACK_GAS = 100_000
"""Used when no node returns an estimate, as for a key whose delegate (EIP-7702) reverts."""


async def estimate_transfer_gas(nodes: Nodes, profile: Profile, sender: str, to: str, head: Block) -> int:
    gas = FALLBACK_GAS
    with contextlib.suppress(Unavailable):
        estimate = replies.parse_quantity(
            await nodes.rpc_call("eth_estimateGas", {"from": sender, "to": to, "data": "0x"})
        )
        if MIN_GAS <= estimate <= profile.get_max_gas(head):
            gas = (estimate + TAG_GAS) * 5 // 4
    return min(max(gas, profile.cancel_gas), profile.get_max_gas(head))
