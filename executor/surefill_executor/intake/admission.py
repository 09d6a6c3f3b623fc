"""Stores callers' settlements and waits for their outcomes. Concurrent callers share each commit."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.errors import CapacityError, RejectedRequestError
from surefill_executor.domain.ids import NewSettlement
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import UNSIGNED, Position, Reason, State
from surefill_executor.journal import commands, submissions
from surefill_executor.journal.commands import Withdrawal
from surefill_executor.journal.signing_gate import SigningGate
from surefill_executor.journal.store import Journal
from surefill_executor.journal.submissions import Submission, WaitingCaller
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import StoreError
from surefill_infra.tasks import RequestCoalescer, spawn_task

AdmissionResult: TypeAlias = tuple[list[Settlement], Position]


class Admission:
    """Its methods raise `RejectedRequestError` if nothing was stored, and `StoreError` if that is unknown."""

    def __init__(
        self,
        journal: Journal,
        gate: SigningGate,
        instance: str,
        max_queued: int,
        on_single_call: Callable[[StoredCall], None],
    ) -> None:
        """`on_single_call` is called, before the commit, with a call that will be alone in the queue."""
        self._on_single_call = on_single_call
        self._journal, self._gate, self._instance, self._max_queued = journal, gate, instance, max_queued
        self._admit = RequestCoalescer(self._admit_batch, limit=1000, linger_s=0.05)
        self._withdraw = RequestCoalescer(self._withdraw_batch)
        self._mark_delivered = RequestCoalescer(self._mark_delivered_batch, limit=10_000, linger_s=0.1)
        self._caller_counts: Counter[int] = Counter()
        self._deadlines: dict[int, float] = {}
        """For each `seq` in `_caller_counts`, the latest deadline among its callers, past and present."""

    async def submit_settlements(
        self, settlements: Sequence[NewSettlement], *, refused: Container[int] = ()
    ) -> AdmissionResult:
        """Store all of `settlements` or none. See `Submission.refused`."""
        return await self._admit(Submission(settlements=settlements, refused=refused))

    async def execute_settlement(
        self, new: NewSettlement, wait_s: float, *, only_known: bool = False
    ) -> Settlement:
        """Return the settlement at its terminal state or after `wait_s`; with `only_known`, at once.

        It is withdrawn if it is unsigned when the last caller times out or is cancelled.
        """
        caller = WaitingCaller(instance=self._instance, until=self._journal.now() + wait_s)
        admitted = self._admit(Submission(settlements=[new], waiting=caller, only_known=only_known))
        deadline = caller.until
        try:
            [settlement], _ = await asyncio.shield(admitted)
            self._add_caller(settlement.seq, deadline)
            self._gate.disconnected_seqs.discard(settlement.seq)
            try:
                remaining_s = 0 if only_known else min(wait_s, caller.until - self._journal.now())
                outcome = await self._journal.feed.wait_for_outcome(settlement, remaining_s)
            finally:
                deadline = self._remove_caller(settlement.seq)
        except asyncio.CancelledError:
            spawn_task(self._withdraw_abandoned(admitted, deadline))
            raise
        if outcome is None and not only_known:
            with contextlib.suppress(StoreError):
                outcome = await self._withdraw((settlement.seq, Withdrawal(Reason.WAIT_RAN_OUT, deadline)))
        settlement = outcome or settlement
        if settlement.state is State.SUCCESS:
            self._mark_delivered(settlement.seq)
        return settlement

    def _add_caller(self, seq: int, deadline: float) -> None:
        self._caller_counts[seq] += 1
        self._deadlines[seq] = max(deadline, self._deadlines.get(seq, deadline))

    def _remove_caller(self, seq: int) -> float:
        """Return the latest deadline among the callers of `seq`."""
        self._caller_counts[seq] -= 1
        if self._caller_counts[seq]:
            return self._deadlines[seq]
        del self._caller_counts[seq]
        return self._deadlines.pop(seq)

    async def _withdraw_abandoned(self, admitted: asyncio.Future[AdmissionResult], deadline: float) -> None:
        [settlement], _ = await admitted
        # A caller that was cancelled during its admission has still extended the stored deadline.
        self._add_caller(settlement.seq, deadline)
        deadline = self._remove_caller(settlement.seq)
        if settlement.state not in UNSIGNED or settlement.seq in self._caller_counts:
            return
        disconnected_seqs = self._gate.disconnected_seqs
        disconnected_seqs.add(settlement.seq)
        while settlement.seq in disconnected_seqs and not self._journal.feed.closed:
            with contextlib.suppress(StoreError):
                await self._withdraw((settlement.seq, Withdrawal(Reason.CALLER_GONE, deadline)))
                disconnected_seqs.discard(settlement.seq)

    async def _admit_batch(self, batch: list[Submission]) -> list[AdmissionResult | Exception]:
        def write_batch(
            unit: UnitOfWork, batch: list[Submission]
        ) -> tuple[list[list[Settlement] | RejectedRequestError], UnitOfWork]:
            results = submissions.store_submissions(unit, batch, self._max_queued)
            if len(unit.posted) == 1 and self._is_next_to_sign(unit, unit.posted[0]):
                self._on_single_call(unit.posted[0])
            return results, unit

        try:
            results, unit = await self._journal.write(write_batch, batch)
        except StoreError as error:
            if error.maybe_committed:
                raise
            # Nothing new was stored. What was stored before may still mine, and must not get an error.
            results, unit = await self._journal.dry_run_write(
                write_batch, [submission._replace(only_known=True) for submission in batch]
            )
            return [_interpret_dry_run(result, unit, error) for result in results]
        position = unit.header.position
        return [
            result if isinstance(result, RejectedRequestError) else (result, position) for result in results
        ]

    def _is_next_to_sign(self, unit: UnitOfWork, call: StoredCall) -> bool:
        is_open = not self._gate.find_block_cause(unit.header, ())
        return is_open and not unit.header.unsigned and unit.get_settlement(call.seq).state is State.QUEUED

    async def _withdraw_batch(self, batch: list[tuple[int, Withdrawal]]) -> list[Settlement | Exception]:
        def write_batch(unit: UnitOfWork) -> dict[int, Settlement]:
            withdrawals = {seq: withdrawal for seq, withdrawal in batch if seq not in self._caller_counts}
            commands.withdraw_settlements(unit, withdrawals, self._instance)
            return unit.load_by_seqs(seq for seq, _ in batch)

        current = await self._journal.write(write_batch)
        return [current[seq] for seq, _ in batch]

    async def _mark_delivered_batch(self, seqs: list[int]) -> list[Exception | None]:
        with contextlib.suppress(StoreError):
            await self._journal.write(commands.mark_delivered, seqs)
        return [None] * len(seqs)


def _interpret_dry_run(
    result: list[Settlement] | RejectedRequestError, unit: UnitOfWork, error: StoreError
) -> AdmissionResult | Exception:
    """Return the result or error that is safe to send for a request whose write failed with `error`."""
    if isinstance(result, RejectedRequestError):
        is_capacity_error = isinstance(result, CapacityError) and result.index is None
        return CapacityError(str(error)) if is_capacity_error else result
    if any(_needs_write(settlement, unit) for settlement in result):
        return error
    return result, unit.header.position


def _needs_write(settlement: Settlement, unit: UnitOfWork) -> bool:
    """A 202 promises that the settlement has no deadline, so removing one must commit first."""
    stored = unit.get_stored(settlement.seq)
    removed_deadline = bool(stored and stored.sign_by and not settlement.sign_by)
    return removed_deadline or settlement.version > unit.header.event_seq
