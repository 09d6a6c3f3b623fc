"""The cost of the store: a long queue, a large history, and PostgreSQL."""

import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import history
from benchmarks.bench import Bench, Metric
from benchmarks.burst import (
    ITEMS_PER_REQUEST,
    BurstResult,
    build_bulk_body,
    post_blocking,
    run_burst,
    warm_up,
)
from benchmarks.environment import HOSTED, ChainConfig, Environment, Service, start_environment
from benchmarks.load import post_all
from benchmarks.routes import start_durable_postgres
from benchmarks.throughput import FILLS, measure_hosted_burst
from benchmarks.workload import build_workload

REAL_HISTORY = 500
FINALITY_BLOCKS = 64


def measure_queue(bench: Bench) -> Iterator[Metric]:
    requests = bench.scale_size(100_000 // ITEMS_PER_REQUEST)
    with (
        start_environment(ChainConfig(pool_limit=16)) as environment,
        environment.start_relay("batched") as relay,
    ):
        environment.net.rpc("evm_setAutomine", False)
        bodies = build_workload(environment.net, bench.scale_size(FILLS)).bodies
        # Nothing mines, so the same matches can come again under new ids, which saves signing them.
        items = (
            b'{"id":"queued-%d",%b' % (n, bodies[n % len(bodies)].partition(b",")[2])
            for n in range(requests * ITEMS_PER_REQUEST)
        )
        posts = (build_bulk_body([next(items) for _ in range(ITEMS_PER_REQUEST)]) for _ in range(requests))
        replies = uvloop.run(post_all(f"{relay.url}/v1/settlements", posts, connections=4))
        if rejected := next((reply for reply in replies if reply.status != 202), None):
            raise RuntimeError(f"/v1/settlements returned {rejected.status}: {rejected.body[:400]!r}")
        count, seconds = requests * ITEMS_PER_REQUEST, replies[-1].received_at - replies[0].sent_at
        yield Metric(f"Peak memory with {count:,} queued", relay.read_peak_mb(), " MB", at_most=400)
        yield Metric("Settlements stored through `/v1/settlements`", count / seconds, "/s")


def measure_large_history(bench: Bench) -> Iterator[Metric]:
    empty, times = measure_hosted_burst(bench, "batched"), bench.scale_size(1_000_000 // REAL_HISTORY)
    finished = f"{times * REAL_HISTORY:,} finished"
    with start_environment(HOSTED) as environment:
        file = environment.directory / "past.db"
        _create_history(environment, file)
        short_startup_s = _measure_startup_s(environment, file)
        sender = environment.net.rpc("eth_accounts")[1]
        environment.net.rpc("anvil_setNonce", sender, hex(history.multiply_history(file, times)))
        environment.net.rpc("anvil_mine", FINALITY_BLOCKS + 1)
        long_startup_s = _measure_startup_s(environment, file)
        with environment.start_relay("batched", DATABASE_URL=f"sqlite:///{file}") as relay:
            _time_queries(bench, relay, finished)
            warm_up(environment, relay, bench.scale_size(FILLS) // 20)
            work = build_workload(environment.net, bench.scale_size(FILLS))
            full = bench.measure_relay(
                f"Anvil, {finished}", "batched", lambda: run_burst(environment, relay, work)
            )
    yield Metric(
        f"Start-up with {finished}, against {REAL_HISTORY}",
        long_startup_s / short_startup_s,
        "x",
        at_most=1.2,
    )
    yield Metric(
        f"Time of a burst with {finished}, against none", full.seconds / empty.seconds, "x", at_most=1.2
    )
    yield Metric(f"Peak memory in that burst of {full.fills:,}", full.peak_mb, " MB", at_most=400)


def _time_queries(bench: Bench, relay: Service, finished: str) -> None:
    """Time the queries that the console and the commands make."""
    [newest] = relay.get("/v1/settlements?order=newest&limit=1")["settlements"]
    paths = {
        "Status": "/v1/status",
        "The newest 100": "/v1/settlements?order=newest",
        "Those that are open": "/v1/settlements?state=open",
        "The newest 100 successes": "/v1/settlements?state=success&order=newest",
        "By order id": f"/v1/settlements?order_id={newest['taker_order_id']}",
        "By hash": f"/v1/settlements?tx_hash={newest['tx_hash']}",
        "One with its history": f"/v1/settlements/{newest['id']}",
        "100 transactions": "/v1/transactions?limit=100",
    }
    for name, path in paths.items():
        took_s = median(timeit.repeat(partial(relay.get, path), number=1, repeat=5))
        bench.tables[f"Queries with {finished}"].append({"Query": name, "Median, ms": 1000 * took_s})


def _create_history(environment: Environment, file: Path) -> None:
    with environment.start_relay("batched", DATABASE_URL=f"sqlite:///{file}") as relay:
        post_blocking(relay, build_workload(environment.net, REAL_HISTORY, first_nonce=2**64).bodies)
        environment.net.rpc("anvil_mine", FINALITY_BLOCKS + 1)
        deadline = time.monotonic() + 120
        while history.count_unfinished(file):
            if time.monotonic() > deadline:
                raise RuntimeError("finalized settlements were not marked final")
            time.sleep(0.2)


def _measure_startup_s(environment: Environment, file: Path) -> float:
    def run_once() -> float:
        with environment.start_relay("batched", DATABASE_URL=f"sqlite:///{file}") as relay:
            return relay.startup_s

    return median(run_once() for _ in range(3))


def measure_postgres(bench: Bench) -> Iterator[Metric]:
    def run_once() -> BurstResult:
        with (
            start_durable_postgres() as url,
            start_environment(HOSTED) as environment,
            environment.start_relay("batched", DATABASE_URL=url) as relay,
        ):
            warm_up(environment, relay, bench.scale_size(FILLS) // 20)
            return run_burst(environment, relay, build_workload(environment.net, bench.scale_size(FILLS)))

    sqlite = measure_hosted_burst(bench, "batched")
    shared = bench.measure_relay("Anvil, PostgreSQL", "batched", run_once, repeat=True)
    yield Metric("PostgreSQL against SQLite, batched", 100 * shared.rate / sqlite.rate, "%", at_least=70)
