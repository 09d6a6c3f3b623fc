"""The latency from a block to its reply, and from a single request to the node."""

import asyncio
import itertools
import threading
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import aiohttp
import uvloop

from benchmarks.bench import Bench, Metric, run_concurrently
from benchmarks.burst import TIMEOUT_S, require_accepted, warm_up
from benchmarks.environment import HOSTED, LOCAL, ChainConfig, RelayKind, start_environment
from benchmarks.load import post_all, post_on_schedule
from benchmarks.workload import build_workload, check_on_chain

# Not a round number, so that no poll can keep in step with the blocks by luck.
TIMED = ChainConfig(block_time_s=0.73)
IDLE_S = 7


def measure_block_to_reply(bench: Bench) -> Iterator[Metric]:
    def measure_median_ms(scheme: str) -> float:
        with start_environment(TIMED) as environment:
            node_url = environment.net.rpc_url.replace("http", scheme)
            with environment.start_relay("batched", RPC_URL=node_url) as relay:
                work = build_workload(environment.net, max(bench.scale_size(15), 3))
                delays_s = uvloop.run(_time_replies(environment.net.rpc_url, relay.url, work.bodies))
            check_on_chain(environment.net, work.expected)
        return 1000 * median(delays_s)

    by_ws, by_http = run_concurrently([partial(measure_median_ms, "ws"), partial(measure_median_ms, "http")])
    yield Metric("Block to reply, median, `ws://` node", by_ws, " ms", at_most=50)
    yield Metric("Block to reply, median, `http://` node", by_http, " ms", at_most=100)


def measure_single_fill_gas(bench: Bench) -> Iterator[Metric]:
    direct, batched = (
        bench.measure_burst("Anvil, local, one at a time", LOCAL, relay_kind, 50, connections=1)
        for relay_kind in ("direct", "batched")
    )
    yield Metric("Gas of a batch of one, against direct", batched.gas_per_fill / direct.gas_per_fill, "x")


async def _time_replies(node_url: str, relay_url: str, bodies: list[bytes]) -> list[float]:
    """Return the delay of each reply after Anvil announced its block to our own subscriber."""
    announced_at: dict[int, float] = {}

    async def record_heads(heads: aiohttp.ClientWebSocketResponse) -> None:
        async for message in heads:
            announced_at[int(message.json()["params"]["result"]["number"], 16)] = time.perf_counter()

    async with aiohttp.ClientSession() as session, session.ws_connect(node_url) as heads:
        await heads.send_json({"jsonrpc": "2.0", "id": 1, "method": "eth_subscribe", "params": ["newHeads"]})
        await heads.receive()
        listener = asyncio.create_task(record_heads(heads))
        replies = await post_all(f"{relay_url}/execute", bodies, connections=1)
        await asyncio.sleep(0.1)  # The last reply may have overtaken our copy of its head.
        listener.cancel()
    return [reply.received_at - announced_at[int(reply.json()["block_number"])] for reply in replies]


def measure_single_fill_latency(bench: Bench) -> Iterator[Metric]:
    """Space the requests so that each is sent alone. The last three follow an idle period."""
    steady, barrier = max(bench.scale_size(20), 3), threading.Barrier(2)
    gaps_s = [0.73] * steady + [IDLE_S] * 3

    def measure_delays_ms(relay_kind: RelayKind, offset_s: float) -> list[float]:
        with start_environment(HOSTED) as environment, environment.start_relay(relay_kind) as relay:
            warm_up(environment, relay, 100)
            work = build_workload(environment.net, len(gaps_s))
            barrier.wait(TIMEOUT_S)
            times_s = [offset_s + time_s for time_s in itertools.accumulate(gaps_s)]
            replies = require_accepted(
                uvloop.run(post_on_schedule(f"{relay.url}/execute", work.bodies, times_s))
            )
            check_on_chain(environment.net, work.expected)
            sends = environment.proxy.get("/sends")["answered_at"]
        return [
            1000 * (next(answered_at for answered_at in sends if answered_at > r.sent_at) - r.sent_at)
            for r in replies
        ]

    viem, surefill = run_concurrently(
        [partial(measure_delays_ms, "viem batched", 0), partial(measure_delays_ms, "batched", 0.36)]
    )
    measure, bound_ms = "A lone fill, from request to the node's pool", 2 * HOSTED.delay_ms + 15
    yield Metric(f"{measure}, viem", median(viem[:steady]), " ms")
    yield Metric(f"{measure}, Surefill", median(surefill[:steady]), " ms", at_most=bound_ms)
    yield Metric(f"The same after {IDLE_S} s of silence", median(surefill[steady:]), " ms", at_most=bound_ms)
