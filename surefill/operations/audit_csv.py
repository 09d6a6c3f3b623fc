"""The CSV of `audit`. Its gas and value columns add up to what the keys paid."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path

from surefill.operations.audit_output import Row
from surefill.operations.reconciliation import Line
from surefill.operations.report import CommandError
from surefill.terminal import escape_unprintable
from surefill_executor.interface.wire import MinedTransaction, Share
from surefill_infra.evm import replies
from surefill_infra.evm.rpc import Nodes

BLOCK_BATCH_SIZE = 100


async def build_rows(
    nodes: Nodes, lines: Sequence[Line], transactions: Sequence[MinedTransaction]
) -> list[Row]:
    """Return a row for each of `lines` and for each cost without a success, in block order."""
    times = {transaction.block_number: transaction.time for transaction in transactions}
    missing = sorted({line.entry.block_number for line in lines} - times.keys())
    for start in range(0, len(missing), BLOCK_BATCH_SIZE):
        calls = [("eth_getBlockByNumber", (hex(n), False)) for n in missing[start : start + BLOCK_BATCH_SIZE]]
        blocks = map(replies.parse_optional_block, await nodes.rpc_batch(calls))
        times |= {block.number: block.timestamp for block in blocks if block}
    iso_times = {
        number: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}" for number, at in times.items()
    }
    rows = list(map(Row.from_line, lines))
    first_rows = {(row.tx_hash, row.settlement_id): row for row in reversed(rows) if row.in_journal}
    rows += [row for transaction in transactions for row in _allocate_costs(transaction, first_rows)]
    for row in rows:
        row.time = iso_times.get(row.block_number or 0)
    return sorted(rows, key=lambda row: row.block_number or 0)


def _allocate_costs(
    transaction: MinedTransaction, rows: Mapping[tuple[str | None, str | None], Row]
) -> Iterator[Row]:
    """Write each settlement's cost share into its entry of `rows`, and yield a new row if it has none."""
    value_wei, new_rows = transaction.value, []
    total = Share.model_construct(id="", gas_used=transaction.gas_used, fee_wei=transaction.fee_wei)
    for share in transaction.settlements or [total]:
        if (row := rows.get((transaction.tx_hash, share.id))) is None:
            new_rows.append(row := Row.from_cost(transaction, share.id or None))
        row.sender = transaction.sender
        row.gas_used, row.gas_fee_wei = str(share.gas_used), str(share.fee_wei)
        value_wei -= int(row.value_wei or 0)
    if value_wei:  # A call that lacks its proof has still paid its value.
        last_row = new_rows[-1] if new_rows else rows[transaction.tx_hash, transaction.settlements[-1].id]
        last_row.value_wei = str(int(last_row.value_wei or 0) + value_wei)
    yield from new_rows


def write_csv(file: Path, rows: Iterable[Row]) -> None:
    names = [column.name for column in fields(Row)]
    get_values = attrgetter(*names)
    try:
        with file.open("w", newline="", encoding="utf-8-sig") as output:
            # Quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside a value.
            writer = csv.writer(output, quoting=csv.QUOTE_ALL)
            writer.writerow(names)
            writer.writerows(map(_escape_cell, names, get_values(row)) for row in rows)
    except OSError as error:
        raise CommandError(f"--csv: cannot write that file: {error.strerror}") from None


def _escape_cell(name: str, value: object) -> object:
    """Escape text that a spreadsheet would run as a formula. A price is trusted, and may be negative."""
    if not isinstance(value, str) or name == "price":
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + escape_unprintable(value)
