"""`surefill pending`: what is open, unclaimed or reserved, for how long, and why."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from pydantic import Field

from surefill import terminal
from surefill.operations.connections import Connections, Source
from surefill.operations.replies import fetch_reservations, iterate_settlement_pages, require_reply
from surefill.operations.report import CommandError, ExitCode, Report
from surefill.operations.resolve_output import describe_settlement, format_amount
from surefill.operations.settings import ServiceName
from surefill.terminal import Span, format_duration, print_line
from surefill_executor.interface import wire
from surefill_executor.interface.wire import State
from surefill_infra.errors import SetupError, Unavailable
from surefill_matcher.interface.wire import Reserved


class PendingSettlement(wire.Settlement, frozen=True):
    age_s: float
    why: str


class PendingReport(Report):
    settlements: list[PendingSettlement] = Field(default_factory=list)
    unclaimed: list[PendingSettlement] = Field(default_factory=list)
    reservations: list[Reserved] = Field(default_factory=list)
    paused_by: str | None = None
    sources: dict[ServiceName, Source] = Field(default_factory=dict)
    errors: list[str] = Field(default_factory=list)
    """One for each service that could not be read."""
    limit: int = Field(exclude=True)
    open_count: int = Field(default=0, exclude=True)
    """Exceeds `len(settlements)` if only the printed rows were fetched."""

    def get_exit_code(self) -> ExitCode:
        return ExitCode.NO_ANSWER if self.errors else ExitCode.OK

    def print_text(self) -> None:
        for service, source in self.sources.items():
            if source == "store":
                terminal.print_note((f"The {service} is down. This is its store, as it left it.", "yellow"))
        if self.paused_by:
            print_line((f"Signing is paused by {self.paused_by}. `surefill resume` ends that.", "yellow"))
        headings: Sequence[str] = ("ID", "STATE", "AGE", "WHAT", "WHY", "HASH")
        if "executor" in self.sources:
            rows = map(_format_settlement, self.settlements)
            self._print_section("open settlement", self.open_count, headings, rows)
        if self.unclaimed:
            rows = map(_format_settlement, self.unclaimed)
            self._print_section("unclaimed settlement", len(self.unclaimed), headings, rows)
        if "matcher" in self.sources:
            headings, rows = (
                ("ID", "AGE", "RESERVED", "WHY", "HASH"),
                map(_format_reservation, self.reservations),
            )
            self._print_section("reservation", len(self.reservations), headings, rows)
        for error in self.errors:
            terminal.print_note((f"surefill: {error}", "red"))

    def _print_section(
        self, noun: str, total: int, headings: Sequence[str], rows: Iterator[Sequence[Span]]
    ) -> None:
        print_line((terminal.format_count(total, noun), "bold") if total else f"No {noun}s.")
        if total:
            terminal.print_table(headings, islice(rows, self.limit))
            if total > self.limit:
                print_line((f"  and {total - self.limit:,} newer; see --limit or --json", "dim"))
            print_line()


async def list_pending(connections: Connections, limit: int, *, read_all: bool) -> PendingReport:
    report = PendingReport(limit=limit)
    with terminal.show_progress("Reading"):
        for read in (partial(_read_journal, read_all=read_all), _read_books):
            try:
                await read(connections, report)
            except (Unavailable, CommandError, SetupError) as error:
                report.errors.append(str(error))
    return report


async def _read_journal(connections: Connections, report: PendingReport, *, read_all: bool) -> None:
    journal = await connections.open_journal()
    status = require_reply(await journal.status())
    report.paused_by, blocked_by = status.paused_by, _find_signing_blocker(status)
    for state, settlements in (("open", report.settlements), ("unclaimed", report.unclaimed)):
        async for page in iterate_settlement_pages(journal, state=state):
            now = time.time()
            settlements += (
                PendingSettlement(**vars(s), age_s=now - s.created_at, why=_explain_state(s, blocked_by))
                for s in page.settlements
            )
            if state == "open" and not read_all and len(settlements) > report.limit:
                report.open_count = sum(status.open.values())
                break
    report.open_count = max(report.open_count, len(report.settlements))
    report.sources["executor"] = connections.sources["executor"]


async def _read_books(connections: Connections, report: PendingReport) -> None:
    if books := await connections.open_books():
        report.reservations = await fetch_reservations(books)
        report.sources["matcher"] = connections.sources["matcher"]


def _find_signing_blocker(status: wire.Status) -> str | None:
    if status.paused_by:
        return "signing is paused"
    if status.history_unread:
        return "the keys' history has not been read yet; see `surefill doctor`"
    causes = [key.blocked_by for key in status.keys if key.can_sign]
    return "; ".join(dict.fromkeys(map(str, causes))) if all(causes) else None


def _explain_state(settlement: wire.Settlement, blocked_by: str | None) -> str:
    match settlement.state:
        case State.QUEUED:
            return blocked_by or "not signed yet"
        case State.HELD if settlement.reason is wire.Reason.STALE_STORE:
            return "the journal may be rolled back; see `surefill doctor`"
        case State.HELD:
            return f"depends on {', '.join(settlement.depends_on[:3])}"
        case State.SUCCESS if settlement.recovered:
            return "recovered from the chain; check whether your books have it, then acknowledge it"
        case State.SUCCESS:
            return "no caller has received it; book it, then acknowledge it"
        case State.UNCERTAIN:
            return settlement.detail or "the nodes' responses are missing or contradictory"
        case _:
            return settlement.detail or "signed, with no confirmed receipt yet"


def _format_settlement(s: PendingSettlement) -> Sequence[Span]:
    state = terminal.style_status(s.state)
    return s.id, state, format_duration(s.age_s), describe_settlement(s), s.why, s.tx_hash or ""


def _format_reservation(r: Reserved) -> Sequence[Span]:
    quantity = f"{r.symbol} {format_amount(r.size)}"
    return r.settlement_id, format_duration(r.age_s), quantity, r.reason, r.tx_hash or ""
