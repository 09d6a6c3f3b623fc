"""Connect to the services and the nodes. A service that is down is replaced by its read API on its store."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import aiohttp
from pydantic import BaseModel

from surefill.operations.settings import OperatorSettings, ServiceName
from surefill_executor.interface.client import ExecutorClient
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.evm.rpc import Nodes
from surefill_infra.http.client import JsonClient
from surefill_matcher.interface.operator_client import MatcherOperatorClient
from surefill_matcher.interface.wire import Health

if TYPE_CHECKING:
    from surefill_infra.db import Database

Source = Literal["service", "store"]
Client = TypeVar("Client", bound=JsonClient)
Model = TypeVar("Model", bound=BaseModel)

HEALTH_TIMEOUT_S = 5
REQUEST_TIMEOUT_S = 30


class _ExecutorHealth(BaseModel):
    service: Literal["executor"]
    """Required here, unlike in the wire model, so that no other program's reply passes."""


class Connections(AsyncExitStack):
    """Closes every connection that it opens. Store modules are imported late, since SQLAlchemy is slow."""

    def __init__(self, settings: OperatorSettings) -> None:
        super().__init__()
        self.settings = settings
        self.sources: dict[ServiceName, Source] = {}
        """Where `open_journal` and `open_books` found each service's data."""

    async def connect_executor(self) -> ExecutorClient:
        """Return a client of the running executor, or raise `Unavailable`."""
        url, token = self.settings.get_url_and_token(self.settings.executor_url)
        await _fetch_health("executor", url, _ExecutorHealth)
        return await self.enter_async_context(ExecutorClient(url, token, timeout_s=REQUEST_TIMEOUT_S))

    async def connect_matcher(self) -> tuple[MatcherOperatorClient, Health]:
        """Return a client of the running matcher and its health, or raise `Unavailable`."""
        if not self.settings.matcher_url:
            raise Unavailable("MATCHER_URL says that there is no matcher")
        url, token = self.settings.get_url_and_token(self.settings.matcher_url)
        health = await _fetch_health("matcher", url, Health)
        client = MatcherOperatorClient(url, token, timeout_s=REQUEST_TIMEOUT_S)
        return await self.enter_async_context(client), health

    async def open_journal(self) -> ExecutorClient:
        """Return a client of the running executor, or else of its read API served on its store."""
        try:
            executor, self.sources["executor"] = await self.connect_executor(), "service"
            return executor
        except Unavailable as outage:
            if offline := await self._serve_store("executor", ExecutorClient):
                return offline
            raise Unavailable(f"{outage}, and DATABASE_URL names no journal to read instead") from None

    async def open_books(self) -> MatcherOperatorClient | None:
        """Like `open_journal`, for the matcher. Return None if nothing indicates that there is one."""
        if not self.settings.matcher_url:
            return None
        try:
            (matcher, _), self.sources["matcher"] = await self.connect_matcher(), "service"
            return matcher
        except Unavailable as outage:
            offline = await self._serve_store("matcher", MatcherOperatorClient)
            if offline or not self.expects_matcher:
                return offline
            raise Unavailable(f"{outage}, and MATCHER_DATABASE_URL names no store to read instead") from None

    async def _serve_store(self, service: ServiceName, client_type: type[Client]) -> Client | None:
        if (store := await self.open_store(service)) is None:
            return None
        from surefill.operations.store_server import serve_store

        url, token = await serve_store(self, service, store)
        self.sources[service] = "store"
        client = client_type(url, token, timeout_s=REQUEST_TIMEOUT_S)
        self.push_async_callback(client.close)
        return client

    @property
    def expects_matcher(self) -> bool:
        configured = {"matcher_url", "matcher_database_url"} & self.settings.model_fields_set
        return bool(configured and self.settings.matcher_url)

    def find_store_url(self, service: ServiceName) -> str | None:
        """Return the configured URL. The default file may be stale, so it is used only if there is none."""
        override = self.settings.matcher_database_url if service == "matcher" else None
        if url := override or self.settings.database_url:
            return url.get_secret_value()
        return f"sqlite:///{service}.db" if Path(f"{service}.db").exists() else None

    async def open_store(self, service: ServiceName) -> "Database | None":
        """Open the store of `service` read-only. Return None if it does not exist."""
        if (url := self.find_store_url(service)) is None:
            return None
        from surefill.operations.store_server import open_read_only

        return await open_read_only(self, service, url)

    async def connect_nodes(self) -> Nodes:
        if not self.settings.rpc_url:
            raise SetupError("RPC_URL: not set")
        nodes = Nodes.from_urls(self.settings.rpc_url)
        self.push_async_callback(nodes.close)
        if self.settings.chain_id:
            await nodes.verify_chain_id(self.settings.chain_id)
        return nodes


async def _fetch_health(service: ServiceName, url: str, model: type[Model]) -> Model:
    """Request `/healthz` without a token, since another program may be listening on a default port."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=HEALTH_TIMEOUT_S)) as session,
            session.get(f"{url}/healthz", allow_redirects=False) as response,
        ):
            cause = f"HTTP {response.status}" if response.status != 200 else "something else does"
            return model.model_validate_json(await response.read())
    except TimeoutError:
        cause = f"timed out after {HEALTH_TIMEOUT_S} s"
    except (aiohttp.ClientError, OSError):
        cause = "no connection"
    except ValueError:
        pass
    raise Unavailable(f"no {service} answers at {service.upper()}_URL ({cause})")
