"""The base of both fault proxies: a loopback server, and a chain of rules in front of an upstream.

A rule is `async def rule(message, forward)`. It may return its own response, or await `forward(message)`.
"""

import asyncio
import functools
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web


class HttpFault(Exception):
    """Ends the HTTP exchange with this response. If `status` is None, the connection is dropped."""

    def __init__(self, status=None, body="", headers=None):
        self.status, self.body, self.headers = status, body, headers


@dataclass(eq=False)
class InstalledRule:
    """An active rule. As a context manager, it is uninstalled at the end of the block."""

    rule: object
    applies: object
    times: float
    hits: int = 0

    def uninstall(self):
        self.times = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.uninstall()


class Proxy:
    def __init__(self, upstream, session):
        self.upstream, self.session = upstream, session
        self.url = None
        self._rules = []

    @classmethod
    @asynccontextmanager
    async def run_for_upstream(cls, upstream):
        """Yield a proxy that runs on the caller's event loop, so no blocking call on that loop may use it."""
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            proxy = cls(upstream, session)
            app = web.Application(client_max_size=2**28)
            app.router.add_route("*", "/{path:.*}", proxy._serve_request)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
            await runner.setup()
            try:
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
                proxy.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
                yield proxy
            finally:
                await runner.cleanup()

    def clear_rules(self):
        self._rules = []

    def _install_rule(self, rule, applies, times):
        installed = InstalledRule(rule, applies, math.inf if times is None else times)
        self._rules = [installed, *(other for other in self._rules if other.hits < other.times)]
        return installed

    async def _apply_rules(self, rules, final_handler, message):
        """Pass `message` through `rules`, newest first, and then to `final_handler`."""
        for index, installed in enumerate(rules):
            if installed.hits < installed.times and installed.applies(message):
                installed.hits += 1
                return await installed.rule(
                    message, functools.partial(self._apply_rules, rules[index + 1 :], final_handler)
                )
        return await final_handler(message)

    async def _serve_request(self, request):
        try:
            return await self._handle_request(request)
        except HttpFault as fault:
            if fault.status:
                return web.Response(status=fault.status, text=fault.body, headers=fault.headers)
        except (aiohttp.ClientError, ConnectionError):
            pass
        if request.transport:
            request.transport.abort()
        return web.Response()


def return_status(status, body=""):
    """Respond with this HTTP `status` and `body`, without forwarding the request."""

    async def rule(message, forward):
        raise HttpFault(status, body)

    return rule


def drop_connection():
    return return_status(None)


def apply_after_forwarding(fault):
    """Forward the request, so that it takes effect, and then apply `fault` to the response."""

    async def rule(message, forward):
        reply = await forward(message)

        async def return_reply(_):
            return reply

        return await fault(message, return_reply)

    return rule


def delay_request(seconds):
    async def rule(message, forward):
        await asyncio.sleep(seconds)
        return await forward(message)

    return rule


class RequestGate:
    """Holds messages until `deliver()` or `discard()`, even if their sender disconnects or dies."""

    def __init__(self):
        self.held = []
        self._should_deliver = False
        self._released = asyncio.Event()

    async def __call__(self, message, forward):
        self.held.append(message)
        await self._released.wait()
        if not self._should_deliver:
            raise HttpFault
        return await forward(message)

    def deliver(self):
        self._should_deliver = True
        self._released.set()

    def discard(self):
        self._released.set()
