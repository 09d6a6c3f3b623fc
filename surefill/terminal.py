"""The commands' output. Results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

Span = str | tuple[str, str]
"""Text, or text and its style. The text is never parsed as markup."""

_stdout = Console(soft_wrap=True)
_stderr = Console(soft_wrap=True, stderr=True)

_STYLES = {
    "green": ("success", "settled", "ok"),
    "yellow": ("queued", "held", "pending", "open", "mixed", "unclaimed", "warning", "unknown"),
    "dim": ("skipped",),
}


def escape_unprintable(text: str) -> str:
    """Escape control and bidirectional characters, with which an id could overwrite the screen."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def style_status(status: str) -> tuple[str, str]:
    return status.replace("_", " "), next(
        (style for style, statuses in _STYLES.items() if status in statuses), "red"
    )


def _build_text(spans: Iterable[Span]) -> Text:
    styled = ((span, "") if isinstance(span, str) else span for span in spans)
    return Text.assemble(*((escape_unprintable(text), style) for text, style in styled))


def print_line(*spans: Span) -> None:
    _stdout.print(_build_text(spans))


def print_note(*spans: Span) -> None:
    _stderr.print(_build_text(spans))


def print_field(label: str, *spans: Span) -> None:
    print_line((f"  {label:<12}", "dim"), *spans)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Span]], *, indent: int = 2) -> None:
    """Print aligned columns with no truncation or wrapping, so that a hash can be copied whole."""
    lines = [[_build_text([(heading, "dim")]) for heading in headings]] if headings else []
    lines += [[_build_text([cell]) for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*lines, strict=True)]
    for cells in lines:
        for cell, width in zip(cells, widths, strict=True):
            cell.align("left", width)
        line = Text(" " * indent) + Text("  ").join(cells)
        line.rstrip()
        _stdout.print(line)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60))
    unit, unit_s = next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))
    return f"{max(seconds, 0) // unit_s:.0f} {unit}"


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner if standard error is a terminal. Yield a function that updates its progress text."""
    if not _stderr.is_terminal:
        yield lambda _: None
        return
    with _stderr.status(Text(label)) as status:
        yield lambda progress: status.update(Text(f"{label}: {progress}"))


def prompt_confirmation(question: str) -> bool:
    """Ask `question` on standard error. End of input counts as no."""
    _stderr.print(_build_text([(question, "bold"), " [y/N] "]), end="")
    response = sys.stdin.readline()
    if not sys.stdin.isatty():
        _stderr.print()
    return response.strip().lower() in ("y", "yes")
