"""The commands that change state: cancel, release, acknowledge, pause, resume, recover and prune."""

from pydantic import ValidationError

from surefill import terminal
from surefill.operations.conclusions import get_advice
from surefill.operations.connections import Connections
from surefill.operations.replies import (
    fetch_reservations,
    fetch_settlements,
    require_reply,
    require_reply_or_none,
)
from surefill.operations.report import CommandError, ExitCode, Report
from surefill.operations.resolve import parse_id
from surefill.operations.resolve_output import describe_settlement, format_amount, print_settlement
from surefill.terminal import format_count
from surefill_executor.interface import wire
from surefill_executor.interface.client import ExecutorClient
from surefill_executor.interface.wire import OPEN, State
from surefill_infra.errors import SetupError
from surefill_infra.evm.hash_input import parse_pasted_hash


class MessageReport(Report):
    message: str

    def print_text(self) -> None:
        terminal.print_line(self.message)


class SettlementReport(MessageReport):
    settlement: wire.SettlementRecord

    def print_text(self) -> None:
        super().print_text()
        print_settlement(self.settlement)


class CancelReport(SettlementReport):
    def get_exit_code(self) -> ExitCode:
        return ExitCode.PROBLEM if self.settlement.state is State.SUCCESS else ExitCode.OK


class PauseReport(MessageReport):
    paused_by: str | None


class ResumeMarketReport(MessageReport):
    was_halted: bool
    ended_backoffs: int


class PruneReport(MessageReport):
    settlements: int


async def cancel_settlement(connections: Connections, subject: str, *, yes: bool) -> CancelReport:
    executor = await connections.connect_executor()
    record = _require_settlement(await _find_settlement(executor, subject))
    if record.state in OPEN:
        _require_confirmation(f"Cancel {record.id} ({record.state}, {describe_settlement(record)})?", yes)
        record = require_reply(await executor.cancel(record.id))
    return _build_cancel_report(record)


async def release_settlement(
    connections: Connections, subject: str, reference: str, *, yes: bool
) -> MessageReport:
    try:
        reference = wire.Release(reference=reference).reference
    except ValidationError:
        raise SetupError("--reference: say what you checked, in 1 to 1,024 characters") from None
    executor = await connections.connect_executor()
    record = await _find_settlement(executor, subject)
    if record is None and (
        report := await _write_off_reservation(connections, parse_id(subject), reference, yes)
    ):
        return report
    if (record := _require_settlement(record)).state in OPEN:
        _require_confirmation(f"Release {record.id} ({record.state}, {describe_settlement(record)})?", yes)
        record = require_reply(await executor.release(record.id, reference))
    return _build_cancel_report(record)


async def acknowledge_settlement(connections: Connections, subject: str) -> SettlementReport:
    executor = await connections.connect_executor()
    record = _require_settlement(await _find_settlement(executor, subject))
    record = require_reply(await executor.acknowledge(record.id))
    return SettlementReport(message="Acknowledged as booked.", settlement=record)


async def set_paused(connections: Connections, paused: bool) -> PauseReport:
    status = require_reply(await (await connections.connect_executor()).set_paused(paused))
    if status.paused_by:
        message = "Paused: nothing new is signed. What is signed is still resolved."
    else:
        message = f"Signing, with {status.open.get(State.QUEUED, 0):,} queued."
    return PauseReport(message=message, paused_by=status.paused_by)


async def resume_market(connections: Connections, symbol: str) -> ResumeMarketReport:
    matcher, _ = await connections.connect_matcher()
    reply = require_reply(await matcher.resume_market(symbol), "matcher")
    message = (
        f"{reply.symbol} was {'halted' if reply.was_halted else 'not halted'}."
        f" Ended {format_count(reply.ended_backoffs, 'backoff')}; any whose cause remains will start again."
    )
    return ResumeMarketReport(message=message, **reply.model_dump(exclude={"symbol"}))


async def set_history_start(
    connections: Connections, from_block: int | None, *, first_start: bool, yes: bool
) -> MessageReport:
    if first_start == (from_block is not None):
        raise SetupError("give one of --no-data-loss, --first-start and --from-block N")
    executor = await connections.connect_executor()
    status = require_reply(await executor.status())
    if from_block is not None and status.head is not None and from_block > status.head:
        raise SetupError(f"--from-block: the chain is only at block {status.head:,}")
    since = "ever" if first_start else f"before block {from_block:,}"
    _require_confirmation(
        f"Confirm that no journal which is now lost {since} used these keys?"
        " If one did, an id that it settled can settle again.",
        yes,
    )
    require_reply(await executor.recover(from_block))
    if first_start:
        return MessageReport(message="Accepted. The executor starts signing at each key's next nonce.")
    return MessageReport(
        message=f"Accepted. The executor reads the keys' transactions back to block {from_block:,}, and then"
        " signs again. `surefill doctor` shows how far it is."
    )


async def confirm_no_data_loss(
    connections: Connections, *, matcher: bool, force: bool, yes: bool
) -> MessageReport:
    if matcher:
        client, health = await connections.connect_matcher()
        _confirm_release(health.rollback, "order", force=force, yes=yes)
        count = require_reply(await client.recover_without_data_loss(force=force), "matcher").resumed_orders
        return MessageReport(message=f"Resumed {format_count(count, 'order')}.")
    executor = await connections.connect_executor()
    rollback = require_reply(await executor.status()).rollback
    _confirm_release(rollback, "settlement", force=force, yes=yes)
    require_reply(await executor.recover_without_data_loss(force=force))
    return MessageReport(
        message=f"Released {format_count(rollback.held_count if rollback else 0, 'settlement')}."
    )


def _confirm_release(rollback: wire.RollbackStatus | None, noun: str, *, force: bool, yes: bool) -> None:
    if rollback and rollback.is_proven and not force:
        raise CommandError(
            f"the rollback is proven: {rollback.cause}. Have each {noun} that is still required posted again,"
            " or add --force to release them all, including any that was cancelled in the lost time"
        )
    count = format_count(rollback.held_count if rollback else 0, noun)
    _require_confirmation(
        f"Confirm that the store lost no commit, and release {count}?"
        f" If it did, a cancelled {noun} can take effect.",
        yes,
    )


async def prune_settlements(connections: Connections, days: float, *, yes: bool) -> PruneReport:
    executor = await connections.connect_executor()
    _require_confirmation(
        f"Delete the calldata and history of settlements final for over {days:g} day{'s' * (days != 1)}?", yes
    )
    with terminal.show_progress("Pruning"):
        count = require_reply(await executor.prune(days)).settlements
    message = f"Pruned {format_count(count, 'settlement')}. No id is forgotten."
    return PruneReport(message=message, settlements=count)


async def _find_settlement(executor: ExecutorClient, subject: str) -> wire.SettlementRecord | None:
    """Find a settlement by its id, or by the hash of a transaction that contains no other."""
    if record := require_reply_or_none(await executor.get(parse_id(subject))):
        return record
    tx_hash = parse_pasted_hash(subject)
    settlements = await fetch_settlements(executor, tx_hash=tx_hash) if tx_hash else []
    if len(settlements) > 1:
        raise CommandError(f"that transaction carries {len(settlements)} settlements; give the id of one")
    return require_reply(await executor.get(settlements[0].id)) if settlements else None


def _require_settlement(record: wire.SettlementRecord | None) -> wire.SettlementRecord:
    # The executor would store a mistyped id as a tombstone, which looks like a successful cancel.
    if record is None:
        raise CommandError("no settlement has this id or hash; `surefill pending` lists the open ones")
    return record


async def _write_off_reservation(
    connections: Connections, id: str, reference: str, yes: bool
) -> MessageReport | None:
    """Release the reservation `id` at the matcher, which is the only way once its journal is lost."""
    reservations = await fetch_reservations(await connections.open_books())
    if (reservation := next((r for r in reservations if r.settlement_id == id), None)) is None:
        return None
    matcher, _ = await connections.connect_matcher()
    quantity = f"{format_amount(reservation.size)} {reservation.symbol}"
    _require_confirmation(f"The journal does not have {id}. Write off {quantity} without proof?", yes)
    require_reply(await matcher.release_reservation(id, reference), "matcher")
    return MessageReport(
        message="Written off. That quantity is cancelled, and a fill found later is still booked."
    )


def _build_cancel_report(record: wire.SettlementRecord) -> CancelReport:
    if record.state in OPEN:
        summary = "Accepted. It may still mine before the chain proves the drop."
    elif record.state is State.SUCCESS:
        summary = "Too late: it has settled."
    else:
        summary = f"It has ended as {record.state}."
    return CancelReport(message=f"{summary} {get_advice([record])}", settlement=record)


def _require_confirmation(question: str, yes: bool) -> None:
    if not (yes or terminal.prompt_confirmation(question)):
        raise CommandError("nothing was done; a script confirms with --yes")
