"""The report of `audit`, and its text output."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from surefill.operations.accounts import Accounts
from surefill.operations.connections import Source
from surefill.operations.reconciliation import Line, Status
from surefill.operations.report import ExitCode, Report
from surefill.operations.resolve_output import format_amount
from surefill.operations.settings import ServiceName
from surefill.terminal import Span, format_count, print_field, print_line, print_table, style_status
from surefill_executor.interface.wire import MinedTransaction
from surefill_matcher.interface.wire import Party

MAX_PRINTED_FINDINGS = 50

_ADVICE = {
    "phantom": "The chain never made it. Check that RPC_URL is up to date, then take it out of the books.",
    "missing": "The chain made it. `surefill resolve HASH` shows who sent it, and what to book.",
    "duplicate": "One settlement counts twice. `surefill resolve HASH` shows what the chain has filled.",
    "mismatch": "The chain is right. `surefill resolve HASH` shows its price and block.",
    "order": "The venue's count for an order differs from the books, in these blocks or before them.",
}


@dataclass(slots=True, kw_only=True)
class Row:
    status: Status | Literal["order", "cost"]
    tx_hash: str | None = None
    block_number: int | None = None
    settlement_id: str | None = None
    market: str | None = None
    taker_order_id: str | None = None
    maker_order_id: str | None = None
    order_id: str | None = None
    account: str | None = None
    price: str | None = None
    size: str | None = None
    in_books: bool | None = None
    in_journal: bool | None = None
    on_chain: bool | None = None
    detail: str
    time: str | None = None
    kind: str | None = None
    call: str | None = None
    taker_fee: str | None = None
    maker_fee: str | None = None
    sender: str | None = None
    gas_used: str | None = None
    gas_fee_wei: str | None = None
    value_wei: str | None = None

    @classmethod
    def from_line(cls, line: Line) -> Self:
        entry, logged = line.entry, line.chain or line.entry
        is_trade = entry.kind == "trade"
        return cls(
            status=line.status,
            tx_hash=entry.tx_hash,
            block_number=entry.block_number,
            settlement_id=entry.settlement_id,
            market=entry.market,
            taker_order_id=entry.taker_order_id,
            maker_order_id=entry.maker_order_id,
            account=str(entry.maker_account) if is_trade else None,
            price=None if entry.price is None else format_amount(entry.price),
            size=format_amount(entry.amount) if is_trade else None,
            in_books=bool(line.books) if is_trade else None,
            in_journal=bool(line.journal),
            on_chain=bool(line.chain),
            detail=line.detail,
            kind=entry.kind,
            call=entry.call,
            taker_fee=None if logged.taker_fee is None else format_amount(logged.taker_fee),
            maker_fee=None if logged.maker_fee is None else format_amount(logged.maker_fee),
            value_wei=str(entry.value) if entry.value else None,
        )

    @classmethod
    def from_cost(cls, transaction: MinedTransaction, settlement_id: str | None) -> Self:
        kind, detail = {
            "cancel": ("cancel", "a cancel took the nonce"),
            "no_op": ("no_op", "it carried no settlement, and opened or fenced an epoch"),
        }.get(transaction.kind, ("failure", "it mined, and did not settle this"))
        return cls(
            status="cost",
            tx_hash=transaction.tx_hash,
            block_number=transaction.block_number,
            settlement_id=settlement_id,
            detail=detail,
            kind=kind,
        )

    @classmethod
    def from_order(cls, order: Party, on_chain: int) -> Self:
        booked = order.filled_before + order.filled_amount
        return cls(
            status="order",
            order_id=order.order_id,
            account=str(order.subaccount_id),
            size=format_amount(abs(on_chain - booked)),
            detail=f"the books have filled {format_amount(booked)}, and the venue {format_amount(on_chain)}",
        )


class AuditReport(Report):
    from_block: int
    to_block: int
    sources: dict[ServiceName, Source]
    fills: dict[str, int | None]
    calls: dict[str, int]
    """The successes that are not trades."""
    orders: int | None
    in_flight: int
    unread_nonces: int
    """Nonces of the keys that the journal lacks, and whose transactions were not found."""
    accounts: Accounts
    findings: list[Row]

    def get_exit_code(self) -> ExitCode:
        return ExitCode.PROBLEM if self.findings else ExitCode.OK

    def print_text(self) -> None:
        if (booked := self.fills["books"]) is not None:
            print_field("Books", format_count(booked, "fill"), self._format_source("matcher"))
        print_field("Journal", self._format_counts("journal"), self._format_source("executor"))
        print_field("Chain", self._format_counts("chain"), f" in blocks {self.from_block} to {self.to_block}")
        if self.orders is not None:
            print_field("Orders", f"{self.orders:,} compared with the venue's own count")
        if self.in_flight:
            print_field("In flight", f"{self.in_flight:,} mined, and about to be recorded")
        if self.unread_nonces:
            nonces = format_count(self.unread_nonces, "nonce")
            print_field("Not read", f"{nonces} of the keys, used by transactions that the journal lacks")
        _print_accounts(self.accounts)
        if not self.findings:
            print_line(("  They agree: no phantom, missing or duplicate fill.", "bold green"))
            return
        print_line()
        rows = map(_format_finding, self.findings[:MAX_PRINTED_FINDINGS])
        print_table(("FINDING", "SIZE OR CALL", "WHAT", "HASH OR ORDER", "SETTLEMENT"), rows)
        if (omitted_count := len(self.findings) - MAX_PRINTED_FINDINGS) > 0:
            print_line((f"  and {omitted_count:,} more; see --csv or --json", "dim"))
        print_line()
        counts = Counter(row.status for row in self.findings)
        print_table(
            (), (((f"{count:,} {kind}", "bold red"), _ADVICE[kind]) for kind, count in counts.items())
        )

    def _format_source(self, service: ServiceName) -> str:
        return " (from its store)" if self.sources[service] == "store" else ""

    def _format_counts(self, side: str) -> str:
        parts = [format_count(self.fills[side] or 0, "fill")] if any(self.fills.values()) else []
        parts += [format_count(self.calls[side], "call")] if any(self.calls.values()) else []
        return " and ".join(parts) or "nothing"


def _format_finding(row: Row) -> Sequence[Span]:
    size, subject = row.size or row.call or "", row.tx_hash or row.order_id or ""
    return style_status(row.status), size, row.detail, subject, row.settlement_id or ""


def _print_accounts(accounts: Accounts) -> None:
    coin, paid_wei = accounts.coin, accounts.gas_fee_wei + accounts.value_wei
    cancels = f", of which {format_count(accounts.cancels, 'cancel')}" if accounts.cancels else ""
    transactions = format_count(accounts.transactions, "transaction")
    print_field("Gas", f"{format_amount(accounts.gas_fee_wei)} {coin} for {transactions}{cancels}")
    if accounts.value_wei:
        print_field("Value", f"{format_amount(accounts.value_wei)} {coin} sent with calls")
    if (change_wei := accounts.balance_change_wei) is not None:
        other = f"{format_amount(change_wei + paid_wei)} {coin} of that is from other transfers"
        explanation = other if change_wei + paid_wei else "that is what was paid"
        print_field("Balances", f"changed by {format_amount(change_wei)} {coin}; {explanation}")
    if accounts.trading_fees:
        print_field("Trade fees", format_amount(accounts.trading_fees), " charged to traders")
