"""The context that a scenario receives, and the metrics that it returns."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from benchmarks.burst import BurstResult, run_burst, warm_up
from benchmarks.environment import ChainConfig, RelayKind, start_environment
from benchmarks.workload import build_workload

Result = TypeVar("Result")
Row = Mapping[str, str | float]


@dataclass(frozen=True, slots=True)
class Metric:
    """One row of the results."""

    measure: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def meets_target(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass
class Bench:
    scale: float
    repeats: int
    runs: dict[tuple[str, str], BurstResult] = field(default_factory=dict)
    """By profile and relay. Scenarios share them, so that none is measured twice."""
    tables: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    """By title, for results that are neither a burst nor a single metric."""
    load_before: float = field(default_factory=lambda: os.getloadavg()[0])

    def scale_size(self, full_size: int) -> int:
        return max(round(full_size * self.scale), 1)

    def compare_relays(
        self, profile: str, relays: Mapping[str, Callable[[], BurstResult]], *, repeat: bool
    ) -> list[BurstResult]:
        """Measure the relays interleaved, so that load affects all. With `repeat`, return the median runs."""
        runs: dict[str, list[BurstResult]] = {name: [] for name in relays if (profile, name) not in self.runs}
        for _ in range(self.repeats if repeat else 1):
            for name, results in runs.items():
                results.append(run := relays[name]())
                print(
                    f"  {profile}, {name}: {run.rate:,.1f} fills/s, {run.cpu_ms_per_fill:.3f} ms", flush=True
                )
        for name, results in runs.items():
            self.runs[profile, name] = sorted(results, key=lambda run: run.rate)[len(results) // 2]
        return [self.runs[profile, name] for name in relays]

    def measure_relay(
        self, profile: str, relay: str, run_once: Callable[[], BurstResult], *, repeat: bool = False
    ) -> BurstResult:
        return self.compare_relays(profile, {relay: run_once}, repeat=repeat)[0]

    def prepare_burst(
        self,
        chain: ChainConfig,
        relay_kind: RelayKind,
        fills: int,
        *,
        keys: int = 1,
        bulk: bool = False,
        connections: int = 0,
        **shape: int,
    ) -> Callable[[], BurstResult]:
        """Return a function that runs one burst. `fills` is unscaled; `shape` goes to `build_workload`."""

        def run() -> BurstResult:
            with (
                start_environment(chain) as environment,
                environment.start_relay(relay_kind, keys=keys) as relay,
            ):
                warm_up(environment, relay, self.scale_size(fills) // 20, **shape)
                work = build_workload(environment.net, self.scale_size(fills), **shape)
                return run_burst(environment, relay, work, bulk=bulk, connections=connections)

        return run

    def measure_burst(
        self,
        profile: str,
        chain: ChainConfig,
        relay_kind: RelayKind,
        fills: int,
        *,
        repeat: bool = False,
        **options: Any,
    ) -> BurstResult:
        """Measure one relay. `options` are passed to `prepare_burst`."""
        relay = f"{relay_kind}, {options['keys']} keys" if "keys" in options else relay_kind
        return self.measure_relay(
            profile, relay, self.prepare_burst(chain, relay_kind, fills, **options), repeat=repeat
        )


def run_concurrently(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run I/O-bound `jobs` in parallel threads."""
    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(lambda job: job(), jobs))


Scenario = Callable[[Bench], Iterable[Metric]]
