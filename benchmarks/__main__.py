"""Runs the scenarios, and prints their results as Markdown."""

import argparse
import resource
import sys
import time
import traceback

from benchmarks import (
    commands,
    latency,
    matcher_routes,
    orders,
    profile,
    readers,
    report,
    routes,
    rpc_usage,
    store,
    throughput,
    traders,
)
from benchmarks.bench import Bench, Metric, Scenario

# Each group fills the section of docs/performance.md that has its name.
GROUPS: dict[str, dict[str, Scenario]] = {
    "headline": {
        "instant": throughput.measure_instant,
        "anvil": throughput.measure_anvil,
        "geth": throughput.measure_geth,
        "lone": latency.measure_single_fill_latency,
        "latency": latency.measure_block_to_reply,
        "bill": rpc_usage.measure_rpc_usage,
    },
    "profile": {"cpu": profile.measure_cpu_profile},
    "limits": {
        "direct": throughput.measure_direct,
        "local": throughput.measure_local_node,
        "pool": throughput.measure_small_pool,
        "blocks": throughput.measure_block_utilization,
        "shapes": throughput.measure_request_shapes,
        "alone": latency.measure_single_fill_gas,
    },
    "routes": {
        "ways": routes.measure_routes,
        "readers": routes.measure_readers,
    },
    "stores": {
        "queue": store.measure_queue,
        "past": store.measure_large_history,
        "postgres": store.measure_postgres,
        "commands": commands.measure_commands,
    },
    "matcher": {
        "intake": orders.measure_intake,
        "depth": orders.measure_depth,
        "orders": orders.measure_orders,
        "traders": traders.measure_traders,
        "crowds": readers.measure_readers,
        "requests": matcher_routes.measure_routes,
    },
}
SCENARIOS = {name: scenario for group in GROUPS.values() for name, scenario in group.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = "; ".join(f"{group} ({', '.join(scenarios)})" for group, scenarios in GROUPS.items())
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a group or a scenario: {known}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median")
    parser.add_argument("--write", action="store_true", help="put each group's results into the docs")
    options = parser.parse_args()
    names = options.names or list(GROUPS)
    if unknown := set(names) - set(SCENARIOS) - set(GROUPS):
        parser.error(f"there is no scenario {', '.join(sorted(unknown))}")
    if options.write and not GROUPS.keys() >= set(names):
        parser.error(f"--write takes whole groups: {', '.join(GROUPS)}")
    if options.scale <= 0 or options.repeats < 1:
        parser.error("--scale and --repeats must be positive")

    # Each waiting request holds a socket, here and in the relay, which inherits the limit.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    failed = []
    for name in names:
        bench = Bench(options.scale, options.repeats)
        metrics, group_failures = _run_scenarios(bench, GROUPS.get(name) or {name: SCENARIOS[name]})
        failed += group_failures
        print(f"\n{report.format_results(metrics, bench)}\n", flush=True)
        if options.write and not group_failures:
            sizes = f"--scale {options.scale:g} " * (options.scale != 1)
            command = f'make bench ARGS="{name} {sizes}--repeats {options.repeats} --write"'
            report.write_docs(name, command, metrics, bench)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def _run_scenarios(bench: Bench, scenarios: dict[str, Scenario]) -> tuple[list[Metric], list[str]]:
    """Run `scenarios`. Return their metrics, and the names of those that failed."""
    metrics: list[Metric] = []
    failed = []
    for name, scenario in scenarios.items():
        print(name, flush=True)
        started_at = time.monotonic()
        try:
            metrics += scenario(bench)
        except Exception:  # The remaining scenarios should still run.
            traceback.print_exc()
            failed.append(name)
        print(f"  took {time.monotonic() - started_at:.0f} s", flush=True)
    return metrics, failed


main()
