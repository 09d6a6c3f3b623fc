"""A CPU profile of the executor during a burst on the instant node."""

import os
import signal
import time
from collections import Counter
from collections.abc import Iterator

import orjson

from benchmarks.bench import Bench, Metric
from benchmarks.burst import TIMEOUT_S, run_burst, warm_up
from benchmarks.environment import INSTANT, Environment, Service, start_environment
from benchmarks.throughput import FILLS
from benchmarks.workload import build_workload

SERVER = "aiohttp's server, sockets and the event loop"
# A sample goes to the innermost frame that any row names, and to `SERVER` if there is none.
ROWS = {
    "Guards, and waiting for the outcome": (
        "infra.http.guards infra.http.server executor.api.execute executor.api.settlements executor.intake"
        " executor.journal.feed:Feed.wait_for_outcome"
    ),
    "Parsing the request": "infra.http.errors",
    "Encoding the call, and its ids": "executor.adapters",
    "Inserts and updates": "infra.db.bulk",
    "Commits, in their thread": "threads",
    "The rest of the journal: changes of state, and reads": "infra.db executor.journal",
    "Simulating, packing and signing": "executor.sending executor.chain.simulator",
    "Calls to the node, and reading receipts": "infra.evm.rpc infra.evm.follower executor.resolving",
    "Replies, events, logs and metrics": (
        "executor.read_model executor.publishing executor.api.events executor.api.responses"
        " executor.monitoring executor.console"
    ),
    "Garbage collection": "gc",
}
_PREFIXES = {row: tuple(names.split()) for row, names in ROWS.items()}


def measure_cpu_profile(bench: Bench) -> Iterator[Metric]:
    fills, columns = bench.scale_size(FILLS), {}
    for route, bulk in (("`/execute`", False), ("`/v1/settlements` and events", True)):
        with (
            start_environment(INSTANT) as environment,
            environment.start_relay("batched", sampled=True) as relay,
        ):
            warm_up(environment, relay, fills // 20)
            work = build_workload(environment.net, fills)
            _take_samples(environment, relay)
            run_burst(environment, relay, work, bulk=bulk)
            samples = _take_samples(environment, relay)
        by_row, by_function = Counter[str](), Counter[str]()
        for stack, seconds in samples.items():
            frames = stack.split() or [""]
            by_row[_classify_stack(frames)] += 1e6 * seconds / fills
            by_function[frames[0]] += seconds if frames[0].startswith("surefill_") else 0
        columns[route] = by_row
        [(name, seconds)] = by_function.most_common(1)
        share = 100 * seconds / sum(samples.values())
        yield Metric(f"Our costliest function, {route}: `{name.partition(':')[2]}`", share, "%", at_most=10)
    for row in (SERVER, *ROWS):
        bench.tables["Microseconds a fill"].append({"Work": row} | {r: c[row] for r, c in columns.items()})
    bench.tables["Microseconds a fill"].append({"Work": "All"} | {r: c.total() for r, c in columns.items()})


def _classify_stack(frames: list[str]) -> str:
    names = (frame.removeprefix("surefill_") for frame in frames)
    return next((row for name in names for row, known in _PREFIXES.items() if name.startswith(known)), SERVER)


def _take_samples(environment: Environment, relay: Service) -> dict[str, float]:
    file, deadline = environment.directory / "stacks.json", time.monotonic() + TIMEOUT_S
    file.unlink(missing_ok=True)
    os.kill(relay.pid, signal.SIGUSR1)
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return orjson.loads(file.read_bytes())
