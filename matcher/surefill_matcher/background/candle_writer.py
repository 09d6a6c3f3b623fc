"""Updates the candles after trades are booked or reversed, in separate commits."""

import asyncio

from surefill_matcher.domain.ledger import Ledger
from surefill_matcher.store import candles
from surefill_matcher.store.command_loop import CommandLoop

UPDATE_INTERVAL_S = 0.5
PAGE_DELAY_S = 0.05


class CandleWriter:
    def __init__(self, commands: CommandLoop) -> None:
        self._database, self._last_trade_id = commands.database, commands.ledger.last_trade_id
        self._is_outdated = asyncio.Event()
        self._is_outdated.set()
        commands.listeners.append(self._on_commit)

    async def step(self) -> None:
        await self._is_outdated.wait()
        self._is_outdated.clear()
        has_more = True
        try:
            has_more = await self._database.write(candles.update_candles)
        finally:
            if has_more:
                self._is_outdated.set()
        await asyncio.sleep(PAGE_DELAY_S if has_more else UPDATE_INTERVAL_S)

    def _on_commit(self, ledger: Ledger) -> None:
        if ledger.last_trade_id != self._last_trade_id or ledger.changes.audit:
            self._last_trade_id = ledger.last_trade_id
            self._is_outdated.set()
