"""The states of a settlement, the reasons for them, and positions in a journal."""

import enum
from typing import Literal, NamedTuple, Self


class State(enum.StrEnum):
    QUEUED = "queued"
    HELD = "held"
    PENDING = "pending"
    UNCERTAIN = "uncertain"
    SUCCESS = "success"
    REVERTED = "reverted"
    DROPPED = "dropped"
    REJECTED = "rejected"
    RELEASED = "released"


UNSIGNED = frozenset({State.QUEUED, State.HELD})
SIGNED = frozenset({State.PENDING, State.UNCERTAIN})
OPEN = UNSIGNED | SIGNED
"""The caller keeps the pair."""
UNSETTLED = frozenset({State.REVERTED, State.DROPPED, State.REJECTED})
"""Proven not to have settled. `released` is not among them: it has no proof."""


class Reason(enum.StrEnum):
    """Why a settlement ended without success, is being cancelled, or is held."""

    SIMULATION = "simulation"
    TOO_LARGE = "too_large"
    PARENT_FAILED = "parent_failed"
    CANCELLED = "cancelled"
    TOMBSTONE = "tombstone"
    WAIT_RAN_OUT = "wait_ran_out"
    CALLER_GONE = "caller_gone"
    NOT_RUN = "not_run"
    DEADLINE = "deadline"
    NONCE_TAKEN = "nonce_taken"
    OPERATOR = "operator"
    REORG = "reorg"
    DRY_RUN = "dry_run"
    NEEDS_ID = "needs_id"
    STALE_STORE = "stale_store"
    NO_PROOF = "no_proof"
    RETURNED_FALSE = "returned_false"
    GAS_BUDGET = "gas_budget"


class Position(NamedTuple):
    """A point in one journal's history. A restored back-up reuses `seq`, but never with the same time."""

    journal: str
    seq: int
    at_ms: int

    def __str__(self) -> str:
        return f"{self.journal}.{self.seq}.{self.at_ms}"

    @classmethod
    def from_time(cls, journal: str, seq: int, time: float) -> Self:
        return cls(journal, seq, int(time * 1000))

    @classmethod
    def parse(cls, text: str) -> Self:
        journal, seq, at_ms = text.strip().split(".")
        return cls(journal, int(seq), int(at_ms))


EventType = (
    State
    | Literal[
        "replaced", "cancel_requested", "release_accepted", "acknowledged", "reorged", "corrected", "final"
    ]
)
