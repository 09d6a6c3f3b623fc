"""A command's report, error and exit codes."""

import enum
from abc import abstractmethod

from pydantic import BaseModel


class ExitCode(enum.IntEnum):
    """A crash exits with 1, so 1 never encodes a verdict of the chain."""

    OK = 0
    PROBLEM = 1
    BAD_INPUT = 2
    NOT_SETTLED = 3
    OPEN = 4
    NO_ANSWER = 5


class CommandError(Exception):
    """The command was rejected, and changed nothing."""


class Report(BaseModel):
    """A command's result. Its fields are the `--json` document."""

    @abstractmethod
    def print_text(self) -> None: ...

    def get_exit_code(self) -> ExitCode:
        return ExitCode.OK
