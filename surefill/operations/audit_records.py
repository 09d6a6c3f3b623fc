"""Fetch the records of the journal and the books, in an order that is safe while trading continues."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from surefill.operations import replies
from surefill.operations.chain_transaction import ChainTransaction
from surefill.operations.period import Period
from surefill.operations.reconciliation import Entry, InFlight
from surefill.operations.resolve_output import describe_settlement
from surefill_executor.domain.ids import DERIVED_PREFIX, RECOVERED_PREFIX
from surefill_executor.domain.tags import hash_id
from surefill_executor.interface import wire
from surefill_executor.interface.client import ExecutorClient
from surefill_executor.interface.wire import SIGNED, State
from surefill_matcher.interface.operator_client import MatcherOperatorClient

ProgressCallback = Callable[[str], None]


@dataclass
class Records:
    in_flight: InFlight
    booked: list[Entry] | None
    """None if there is no matcher."""
    fills: list[Entry] = field(default_factory=list)
    calls: list[Entry] = field(default_factory=list)
    """The journal's successes that have no fills."""
    transactions: list[wire.MinedTransaction] = field(default_factory=list)

    def find_first_block(self) -> int | None:
        entries = (*self.fills, *self.calls, *(self.booked or ()), *self.transactions)
        return min((entry.block_number for entry in entries), default=None)

    def filter_by_block_range(self, first: int, last: float) -> None:
        self.booked = self.booked and [e for e in self.booked if first <= e.block_number <= last]
        self.fills = [e for e in self.fills if first <= e.block_number <= last]
        self.calls = [e for e in self.calls if first <= e.block_number <= last]
        self.transactions = [t for t in self.transactions if first <= t.block_number <= last]

    def list_hashes_to_fetch(self) -> set[str]:
        """Return the hashes of the transactions that contain anything but the journal's fills."""
        filled = {(fill.tx_hash, fill.settlement_id) for fill in self.fills}
        return {call.tx_hash for call in self.calls} | {
            t.tx_hash
            for t in self.transactions
            if t.kind != "cancel" and any((t.tx_hash, share.id) not in filled for share in t.settlements)
        }

    def move_trades_to_fills(self, transactions: list[ChainTransaction]) -> None:
        """Reclassify the trades in `calls`. A recovered trade, or one posted as an action, has no fills."""
        matches = {(t.tx_hash, match.tag): match for t in transactions for match in t.matches}
        if not (trades := {call for call in self.calls if (call.tx_hash, call.tag) in matches}):
            return
        self.calls = [call for call in self.calls if call not in trades]
        booked_ids = {_derive_tag(e.settlement_id or ""): e.settlement_id for e in self.booked or ()}
        for call in trades:
            id = booked_ids.get(call.tag, call.settlement_id)
            self.fills += (
                Entry(
                    call.tx_hash, maker.subaccount_id, maker.amount, b"", call.block_number, id, maker.price
                )
                for maker in matches[call.tx_hash, call.tag].orders[1:]
            )


async def fetch_records(
    journal: ExecutorClient,
    books: MatcherOperatorClient | None,
    period: Period,
    head_number: int,
    report_progress: ProgressCallback,
) -> Records:
    """Fetch the books and then the journal. The caller reads the chain last.

    Outcomes propagate from the chain to the journal to the books. In the reverse order, each source must
    have every entry of the one read before it, and in-flight settlements are noted before they can complete.
    """
    reserved = frozenset(r.settlement_id for r in await replies.fetch_reservations(books))
    booked = await _fetch_booked_fills(books, report_progress) if books else None
    unfinished = [
        s for state in sorted(SIGNED) for s in await replies.fetch_settlements(journal, state=state)
    ]
    signed = Counter(entry.key for settlement in unfinished for entry in _build_entries(settlement))
    records = Records(InFlight(settled_by=head_number, signed=signed, reserved=reserved), booked)
    async for page in replies.iterate_settlement_pages(journal, state=State.SUCCESS):
        for settlement in page.settlements:
            entries = records.fills if _has_indexed_fills(settlement) else records.calls
            entries += _build_entries(settlement)
        report_progress(f"{len(records.fills) + len(records.calls):,} successes in the journal")
    query = partial(wire.TransactionsQuery, since=period.since, until=period.until)
    async for mined in replies.iterate_pages(lambda cursor: journal.transactions(query(cursor=cursor))):
        records.transactions += mined.transactions
        report_progress(f"{len(records.transactions):,} transactions in the journal")
    return records


def _derive_tag(id: str) -> bytes:
    """Return the tag in the transaction of settlement `id`. Retries of a derived id share the first's tag."""
    if id.startswith(RECOVERED_PREFIX):
        return bytes.fromhex(id.removeprefix(RECOVERED_PREFIX))
    return hash_id(DERIVED_PREFIX + id.split("-")[1] if id.startswith(DERIVED_PREFIX) else id)


def _has_indexed_fills(settlement: wire.Settlement) -> bool:
    """Return False for a recovered trade: it has no id until reposted, so it is matched by its tag."""
    return bool(settlement.fills) and not settlement.id.startswith(RECOVERED_PREFIX)


def _build_entries(s: wire.Settlement) -> Iterator[Entry]:
    tx_hash, number = s.tx_hash or "", s.block_number or 0
    if not _has_indexed_fills(s):
        kind, call = s.kind or "call", describe_settlement(s)
        yield Entry(tx_hash, 0, 0, _derive_tag(s.id), number, s.id, kind=kind, call=call, value=s.value or 0)
        return
    for index, fill in enumerate(s.fills):
        yield Entry(
            *(tx_hash, fill.filled_account, fill.amount_filled, b"", number, s.id),
            *(fill.price, s.market, s.taker_order_id, None if index else s.maker_order_id),
        )


async def _fetch_booked_fills(books: MatcherOperatorClient, report_progress: ProgressCallback) -> list[Entry]:
    entries: list[Entry] = []
    async for page in replies.iterate_pages(books.fetch_audit_fills, "matcher"):
        entries += (
            Entry(
                *(f.tx_hash, f.maker.subaccount_id, f.size, b"", f.block_number, f.settlement_id),
                *(f.price, f.symbol, f.taker_order_id, f.maker_order_id),
            )
            for f in page.fills
        )
        report_progress(f"{len(entries):,} fills in the books")
    return entries
