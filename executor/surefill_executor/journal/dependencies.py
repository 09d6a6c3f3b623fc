"""Propagates each outcome to the settlements that depend on it, in the same commit."""

from collections import defaultdict, deque

from sqlalchemy import select

from surefill_executor.domain.settlement import mark_parent_failed
from surefill_executor.domain.states import OPEN, State
from surefill_executor.journal import tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

_dependencies = tables.dependencies.c
_ANY_DEPENDENCY = select(_dependencies.parent).limit(1)


def propagate_outcomes(unit: UnitOfWork) -> None:
    """Queue the children whose last parent has succeeded, and reject the descendants of a failure."""
    terminal_states = {seq: s.state for seq, s in unit.settlements.items() if s.state not in OPEN}
    if not terminal_states or not unit.connection.scalar(_ANY_DEPENDENCY):
        return
    _reject_descendants(unit, [seq for seq, state in terminal_states.items() if state is not State.SUCCESS])
    is_satisfied = is_in_values(
        _dependencies.parent, [seq for seq, state in terminal_states.items() if state is State.SUCCESS]
    )
    unblocked = set(
        unit.connection.scalars(
            tables.dependencies.delete().where(is_satisfied).returning(_dependencies.child)
        )
    )
    for child in unit.load_by_seqs(sorted(unblocked - find_blocked_seqs(unit, unblocked))).values():
        if child.state is State.HELD and not child.unconfirmed:
            unit.record_change(child._replace(state=State.QUEUED))


def find_blocked_seqs(unit: UnitOfWork, seqs: set[int]) -> set[int]:
    """Return those of `seqs` that still wait for a parent."""
    return set(
        unit.connection.scalars(select(_dependencies.child).where(is_in_values(_dependencies.child, seqs)))
    )


def _reject_descendants(unit: UnitOfWork, failed: list[int]) -> None:
    """Reject the held descendants of `failed`, visiting each dependency once."""
    if not failed:
        return
    edges = select(_dependencies.parent, _dependencies.child)
    reachable = edges.where(is_in_values(_dependencies.parent, failed)).cte("reachable", recursive=True)
    reachable = reachable.union(edges.where(_dependencies.parent == reachable.c.child))
    children = defaultdict(list)
    for parent, child in unit.connection.execute(select(reachable)).all():
        children[parent].append(child)
    descendants = unit.load_by_seqs({child for seqs in children.values() for child in seqs})
    parents = deque(failed)
    while parents:
        parent = unit.get_settlement(parents.popleft())
        for child in map(unit.get_settlement, sorted(children.pop(parent.seq, ()))):
            if child.state is State.HELD:
                parents.append(unit.record_change(mark_parent_failed(child, parent)).seq)
    rejected = [seq for seq in descendants if unit.get_settlement(seq).state is State.REJECTED]
    unit.connection.execute(
        tables.dependencies.delete().where(is_in_values(_dependencies.child, [*failed, *rejected]))
    )
