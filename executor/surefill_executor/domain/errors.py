"""Errors with which the journal rejects a request. Nothing has changed when one is raised."""


class RejectedRequestError(Exception):
    def __init__(self, problem: str, *, field: str | None = None, index: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.field = problem, field
        self.index = index
        """The index of the invalid item, in a request for several settlements."""


class InvalidRequestError(RejectedRequestError):
    pass


class UnknownIdError(RejectedRequestError):
    def __init__(self, problem: str = "no settlement has this id", field: str = "id") -> None:
        super().__init__(problem, field=field)


class ConflictError(RejectedRequestError):
    pass


class CapacityError(RejectedRequestError):
    """There is no capacity for new settlements."""


class HistoryUnreadError(RejectedRequestError):
    """The journal may lack settlements that are on chain, so it cannot report any as unsettled."""

    def __init__(self) -> None:
        super().__init__("the executor is still reading its keys' history from the chain; ask again")
