"""Starts the matcher: as an HTTP service, or embedded in another program with no listening socket."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from surefill_executor.interface.client import ExecutorClient
from surefill_infra import service
from surefill_infra.alerts import Alerts
from surefill_infra.db import Database
from surefill_infra.evm.rpc import Nodes
from surefill_infra.http import build_application, serve_application
from surefill_infra.tasks import cancel_tasks, run_with_backoff
from surefill_matcher.api.cors import allow_origins
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.api.routes import Api
from surefill_matcher.background.leader_election import LeaderElection
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.market_config.loader import load_markets
from surefill_matcher.market_config.reloader import MarketReloader
from surefill_matcher.settings import MatcherSettings
from surefill_matcher.store import SCHEMA
from surefill_matcher.store.binding import bind_store
from surefill_matcher.store.recovery import suspend_orders


@contextlib.asynccontextmanager
async def run_matcher(
    settings: MatcherSettings, nodes: Nodes, executor: ExecutorClient, alerts: Alerts
) -> AsyncIterator[Exchange]:
    """Raise `SetupError` or `Unavailable` if startup fails. Once cancelled, write nothing more."""
    markets = load_markets(settings.markets_file, settings.trade_module_address)
    chain = await ChainReader.connect(settings, nodes)

    async def open_store() -> Database:
        url = settings.get_store_url("matcher", local=chain.profile.local)
        database = await Database.open(url, SCHEMA, on_stale=suspend_orders)
        try:
            await bind_store(database, chain)
        except BaseException:
            await database.close()
            raise
        chain.now = database.now
        return database

    async with contextlib.AsyncExitStack() as stack:
        exchange = Exchange(markets, chain, await open_store())
        stack.push_async_callback(lambda: exchange.database.close())
        election = LeaderElection(settings, exchange, executor, alerts, open_store)
        stack.push_async_callback(election.step_down)
        await election.try_to_activate()
        election_task = asyncio.create_task(run_with_backoff("election", election.step, alerts))
        reloader = MarketReloader(settings.markets_file, exchange, alerts)
        reload_task = asyncio.create_task(run_with_backoff("markets", reloader.step, alerts))
        try:
            yield exchange
        finally:
            await cancel_tasks(election_task, reload_task)
        await election.release_leadership()


@contextlib.asynccontextmanager
async def serve_matcher(settings: MatcherSettings, alerts: Alerts) -> AsyncIterator[Exchange]:
    token = settings.api_token.get_secret_value() if settings.api_token else None
    async with contextlib.AsyncExitStack() as stack:
        nodes = Nodes.from_urls(settings.rpc_url)
        stack.push_async_callback(nodes.close)
        url, timeout_s = settings.executor_url.get_secret_value(), settings.executor_timeout
        executor = await stack.enter_async_context(
            ExecutorClient(url, token, timeout_s=timeout_s, retry_pauses_s=(), keep_position=False)
        )
        exchange = await stack.enter_async_context(run_matcher(settings, nodes, executor, alerts))

        async def close_streams() -> None:
            exchange.streams.close("this matcher is stopping")

        app = build_application("matcher", Api(settings, exchange, alerts).build_routes(), settings, alerts)
        allow_origins(app, settings)
        async with serve_application(app, settings, close_streams):
            yield exchange


def main() -> None:
    """Run until SIGTERM or SIGINT. Raise `SetupError` for invalid settings."""
    settings = MatcherSettings.load()
    service.run_service("matcher", settings, partial(serve_matcher, settings))
