"""Exponential backoff for long-lived objects and endless loops. To retry one operation, use tenacity."""


class ExponentialBackoff:
    def __init__(self, initial_s: float, max_s: float) -> None:
        self._initial_s, self._max_s = initial_s, max_s
        self.delay_s = 0.0
        """Zero until the first failure, and after `reset()`."""

    def increase(self) -> float:
        """Record a failure, and return the new delay."""
        self.delay_s = min(2 * self.delay_s or self._initial_s, self._max_s)
        return self.delay_s

    def reset(self) -> None:
        self.delay_s = 0.0
