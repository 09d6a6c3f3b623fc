"""A real PgBouncer and a real nginx, on loopback."""

import os
import shutil
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from surefill.devnet.child import run_child
from tests.support.ports import reserve_port
from tests.support.postgres import START_TIMEOUT_S, get_unprivileged_user


@contextmanager
def _run_server(program, configuration, arguments, port):
    if not (path := shutil.which(program) or shutil.which(program, path="/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    with tempfile.TemporaryDirectory(prefix=f"{program}-") as directory:
        os.chmod(directory, 0o777)
        Path(directory, "conf").write_text(configuration)
        with (
            Path(directory, "log").open("wb") as log,
            run_child(
                [path, *arguments], cwd=directory, stdout=log, stderr=log, **get_unprivileged_user()
            ) as process,
        ):
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _is_listening(port):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.05)
            yield


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_pgbouncer(url):
    """Yield the URL of the same database through a pool in transaction mode."""
    server = urlsplit(url)
    with reserve_port() as port:
        configuration = f"""
[databases]
* = host=127.0.0.1 port={server.port} user={server.username}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
"""
        with _run_server("pgbouncer", configuration, ["conf"], port):
            yield url.replace(f":{server.port}/", f":{port}/")


@contextmanager
def run_nginx(servers, port):
    """Run these `server` blocks with nginx's defaults. Yield once `port` is listening."""
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    process = "daemon off; master_process off; pid pid; error_log stderr; events {}"
    configuration = f"{process} http {{ access_log off; {paths}\n{servers}\n}}"
    with _run_server("nginx", configuration, ["-p", ".", "-c", "conf", "-e", "stderr"], port):
        yield
