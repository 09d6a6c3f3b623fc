"""The evidence that a store is or may be rolled back."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollback:
    cause: str
    is_proven: bool
    """False if a crash that lost nothing would look the same."""
    lost_since: float
    """The store may lack what happened between this time and `detected_at`."""
    detected_at: float
