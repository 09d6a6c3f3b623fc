"""Steps the wall clock of a service's process with libfaketime. The monotonic clock is unaffected."""

import os
from pathlib import Path

import pytest


class SteppedClock:
    """Start the service with `**clock.settings`, then call `clock.step(-3600)`."""

    def __init__(self, directory):
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        if not library:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("faketime is not installed")
        self._file = directory / "faketime"
        self.settings = {
            "LD_PRELOAD": library,
            "FAKETIME_TIMESTAMP_FILE": self._file,
            "FAKETIME_NO_CACHE": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "NO_FAKE_STAT": 1,
        }
        self.step(0)

    def step(self, offset_s):
        """Set the offset of the process's clock from the real time."""
        temporary_file = self._file.with_suffix(".new")
        temporary_file.write_text(f"{offset_s:+}\n")
        temporary_file.replace(self._file)
