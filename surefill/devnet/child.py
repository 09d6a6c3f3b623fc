"""Child processes that never outlive their parent."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Its stdin closes when the parent exits, even by SIGKILL. It then kills its own process group.
_WATCHDOG = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")


@contextmanager
def run_child(
    command: Sequence[str | Path], *, grace_s: float = 10, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """Run `command` for the duration of the block. On exit, send SIGTERM, and SIGKILL after `grace_s`.

    The child and its descendants share the watchdog's process group, so none is killed by a pid that may have
    been reused, and Ctrl-C reaches only the parent, which stops its children in order.
    """
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog:
        options = {"stdin": subprocess.DEVNULL, **options, "process_group": watchdog.pid}
        with subprocess.Popen(command, **options) as process:
            try:
                yield process
            finally:
                process.terminate()
                try:
                    process.wait(grace_s)
                except subprocess.TimeoutExpired:
                    process.kill()
