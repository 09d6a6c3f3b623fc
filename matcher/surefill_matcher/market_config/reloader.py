"""Applies changes to `MARKETS_FILE` while the matcher runs. An invalid file changes nothing."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import structlog
from sqlalchemy import Connection, select

from surefill_infra.alerts import Alerts
from surefill_infra.db import is_in_values
from surefill_infra.errors import SetupError
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.domain import market_changes
from surefill_matcher.domain.errors import ConflictError, RejectionError
from surefill_matcher.domain.markets import Market
from surefill_matcher.market_config.loader import load_markets
from surefill_matcher.store import tables as t

log = structlog.get_logger()

POLL_INTERVAL_S = 0.5
ALERT = "markets_file_refused"


class MarketReloader:
    def __init__(self, file: Path, exchange: Exchange, alerts: Alerts) -> None:
        self._file, self._exchange, self._alerts = file, exchange, alerts
        self._last_content: bytes | None = None
        self._loaded: tuple[bytes | None, Mapping[str, Market]] = b"", {}

    async def step(self) -> None:
        await asyncio.sleep(POLL_INTERVAL_S)
        previous_content, self._last_content = self._last_content, None
        with contextlib.suppress(OSError):
            self._last_content = self._file.expanduser().read_bytes()
        if self._last_content != previous_content:
            return  # It may still be being written.
        try:
            if self._last_content != self._loaded[0] or not self._last_content:
                self._loaded = self._last_content, load_markets(self._file, self._exchange.chain.modules)
            await self._apply_markets(self._loaded[1])
        except (SetupError, RejectionError) as error:
            self._alerts.raise_alert(ALERT, "markets", f"{error}; the earlier markets stay in force")
        else:
            self._alerts.clear_alert(ALERT, "markets")

    async def _apply_markets(self, markets: Mapping[str, Market]) -> None:
        exchange, commands = self._exchange, self._exchange.commands
        if commands and commands.ledger.markets != markets:
            # A matcher that took over while the file changed has the older list in its ledger.
            exchange.set_markets(commands.ledger.markets)
            await commands.run(partial(market_changes.apply_markets, markets=markets))
        elif exchange.markets == markets:
            return
        elif not commands and (removed := market_changes.find_removed_symbols(exchange.markets, markets)):
            await exchange.database.read(partial(_check_no_live_orders, symbols=removed))
        exchange.set_markets(markets)
        log.info("markets_changed", markets=len(markets))


def _check_no_live_orders(connection: Connection, symbols: set[str]) -> None:
    """A standby that removed a market with live orders could not take over."""
    query = select(t.orders.c.symbol).where(t.IS_LIVE, is_in_values(t.orders.c.symbol, symbols)).limit(1)
    if symbol := connection.scalar(query):
        raise ConflictError(f"{symbol} still has orders; list it again, with closed = true to cancel them")
