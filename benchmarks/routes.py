"""Each route and client of the executor, on both databases, at the usual size and at ten times it."""

import asyncio
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from urllib.parse import urlsplit

import orjson
import uvloop

from benchmarks.bench import Bench, Metric
from benchmarks.burst import fetch_last_event_seq, post_blocking, submit_in_bulk, verify_fills, warm_up
from benchmarks.environment import BENCHMARKS_DIRECTORY, INSTANT, Environment, Service, start_environment
from benchmarks.workload import Workload, build_workload
from surefill.client import ExecutorClient, Success
from surefill.devnet import Devnet
from surefill_contracts import batcher
from surefill_contracts.abi import compute_selector
from surefill_contracts.compiled import load_artifact
from surefill_executor.interface.wire import SettlementRequest
from tests.support.postgres import Postgres, find_binaries

SIZES = (1_000, 10_000)
CONNECTIONS = 1_000
STALLED_READERS = 300
TYPESCRIPT_CLIENT = BENCHMARKS_DIRECTORY.parent / "clients" / "typescript"
_IDS = re.compile(rb'"(id|taker_order_id|maker_order_id)":"')
_CONTRACTS = """[contracts.token]
address = "{token}"
abi = "token.json"
functions = ["transfer"]
batched = true
"""

Post = Callable[[Service, list[bytes]], object]


def measure_routes(bench: Bench) -> Iterator[Metric]:
    post = partial(post_blocking, connections=CONNECTIONS)
    entry_points: dict[str, tuple[Callable[[Devnet, range], list[bytes]], Post]] = {
        "`/execute`": (_build_trades, post),
        "`/v1/settlements` and events": (_build_trades, submit_in_bulk),
        "`/v1/calls`": (_build_transfers, partial(post, path="/v1/calls")),
        "`/v1/actions`": (_build_withdrawals, partial(post, path="/v1/actions")),
        "Python client, `execute`": (_build_trades, _send_with_python_client),
        "TypeScript client, `execute`": (_build_trades, _send_with_typescript_client),
    }
    subprocess.run(["npm", "run", "prepack"], cwd=TYPESCRIPT_CLIENT, check=True, capture_output=True)
    growth = []
    for database in ("SQLite", "PostgreSQL"):
        with (
            start_environment(INSTANT, extras=True) as environment,
            _start_executor(environment, database) as relay,
        ):
            warm_up(environment, relay, bench.scale_size(500))
            used = 0
            for entry_point, (build_bodies, send) in entry_points.items():
                row: dict[str, str | float] = {"Way in": entry_point, "Store": database}
                costs_ms = []
                for size in map(bench.scale_size, SIZES):
                    bodies, used = build_bodies(environment.net, range(used, used + size)), used + size
                    with verify_fills(environment, Workload(bodies, {})):
                        started_at, cpu_s, own_s = time.perf_counter(), relay.read_cpu_s(), _read_own_cpu_s()
                        send(relay, bodies)
                        row[f"{size:,}: a second"] = size / (time.perf_counter() - started_at)
                        costs_ms.append(1000 * (relay.read_cpu_s() - cpu_s) / size)
                        row[f"{size:,}: CPU ms each"] = costs_ms[-1]
                        caller_ms = 1000 * (_read_own_cpu_s() - own_s) / size
                bench.tables["Routes and clients"].append(row | {"Caller's CPU ms each": caller_ms})
                growth.append(costs_ms[1] / costs_ms[0])
    yield Metric("CPU a settlement at ten times the size, the worst row", max(growth), "x", at_most=1.5)


def measure_readers(bench: Bench) -> Iterator[Metric]:
    """Each reader starts from another old event, and never reads what it is sent."""
    with (
        start_environment(INSTANT) as environment,
        environment.start_relay("batched") as relay,
        ExitStack() as stack,
    ):
        submit_in_bulk(relay, build_workload(environment.net, bench.scale_size(10_000)).bodies)
        single_requests = build_workload(environment.net, 20, first_nonce=2**64).bodies
        usual_s = median(
            reply.received_at - reply.sent_at for reply in post_blocking(relay, single_requests[:10], 1)
        )
        target, events = urlsplit(relay.url), fetch_last_event_seq(relay)
        for index in range(STALLED_READERS):
            reader = stack.enter_context(socket.create_connection((target.hostname, target.port)))
            path = f"/v1/events?after={index * events // STALLED_READERS}"
            reader.sendall(f"GET {path} HTTP/1.1\r\nHost: {target.netloc}\r\n\r\n".encode())
        longest_s = max(
            reply.received_at - reply.sent_at for reply in post_blocking(relay, single_requests[10:], 1)
        )
    yield Metric("A lone `/execute` on the instant node, median", 1000 * usual_s, " ms")
    yield Metric(
        f"The longest of ten, as {STALLED_READERS} readers connect and stall",
        1000 * longest_s,
        " ms",
        at_most=1000,
    )


@contextmanager
def start_durable_postgres() -> Iterator[str]:
    """Yield the URL of an empty database on a temporary server with `fsync` on."""
    if not (binaries := find_binaries()):
        raise RuntimeError("PostgreSQL's server programs, such as initdb, are not installed")
    with Postgres.run_server(binaries, durable=True) as server:
        yield server.create_database()


@contextmanager
def _start_executor(environment: Environment, database: str) -> Iterator[Service]:
    net, token = environment.net, load_artifact("Token")
    net.transact(
        net.batcher,
        batcher.encode_set_allowed(str(net.token), compute_selector("transfer(address,uint256)"), True),
    )
    (environment.directory / "token.json").write_bytes(orjson.dumps(token.abi))
    (environment.directory / "contracts.toml").write_text(_CONTRACTS.format(token=net.token))
    with ExitStack() as stack:
        settings = {"ACTION_MODULES": str(net.withdrawal_module)}
        if database == "PostgreSQL":
            settings["DATABASE_URL"] = stack.enter_context(start_durable_postgres())
        yield stack.enter_context(environment.start_relay("batched", **settings))


def _build_trades(net: Devnet, numbers: range) -> list[bytes]:
    """Reuse the same matches under new ids and order ids, since the instant node executes nothing."""
    bodies = build_workload(net, len(numbers)).bodies
    return [_IDS.sub(rb"\g<0>%d-" % numbers.start, body) for body in bodies]


def _build_transfers(net: Devnet, numbers: range) -> list[bytes]:
    call, to = {"contract": "token", "function": "transfer"}, net.traders[0].address
    return [orjson.dumps({"id": f"transfer-{n}", **call, "args": [to, str(n)]}) for n in numbers]


def _build_withdrawals(net: Devnet, numbers: range) -> list[bytes]:
    module = str(net.withdrawal_module)
    return [orjson.dumps(net.withdrawal(net.traders[0], module, 1, nonce=n)) for n in numbers]


def _send_with_python_client(relay: Service, bodies: list[bytes]) -> None:
    requests = map(SettlementRequest.model_validate_json, bodies)

    async def run_worker(client: ExecutorClient) -> None:
        for request in requests:
            if not isinstance(outcome := await client.execute(request), Success):
                raise RuntimeError(f"the client got {outcome}")

    async def run() -> None:
        async with ExecutorClient(relay.url) as client:
            await asyncio.gather(*(run_worker(client) for _ in range(CONNECTIONS)))

    uvloop.run(run())


def _send_with_typescript_client(relay: Service, bodies: list[bytes]) -> None:
    command = ["node", str(BENCHMARKS_DIRECTORY / "node" / "caller.js"), relay.url, str(CONNECTIONS)]
    subprocess.run(command, input=b"\n".join(bodies), check=True)


def _read_own_cpu_s() -> float:
    """Return this process's CPU time, including that of exited children."""
    return sum(os.times()[:4])
