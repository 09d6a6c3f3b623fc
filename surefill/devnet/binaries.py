"""Install programs into the user's cache, and wait for them to listen."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from surefill.devnet.chain import DevnetError

START_TIMEOUT_S = 90


def ensure_cached_binary(name: str, install: Callable[[Path], Path]) -> Path:
    """Return the cached `name`. If it is missing, `install` builds it in a temporary directory."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "surefill" / name
    with FileLock(path.with_name(f"{name}.lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as temp_directory:
                installed = install(Path(temp_directory))
                installed.chmod(0o755)
                installed.rename(path)
    return path


def wait_for_url(name: str, process: subprocess.Popen[Any], log: Path, pattern: str) -> str:
    """Wait until `log` matches `pattern`, whose first group is the host and port, and return that URL."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (match := re.search(pattern, log.read_text(errors="replace"))):
        if process.poll() is not None or time.monotonic() > deadline:
            log_tail = " ".join(log.read_text(errors="replace").split())[-300:]
            raise DevnetError(f"{name} did not start: {log_tail}")
        time.sleep(0.01)
    return f"http://{match[1]}"
