"""RPC calls and bytes per day, as a provider would bill them, on blocks of mostly foreign transactions."""

import threading
import time
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import NamedTuple

import uvloop

from benchmarks.bench import Bench, Metric, run_concurrently
from benchmarks.burst import TIMEOUT_S, require_accepted, verify_fills, warm_up
from benchmarks.environment import ChainConfig, RelayKind, start_environment
from benchmarks.load import post_on_schedule
from benchmarks.workload import build_workload

DAY_S = 86_400
WARM_UP_S = 16
"""Long enough for blocks to be finalized at the steady rate."""
FOREIGN_TRANSACTIONS_PER_S = 125
"""Foreign transactions: 250 in a block of 2 s."""


class Case(NamedTuple):
    relay_kind: RelayKind
    scheme: str
    fills_per_s: int
    block_time_s: float = 2


CASES = [
    *(Case("batched", scheme, fills_per_s) for fills_per_s in (0, 1, 50) for scheme in ("http", "ws")),
    Case("batched", "ws", 0, block_time_s=0.25),
    Case("viem batched", "http", 1),
]


def measure_rpc_usage(bench: Bench) -> Iterator[Metric]:
    seconds, barrier = max(bench.scale_size(60), 8), threading.Barrier(len(CASES))
    rates = dict(
        zip(
            CASES,
            run_concurrently([partial(_measure_rates, case, seconds, barrier) for case in CASES]),
            strict=True,
        )
    )
    for case, (calls, size) in rates.items():
        bench.tables["The bill"].append(
            {
                "Relay": case.relay_kind,
                "Node": f"`{case.scheme}://`",
                "Block, s": case.block_time_s,
                "Fills/s": case.fills_per_s,
                "Calls/s": calls,
                "Calls a day": round(calls * DAY_S, -3),
                "GB a day": size * DAY_S / 1e9,
            }
        )
    for scheme, bound in (("http", 5), ("ws", 4)):
        calls, _ = rates[Case("batched", scheme, 1)]
        yield Metric(f"RPC calls a second at one fill a second, `{scheme}://`", calls, at_most=bound)
    idle = max(calls for case, (calls, _) in rates.items() if not case.fills_per_s)
    yield Metric("RPC calls a second, idle, the most of the three cases", idle, at_most=1)


def _measure_rates(case: Case, seconds: int, barrier: threading.Barrier) -> tuple[float, float]:
    """Return RPC calls and bytes per second. Each fill is posted at a random time within its interval."""
    chain = ChainConfig(
        node="instant",
        delay_ms=50,
        block_time_s=case.block_time_s,
        padding=round(FOREIGN_TRANSACTIONS_PER_S * case.block_time_s),
        finality_blocks=round(WARM_UP_S / 2 / case.block_time_s),
    )
    with (
        start_environment(chain) as environment,
        environment.start_relay(
            case.relay_kind, RPC_URL=environment.proxy.url.replace("http", case.scheme)
        ) as relay,
    ):
        warm_up(environment, relay, 1)
        work, random = build_workload(environment.net, case.fills_per_s * (WARM_UP_S + seconds)), Random(0)
        times_s = [(index + random.random()) / case.fills_per_s for index in range(len(work.bodies))]

        def sample_rates() -> tuple[float, float]:
            time.sleep(WARM_UP_S)
            calls, size = environment.fetch_rpc_totals()
            time.sleep(seconds)
            calls_after, size_after = environment.fetch_rpc_totals()
            by_method = (
                f"{method} {count / seconds:.2f}" for method, count in (calls_after - calls).most_common()
            )
            print(f"  {case}: {', '.join(by_method)}", flush=True)
            return (calls_after - calls).total() / seconds, (size_after - size) / seconds

        def post_fills() -> None:
            require_accepted(uvloop.run(post_on_schedule(f"{relay.url}/execute", work.bodies, times_s)))

        barrier.wait(TIMEOUT_S)
        with verify_fills(environment, work):
            rates, _ = run_concurrently([sample_rates, post_fills])
    return rates
