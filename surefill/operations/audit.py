"""`surefill audit`: compares the books, the journal and the chain, and sums up the costs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from surefill import terminal
from surefill.operations import accounts, audit_csv, call_history, venue_history
from surefill.operations.audit_output import AuditReport, Row
from surefill.operations.audit_records import ProgressCallback, Records, fetch_records
from surefill.operations.connections import Connections
from surefill.operations.period import Period, find_first_block_at
from surefill.operations.reconciliation import Entry, Line, reconcile_entries
from surefill.operations.replies import iterate_pages
from surefill.operations.transaction_lookup import TransactionLookup
from surefill.operations.web3_reads import Web3Reads
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm import replies
from surefill_infra.evm.development import is_development_node
from surefill_infra.evm.native_currency import get_currency_symbol
from surefill_infra.evm.rpc import Nodes
from surefill_matcher.interface.operator_client import MatcherOperatorClient
from surefill_matcher.interface.wire import Party

MAX_COMPARED_FILLS = 100
"""How many unrecorded fills are checked for a duplicate, and against how many fills of the same size."""


async def run_audit(
    connections: Connections,
    *,
    from_block: int | None = None,
    since: str | None = None,
    until: str | None = None,
    csv: Path | None = None,
) -> AuditReport:
    period, modules = Period.parse(since, until), connections.settings.trade_module_address
    nodes = await connections.connect_nodes()
    journal, books = await connections.open_journal(), await connections.open_books()
    reads, chain_id = Web3Reads(nodes), replies.parse_quantity(await nodes.rpc_call("eth_chainId"))
    for module in modules:
        if not await reads.is_contract(module):
            raise SetupError(f"TRADE_MODULE_ADDRESS: {module} is no contract on this chain")
    with terminal.show_progress("Auditing") as report_progress:
        records = await fetch_records(
            journal, books, period, await _fetch_head_number(nodes), report_progress
        )
        if not modules and (records.fills or records.booked):
            raise SetupError("TRADE_MODULE_ADDRESS: must be set to audit trades")
        first, last = await _select_block_range(nodes, records, period, from_block)
        report_progress("the keys' transactions")
        hashes, unread_nonces = await call_history.find_unrecorded_hashes(
            nodes, chain_id, records.transactions, last
        )
        calls = await _fetch_settled_calls(connections, records, hashes | records.list_hashes_to_fetch())
        logged: list[Entry] = []
        async for number, entries in venue_history.fetch_logged_fills(nodes, modules, first, last):
            report_progress(f"block {number:,} of {last:,}")
            logged += entries
        lines = reconcile_entries(records.booked, records.fills, logged, records.in_flight)
        await _mark_duplicate_fills(nodes, lines)
        lines += _mark_duplicate_calls(reconcile_entries(None, records.calls, calls, records.in_flight))
        orders, mismatches = await _check_orders(books, nodes, report_progress) if books else (None, [])
        if csv:
            audit_csv.write_csv(
                csv, [*await audit_csv.build_rows(nodes, lines, records.transactions), *mismatches]
            )
    findings = [Row.from_line(line) for line in lines if line.status not in ("ok", "in_flight")]
    return AuditReport(
        from_block=first,
        to_block=last,
        sources=connections.sources,
        fills={
            "books": None if records.booked is None else len(records.booked),
            "journal": len(records.fills),
            "chain": len(logged),
        },
        calls={"journal": len(records.calls), "chain": len(calls)},
        orders=orders,
        in_flight=sum(line.status == "in_flight" for line in lines),
        unread_nonces=unread_nonces,
        accounts=await accounts.summarize_costs(
            reads, get_currency_symbol(chain_id), records.transactions, logged
        ),
        findings=findings + mismatches,
    )


async def _fetch_head_number(nodes: Nodes) -> int:
    return replies.parse_quantity(await nodes.rpc_call("eth_blockNumber"))


async def _select_block_range(
    nodes: Nodes, records: Records, period: Period, from_block: int | None
) -> tuple[int, int]:
    """Return the first and last block to read, and drop the `records` outside that range."""
    head = await _fetch_head_number(nodes)
    if from_block is None and period.since is None:
        first_recorded = records.find_first_block() or records.in_flight.settled_by
        from_block = 0 if await is_development_node(nodes) else first_recorded
    first = max(from_block or 0, await find_first_block_at(nodes, period.since, head) if period.since else 0)
    last = await find_first_block_at(nodes, period.until, head) - 1 if period.until else head
    # With no upper bound, a record of a block that the node lacks is kept, and reported as a phantom.
    records.filter_by_block_range(first, last if last < head else math.inf)
    return first, max(last, 0)


async def _fetch_settled_calls(connections: Connections, records: Records, hashes: set[str]) -> list[Entry]:
    if not hashes:
        return []
    transactions = await call_history.fetch_transactions(await TransactionLookup.create(connections), hashes)
    records.move_trades_to_fills(transactions)
    recorded = {(call.tx_hash, call.tag) for call in records.calls}
    return [
        call
        for transaction in transactions
        for call in call_history.list_settled_calls(transaction, recorded)
    ]


def _mark_duplicate_calls(lines: list[Line]) -> list[Line]:
    """Mark an unrecorded call as a duplicate if it has the tag of a settled one."""
    settled = {line.entry.tag: line.entry for line in lines if line.chain and line.journal}
    for line in lines:
        if line.status == "missing" and (original := settled.get(line.entry.tag)):
            line.status, line.detail = "duplicate", f"the chain settled the call of {original.tx_hash} again"
    return lines


async def _mark_duplicate_fills(nodes: Nodes, lines: Sequence[Line]) -> None:
    """Mark an unrecorded fill as a duplicate if another transaction made an identical match."""
    unrecorded = [line for line in lines if line.status == "missing" and not (line.books or line.journal)]
    similar: defaultdict[tuple[int, int], list[Entry]] = defaultdict(list)
    for line in lines if unrecorded else ():
        if line.chain and (line.books or line.journal):
            similar[line.entry.maker_account, line.entry.amount].append(line.entry)
    fingerprints: dict[str, set[venue_history.MatchFingerprint]] = {}
    for line in unrecorded[:MAX_COMPARED_FILLS]:
        fill = line.entry
        candidates = sorted(similar[fill[1:3]], key=lambda other: abs(other.block_number - fill.block_number))
        hashes = dict.fromkeys(
            other.tx_hash for other in candidates[:MAX_COMPARED_FILLS] if other.tx_hash != fill.tx_hash
        )
        fingerprints |= await venue_history.fetch_match_fingerprints(
            nodes, {fill.tx_hash, *hashes} - fingerprints.keys()
        )
        if original := next(
            (other for other in hashes if fingerprints[other] & fingerprints[fill.tx_hash]), None
        ):
            line.status, line.detail = "duplicate", f"the chain settled the match of {original} again"


async def _check_orders(
    books: MatcherOperatorClient, nodes: Nodes, report_progress: ProgressCallback
) -> tuple[int, list[Row]]:
    """Return the order count, and a row for each order whose `filled` on chain contradicts the books."""
    order_count, mismatches, overfilled = 0, list[Row](), dict[str, int]()
    async for page in iterate_pages(books.fetch_audit_orders, "matcher"):
        keys = [(order.module, order.owner_address, order.nonce) for order in page.orders]
        amounts = await venue_history.fetch_filled_amounts(nodes, keys)
        for order, amount in zip(page.orders, amounts, strict=True):
            if amount is None:
                raise Unavailable(f"module {order.module} returned no filled amount for nonce {order.nonce}")
            if amount < order.filled_before + order.filled_amount:
                mismatches.append(Row.from_order(order, amount))
            elif amount > _get_max_filled(order):
                overfilled[order.order_id] = amount
        order_count += len(page.orders)
        report_progress(f"{order_count:,} orders")
    if overfilled:  # Each may have been matched again between its two reads.
        async for page in iterate_pages(books.fetch_audit_orders, "matcher"):
            mismatches += (
                Row.from_order(o, overfilled[o.order_id])
                for o in page.orders
                if overfilled.get(o.order_id, 0) > _get_max_filled(o)
            )
    return order_count, mismatches


def _get_max_filled(order: Party) -> int:
    return order.filled_before + order.filled_amount + order.reserved_amount
