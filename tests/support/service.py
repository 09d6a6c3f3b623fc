"""Runs a service as a real process, with its own port and directory."""

import asyncio
import os
import signal
import sysconfig
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from surefill.devnet.child import run_child
from tests.support.callers import Reply
from tests.support.forked import fork_command
from tests.support.ports import reserve_port
from tests.support.waiting import wait_until

SUREFILL = Path(sysconfig.get_path("scripts"), "surefill")
EXEC_TIME_VARIABLES = {"LD_PRELOAD", "PYTHONPATH", "SSL_CERT_FILE", "TZ"}
"""Environment variables that are read at exec, so a fork would ignore them."""
API_TIMEOUT_S = 120
OPERATOR, OPERATOR_TOKEN = "ada", "an-operator-token-for-tests"
OPERATOR_HEADERS = {"Authorization": f"Bearer {OPERATOR_TOKEN}"}


def build_environment(settings):
    """Return an environment with `settings` and none of the developer's own settings."""
    inherited = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    configured = {name: str(value) for name, value in settings.items() if value is not None}
    return inherited | {"AWS_EC2_METADATA_DISABLED": "true"} | configured


class EarlyExitError(Exception):
    """The process exited before it was serving. The message is its output."""


class Service:
    command = None

    def __init__(self, directory, port, session, settings):
        self.directory, self.session = directory, session
        self.url = f"http://127.0.0.1:{port}"
        self.settings = {"PORT": port, "OPERATOR_TOKENS": f"{OPERATOR}:{OPERATOR_TOKEN}", **settings}
        self.log_file = directory / f"{self.command}.log"
        self.process = None
        self._exit_stack = ExitStack()
        self._log_offset = 0

    @classmethod
    @asynccontextmanager
    async def create_in(cls, directory, settings):
        """Yield the service, not yet started. It is killed at the end of the block."""
        directory.mkdir(parents=True, exist_ok=True)
        timeout = aiohttp.ClientTimeout(total=API_TIMEOUT_S)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
            with reserve_port() as port:
                service = cls(directory, port, session, settings)
                service.log_file.touch()
                try:
                    yield service
                finally:
                    service.kill()

    @property
    def log(self):
        """The output of all runs of the process."""
        return self.log_file.read_text(errors="replace")

    def spawn(self, **overrides):
        """Start the process without waiting. `overrides` persist for later starts; None unsets a setting."""
        self.kill()
        self.settings |= overrides
        options = {"cwd": self.directory, "env": build_environment(self.settings)}
        with self.log_file.open("ab") as log:
            self._log_offset = log.tell()
            if "PYTEST_CURRENT_TEST" in os.environ and not EXEC_TIME_VARIABLES & options["env"].keys():
                process = fork_command([self.command], log_file=self.log_file, **options)
            else:
                process = run_child([SUREFILL, self.command], stdout=log, stderr=log, **options)
            self.process = self._exit_stack.enter_context(process)

    async def start(self, **overrides):
        """Kill the process if it is running, start it, and wait until it serves or raise `EarlyExitError`."""
        self.spawn(**overrides)
        await wait_until(self.is_serving, timeout_s=90)
        return self

    async def is_serving(self):
        if self.process.poll() is not None:
            raise EarlyExitError(self.log_file.read_bytes()[self._log_offset :].decode(errors="replace"))
        with suppress(aiohttp.ClientError):
            return (await self.request("GET", "/healthz")).status == 200

    def kill(self):
        if self.process:
            self.process.kill()
        self._exit_stack.close()

    def suspend_process(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume_process(self):
        self.process.send_signal(signal.SIGCONT)

    async def terminate(self):
        """Send SIGTERM and return the exit code."""
        self.process.terminate()
        await wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    async def request(self, method, path, body=None, *, headers=None, timeout_s=API_TIMEOUT_S, **params):
        """Send a request. `body` is JSON data or raw bytes, and `params` form the query string."""
        token = self.settings.get("API_TOKEN")
        default_headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        content = {"data" if isinstance(body, bytes) else "json": body}
        async with (
            asyncio.timeout(timeout_s),
            self.session.request(
                method, self.url + path, params=params, headers=default_headers | (headers or {}), **content
            ) as reply,
        ):
            return Reply(reply.status, await reply.text(), reply.headers)

    async def get(self, path, **options):
        """Send a GET, assert status 200, and return the JSON body."""
        reply = await self.request("GET", path, **options)
        assert reply.status == 200, reply
        return reply.body

    async def post(self, path, body=None, **options):
        return await self.request("POST", path, body, **options)


class Matcher(Service):
    command = "matcher"
