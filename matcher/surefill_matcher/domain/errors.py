"""Reasons to reject a request. Each is raised before any state changes."""


class RejectionError(Exception):
    def __init__(self, problem: str, *, field: str | None = None) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.problem, self.field = problem, field


class InvalidRequestError(RejectionError):
    """The request is invalid, regardless of state."""


class NotFoundError(RejectionError):
    """The request refers to something that does not exist."""


class ConflictError(RejectionError):
    """The request conflicts with the state of the matcher or the chain."""


class CapacityError(RejectionError):
    """The matcher is at capacity, so the request may be retried later."""
