"""Shares the queued settlements among this instance's keys, and retries those that must wait."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.failures import FailureRecord
from surefill_executor.domain.settlement import Change
from surefill_executor.domain.states import State
from surefill_executor.journal import affinity, claims, in_flight
from surefill_executor.journal.in_flight import Snapshot
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal

RETRY_INTERVAL_S = 0.5
MAX_RETRIED_CALLS = 2000


class Claim(NamedTuple):
    calls: list[StoredCall]
    snapshot: Snapshot
    """What was in flight when `calls` were claimed."""
    work: claims.Work

    @property
    def newest_seq(self) -> int:
        return max(self.work.newest_seq, self.calls[-1].seq)


@dataclass(slots=True)
class _Deferrals:
    """The calls that one key skips. Retries are round-robin, with `RETRY_INTERVAL_S` between them."""

    seqs: dict[int, None] = field(default_factory=dict)
    """In the order of their deferral."""
    retried: set[int] = field(default_factory=set)
    retry_at: float = 0


class WorkQueue:
    def __init__(self, journal: Journal, gate: SigningGate) -> None:
        self._journal, self._gate = journal, gate
        self._claimed: dict[str, list[int]] = {}
        self._deferrals: defaultdict[str, _Deferrals] = defaultdict(_Deferrals)
        self._lock = asyncio.Lock()
        self.failures: dict[int, FailureRecord] = {}
        """By `seq`."""
        self.unaffordable_gas: dict[int, int] = {}
        """The gas limit of each call that a key could not pay for, by `seq`.

        Such a call is not simulated until it is affordable, so that it takes nothing from the calls after it.
        """
        journal.feed.listeners.append(self._discard_dequeued_calls)

    async def find_work(self, sender: str) -> claims.Work | None:
        return await self._journal.read(
            claims.find_work, self._gate, self._get_skipped(sender), self._journal.now()
        )

    async def claim_calls(self, sender: str, work: claims.Work, limit: int) -> Claim:
        """Claim the oldest calls that no other key has claimed.

        The key must call `release_claim` afterwards.
        """
        journal = self._journal
        async with self._lock:
            skipped = self._get_skipped(sender)
            if journal.database.shared:
                claim = Claim(*await journal.write(claims.claim_calls, sender, skipped, limit), work)
            else:
                others = self._get_other_claims(sender)

                def read_claim(connection: Connection) -> Claim:
                    calls = claims.read_oldest_calls(connection, skipped, limit, journal.cache)
                    return Claim(calls, Snapshot(in_flight.read_open_transactions(connection), others), work)

                claim = await journal.read(read_claim)
            self._claimed[sender] = [call.seq for call in claim.calls]
            return claim

    async def read_snapshot(self, sender: str) -> Snapshot:
        """Return the snapshot that `claim_calls` would return now."""
        journal, others = self._journal, self._get_other_claims(sender)
        if journal.database.shared:
            return await journal.read(claims.read_snapshot, sender, journal.now())
        return Snapshot(await journal.read(in_flight.read_open_transactions), others)

    async def find_calls_of_other_keys(
        self, sender: str, calls: Sequence[StoredCall], keys: Collection[str]
    ) -> set[int]:
        """Return the `seq` of each of `calls` that prefers another of `keys`, unless it has failed before."""
        seqs = [call.seq for call in calls if call.seq not in self.failures]
        if len(keys) < 2 or not seqs:
            return set()
        preferred = await self._journal.read(affinity.find_preferred_keys, seqs, keys, self._journal.now())
        return {seq for seq, key in preferred.items() if key != sender}

    def defer_calls(self, sender: str, seqs: Iterable[int]) -> None:
        """Make `sender` skip `seqs` until its next retry. Other keys may still claim them."""
        deferrals = self._deferrals[sender]
        if not deferrals.seqs:
            deferrals.retry_at = time.monotonic() + RETRY_INTERVAL_S
        deferrals.seqs |= dict.fromkeys(seqs)

    def get_deferred(self, sender: str) -> Collection[int]:
        return self._deferrals[sender].seqs

    def release_claim(self, sender: str) -> None:
        deferrals = self._deferrals[sender]
        if not deferrals.retried.isdisjoint(claimed := self._claimed.pop(sender, ())):
            deferrals.retried.difference_update(claimed)
            deferrals.retry_at = time.monotonic() + RETRY_INTERVAL_S

    async def publish_release(self, sender: str) -> None:
        """Delete the stored claim, so that other instances can claim the unsigned calls immediately."""
        if self._journal.database.shared:
            await self._journal.write(claims.release_claim, sender)

    def _get_skipped(self, sender: str) -> set[int]:
        deferrals, now = self._deferrals[sender], time.monotonic()
        if deferrals.seqs and now >= deferrals.retry_at:
            deferrals.retried = set(itertools.islice(deferrals.seqs, MAX_RETRIED_CALLS))
            deferrals.retry_at = now + RETRY_INTERVAL_S
            for seq in deferrals.retried:
                del deferrals.seqs[seq]
        return set(deferrals.seqs).union(*self._claimed.values())

    def _get_other_claims(self, sender: str) -> dict[str, list[int]]:
        return {key: seqs for key, seqs in self._claimed.items() if seqs and key != sender}

    def _discard_dequeued_calls(self, changes: Sequence[Change]) -> None:
        for change in changes if self.failures or self.unaffordable_gas else ():
            if change.settlement.state is not State.QUEUED:
                self.failures.pop(change.settlement.seq, None)
                self.unaffordable_gas.pop(change.settlement.seq, None)
