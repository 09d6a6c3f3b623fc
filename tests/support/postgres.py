"""A temporary PostgreSQL server."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from surefill.devnet.child import run_child
from tests.support.ports import reserve_port

START_TIMEOUT_S = 60


def find_binaries():
    """Return the directory of the server binaries, or None."""
    directories = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    if shutil.which("pg_config"):
        directories.append(
            Path(subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True).stdout.strip())
        )
    directories += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((directory for directory in directories if (directory / "initdb").exists()), None)


def get_unprivileged_user():
    """Return `Popen` options for a non-root user, since PostgreSQL does not run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres:
    def __init__(self, binaries, directory, port, durable):
        self._binaries, self.directory, self._port, self._durable = binaries, directory, port, durable
        self._names = (f"test_{index}" for index in itertools.count())
        self._exit_stack = ExitStack()
        self._process = None

    @classmethod
    @contextmanager
    def run_server(cls, binaries, *, durable=False):
        """Yield a running server. `durable` enables fsync, which surviving a process kill does not need."""
        with tempfile.TemporaryDirectory(prefix="postgres-") as directory, reserve_port() as port:
            if owner := get_unprivileged_user():
                os.chown(directory, owner["user"], owner["group"])
            server = cls(binaries, Path(directory), port, durable)
            server.run("initdb", "-D", "data", "-U", "surefill", "-A", "trust", "-E", "UTF8", "--no-sync")
            try:
                server.start()
                yield server
            finally:
                server.stop()

    def run(self, program, *arguments, input=None):
        """Run a PostgreSQL `program` and return its stdout."""
        command = [self._binaries / program, *arguments]
        completed = subprocess.run(command, input=input, capture_output=True, **self._build_process_options())
        assert completed.returncode == 0, completed.stderr.decode()
        return completed.stdout

    def run_sql(self, url, statement):
        return self.run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", url, "-c", statement).decode().strip()

    def create_database(self):
        """Create an empty database and return its URL."""
        name = next(self._names)
        self.run_sql(self._build_url("postgres"), f"CREATE DATABASE {name}")
        return self._build_url(name)

    def drop_database(self, url):
        self.run_sql(self._build_url("postgres"), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        """Start the server, unless it is running."""
        if self._process:
            return
        command = [self._binaries / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self._port)]
        command += ["-c", f"fsync={self._durable}", "-k", "", "-c", "max_connections=200"]
        log_file = self.directory / "log"
        with log_file.open("ab") as log:
            self._process = self._exit_stack.enter_context(
                run_child(command, stdout=log, stderr=log, **self._build_process_options())
            )
        deadline = time.monotonic() + START_TIMEOUT_S
        while subprocess.run([self._binaries / "pg_isready", "-qd", self._build_url("postgres")]).returncode:
            assert self._process.poll() is None and time.monotonic() < deadline, log_file.read_text()
            time.sleep(0.05)

    def stop(self):
        """Stop as in a crash: connections are dropped, and the next start replays the WAL."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None
        self._exit_stack.close()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def run_replica(self):
        """Yield an asynchronous streaming replica of this server."""
        with tempfile.TemporaryDirectory(prefix="postgres-") as directory, reserve_port() as port:
            if owner := get_unprivileged_user():
                os.chown(directory, owner["user"], owner["group"])
            standby = Postgres(self._binaries, Path(directory), port, self._durable)
            source = self._build_url("postgres")
            standby.run("pg_basebackup", "-d", source, "-D", "data", "-R", "--checkpoint=fast", "--no-sync")
            try:
                standby.start()
                yield Replica(self, standby)
            finally:
                standby.stop()

    def _build_url(self, database):
        return f"postgresql://surefill@127.0.0.1:{self._port}/{database}"

    def _build_process_options(self):
        return {
            "cwd": self.directory,
            "env": {"PATH": os.environ["PATH"], "LC_ALL": "C"},
            **get_unprivileged_user(),
        }


class Replica:
    def __init__(self, primary, standby):
        self._primary, self._standby = primary, standby

    def stop_replication(self):
        """Replay everything committed so far, then stop replicating."""
        primary, standby = self._primary, self._standby
        position = primary.run_sql(primary._build_url("postgres"), "SELECT pg_current_wal_flush_lsn()")
        deadline = time.monotonic() + START_TIMEOUT_S
        while (
            standby.run_sql(
                standby._build_url("postgres"), f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
            )
            != "t"
        ):
            assert time.monotonic() < deadline, f"the replica did not reach WAL position {position}"
            time.sleep(0.05)
        standby.stop()

    def fail_over(self, *, promote=True):
        """Destroy the primary. The replica takes over its address and its `Postgres` object."""
        self._primary.stop()
        self._standby.stop()
        data = self._primary.directory / "data"
        shutil.rmtree(data)
        (self._standby.directory / "data").rename(data)
        (data / "postgresql.auto.conf").write_text("")
        self._primary.start()
        if promote:
            self.promote()

    def promote(self):
        assert self._primary.run_sql(self._primary._build_url("postgres"), "SELECT pg_promote()") == "t"
