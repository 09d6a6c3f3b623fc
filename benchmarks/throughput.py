"""Fills a second, against the baselines and under a node's limits."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.bench import Bench, Metric
from benchmarks.burst import BurstResult
from benchmarks.environment import HOSTED, INSTANT, LOCAL, ChainConfig, RelayKind

FILLS = 10_000
UNBATCHED_FILLS = 3_000
"""The fill count for relays that send each fill alone, and would need minutes for `FILLS`."""
ON_ANVIL = "Anvil"
SMALL_POOL = replace(HOSTED, pool_limit=16)
# The burn brings a batched fill to about 560,000 gas, which is what one costs on a deployed venue.
HEAVY = replace(HOSTED, block_gas=375_000_000, burn_gas=385_000)


def measure_hosted_burst(bench: Bench, relay_kind: RelayKind) -> BurstResult:
    return bench.measure_burst(ON_ANVIL, HOSTED, relay_kind, FILLS, repeat=True)


def _prepare_batching_relays(bench: Bench, chain: ChainConfig) -> dict[str, Callable[[], BurstResult]]:
    return {
        relay_kind: bench.prepare_burst(chain, relay_kind, FILLS)
        for relay_kind in ("viem batched", "batched")
    }


def measure_anvil(bench: Bench) -> Iterator[Metric]:
    viem, surefill = bench.compare_relays(ON_ANVIL, _prepare_batching_relays(bench, HOSTED), repeat=True)
    yield Metric("Fills a second against viem, on Anvil", surefill.rate / viem.rate, "x", at_least=1)
    yield Metric(
        "viem's CPU a fill against ours, on Anvil", viem.cpu_ms_per_fill / surefill.cpu_ms_per_fill, "x"
    )
    yield Metric("RPC calls a fill, on Anvil", surefill.calls_per_fill, at_most=0.1)


def measure_geth(bench: Bench) -> Iterator[Metric]:
    viem, surefill = bench.compare_relays(
        "geth", _prepare_batching_relays(bench, replace(HOSTED, node="geth")), repeat=False
    )
    yield Metric("Fills a second against viem, on geth", surefill.rate / viem.rate, "x", at_least=1)
    yield Metric(
        "viem's CPU a fill against ours, on geth", viem.cpu_ms_per_fill / surefill.cpu_ms_per_fill, "x"
    )


def measure_instant(bench: Bench) -> Iterator[Metric]:
    relays = _prepare_batching_relays(bench, INSTANT)
    relays["batched, `/v1/settlements`"] = bench.prepare_burst(INSTANT, "batched", FILLS, bulk=True)
    viem, *surefill = bench.compare_relays("Instant node", relays, repeat=True)
    for route, run, less_cpu in zip(("/execute", "/v1/settlements"), surefill, (2.5, 4), strict=True):
        yield Metric(
            f"Fills a second against viem, instant node, `{route}`", run.rate / viem.rate, "x", at_least=2
        )
        ratio = viem.cpu_ms_per_fill / run.cpu_ms_per_fill
        yield Metric(
            f"viem's CPU a fill against ours, instant node, `{route}`", ratio, "x", at_least=less_cpu
        )


def measure_direct(bench: Bench) -> Iterator[Metric]:
    serial = bench.measure_burst(ON_ANVIL, HOSTED, "viem serial", 30)
    relays = {
        relay_kind: bench.prepare_burst(HOSTED, relay_kind, UNBATCHED_FILLS)
        for relay_kind in ("viem direct", "direct", "batched")
    }
    viem, direct, batched = bench.compare_relays(
        f"Anvil, {bench.scale_size(UNBATCHED_FILLS):,} fills", relays, repeat=True
    )
    yield Metric("Batched against *viem direct*, on Anvil", batched.rate / viem.rate, "x", at_least=2)
    yield Metric("Direct against *viem direct*, on Anvil", direct.rate / viem.rate, "x", at_least=1)
    yield Metric("Batched against *viem serial*, on Anvil", batched.rate / serial.rate, "x")
    yield Metric("RPC calls a fill, direct, on Anvil", direct.calls_per_fill, at_most=2.1)
    yield Metric(
        "Gas a fill, batched against direct", batched.gas_per_fill / direct.gas_per_fill, "x", at_most=1.05
    )


def measure_local_node(bench: Bench) -> Iterator[Metric]:
    viem, direct, viem_batched, batched = (
        bench.measure_burst("Anvil, local", LOCAL, relay_kind, 1_000)
        for relay_kind in ("viem direct", "direct", "viem batched", "batched")
    )
    yield Metric("Batched against *viem batched*, local", batched.rate / viem_batched.rate, "x")
    yield Metric("Direct against *viem direct*, local", direct.rate / viem.rate, "x")
    yield Metric("RPC calls a fill, direct, local", direct.calls_per_fill, at_most=2.2)


def measure_small_pool(bench: Bench) -> Iterator[Metric]:
    profile = "Anvil, pool of 16"
    viem = bench.measure_burst(profile, SMALL_POOL, "viem direct", 96)
    one_key = bench.measure_burst(profile, SMALL_POOL, "direct", 96)
    four_keys = bench.measure_burst(profile, SMALL_POOL, "direct", 4 * 96, keys=4)
    batched = bench.measure_burst(profile, SMALL_POOL, "batched", 5_000)
    yield Metric("Batched against *viem direct*, pool of 16", batched.rate / viem.rate, "x", at_least=20)
    yield Metric("Four keys against one, direct, pool of 16", four_keys.rate / one_key.rate, "x", at_least=3)


def measure_block_utilization(bench: Bench) -> Iterator[Metric]:
    used = [*bench.measure_burst("Anvil, heavy fills", HEAVY, "batched", 4_000).block_gas]
    # There is no backlog yet for the first block with a fill in it, and none left for the last.
    busy = [index for index, gas in enumerate(used) if gas]
    emptiest = min(used[busy[0] + 1 : busy[-1]] or [max(used)])
    yield Metric(
        "Emptiest block under a backlog of heavy fills", 100 * emptiest / HEAVY.block_gas, "%", at_least=80
    )


def measure_request_shapes(bench: Bench) -> Iterator[Metric]:
    bulk = bench.measure_burst("Anvil, `/v1/settlements`", HOSTED, "batched", FILLS, bulk=True)
    makers = bench.measure_burst("Anvil, 5 makers", HOSTED, "batched", 1_500, makers=5)
    large = bench.measure_burst(
        "Anvil, 16 KiB `manager_data`", HOSTED, "batched", 1_000, manager_bytes=16_384
    )
    yield Metric("Batched, through `/v1/settlements`", bulk.rate, " fills/s")
    yield Metric("Batched, 5 makers a match", makers.rate, " matches/s")
    yield Metric("Batched, 16 KiB of `manager_data` a match", large.rate, " fills/s")
