"""Finds the calls of ours that have not mined at a block, so that a simulation can run after them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from surefill_executor.chain import accounts
from surefill_executor.domain import routes
from surefill_executor.domain.gas_limits import GasLimits, Trial
from surefill_executor.domain.routes import BatchedRoute
from surefill_executor.journal import in_flight, rows
from surefill_executor.journal.in_flight import OpenTransaction, Snapshot
from surefill_executor.journal.store import Journal
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.rpc import Nodes

MAX_LIMIT_TO_USE_RATIO = 6
"""A transaction's gas limit is rarely more than this many times the gas that it uses."""


class Prefix(NamedTuple):
    """The calls in flight, for a key that is about to sign."""

    unordered: Sequence[Trial] = ()
    """They may mine before or after the key's next transaction, or never."""
    ordered: Sequence[Trial] = ()
    """They have the key's lower nonces, and no cancel."""

    @property
    def trials(self) -> list[Trial]:
        return [*self.unordered, *self.ordered]


class PendingCalls:
    def __init__(
        self, journal: Journal, nodes: Nodes, gas_limits: GasLimits, batched: BatchedRoute | None
    ) -> None:
        self._journal, self._nodes, self._gas_limits, self._batched = journal, nodes, gas_limits, batched
        self._nonces: dict[str, tuple[str, int]] = {}
        """For each key, the hash of a block and the key's nonce at it."""

    async def find_unmined(self, snapshot: Snapshot, head: Block) -> list[OpenTransaction]:
        """Return the transactions of `snapshot` that are unmined at `head`.

        Each nonce is fetched once per block.
        """
        senders = {transaction.sender for transaction in snapshot.transactions}
        nonces = {key: nonce for key, (block_hash, nonce) in self._nonces.items() if block_hash == head.hash}
        uncached = sorted(senders - nonces.keys())
        responses = await self._nodes.rpc_batch(
            [accounts.build_nonce_rpc_call(sender, head.number) for sender in uncached]
        )
        nonces |= zip(uncached, map(accounts.parse_nonce, responses), strict=True)
        self._nonces |= {sender: (head.hash, nonces[sender]) for sender in uncached}
        return _filter_unmined(snapshot, nonces)

    def guess_unmined(self, snapshot: Snapshot, sender: str, sender_nonce: int) -> list[OpenTransaction]:
        """Do what `find_unmined` does, with the cached nonces."""
        nonces = {key: nonce for key, (_, nonce) in self._nonces.items()}
        return _filter_unmined(snapshot, nonces | {sender: sender_nonce})

    async def load_prefix(
        self, sender: str, snapshot: Snapshot, unmined: Sequence[OpenTransaction], head: Block, max_gas: int
    ) -> Prefix | None:
        """Return None if the calls in flight clearly use more than `max_gas`."""
        if sum(transaction.gas for transaction in unmined) > MAX_LIMIT_TO_USE_RATIO * max_gas:
            return None
        if not unmined and not snapshot.claims:
            return Prefix()
        create_trial, cached_calls = self._gas_limits.create_trial, self._journal.cache.calls

        def read_prefix(connection: Connection) -> Prefix:
            items = rows.read_items(connection, [transaction.id for transaction in unmined], cached_calls)
            unordered: list[Trial] = []
            ordered: list[Trial] = []
            for transaction in unmined:
                route = routes.get_signed_route(transaction.target, transaction.batcher_version)
                for call, gas, *_ in items[transaction.id]:
                    trial = create_trial(call, transaction.sender, route)
                    trial.limit, trial.gas_used = gas, min(gas, trial.gas_used)
                    is_cancelled = transaction.cancel or call.expiry < head.timestamp
                    (ordered if transaction.sender == sender and not is_cancelled else unordered).append(
                        trial
                    )
            for key, call in in_flight.read_claimed_calls(connection, snapshot, cached_calls):
                unordered.append(create_trial(call, key, routes.select_route(call, self._batched)))
            return Prefix(unordered, ordered)

        return await self._journal.read(read_prefix)

    async def find_oldest_seq(self, snapshot: Snapshot, unmined: Sequence[OpenTransaction]) -> int | None:
        ids = [transaction.id for transaction in unmined]
        return await self._journal.read(in_flight.find_oldest_seq, snapshot, ids)


def _filter_unmined(snapshot: Snapshot, nonces: Mapping[str, int]) -> list[OpenTransaction]:
    return [each for each in snapshot.transactions if each.nonce >= nonces.get(each.sender, 0)]
