"""Cancel on disconnect. Each request is stored, so that it also applies after the matcher itself fails."""

import asyncio
import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection, Executable, select

from surefill_infra.db import is_in_values
from surefill_infra.db.leases import FencedError
from surefill_infra.errors import Unavailable
from surefill_matcher.domain import cancellation
from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.domain.orders import CancelReason
from surefill_matcher.store import tables as t
from surefill_matcher.store.command_loop import CommandLoop

RETRY_DELAY_S = 0.2


class DisconnectCancel(NamedTuple):
    id: str
    owner: str
    symbol: str | None

    @classmethod
    def create(cls, owner: str, symbol: str | None) -> "DisconnectCancel":
        return cls(uuid.uuid4().hex, owner, symbol)


async def arm_cancel(commands: CommandLoop, cancel: DisconnectCancel) -> None:
    """Store `cancel`. This is idempotent."""
    await _write_fenced(
        commands, _build_delete([cancel]), t.disconnect_cancels.insert().values(cancel._asdict())
    )


async def disarm_cancels(commands: CommandLoop, cancels: Sequence[DisconnectCancel]) -> None:
    await _write_fenced(commands, _build_delete(cancels))


async def execute_cancels(commands: CommandLoop, cancels: Sequence[DisconnectCancel]) -> None:
    """Retry while this matcher is active. After that, the stored rows are left for the next active one."""
    for operation in (
        partial(_cancel_durably, commands, cancels),
        partial(disarm_cancels, commands, cancels),
    ):
        while not commands.stopped.done():
            try:
                await operation()
                break
            except Unavailable:
                await asyncio.sleep(RETRY_DELAY_S)


async def execute_stored_cancels(commands: CommandLoop) -> None:
    """Run during activation, before any matching: the connections that armed these cancels are closed."""
    rows = await commands.database.read(lambda c: c.execute(select(t.disconnect_cancels)).all())
    if cancels := [DisconnectCancel(*row) for row in rows]:
        await _cancel_durably(commands, cancels)
        await disarm_cancels(commands, cancels)


async def _cancel_durably(commands: CommandLoop, cancels: Sequence[DisconnectCancel]) -> None:
    def cancel_orders(ledger: Ledger) -> None:
        for cancel in cancels:
            cancellation.cancel_owner_orders(ledger, cancel.owner, cancel.symbol, CancelReason.DISCONNECTED)

    await commands.run(cancel_orders)
    await commands.finish_cancels(*(cancel.owner for cancel in cancels))


def _build_delete(cancels: Sequence[DisconnectCancel]) -> Executable:
    return t.disconnect_cancels.delete().where(
        is_in_values(t.disconnect_cancels.c.id, (c.id for c in cancels))
    )


async def _write_fenced(commands: CommandLoop, *statements: Executable) -> None:
    def write(connection: Connection) -> None:
        t.leases.check_fence(connection, commands.fence)
        for statement in statements:
            connection.execute(statement)

    try:
        await commands.database.write(write)
    except FencedError:
        raise Unavailable("another matcher has taken over") from None
