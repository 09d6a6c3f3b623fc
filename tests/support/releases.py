"""Extracts a released version from git, so that tests can run it and then upgrade."""

import io
import subprocess
import zipfile
from pathlib import Path

import pytest

RELEASES = {"0.1.0": "3b5b853", "0.2.0": "05cf0bf"}
PACKAGES = ("contracts", "executor", "infra", "matcher", "surefill")


def extract_release(version, directory):
    """Extract `version` into `directory`, and return the `PYTHONPATH` that runs it."""
    command = ["git", "archive", "--format=zip", RELEASES[version], *PACKAGES]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks release {version}")
    with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
        files.extractall(directory / version)
    # Since 0.2.0, each top-level directory holds a package and is not one itself.
    for package in list((directory / version).glob("*/surefill_*")):
        package.rename(directory / version / package.name)
    return directory / version
