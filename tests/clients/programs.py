"""Builds and runs the example programs, and checks each against the same outcomes."""

import asyncio
import dataclasses
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.support.chain import Chain
from tests.support.proxy import apply_after_forwarding, drop_connection, return_status
from tests.support.service import build_environment
from tests.support.trades import Trade
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
TOKEN = "an-api-token-for-the-example-programs"


def require_tool(tool):
    if not shutil.which(tool):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is not installed")


def run_tool(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Program:
    """A process that reads requests from stdin, and prints a line for each outcome and correction."""

    def __init__(self, process):
        self._process, self._lines = process, []

    @classmethod
    @asynccontextmanager
    async def start(cls, command, url):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        settings = build_environment({"EXECUTOR_URL": url, "API_TOKEN": TOKEN})
        process = await asyncio.create_subprocess_exec(*command, env=settings, **pipes)
        try:
            yield cls(process)
            process.stdin.close()
            assert await process.wait() == 0
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()

    async def read_line(self, prefix):
        """Return the remainder of the first unread line that begins with `prefix`."""
        async with asyncio.timeout(90):
            while not (matches := [line for line in self._lines if line.startswith(prefix)]):
                line = await self._process.stdout.readline()
                assert line, f"the program exited; output: {self._lines}"
                self._lines.append(line.decode().strip())
        self._lines.remove(matches[0])
        return matches[0].removeprefix(prefix).strip()

    async def settle(self, body):
        self._process.stdin.write(json.dumps(body).encode() + b"\n")
        return await self.read_line(f"{body['id']} ")


async def shorten_wait(request, forward):
    return await forward(dataclasses.replace(request, path=request.path.partition("?")[0] + "?wait_ms=20"))


async def check_all_outcomes(command, cluster):
    net, chain = cluster.net, Chain(cluster.net)
    executor = await cluster.add_executor(calls=True, API_TOKEN=TOKEN)
    proxy = await cluster.start_http_proxy(executor.url)

    def list_posts():
        return [request for request in proxy.requests if request.method == "POST"]

    def get_position(request):
        return {name.lower(): value for name, value in request.headers.items()}.get("surefill-position")

    async def submit_until_pooled(trade):
        await executor.submit(trade.body)
        tx_hash = (await executor.wait_for_state(trade.id, "pending"))["tx_hash"]
        await wait_until(lambda: chain.has_transaction(tx_hash))

    async with Program.start(command, proxy.url) as program:
        # The reply to a success is dropped, and then replaced by gateway responses.
        increment = cluster.request_factory.create_request("increment")
        for fault in (drop_connection(), return_status(200, "{}"), return_status(404, "<html>")):
            proxy.on("POST", apply_after_forwarding(fault), times=1)
        success = await program.settle(increment.body)
        assert success == f"finalize {(await executor.get_settlement(increment.id))['tx_hash']}"
        assert len(list_posts()) > 1 and len({post.body for post in list_posts()}) == 1
        assert (await program.settle(cluster.request_factory.create_request("withdrawal").body)).startswith(
            "finalize 0x"
        )
        assert get_position(list_posts()[-1]).count(".") == 2

        # A 4xx is reported as `refused` only if no earlier attempt may have arrived.
        invalid_body = increment.body | {"id": "unused-id", "contract": "other"}
        assert (await program.settle(invalid_body)).startswith("keep refused contract:")
        proxy.on("POST", drop_connection(), times=1)
        assert await program.settle(invalid_body) == "keep unknown"

        chain.pause_automine()
        late, failing = Trade.create_signed(net), Trade.create_signed(net, buyer=2)
        await submit_until_pooled(failing)
        net.set_balance(net.traders[2].subaccount_id, "quote", 0)
        chain.mine()
        assert await program.settle(failing.body) == "release reverted"

        await submit_until_pooled(late)
        with proxy.on("POST", shorten_wait):
            assert await program.settle(late.body) == "keep timeout"
        chain.mine()
        assert (await program.settle(late.body)).startswith("finalize 0x")

        # The feed resumes after a disconnect, and delivers the correction.
        proxy.close_streams()
        record = await executor.get_settlement(late.id)
        competing_tx = chain.sign(net.executor_keys[0], record["attempts"][0]["nonce"])
        chain.reorg(int(record["block_number"]), competing_tx)
        assert await program.read_line(f"{late.id} corrected") == "release dropped"
        assert get_position([request for request in proxy.requests if request.method == "GET"][-1])

        # After the journal is lost, the feed reports a gap, a repeat gets its outcome, and new work settles.
        await executor.start(DATABASE_URL=cluster.create_store())
        await program.read_line("gap")
        async with chain.mine_in_background():
            assert await program.settle(increment.body) == success
            assert (
                await program.settle(cluster.request_factory.create_request("increment").body)
            ).startswith("finalize 0x")
    assert (increment.count_fills(), failing.count_fills(), late.count_fills()) == (1, 0, 0)
