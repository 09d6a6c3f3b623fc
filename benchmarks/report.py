"""Formats the results as Markdown tables and a chart, and writes them into the docs."""

import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from benchmarks.bench import Bench, Metric, Row
from benchmarks.burst import BurstResult
from surefill.devnet.anvil import find_anvil

DOCS = Path(__file__).parent.parent / "docs"
CHARTED = ("Instant node", "Anvil", "geth")

Runs = Mapping[tuple[str, str], BurstResult]


def format_number(value: float) -> str:
    """Format `value`. At most three digits are significant on a shared machine."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_table(rows: Sequence[Row]) -> str:
    cells = (
        [cell if isinstance(cell, str) else format_number(cell) for cell in row.values()] for row in rows
    )
    return _format_markdown_table(list(rows[0]), cells)


def build_metric_row(metric: Metric) -> Row:
    bounds = {"at least": metric.at_least, "at most": metric.at_most}
    target = ", ".join(
        f"{word} {format_number(bound)}{metric.unit}" for word, bound in bounds.items() if bound is not None
    )
    verdict = target and ("met" if metric.meets_target else "**missed**")
    return {
        "Measure": metric.measure,
        "Result": format_number(metric.value) + metric.unit,
        "Target": target,
        "": verdict,
    }


def format_runs_table(runs: Runs) -> str:
    def build_columns(run: BurstResult) -> dict[str, float | str]:
        return {
            "Fills": run.fills,
            "Fills/s": run.rate,
            "Median reply, ms": 1000 * run.median_reply_s,
            "RPC calls a fill": run.calls_per_fill,
            "RPC kB a fill": run.bytes_per_fill / 1000,
            "Gas a fill": run.gas_per_fill or "",
            "CPU ms a fill": run.cpu_ms_per_fill,
            "Peak MB": run.peak_mb,
        }

    return format_table(
        [{"Node": node, "Relay": relay, **build_columns(run)} for (node, relay), run in runs.items()]
    )


def render_chart(runs: Runs) -> str:
    """Return an SVG of fills per second and CPU per fill, for each node and batching relay."""
    charted = {key: run for key, run in runs.items() if key[0] in CHARTED and "batched" in key[1]}
    panels = {
        "Fills a second (more is better)": (200, lambda run: run.rate),
        "CPU ms a fill (less is better)": (490, lambda run: run.cpu_ms_per_fill),
    }
    parts, y = [f'<text x="{x}" y="24">{title}</text>' for title, (x, _) in panels.items()], 24
    for node in CHARTED:
        if relays := {relay: run for (name, relay), run in charted.items() if name == node}:
            y += 32
            parts.append(f'<text x="16" y="{y - 8}" font-weight="bold">{node}</text>')
        for relay, run in relays.items():
            is_viem = relay.startswith("viem")
            label = "viem" if is_viem else "Surefill" + relay.removeprefix("batched").replace("`", "")
            parts.append(f'<text x="192" y="{y + 14}" text-anchor="end">{escape(label)}</text>')
            for x, value_of in panels.values():
                width = max(round(220 * value_of(run) / max(map(value_of, charted.values()))), 1)
                colour = "#8c959f" if is_viem else "#0969da"
                parts.append(f'<rect x="{x}" y="{y}" width="{width}" height="18" fill="{colour}"/>')
                parts.append(f'<text x="{x + width + 6}" y="{y + 14}">{format_number(value_of(run))}</text>')
            y += 24
    size = f'width="770" height="{y + 8}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">'
    return "\n".join([frame, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _describe_python_build() -> str:
    """A build without profile-guided optimisation, such as pyenv's default, is markedly slower."""
    if sys.base_prefix == "/usr":
        return "the distribution's build"
    is_optimised = "--enable-optimizations" in sysconfig.get_config_var("CONFIG_ARGS")
    return "optimised" if is_optimised else "built without optimisations"


def describe_machine() -> str:
    anvil = subprocess.check_output([find_anvil(), "--version"], text=True).split()[2]
    node = subprocess.check_output(["node", "--version"], text=True).strip("v\n")
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores and {memory_gb:.0f} GB in all; "
        f"Python {platform.python_version()} ({_describe_python_build()}), Anvil {anvil}, Node.js {node}"
    )


def format_results(metrics: Sequence[Metric], bench: Bench) -> str:
    sections = [format_table([build_metric_row(metric) for metric in metrics])] if metrics else []
    sections += [f"**Bursts**\n\n{format_runs_table(bench.runs)}"] if bench.runs else []
    return "\n\n".join(
        sections + [f"**{title}**\n\n{format_table(rows)}" for title, rows in bench.tables.items()]
    )


def write_docs(section: str, command: str, metrics: Sequence[Metric], bench: Bench) -> None:
    """Replace the text between the two comments named `section` in docs/performance.md."""
    page, start, end = DOCS / "performance.md", f"<!-- {section} -->", f"<!-- /{section} -->"
    before, _, remainder = page.read_text().partition(start)
    load = f"Before the run, the machine's load average was {bench.load_before:.1f}."
    text = f"From one run of `{command}` on {describe_machine()}. {load}\n\n{format_results(metrics, bench)}"
    page.write_text(f"{before}{start}\n\n{text}\n\n{end}{remainder.partition(end)[2]}")
    if section == "headline":
        (DOCS / "performance.svg").write_text(render_chart(bench.runs))
