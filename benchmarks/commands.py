"""The operator's commands and the console's queries, on both databases, at one size and at ten times it."""

import os
import resource
import subprocess
import time
from collections.abc import Iterator, Mapping
from statistics import median
from typing import Any

import uvloop

from benchmarks.bench import Bench, Metric
from benchmarks.burst import ITEMS_PER_REQUEST, build_bulk_body, submit_in_bulk
from benchmarks.environment import LOCAL, SUREFILL, Environment, Service, start_environment
from benchmarks.load import post_all
from benchmarks.workload import build_workload
from tests.support.postgres import Postgres, find_binaries

SETTLED = 1_000
QUEUED_PER_SETTLED = 5
TITLE = "Commands, in seconds, and the console's queries, in milliseconds"
_TOKEN = "a-token-for-benchmarks"


def measure_commands(bench: Bench) -> Iterator[Metric]:
    if not (binaries := find_binaries()):
        raise RuntimeError("PostgreSQL's server programs, such as initdb, are not installed")
    columns: dict[str, dict[str, float]] = {}
    with Postgres.run_server(binaries) as server:
        for settled in (bench.scale_size(SETTLED), bench.scale_size(10 * SETTLED)):
            with start_environment(LOCAL) as environment:
                sqlite, postgres = f"sqlite:///{environment.directory}/executor.db", server.create_database()
                columns[f"SQLite, {settled:,}"] = _time_commands(environment, sqlite, fill_count=settled)
                _time_command(environment, {"DATABASE_URL": sqlite}, "move-store", postgres)
                columns[f"PostgreSQL, {settled:,}"] = _time_commands(environment, postgres)
    for name in next(iter(columns.values())):
        bench.tables[TITLE].append({"": name} | {column: times[name] for column, times in columns.items()})
    slowest_ms = max(ms for times in columns.values() for name, ms in times.items() if "Console" in name)
    yield Metric("The console's slowest query", slowest_ms, " ms", at_most=100)


def _time_commands(environment: Environment, url: str, fill_count: int = 0) -> dict[str, float]:
    with environment.start_relay("batched", DATABASE_URL=url, OPERATOR_TOKENS=f"bench:{_TOKEN}") as relay:
        settings = {"DATABASE_URL": url, "EXECUTOR_URL": relay.url}
        if fill_count:
            bodies = build_workload(environment.net, fill_count).bodies
            submit_in_bulk(relay, bodies)
            _time_command(environment, settings, "pause")
            _queue_copies(relay, bodies)
        newest = relay.get("/v1/settlements?state=success&order=newest&limit=1")["settlements"][0]
        times = {
            f"Console: {name}": _time_query_ms(relay, path) for name, path in _build_queries(newest).items()
        }
        for command in ("pending", "pending --json", "resolve ID", "doctor", "audit", "audit --csv all.csv"):
            times[f"`{command}`"] = _time_command(
                environment, settings, *command.replace("ID", newest["id"]).split()
            )
    times["`resolve ID`, executor down"] = _time_command(environment, settings, "resolve", newest["id"])
    return times


def _queue_copies(relay: Service, bodies: list[bytes]) -> None:
    """Queue the same matches under new ids, which saves signing. The executor must be paused."""
    items = [
        body.replace(b'"match-', b'"queued-%d-' % copy, 1)
        for copy in range(QUEUED_PER_SETTLED)
        for body in bodies
    ]
    posts = [
        build_bulk_body(items[offset : offset + ITEMS_PER_REQUEST])
        for offset in range(0, len(items), ITEMS_PER_REQUEST)
    ]
    for reply in uvloop.run(post_all(f"{relay.url}/v1/settlements", posts, connections=4)):
        if reply.status != 202:
            raise RuntimeError(f"/v1/settlements returned {reply.status}: {reply.body[:400]!r}")


def _build_queries(settlement: Mapping[str, Any]) -> dict[str, str]:
    page = "/v1/settlements?limit=20&"
    return {
        "status": "/v1/status",
        "charts": "/console/activity",
        "a page of open": f"{page}state=open",
        "a page of successes": f"{page}state=success&order=newest",
        "a page of unclaimed": f"{page}state=unclaimed",
        "search by hash": f"{page}tx_hash={settlement['tx_hash']}",
        "search by order": f"{page}order_id={settlement['taker_order_id']}",
        "one settlement": f"/v1/settlements/{settlement['id']}",
    }


def _time_query_ms(relay: Service, path: str) -> float:
    def time_request() -> float:
        started_at = time.perf_counter()
        relay.get(path)
        return 1000 * (time.perf_counter() - started_at)

    return median(time_request() for _ in range(9))


def _time_command(environment: Environment, settings: Mapping[str, str], *args: str) -> float:
    defaults = {"PATH": os.environ["PATH"], "MATCHER_URL": "none", "OPERATOR_TOKEN": _TOKEN}
    started_at, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    completed = subprocess.run(
        [SUREFILL, *args], cwd=environment.directory, env=defaults | dict(settings), capture_output=True
    )
    if completed.returncode:
        raise RuntimeError(
            f"{args[0]} exited with {completed.returncode}: {(completed.stdout + completed.stderr)[-600:]!r}"
        )
    seconds, after = time.perf_counter() - started_at, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"  {' '.join(args[:2]).partition('://')[0]}: {seconds:.2f} s, {cpu_s:.2f} s of CPU", flush=True)
    return seconds
