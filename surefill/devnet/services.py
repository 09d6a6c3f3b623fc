"""The executor and the matcher as child processes on free ports, for the demo and for tests."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Literal

from surefill.devnet.child import run_child
from surefill_infra.errors import SetupError

START_TIMEOUT_S = 90

_INHERITED_VARIABLES = ("PATH", "HOME", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH")
"""The variables that Python needs. Any other could be a setting for a real chain."""


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    port: int
    log_file: Path
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            connection = HTTPConnection("127.0.0.1", self.port, timeout=5)
            with suppress(OSError, HTTPException):
                connection.request("GET", "/healthz")
                if connection.getresponse().status == 200:
                    return connection.close()
            connection.close()
            time.sleep(0.02)
        last_line = self.log_file.read_text(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"the {self.name} did not start: {last_line.removeprefix('surefill: ')}")


@contextmanager
def run_service(
    name: Literal["executor", "matcher"], directory: Path, settings: Mapping[str, object]
) -> Iterator[Service]:
    """Start a service in `directory`, without waiting. It sees only `settings` and that `.env` file."""
    with socket.socket() as reservation, (log_file := directory / f"{name}.log").open("ab") as log:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        if sys.platform != "linux":  # Linux lets the service listen on a port that is still bound here.
            reservation.close()
        environment = {key: os.environ[key] for key in _INHERITED_VARIABLES if key in os.environ}
        environment |= {key: str(value) for key, value in {**settings, "PORT": port}.items()}
        command = [sys.executable, "-m", "surefill", name]
        with run_child(command, cwd=directory, env=environment, stdout=log, stderr=log) as process:
            yield Service(name, port, log_file, process)
