"""Chain-specific parameters: detected from the node, known by chain id, or set in the settings."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.development import is_development_node, may_be_geth_dev
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.settings import ChainSettings, Stack
from surefill_infra.evm.settings import Depth as Depth

OP_GAS_PRICE_ORACLE = "0x420000000000000000000000000000000000000f"
ARB_SYS = "0x0000000000000000000000000000000000000064"


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    local: bool = False
    """A development node. It may mine only on demand, and its keys are public."""
    stack: Stack = "ethereum"
    """An OP Stack chain adds an L1 fee. Arbitrum takes its L1 cost out of the gas limit, and has no pool."""
    confirmations: Depth = 12
    ceiling_gwei: Decimal = Decimal(500)
    min_tip_gwei: Decimal = Decimal("0.001")
    """geth's miner ignores less."""
    max_transaction_fee_eth: Decimal | None = None
    """The node's cap on gas limit times fee. If None, it is queried when needed."""
    resend_s: float = 18
    """A block and a half."""
    lower_head_s: float = 120
    """A head that stays lower for this long indicates a reorg, not node lag."""
    max_transaction_bytes: int = 128 * 1024
    max_transaction_gas: int = 2**24
    """EIP-7825."""
    max_pooled_transactions: int | None = None
    """The pool's limit on transactions per sender. If None, it is inferred from rejections."""
    cancel_gas: int = 0
    """The lowest gas limit of a cancel or a no-op, whose gas is otherwise estimated."""
    data_gas_per_byte: int | None = None
    """Gas that a rollup charges per compressed byte of calldata. If None, it is estimated."""
    accepts_access_lists: bool = True
    """If incorrect, it is corrected when a key's first transaction is rejected."""

    def get_max_gas(self, head: Block) -> int:
        """Return the highest gas limit that a transaction may have."""
        return min(self.max_transaction_gas, head.gas_limit)


_BY_STACK: dict[Stack, Profile] = {
    "ethereum": Profile(),
    "op": Profile(stack="op", resend_s=3),
    # Nitro makes no empty blocks, so a greater depth may never come.
    "arbitrum": Profile(
        stack="arbitrum",
        confirmations=1,
        resend_s=3,
        max_transaction_bytes=95_000,
        cancel_gas=1_000_000,
    ),
}
_ETHEREUM = (1, 11155111, 560048)  # Mainnet, Sepolia, Hoodi
_OP_STACK = (8453, 84532, 10, 11155420, 130, 1301, 957, 901)  # Base, OP, Unichain, Derive
_ARBITRUM = (42161, 42170, 421614)
_ZKSYNC = (324, 300, 2741, 11124)  # ZKsync Era, Abstract
_HYPEREVM = (999, 998)
_BY_CHAIN_ID = {
    # Every minute the head is a block of 30M gas, but our transactions go into the blocks of 3M.
    **dict.fromkeys(_HYPEREVM, Profile(max_transaction_gas=3_000_000, max_pooled_transactions=8)),
    **dict.fromkeys(_ZKSYNC, Profile(accepts_access_lists=False)),
    **dict.fromkeys(_ETHEREUM, Profile(confirmations=3)),
    **dict.fromkeys(_OP_STACK, replace(_BY_STACK["op"], confirmations=1, ceiling_gwei=Decimal(5))),
    **dict.fromkeys(_ARBITRUM, replace(_BY_STACK["arbitrum"], ceiling_gwei=Decimal(5))),
}


async def load_profile(nodes: Nodes, settings: ChainSettings) -> Profile:
    """Detect the chain's profile and apply `settings`. Raise `Unavailable` if no node replies."""
    chain_id = replies.parse_quantity(await nodes.rpc_call("eth_chainId"))
    local = (
        await is_development_node(nodes) if settings.development_node is None else settings.development_node
    )
    stack = settings.chain_stack
    if stack is None and local:
        stack = "ethereum"  # A fork has a rollup's contracts, and none of its rules.
    elif stack is None and chain_id not in _BY_CHAIN_ID:
        stack = await _detect_stack(nodes)
    overrides: dict[str, Any] = {
        "confirmations": settings.confirmations,
        "ceiling_gwei": settings.max_fee_per_gas_gwei,
        "min_tip_gwei": settings.min_priority_fee_gwei,
        "max_transaction_fee_eth": settings.max_transaction_fee_eth,
        "resend_s": settings.resend_after_s,
        "lower_head_s": settings.lower_head_after_s,
        "max_transaction_bytes": settings.max_transaction_bytes,
        "max_transaction_gas": settings.max_transaction_gas,
        "cancel_gas": settings.cancel_gas,
        "data_gas_per_byte": settings.data_gas_per_byte,
    }
    profile = build_profile(chain_id, local=local, stack=stack)
    if not local and await may_be_geth_dev(nodes, chain_id):
        # It mines no empty blocks, so a greater depth may never be reached.
        profile = replace(profile, confirmations=1, resend_s=3)
    return replace(profile, **{name: value for name, value in overrides.items() if value is not None})


def build_profile(chain_id: int, *, local: bool, stack: Stack | None = None) -> Profile:
    profile = _BY_CHAIN_ID.get(chain_id, Profile())
    if stack not in (None, profile.stack):
        profile = _BY_STACK[stack]
    if not local:
        return profile
    data_gas = 0 if profile.stack == "ethereum" else None
    return replace(
        profile,
        local=True,
        confirmations=1,
        resend_s=3,
        lower_head_s=10,
        data_gas_per_byte=data_gas,
    )


async def _detect_stack(nodes: Nodes) -> Stack:
    """Detect the stack by its system contracts, since providers often hide the client version."""
    arb_sys, oracle = await nodes.rpc_batch(
        [("eth_getCode", (a, "latest")) for a in (ARB_SYS, OP_GAS_PRICE_ORACLE)]
    )
    if replies.parse_data(arb_sys) or (await nodes.fetch_client_version()).startswith("nitro"):
        return "arbitrum"
    return "op" if replies.parse_data(oracle) else "ethereum"
