"""The matcher's chain reads. A read that gets no response raises `Unavailable`."""

import time
from collections.abc import Callable, Sequence
from typing import Self

from surefill_contracts import lens
from surefill_contracts.abi import compute_selector
from surefill_contracts.derive import calldata, eip712
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm import finality, replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.heads import HeadReader
from surefill_infra.evm.profile import Profile, load_profile
from surefill_infra.evm.reads import fetch_block
from surefill_infra.evm.rpc import Nodes, RpcError
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import to_hex
from surefill_infra.tasks import RequestCoalescer
from surefill_matcher.domain.checks import OnChainOrderState
from surefill_matcher.domain.gas import TRACE_GAS, WALLET_GAS
from surefill_matcher.domain.ledger import Clock
from surefill_matcher.domain.orders import SignedOrder
from surefill_matcher.domain.wallets import TraceStep
from surefill_matcher.settings import MatcherSettings

ERC1271_MAGIC_VALUE = compute_selector("isValidSignature(bytes32,bytes)").ljust(32, b"\0")
BALANCE_OVERRIDE = {"balance": hex(2**120)}
"""A state override that lets a sender pay any gas price."""
LEAD_BLOCKS = 3
SAMPLE_BLOCKS = 32
MAX_BLOCK_TIME_S = 12
"""A chain with a longer apparent block time produces blocks only on demand."""


class ChainReader:
    def __init__(self, settings: MatcherSettings, nodes: Nodes, profile: Profile) -> None:
        self.nodes, self.profile = nodes, profile
        self.matching, self.modules = settings.matching_address, settings.trade_module_address
        self.venue = f"{self.matching} on chain {settings.chain_id}"
        self.separator = eip712.domain_separator(settings.chain_id, self.matching)
        self.now: Callable[[], float] = time.time
        """Replaced by the store's clock once the store is open."""
        self.fetch_order_state: RequestCoalescer[SignedOrder, OnChainOrderState] = RequestCoalescer(
            self._fetch_latest_states
        )
        """Concurrent orders share one call. Nothing is cached, so nothing is stale."""
        self._heads = HeadReader(nodes)
        self._head: Block | None = None
        self._finalized: Block | None = None
        self._lead_s = 0.0

    @classmethod
    async def connect(cls, settings: MatcherSettings, nodes: Nodes) -> Self:
        """Raise `SetupError` if the chain or the venue does not match `settings`."""
        await nodes.verify_chain_id(settings.chain_id)
        chain = cls(settings, nodes, await load_profile(nodes, settings))
        reads = [calldata.encode_domain_separator(), *map(calldata.encode_allowed_modules, chain.modules)]
        separator, *allowed = await lens.fetch_words(nodes, [(chain.matching, read) for read in reads])
        if separator != int.from_bytes(chain.separator):
            raise SetupError(f"MATCHING_ADDRESS: no Matching contract is at {chain.matching}")
        for module, is_allowed in zip(chain.modules, allowed, strict=True):
            if not is_allowed:
                raise SetupError(f"TRADE_MODULE_ADDRESS: the venue does not allow the module {module}")
        head = await chain.fetch_head()
        if not chain.profile.local:
            chain._lead_s = LEAD_BLOCKS * await chain._estimate_block_time_s(head)
        return chain

    def get_clock(self) -> Clock:
        wall = self.now()
        number, timestamp = (self._head.number, self._head.timestamp) if self._head else (0, 0)
        return Clock(wall, max(wall, timestamp), number, self._lead_s)

    async def fetch_head(self) -> Block:
        self._head = await self._heads.fetch_head()
        return self._head

    async def fetch_finalized_block(self) -> Block:
        self._finalized = await finality.fetch_finalized_block(
            self.nodes, await self.fetch_head(), self._finalized
        )
        return self._finalized

    async def fetch_order_states(
        self, orders: Sequence[SignedOrder], block: int | None = None
    ) -> list[OnChainOrderState]:
        reads_per_order = [self._list_state_reads(signed) for signed in orders]
        reads = list(dict.fromkeys(read for group in reads_per_order for read in group))
        words_by_read = dict(zip(reads, await self.fetch_words(reads, block), strict=True))
        return [
            OnChainOrderState(
                owns_subaccount=words_by_read[account] == (owner := int(signed.action.owner, 16)),
                owns_recipient=words_by_read[recipient] == owner,
                key_expiry=words_by_read[key[0]] if key else None,
                filled=words_by_read[filled],
                data_hash=words_by_read[data_hash],
            )
            for signed, (account, recipient, filled, data_hash, *key) in zip(
                orders, reads_per_order, strict=True
            )
        ]

    async def fetch_words(self, reads: Sequence[tuple[str, bytes]], block: int | None = None) -> list[int]:
        words = [word for word in await lens.fetch_words(self.nodes, reads, block) if word is not None]
        if len(words) != len(reads):
            raise Unavailable(
                f"{len(reads) - len(words)} of {len(reads)} reads of the venue's contracts failed"
            )
        return words

    async def verify_wallet_signature(
        self, wallet: str, digest: bytes, signature: bytes, gas: int = WALLET_GAS, *, price_wei: int = 0
    ) -> bool:
        """Verify `signature` by ERC-1271. An address with no code accepts no signature."""
        call = self._build_wallet_call(wallet, digest, signature, gas)
        params: tuple[object, ...] = call, "latest"
        if price_wei:
            params = call | {"gasPrice": hex(price_wei)}, "latest", {self.matching: BALANCE_OVERRIDE}
        [result] = await self.nodes.rpc_batch([("eth_call", params)])
        if isinstance(result, RpcError) and result.reverted:
            return False
        return replies.parse_data(result)[:32] == ERC1271_MAGIC_VALUE

    async def trace_wallet(self, wallet: str, digest: bytes, signature: bytes) -> list[TraceStep] | None:
        """Return the instructions of a signature check, or None if the check fails."""
        call = self._build_wallet_call(wallet, digest, signature, TRACE_GAS)
        options = {"disableStack": True, "disableStorage": True, "disableMemory": True}
        trace = await self.nodes.rpc_call("debug_traceCall", call, "latest", options)
        with replies.guard_parsing("trace"):
            steps = [TraceStep(log["op"], int(log["gas"]), int(log["depth"])) for log in trace["structLogs"]]
            return None if trace["failed"] else steps

    async def verify_owner_signature(self, owner: str, digest: bytes, signature: bytes) -> bool:
        """Return whether `signature` is by `owner`, or by one of its current session keys."""
        if (signer := recover_signer(digest, signature)) == owner:
            return True
        if signer:
            [expiry] = await self.fetch_words([(self.matching, calldata.encode_session_keys(signer, owner))])
            if expiry >= self.get_clock().chain:
                return True
        return await self.verify_wallet_signature(owner, digest, signature)

    def _build_wallet_call(self, wallet: str, digest: bytes, signature: bytes, gas: int) -> dict[str, str]:
        data = calldata.encode_is_valid_signature(digest, signature)
        return {"from": self.matching, "to": wallet, "data": to_hex(data), "gas": hex(gas)}

    async def _estimate_block_time_s(self, head: Block) -> float:
        earlier = await fetch_block(self.nodes, max(0, head.number - SAMPLE_BLOCKS))
        if earlier is None or earlier.number == head.number:
            return MAX_BLOCK_TIME_S
        block_s = (head.timestamp - earlier.timestamp) / (head.number - earlier.number)
        return block_s if 0 <= block_s < MAX_BLOCK_TIME_S else MAX_BLOCK_TIME_S

    async def _fetch_latest_states(self, orders: list[SignedOrder]) -> list[OnChainOrderState | Exception]:
        return [*await self.fetch_order_states(orders)]

    def _list_state_reads(self, signed: SignedOrder) -> list[tuple[str, bytes]]:
        action = signed.action
        reads = [
            (self.matching, calldata.encode_subaccount_owner(action.subaccount_id)),
            (self.matching, calldata.encode_subaccount_owner(signed.terms.recipient_id)),
            (action.module, calldata.encode_filled(action.owner, action.nonce)),
            (action.module, calldata.encode_seen_nonces(action.owner, action.nonce)),
        ]
        if action.signer != action.owner:
            reads.append((self.matching, calldata.encode_session_keys(action.signer, action.owner)))
        return reads
