"""Stores submitted settlements idempotently: the id, the settlement and its event commit together."""

import graphlib
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from surefill_executor.domain import tags
from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.errors import (
    CapacityError,
    ConflictError,
    HistoryUnreadError,
    InvalidRequestError,
    RejectedRequestError,
)
from surefill_executor.domain.ids import DERIVED_PREFIX, NewSettlement, get_recovered_ids, is_same_request
from surefill_executor.domain.results import is_proven
from surefill_executor.domain.settlement import (
    Settlement,
    is_reported_as_failed,
    mark_parent_failed,
    mark_unproven,
)
from surefill_executor.domain.states import OPEN, UNSETTLED, UNSIGNED, Reason, State
from surefill_executor.journal import dependencies, recovery, rows, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

_settlements = tables.settlements.c


class WaitingCaller(NamedTuple):
    """A caller that keeps its connection open until the settlement ends."""

    instance: str
    until: float


class Submission(NamedTuple):
    """The settlements of one request, which are stored atomically."""

    settlements: Sequence[NewSettlement]
    waiting: WaitingCaller | None = None
    only_known: bool = False
    """There is no capacity for new settlements, but a repeat must still get its response."""
    refused: Container[int] = ()
    """Indexes of the settlements that are rejected unless already stored. `NoRoom.index` names the first."""


def store_submissions(
    unit: UnitOfWork, submissions: Sequence[Submission], max_unsigned: int
) -> list[list[Settlement] | RejectedRequestError]:
    """Return, for each submission, its new or existing settlements in order, or its error."""
    writer = _SubmissionWriter(
        unit, [new for submission in submissions for new in submission.settlements], max_unsigned
    )
    results: list[list[Settlement] | RejectedRequestError] = []
    for submission in submissions:
        try:
            results.append(writer.store_submission(submission))
        except RejectedRequestError as error:
            results.append(error)
    return results


class _SubmissionWriter:
    def __init__(self, unit: UnitOfWork, posted: Sequence[NewSettlement], max_unsigned: int) -> None:
        self._unit, self._max_unsigned, self._unsigned_count = unit, max_unsigned, unit.header.unsigned
        self._seqs: dict[str, int] = {}
        self._tries: defaultdict[str, list[int]] = defaultdict(list)
        ids = {id for new in posted for id in (new.id, *new.depends_on)}
        if unit.header.recovered:
            ids.update([alias for id in ids for alias in get_recovered_ids(id)])
            ids.update(get_recovered_ids(new.id, new.replay_key)[1] for new in posted)
        self._index_settlements(unit.load_by_ids(ids))
        if retried := [new.id for new in posted if new.derived and new.id in self._seqs]:
            self._index_settlements(
                unit.load_settlements(
                    is_in_values(_settlements.family, retried), _settlements.family.is_not(None)
                )
            )
        self._recovered_calls: dict[int, StoredCall] = {}
        if recovered := [seq for seq, settlement in unit.settlements.items() if settlement.is_recovered]:
            calls = rows.read_calls(unit.connection, is_in_values(_settlements.seq, recovered))
            self._recovered_calls = {call.seq: call for call in calls}
        unconfirmed = {seq for seq, settlement in unit.settlements.items() if settlement.unconfirmed}
        self._with_open_parents = dependencies.find_blocked_seqs(unit, unconfirmed) if unconfirmed else set()

    def store_submission(self, submission: Submission) -> list[Settlement]:
        unstored = self._validate_submission(submission)
        stored = {
            id: self._store_settlement(unstored[id], submission.waiting)
            for id in _sort_parents_first(unstored, submission)
        }
        return [
            stored.get(new.id) or self._apply_repeat(new, submission.waiting)
            for new in submission.settlements
        ]

    def _index_settlements(self, settlements: Sequence[Settlement]) -> None:
        for settlement in settlements:
            if settlement.id not in self._seqs:
                self._seqs[settlement.id] = settlement.seq
                self._tries[settlement.family or settlement.id].append(settlement.seq)

    def _find_existing(self, new: NewSettlement) -> Settlement | None:
        if not new.derived:
            seq = self._seqs.get(new.id)
            return self._unit.get_settlement(seq) if seq else None
        tries = [self._unit.get_settlement(seq) for seq in self._tries.get(new.id, ())]
        not_failed = (settlement for settlement in tries if settlement.state not in UNSETTLED)
        # A failed try that a reorg reopened is being cancelled, so a live one after it comes first.
        return min(
            not_failed, key=lambda s: (s.state is not State.SUCCESS, is_reported_as_failed(s)), default=None
        )

    def _find_recovered(self, id: str, replay_key: bytes | None = None) -> Settlement | None:
        """Return the settlement that was found on chain under `id`, unless it has been posted since."""
        if not self._recovered_calls:
            return None
        found = (
            self._unit.get_settlement(seq)
            for alias in get_recovered_ids(id, replay_key)
            if (seq := self._seqs.get(alias))
        )
        usable = (
            s
            for s in found
            if s.is_recovered and not (id.startswith(DERIVED_PREFIX) and s.state in UNSETTLED)
        )
        return next(usable, None)

    def _find_parent(self, id: str) -> Settlement | None:
        return self._unit.get_settlement(self._seqs[id]) if id in self._seqs else self._find_recovered(id)

    def _validate_submission(self, submission: Submission) -> dict[str, NewSettlement]:
        """Return the settlements whose ids the journal lacks. Raise any error before anything has changed."""
        unstored: dict[str, NewSettlement] = {}
        ids, is_any_new = {new.id for new in submission.settlements}, False
        for index, new in enumerate(submission.settlements):
            duplicate = None if index in submission.refused else unstored.get(new.id)
            if earlier := self._find_existing(new) or duplicate:
                fingerprint = earlier.fingerprint
                if not new.derived and fingerprint and not is_same_request(fingerprint, new.fingerprint):
                    raise ConflictError("is already used by a different request", field="id", index=index)
                continue
            if not new.derived and new.id.startswith(DERIVED_PREFIX):
                raise InvalidRequestError(f"may not start with {DERIVED_PREFIX}", field="id", index=index)
            unstored[new.id] = new
            if recovered := self._find_recovered(new.id, new.replay_key):
                if not _is_same_call(new, self._recovered_calls[recovered.seq]):
                    problem = f"was used by a different request, in transaction {recovered.tx_hash}"
                    raise ConflictError(problem, field="id", index=index)
                continue
            is_any_new = True
            if index in submission.refused:
                self._raise_unless_unread(CapacityError(f"settlement {new.id} is not admitted", index=index))
            if unknown := next(
                (id for id in new.depends_on if id not in ids and not self._find_parent(id)), None
            ):
                self._raise_unless_unread(
                    InvalidRequestError(
                        f"no settlement has the id {unknown}", field="depends_on", index=index
                    )
                )
        if is_any_new and submission.only_known:
            self._raise_unless_unread(CapacityError("there is no capacity for new settlements"))
        if is_any_new and self._unsigned_count + len(unstored) > self._max_unsigned:
            self._raise_unless_unread(CapacityError(f"the queue is full at {self._max_unsigned} settlements"))
        return unstored

    def _raise_unless_unread(self, error: RejectedRequestError) -> None:
        """Raise `error`, about a missing settlement, or `HistoryUnreadError` if it may be on chain."""
        raise HistoryUnreadError() if self._unit.header.history_unread else error

    def _store_settlement(self, new: NewSettlement, waiting: WaitingCaller | None) -> Settlement:
        unit, call, tries = self._unit, new.call, 0
        recovered = self._find_recovered(new.id, new.replay_key)
        if first_seq := self._seqs.get(new.id):
            first = unit.get_settlement(first_seq)
            tries = first.tries
            unit.update_settlement(first._replace(tries=tries + 1))
        references = (*call.references, None, None)
        posted = Settlement(
            recovered.seq if recovered else unit.allocate_seq(),
            f"{new.id}-{tries + 1}" if tries else new.id,
            unit.now,
            State.QUEUED,
            family=new.id if tries else None,
            fingerprint=new.fingerprint,
            summary=call.summary,
            reference_1=references[0],
            reference_2=references[1],
            depends_on=new.depends_on,
            expiry=call.expiry,
            sign_by=waiting.until if waiting else None,
            caller=waiting.instance if waiting and new.derived else None,
            awaited=True if waiting else None,
        )
        stored_call = StoredCall(
            posted.seq,
            0,
            call.expiry,
            tags.hash_id(new.id),
            new.replay_key,
            new.policy,
            call.to,
            call.value,
            call.data,
            call.limits,
        )
        if recovered:
            settlement = self._claim_recovered(recovered, posted, stored_call)
        else:
            settlement = self._create_settlement(posted, stored_call)
        self._index_settlements([settlement])
        return unit.record_change(settlement)

    def _create_settlement(self, settlement: Settlement, call: StoredCall) -> Settlement:
        parents = filter(None, map(self._find_parent, settlement.depends_on))
        unmet = [parent for parent in parents if parent.state is not State.SUCCESS]
        for parent in unmet:
            if parent.state not in OPEN:
                return mark_parent_failed(settlement, parent)
        self._unsigned_count += 1
        self._unit.add_call(call)
        self._unit.posted.append(call)
        for parent in unmet:
            self._unit.insert_row(tables.dependencies, parent=parent.seq, child=settlement.seq)
        return settlement._replace(state=State.HELD) if unmet else settlement

    def _claim_recovered(self, recovered: Settlement, posted: Settlement, call: StoredCall) -> Settlement:
        """Assign the id and the description of `posted` to the `recovered` settlement."""
        found = self._recovered_calls[recovered.seq]
        self._unit.replace_call(
            call._replace(data=found.data, replay_key=found.replay_key or call.replay_key)
        )
        posted_fields = ("id", "family", "fingerprint", "reference_1", "reference_2", "depends_on", "expiry")
        settlement = recovered._replace(
            **{name: getattr(posted, name) for name in posted_fields},
            summary=recovery.mark_recovered(posted.summary),
            awaited=posted.awaited,
            unconfirmed=None,
        )
        if settlement.state is State.HELD:
            return settlement._replace(state=State.QUEUED, reason=None, detail=None)
        if settlement.state is State.SUCCESS and not is_proven(call.policy.proof, settlement.logs or ()):
            return mark_unproven(settlement)._replace(reported=None)
        return settlement if call.policy.keeps_logs else settlement._replace(logs=None)

    def _apply_repeat(self, new: NewSettlement, waiting: WaitingCaller | None) -> Settlement:
        """Keep the latest deadline of all requests for this id. A request that does not wait has none."""
        settlement = self._find_existing(new)
        assert settlement
        if settlement.state not in OPEN:
            return settlement
        if settlement.state in UNSIGNED and settlement.sign_by and waiting:
            # A caller with an id can retry after a crash. One without treats a disconnect as a failure.
            caller = waiting.instance if new.derived else None
            settlement = settlement._replace(sign_by=max(settlement.sign_by, waiting.until), caller=caller)
        if waiting:
            settlement = settlement._replace(awaited=True)
        elif settlement.sign_by:
            settlement = settlement._replace(sign_by=None, caller=None)
        if settlement.reason is not Reason.STALE_STORE:
            return self._unit.update_settlement(settlement._replace(unconfirmed=None))
        state = State.HELD if settlement.seq in self._with_open_parents else State.QUEUED
        settlement = settlement._replace(state=state, reason=None, detail=None, unconfirmed=None)
        return self._unit.record_change(settlement)


def _is_same_call(new: NewSettlement, found: StoredCall) -> bool:
    """Compare `new` with `found`.

    A derived id identifies the call by itself, as does a batch's replay key.
    """
    is_equal = (new.call.data, new.call.value) == (found.data, found.value) and found.to in ("", new.call.to)
    return new.derived or is_equal or new.replay_key == found.replay_key


def _sort_parents_first(unstored: dict[str, NewSettlement], submission: Submission) -> list[str]:
    """Return the ids in their original order, except that a child follows all of its parents."""
    if not any(parent in unstored for new in unstored.values() for parent in new.depends_on):
        return list(unstored)
    graph = {id: [parent for parent in new.depends_on if parent in unstored] for id, new in unstored.items()}
    try:
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        index = submission.settlements.index(unstored[cycle[0]])
        raise InvalidRequestError(
            f"forms a cycle: {' -> '.join(cycle[:8])}", field="depends_on", index=index
        ) from None
