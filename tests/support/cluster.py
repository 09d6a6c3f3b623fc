"""A devnet with the services and proxies that a test starts."""

import asyncio
import itertools
import time
from contextlib import AsyncExitStack

from tests.support.executor import Executor
from tests.support.http_proxy import HttpProxy
from tests.support.kinds import RequestFactory
from tests.support.node_proxy import NodeProxy
from tests.support.service import Matcher
from tests.support.waiting import wait_until

MINE_AFTER_S = 1
"""If the opening no-ops are not mined within this time, mining is assumed to be paused."""


class Cluster(AsyncExitStack):
    """Settings use their environment variable names. Everything it starts is stopped on exit."""

    def __init__(self, directory, net, *, batched, create_store):
        super().__init__()
        self.directory, self.net, self.batched, self.create_store = directory, net, batched, create_store
        self.services, self.request_factory = [], RequestFactory(net)
        self._service_numbers, self._allows_calls = itertools.count(1), False

    async def start_node_proxy(self):
        return await self.enter_async_context(NodeProxy.run_for_upstream(self.net.rpc_url))

    async def start_http_proxy(self, upstream):
        return await self.enter_async_context(HttpProxy.run_for_upstream(upstream))

    async def add_executor(self, *, start=True, calls=False, **settings):
        """Add an executor. With `calls`, it and all later ones accept every kind of `request_factory`."""
        defaults = {
            "PRIVATE_KEY": self.net.executor_keys[0],
            # Test trades can be filled twice, so that a duplicate would show on chain.
            "FILLS_NEVER_REPEAT": "true",
            "BATCHER_ADDRESS": self.net.batcher if self.batched else None,
        }
        self._allows_calls |= calls
        if self._allows_calls:
            defaults |= self.request_factory.build_settings(
                self.directory / "contracts.toml", batched=self.batched
            )
        executor = await self._add_service(Executor, defaults | settings, start)
        if start:
            await self.wait_for_epochs(executor)
        return executor

    async def wait_for_epochs(self, executor):
        """Wait until the executor can sign, and mine the blocks that confirm its opening no-ops."""
        needs_blocks = str(executor.settings.get("CONFIRMATIONS", 1)) != "1"
        deadline = time.monotonic() + MINE_AFTER_S

        async def is_open():
            has_read_history = await executor.has_read_history()
            if not has_read_history and (needs_blocks or time.monotonic() > deadline):
                await asyncio.to_thread(self.net.mine)
            return has_read_history

        await wait_until(is_open)

    async def add_matcher(self, executor_url, *, start=True, **settings):
        defaults = {"EXECUTOR_URL": executor_url, "MARKETS_FILE": self.directory / "markets.toml"}
        return await self._add_service(Matcher, defaults | settings, start)

    async def _add_service(self, service_class, settings, start):
        defaults = {
            "RPC_URL": self.net.rpc_url,
            "CHAIN_ID": self.net.chain_id,
            "MATCHING_ADDRESS": self.net.matching,
            "TRADE_MODULE_ADDRESS": self.net.trade_module,
        }
        if "DATABASE_URL" not in settings:
            defaults["DATABASE_URL"] = self.create_store()
        directory = self.directory / f"{service_class.command}-{next(self._service_numbers)}"
        service = await self.enter_async_context(service_class.create_in(directory, defaults | settings))
        self.services.append(service)
        return await service.start() if start else service
