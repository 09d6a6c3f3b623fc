"""Finds the transaction that used a nonce. No standard RPC method does, so this bisects and scans blocks."""

import contextlib
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from surefill_executor.chain import accounts
from surefill_executor.domain.evidence import Inclusion, NonceUse
from surefill_infra.backoff import ExponentialBackoff
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.transaction import Fees, recover_authority
from surefill_infra.evm.values import from_hex, parse_address, parse_hash

BLOCKS_PER_REQUEST = 20
BLOCKS_PER_PASS = 200
LOOK_BACK_BLOCKS = 64
"""Scanned before the block at which the nonce was unused, in case of a lagging node or a reorg."""


async def fetch_nonce_uses(
    nodes: Nodes, numbers: Sequence[int], senders: Collection[str], chain_id: int
) -> list[NonceUse]:
    """Return the nonce uses of `senders` in the blocks `numbers`. Raise `Unavailable` if a fetch fails."""
    responses = await nodes.rpc_batch([("eth_getBlockByNumber", (hex(number), True)) for number in numbers])
    uses: list[NonceUse] = []
    for response in responses:
        if (block := replies.parse_optional_block(response)) is None:
            continue
        for fields in response.get("transactions") or ():
            # A transaction that does not parse is of an unknown type, which our keys do not sign.
            with contextlib.suppress(Unavailable), replies.guard_parsing("transaction"):
                inclusion = Inclusion(parse_hash(fields["hash"]), block.number, block.hash)
                uses += _parse_nonce_uses(fields, inclusion, block.timestamp, senders, chain_id)
    return uses


def _parse_nonce_uses(
    fields: dict[str, Any], inclusion: Inclusion, timestamp: int, senders: Collection[str], chain_id: int
) -> Iterator[NonceUse]:
    if (sender := fields["from"].lower()) in senders:
        tip = fields.get("maxPriorityFeePerGas")
        price = fields.get("maxFeePerGas") or fields.get("gasPrice") or "0x0"
        yield NonceUse(
            sender=sender,
            nonce=int(fields["nonce"], 16),
            inclusion=inclusion,
            by_authorization=False,
            to=fields.get("to") and fields["to"].lower(),
            data=from_hex(fields["input"]),
            value=int(fields.get("value") or "0x0", 16),
            gas=int(fields["gas"], 16),
            fees=Fees(int(price, 16), int(tip, 16) if tip else None),
            access_list=tuple(parse_address(entry["address"]) for entry in fields.get("accessList") or ()),
            timestamp=timestamp,
        )
    for entry in fields.get("authorizationList") or ():
        if int(entry["chainId"], 16) in (0, chain_id) and (signer := recover_authority(entry)) in senders:
            yield NonceUse(
                sender=str(signer), nonce=int(entry["nonce"], 16), inclusion=inclusion, by_authorization=True
            )


class NonceUseSearch:
    """One key's search. It keeps its cursor between passes, so each pass is short."""

    def __init__(self, nodes: Nodes, sender: str, chain_id: int) -> None:
        self._nodes, self._sender, self._chain_id = nodes, sender, chain_id
        self._uses: dict[int, NonceUse] = {}
        self._unscanned_blocks: deque[int] = deque()
        self._target_nonces: set[int] = set()
        self._backoff, self._retry_at = ExponentialBackoff(0.5, 8), 0.0

    @property
    def is_searching(self) -> bool:
        return bool(self._unscanned_blocks)

    def discard_use(self, nonce: int) -> None:
        self._uses.pop(nonce, None)
        self._target_nonces.discard(nonce)

    async def find_uses(
        self, nonces: Collection[int], since_block: int, head_number: int
    ) -> dict[int, NonceUse]:
        """Return the uses found so far. `nonces` are used at the head, and were unused at `since_block`."""
        if not nonces:
            self._uses, self._unscanned_blocks, self._target_nonces = {}, deque(), set()
            self._backoff.reset()
            return {}
        with contextlib.suppress(Unavailable):
            await self._scan_blocks(set(nonces), since_block, head_number)
        # A block also holds authorisations that were skipped, so one counts only if no transaction is found.
        found = {nonce: self._uses[nonce] for nonce in nonces if nonce in self._uses}
        return {
            nonce: use
            for nonce, use in found.items()
            if not (use.by_authorization and self._unscanned_blocks)
        }

    async def _scan_blocks(self, nonces: set[int], since_block: int, head_number: int) -> None:
        if not self._unscanned_blocks and (missing := nonces - self._uses.keys()):
            if missing <= self._target_nonces and time.monotonic() < self._retry_at:
                return
            self._target_nonces = missing
            first = await self._find_first_block(min(missing), since_block, head_number)
            earlier = range(first - 1, max(0, min(first, since_block) - LOOK_BACK_BLOCKS), -1)
            self._unscanned_blocks = deque([*range(first, head_number + 1), *earlier])
        for _ in range(BLOCKS_PER_PASS // BLOCKS_PER_REQUEST):
            if not self._unscanned_blocks:
                return
            numbers = [
                self._unscanned_blocks[index]
                for index in range(min(BLOCKS_PER_REQUEST, len(self._unscanned_blocks)))
            ]
            if readable := [number for number in numbers if number <= head_number]:
                uses = await fetch_nonce_uses(self._nodes, readable, {self._sender}, self._chain_id)
                for use in uses:
                    if not (use.by_authorization and use.nonce in self._uses):
                        self._uses[use.nonce] = use
            for _ in numbers:
                self._unscanned_blocks.popleft()
            if all(nonce in self._uses and not self._uses[nonce].by_authorization for nonce in nonces):
                self._unscanned_blocks.clear()
            if not self._unscanned_blocks:
                self._backoff.increase()
            self._retry_at = time.monotonic() + self._backoff.delay_s

    async def _find_first_block(self, nonce: int, since_block: int, head_number: int) -> int:
        """Return the block to scan first: the one that used `nonce`, as far back as the node keeps state."""
        unused, used = min(since_block, head_number - 1), head_number
        with contextlib.suppress(Unavailable):
            stride = BLOCKS_PER_REQUEST
            while used - unused > BLOCKS_PER_REQUEST:
                # Backwards from the head first, as a node without an archive still has recent state.
                probe = max(used - stride, (unused + used) // 2)
                count = await accounts.fetch_nonce(self._nodes, self._sender, probe)
                unused, used = (unused, probe) if count > nonce else (probe, used)
                stride *= 2
        return unused + 1
