"""Compare the books, the journal and the chain, with one line for each fill or call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, NamedTuple

Status = Literal["ok", "in_flight", "phantom", "missing", "duplicate", "mismatch"]
EntryKey = tuple[int, int, bytes]
"""Identifies an entry within its transaction."""


class Entry(NamedTuple):
    """One fill or call, from one of the three sources. The chain's entries have no id and no price."""

    tx_hash: str
    maker_account: int
    amount: int
    tag: bytes
    """The tag of a call's settlement. A fill has none, and a call has no maker or amount."""
    block_number: int
    settlement_id: str | None = None
    price: int | None = None
    market: str | None = None
    taker_order_id: str | None = None
    maker_order_id: str | None = None
    kind: str = "trade"
    call: str | None = None
    value: int = 0
    taker_fee: int | None = None
    maker_fee: int | None = None

    @property
    def key(self) -> EntryKey:
        return self.maker_account, self.amount, self.tag


@dataclass(slots=True)
class Line:
    books: Entry | None = None
    journal: Entry | None = None
    chain: Entry | None = None
    status: Status = "ok"
    detail: str = ""

    @property
    def entry(self) -> Entry:
        return next(entry for entry in (self.books, self.journal, self.chain) if entry)


@dataclass(frozen=True, slots=True, kw_only=True)
class InFlight:
    """The entries that may legitimately lag behind the chain while the services run."""

    settled_by: int
    """The head's number before anything was read. A later fill need not be recorded yet."""
    signed: Counter[EntryKey]
    """The fills and calls of the journal's signed settlements."""
    reserved: frozenset[str]
    """The ids of the matcher's reservations."""


def reconcile_entries(
    books: Sequence[Entry] | None, journal: Sequence[Entry], chain: Sequence[Entry], in_flight: InFlight
) -> list[Line]:
    """Return the classified lines in block order. `books` is None if there is no matcher."""
    groups: defaultdict[tuple[object, ...], tuple[list[Entry], ...]] = defaultdict(lambda: ([], [], []))
    for side, entries in enumerate((books or (), journal, chain)):
        for entry in entries:
            groups[entry[:4]][side].append(entry)
    lines, signed = [], in_flight.signed.copy()
    for booked, recorded, logged in groups.values():
        for paired, log in zip_longest(_pair_entries(booked, recorded), logged):
            line = paired or Line()
            line.chain = log
            line.status, line.detail = _classify_line(
                line, bool(logged), books is not None, in_flight, signed
            )
            lines.append(line)
    return sorted(lines, key=lambda line: line.entry.block_number)


def _pair_entries(booked: Iterable[Entry], recorded: Iterable[Entry]) -> Iterator[Line]:
    """Pair entries by settlement id. Yield pairs first, so that the chain's fills go to them first."""
    unpaired: defaultdict[str | None, list[Entry]] = defaultdict(list)
    for entry in booked:
        unpaired[entry.settlement_id].append(entry)
    journal_only = []
    for entry in recorded:
        if candidates := unpaired[entry.settlement_id]:
            yield Line(books=candidates.pop(0), journal=entry)
        else:
            journal_only.append(Line(journal=entry))
    yield from journal_only
    yield from (Line(books=entry) for candidates in unpaired.values() for entry in candidates)


def _classify_line(
    line: Line, has_identical_log: bool, has_books: bool, in_flight: InFlight, signed: Counter[EntryKey]
) -> tuple[Status, str]:
    books, journal, chain = line.books, line.journal, line.chain
    if chain is None:
        sources = " and the ".join(name for name, entry in (("books", books), ("journal", journal)) if entry)
        if has_identical_log:
            return "duplicate", f"in the {sources} more often than the transaction made it"
        noun = "fill" if line.entry.kind == "trade" else "call"
        return "phantom", f"in the {sources}, but the chain made no such {noun}"
    if books and journal and books.price != journal.price:
        return "mismatch", "the books and the journal differ on its price"
    if any(entry and entry.block_number != chain.block_number for entry in (books, journal)):
        return "mismatch", f"the chain has it in block {chain.block_number}"
    if journal and (books or not has_books):
        return "ok", ""
    if chain.block_number > in_flight.settled_by or (journal and journal.settlement_id in in_flight.reserved):
        return "in_flight", ""
    if not journal and not books and signed[chain.key] > 0:
        signed[chain.key] -= 1
        return "in_flight", ""
    missing_from = ["journal"] * (not journal) + ["books"] * (has_books and not books)
    return "missing", f"on chain, but not in the {' or the '.join(missing_from)}"
