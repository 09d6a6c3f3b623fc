"""A dictionary whose changes are saved with the next commit."""

from typing import TypeVar

Record = TypeVar("Record")


class Records(dict[str, Record]):
    """Only assignment and `del` count as changes, so its values must be immutable."""

    def __init__(self, record_type: type[Record]) -> None:
        self.record_type = record_type
        self.unsaved: dict[str, None] = {}

    def __setitem__(self, key: str, record: Record) -> None:
        super().__setitem__(key, record)
        self.unsaved[key] = None

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self.unsaved[key] = None
