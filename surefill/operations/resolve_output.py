"""The report of `resolve`, and its text output."""

import time
from collections import Counter
from collections.abc import Sequence

from surefill.operations.chain_transaction import ChainCall, ChainMatch, ChainOrder, ChainTransaction
from surefill.operations.conclusions import EXIT_CODES, Conclusion
from surefill.operations.report import ExitCode, Report
from surefill.terminal import format_count, print_field, print_line, print_table, style_status
from surefill_executor.interface import wire
from surefill_matcher.domain.amounts import to_text

MAX_PRINTED_SETTLEMENTS = 50
MAX_DETAILED_CONCLUSIONS = 3
"""Above this count, each conclusion is printed as one table row."""

_SOURCES = {
    "service": "the running service",
    "store": "the service's store, read-only: the service is down",
    "chain": "the chain alone: no journal has this hash",
}


class ResolveReport(Report):
    answers: list[Conclusion]

    def get_exit_code(self) -> ExitCode:
        codes = {EXIT_CODES[conclusion.outcome] for conclusion in self.answers}
        return ExitCode.BAD_INPUT if ExitCode.BAD_INPUT in codes else max(codes)

    def print_text(self) -> None:
        if len(self.answers) <= MAX_DETAILED_CONCLUSIONS:
            for conclusion in self.answers:
                _print_conclusion(conclusion)
            return
        rows = ((c.subject, style_status(c.outcome), c.verdict) for c in self.answers)
        print_table(("SUBJECT", "OUTCOME", "WHY"), rows)
        print_line()
        counts = Counter(conclusion.outcome.replace("_", " ") for conclusion in self.answers)
        print_line(", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))


def format_amount(amount: int) -> str:
    return "-" * (amount < 0) + to_text(abs(amount))


def _print_fee(fee_wei: int | None, gas_used: int | None) -> None:
    if fee_wei is not None:
        print_field("Fee", f"{fee_wei:,} wei for {gas_used or 0:,} gas")


def describe_settlement(settlement: wire.SettlementStatus) -> str:
    """Return a short description of the call that `settlement` makes."""
    match settlement.kind:
        case "trade":
            fills = (
                f"{format_amount(f.amount_filled)} at {format_amount(f.price)}" for f in settlement.fills
            )
            return f"{settlement.market or 'a trade of'} {', '.join(fills)}"
        case "action":
            return f"action of module {settlement.module}"
        case "call":
            value = f" with {settlement.value:,} wei" if settlement.value else ""
            return f"{settlement.contract}.{settlement.function}{value}"
    return "a call that was found on chain" if settlement.tx_hash else "cancelled before it was posted"


def print_settlement(settlement: wire.Settlement) -> None:
    finality = "" if settlement.state in wire.OPEN else " (final)" if settlement.final else " (not yet final)"
    print_field("Settlement", settlement.id, "  ", style_status(settlement.state), finality)
    print_field("What", describe_settlement(settlement), " (recovered from the chain)" * settlement.recovered)
    for label, value in (
        ("Taker order", settlement.taker_order_id),
        ("Maker order", settlement.maker_order_id),
        ("Hash", settlement.tx_hash),
        ("Block", settlement.block_number),
        ("Replaced by", settlement.replaced_by),
        ("Reason", settlement.detail),
    ):
        if value is not None:
            print_field(label, str(value))
    _print_fee(settlement.fee_wei, settlement.gas_used)
    for index, log in enumerate(settlement.logs or ()):
        values = ", ".join(f"{name}: {value}" for name, value in (log.args or {}).items())
        event = f"{log.name}({values})" if log.name else "an unknown event"
        print_field("" if index else "Logs", f"{event} from {log.address}")


def _print_conclusion(conclusion: Conclusion) -> None:
    label, style = style_status(conclusion.outcome)
    print_line((label.upper(), f"bold {style}"), "  ", conclusion.subject)
    print_field("Verdict", conclusion.verdict)
    print_field("Done", conclusion.action)
    print_field("Next", (conclusion.next, "bold"))
    if conclusion.source:
        print_field("Source", _SOURCES[conclusion.source])
    if order := conclusion.order:
        print_line()
        status = "suspended" if order.suspended else order.status
        size, price, filled, reserved = map(
            format_amount, (order.size, order.price, order.filled_amount, order.reserved_amount)
        )
        print_field("Order", f"{order.side} {size} {order.symbol} at {price}: {status}")
        print_field("Amounts", f"{filled} filled, {reserved} reserved")
    if conclusion.settlements:
        print_line()
        _print_settlements(conclusion.settlements)
    if conclusion.evidence:
        print_line()
        _print_evidence(conclusion.evidence)
    if conclusion.transaction and conclusion.transaction.sender:
        print_line()
        _print_transaction(conclusion.transaction)
    print_line()


def _print_settlements(settlements: Sequence[wire.Settlement]) -> None:
    if len(settlements) > 1:
        # Those that need attention are printed last, where they stay visible.
        ordered = sorted(settlements, key=lambda s: (s.state in wire.OPEN, s.state != "success"))
        if len(settlements) > MAX_PRINTED_SETTLEMENTS:
            print_line((f"  {MAX_PRINTED_SETTLEMENTS} of {len(settlements):,}; --json has them all", "dim"))
        rows = (
            (s.id, style_status(s.state), describe_settlement(s), s.detail or s.tx_hash or "")
            for s in ordered[-MAX_PRINTED_SETTLEMENTS:]
        )
        print_table(("SETTLEMENT", "STATE", "WHAT", "HASH OR REASON"), rows)
        return
    print_settlement(settlement := settlements[0])
    history = settlement.history if isinstance(settlement, wire.SettlementRecord) else ()
    for index, event in enumerate(history):
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(event.at))
        operator = f" by {event.operator}" if event.operator else ""
        reference = f": {event.reference}" if event.reference else ""
        print_field("" if index else "History", f"{timestamp}  {event.type}{operator}{reference}")


def _print_evidence(evidence: wire.EvidenceSeen) -> None:
    used = "used" if evidence.nonce_used else "unused"
    print_field("Evidence", f"nonce {evidence.nonce} of {evidence.sender} is {used} at block {evidence.head}")
    receipts = {receipt.tx_hash: receipt for receipt in evidence.receipts}
    for tx_hash in evidence.hashes:
        status = "no receipt"
        if receipt := receipts.get(tx_hash):
            status = (
                f"{'mined' if receipt.succeeded else 'mined and reverted'} in block {receipt.block_number}"
            )
            status += ", not canonical" if not receipt.canonical else "" if receipt.deep else ", unconfirmed"
        print_field("", f"{tx_hash}  {status}")
    if evidence.nonce_user:
        print_field("", f"{evidence.nonce_user}  used the nonce")


def _print_transaction(transaction: ChainTransaction) -> None:
    print_field("Hash", transaction.tx_hash)
    print_field(
        "Sent",
        f"by {transaction.sender} at nonce {transaction.nonce}, to {transaction.to or 'a new contract'}",
    )
    if transaction.block_number is not None:
        final = "finalized" if transaction.final else "not finalized, so a reorg could still undo it"
        confirmations = format_count(transaction.confirmations, "confirmation")
        print_field("Depth", f"{confirmations} ({transaction.required} required); {final}")
    _print_fee(transaction.fee_wei, transaction.gas_used)
    for number, call in enumerate(transaction.calls, 1):
        description = call.function or (
            f"action of module {call.module}" if call.module else f"unknown call of {call.to}"
        )
        print_field(
            f"Call {number}", f"{description}  ", style_status(call.result), _format_revert_reason(call)
        )
    for fill in transaction.other_fills:
        parties = f"taker {fill.taker_account} and maker {fill.maker_account}"
        print_field("Logged fill", f"{format_amount(fill.amount)} between {parties}")
    for number, match in enumerate(transaction.matches, 1):
        print_line()
        print_field(f"Match {number}", style_status(match.result), _format_revert_reason(match))
        headings = ("ROLE", "SIDE", "AMOUNT", "PRICE", "FILLED", "ACCOUNT", "OWNER", "NONCE")
        print_table(headings, map(_format_order, match.orders), indent=4)


def _format_order(order: ChainOrder) -> Sequence[str]:
    price = "" if order.price is None else format_amount(order.price)
    filled = "?" if order.filled is None else format_amount(order.filled)
    amounts = format_amount(order.amount), price, f"{filled} of {format_amount(order.size)}"
    return order.role, order.side, *amounts, str(order.subaccount_id), order.owner, str(order.nonce)


def _format_revert_reason(call: ChainMatch | ChainCall) -> str:
    if (revert := call.revert) is None:
        return ": a replay does not show why" if call.result == "reverted" else ""
    if not revert.data:
        return f": {revert.name or 'no reason'}"
    return f": {revert.name or '0x' + revert.data[:4].hex()}({', '.join(revert.args)})"
