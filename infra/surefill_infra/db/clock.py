"""The clock for leases and stored timestamps."""

import time

MAX_DRIFT_S = 1.0
STEP_ACCEPTED_AFTER_S = 60.0


class Clock:
    """Wall time that advances with the monotonic clock, and follows the database's clock.

    A step of the database's clock is accepted only after it persists for `STEP_ACCEPTED_AFTER_S`.
    """

    def __init__(self, database_time: float) -> None:
        self._offset = database_time - time.monotonic()
        self._latest = database_time
        self._pending_step: tuple[float, float] | None = None
        """The offset after a step that is not yet accepted, and when it was first observed."""

    def now(self) -> float:
        self._latest = max(self._latest, time.monotonic() + self._offset)
        return self._latest

    def synchronize(self, database_time: float) -> None:
        now = time.monotonic()
        offset = database_time - now
        if abs(offset - self._offset) <= MAX_DRIFT_S:
            self._offset += (offset - self._offset) / 16
            self._pending_step = None
        elif self._pending_step is None or abs(offset - self._pending_step[0]) > MAX_DRIFT_S:
            self._pending_step = offset, now
        elif now - self._pending_step[1] >= STEP_ACCEPTED_AFTER_S:
            self._offset, self._latest, self._pending_step = offset, database_time, None
