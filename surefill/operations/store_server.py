"""Serve a stopped service's read API in this process, on its read-only store."""

import secrets
from contextlib import AsyncExitStack

from aiohttp import web
from pydantic import SecretStr

from surefill.operations.settings import ServiceName
from surefill_executor.api.reads import build_read_routes
from surefill_executor.journal import tables
from surefill_infra.alerts import Alerts
from surefill_infra.db import Database
from surefill_infra.errors import SetupError
from surefill_infra.http import build_application
from surefill_infra.settings import ServiceSettings
from surefill_matcher.api.report_routes import ReportApi
from surefill_matcher.store import SCHEMA as MATCHER_SCHEMA

SCHEMAS = {"executor": tables.SCHEMA, "matcher": MATCHER_SCHEMA}


async def open_read_only(stack: AsyncExitStack, service: ServiceName, url: str) -> Database | None:
    """Return None if `url` has no store of `service`, or a journal that no executor has bound to a chain."""
    try:
        store = await Database.open(url, SCHEMAS[service], read_only=True)
    except SetupError as error:
        if f"holds no {service} store" in str(error):
            return None
        raise
    stack.push_async_callback(store.close)
    if service == "executor" and not await store.read(lambda c: c.execute(tables.journal.select()).first()):
        return None
    return store


async def serve_store(stack: AsyncExitStack, service: ServiceName, store: Database) -> tuple[str, str]:
    """Listen on a free loopback port. Return its URL, and a token that keeps other local users out."""
    routes = (
        ReportApi(lambda: store).build_routes() if service == "matcher" else await build_read_routes(store)
    )
    token = secrets.token_urlsafe()
    settings = ServiceSettings.model_construct(
        api_token=SecretStr(secrets.token_urlsafe()), operator_tokens=[SecretStr(f"cli:{token}")]
    )
    runner = web.AppRunner(build_application(service, routes, settings, Alerts(service)), access_log=None)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}", token
