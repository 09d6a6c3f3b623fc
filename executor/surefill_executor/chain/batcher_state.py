"""Asks a Batcher whether a call has settled, whichever transaction did it."""

import contextlib
from collections.abc import Sequence

from surefill_contracts import batcher, lens
from surefill_contracts.batcher import Status, Version
from surefill_executor.domain import routes
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.evidence import Inclusion
from surefill_executor.domain.results import CallResult, KeyTaken, SettledBefore
from surefill_executor.domain.routes import BatchedRoute
from surefill_infra.errors import Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.follower import ChainHead, Follower
from surefill_infra.evm.reads import fetch_canonical_receipt
from surefill_infra.evm.rpc import Nodes
from surefill_infra.evm.values import to_hex


class BatcherState:
    def __init__(self, nodes: Nodes, follower: Follower) -> None:
        self._nodes, self._follower = nodes, follower

    async def fetch_settled_blocks(
        self, route: BatchedRoute, calls: Sequence[StoredCall], head: Block
    ) -> list[int]:
        """The block in which each call's key settled, or zero. Raises unless it could read them all."""
        return await self._fetch_words(
            [(route.address, batcher.encode_settled_at(c.replay_key)) for c in calls], head
        )

    async def fetch_result(
        self, route: BatchedRoute, call: StoredCall, block_number: int, view: ChainHead
    ) -> CallResult:
        """What became of a call whose key settled in that block, by the receipt of the batch that did it."""
        with contextlib.suppress(Unavailable):
            if route.version is not Version.FIRST:
                [bound] = await self._fetch_words(
                    [(route.address, batcher.encode_settled_call(call.replay_key))], view.head
                )
                if bound != batcher.compute_call_hash(call.to, call.value, call.data):
                    return KeyTaken()
            block = (await self._follower.fetch_blocks([block_number])).get(block_number)
            if (
                not block
                or block_number > view.confirmed_number
                or await self._follower.find_orphaned_hashes([block], view)
            ):
                return SettledBefore()
            topics = [batcher.SETTLED_TOPIC, to_hex(call.replay_key)]
            query = {"address": route.address, "blockHash": block.hash, "topics": topics}
            for log in replies.parse_logs(await self._nodes.rpc_call("eth_getLogs", query)):
                receipt = await fetch_canonical_receipt(self._nodes, log.tx_hash)
                if receipt and receipt.succeeded and receipt.block_hash == block.hash:
                    logged = batcher.parse_results(receipt.logs, route.address).get(call.replay_key)
                    logs = logged.logs if logged and logged.status is Status.SETTLED else None
                    if logs is not None or not call.policy.proof:
                        return routes.build_success_result(
                            call, Inclusion(log.tx_hash, block.number, block.hash), logs or ()
                        )
        return SettledBefore()

    async def _fetch_words(self, reads: Sequence[tuple[str, bytes]], head: Block) -> list[int]:
        words = await lens.fetch_words(self._nodes, reads, head.number)
        if None in words:
            raise Unavailable("the Batcher did not answer a read")
        return [word or 0 for word in words]
