"""One measured run: a burst of matches through one relay, checked on chain."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import uvloop

from benchmarks.environment import Environment, Service
from benchmarks.load import Reply, count_events, post_all
from benchmarks.workload import Workload, build_workload, check_on_chain
from surefill_executor.interface.wire import Position

ITEMS_PER_REQUEST = 100
TIMEOUT_S = 300


@dataclass(frozen=True, slots=True, kw_only=True)
class BurstResult:
    """A fill here is one settled match, however many makers it has."""

    fills: int
    seconds: float
    median_reply_s: float
    calls_per_fill: float
    bytes_per_fill: float
    cpu_ms_per_fill: float
    peak_mb: float
    startup_s: float
    block_gas: tuple[int, ...]
    """The gas used by each block of the run."""

    @property
    def rate(self) -> float:
        return self.fills / self.seconds

    @property
    def gas_per_fill(self) -> float:
        return sum(self.block_gas) / self.fills


def run_burst(
    environment: Environment, relay: Service, work: Workload, *, bulk: bool = False, connections: int = 0
) -> BurstResult:
    """Post `work` to `/execute`, or in `bulk`. `connections` limits concurrency; 0 means no limit."""
    fills = len(work.bodies)
    first_block = _wait_for_next_block(environment) + 1
    with verify_fills(environment, work):
        (calls, size), cpu_s, started_at = (
            environment.fetch_rpc_totals(),
            relay.read_cpu_s(),
            time.perf_counter(),
        )
        replies = (
            submit_in_bulk(relay, work.bodies) if bulk else post_blocking(relay, work.bodies, connections)
        )
        ended_at = time.perf_counter() if bulk else max(reply.received_at for reply in replies)
        (calls_after, size_after), cpu_after_s = environment.fetch_rpc_totals(), relay.read_cpu_s()

    numbers = range(first_block, _fetch_head_number(environment) + 1)
    blocks = (environment.net.rpc("eth_getBlockByNumber", hex(number), False) for number in numbers)
    return BurstResult(
        fills=fills,
        seconds=ended_at - started_at,
        median_reply_s=median(reply.received_at - reply.sent_at for reply in replies),
        calls_per_fill=(calls_after - calls).total() / fills,
        bytes_per_fill=(size_after - size) / fills,
        cpu_ms_per_fill=1000 * (cpu_after_s - cpu_s) / fills,
        peak_mb=relay.read_peak_mb(),
        startup_s=relay.startup_s,
        block_gas=tuple(int(block["gasUsed"], 16) for block in blocks),
    )


def warm_up(environment: Environment, relay: Service, fills: int, **shape: int) -> None:
    """Let Node.js compile its hot code, and Python fill its caches, before measuring."""
    if fills:
        post_blocking(relay, build_workload(environment.net, fills, first_nonce=2**128, **shape).bodies)


@contextmanager
def verify_fills(environment: Environment, work: Workload) -> Iterator[None]:
    """Raise unless each request of `work` mines exactly once. The instant node only counts calls."""
    if not environment.instant:
        yield
        check_on_chain(environment.net, work.expected)
        return
    environment.instant.get("/forget")
    yield
    mined = environment.instant.get("/calls")
    if set(mined.values()) != {len(work.bodies)}:
        raise RuntimeError(f"{len(work.bodies)} calls were posted, and the node mined {mined}")


def post_blocking(
    relay: Service, bodies: list[bytes], connections: int = 0, path: str = "/execute"
) -> list[Reply]:
    return require_accepted(
        uvloop.run(post_all(relay.url + path, bodies, connections=connections or len(bodies)))
    )


def require_accepted(replies: list[Reply]) -> list[Reply]:
    if rejected := [reply for reply in replies if not reply.json().get("accepted")]:
        raise RuntimeError(
            f"{len(rejected)} of {len(replies)} were not accepted, such as {rejected[0].body[:600]!r}"
        )
    return replies


def build_bulk_body(bodies: list[bytes]) -> bytes:
    return b'{"settlements":[%b]}' % b",".join(bodies)


def submit_in_bulk(relay: Service, bodies: list[bytes]) -> list[Reply]:
    """Post `bodies` to `/v1/settlements`, and return once the event stream has shown every success."""
    requests = [
        build_bulk_body(bodies[offset : offset + ITEMS_PER_REQUEST])
        for offset in range(0, len(bodies), ITEMS_PER_REQUEST)
    ]
    events_url = f"{relay.url}/v1/events?after={fetch_last_event_seq(relay)}"

    async def run() -> list[Reply]:
        successes = asyncio.create_task(count_events(events_url, "success", len(bodies)))
        replies = await post_all(f"{relay.url}/v1/settlements", requests, connections=4)
        if rejected := next((reply for reply in replies if reply.status != 202), None):
            raise RuntimeError(f"/v1/settlements returned {rejected.status}: {rejected.body[:400]!r}")
        await asyncio.wait_for(successes, TIMEOUT_S)
        return replies

    return uvloop.run(run())


def fetch_last_event_seq(relay: Service) -> int:
    return Position.parse(relay.get("/v1/status")["position"]).seq


def _fetch_head_number(environment: Environment) -> int:
    return int(environment.net.rpc("eth_blockNumber"), 16)


def _wait_for_next_block(environment: Environment) -> int:
    """Wait for the next timed block, so that every run starts at the same phase of the block interval."""
    head = _fetch_head_number(environment)
    while (
        environment.chain.block_time_s and not environment.instant and _fetch_head_number(environment) == head
    ):
        time.sleep(0.01)
    return _fetch_head_number(environment)
