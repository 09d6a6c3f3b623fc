"""A typed matcher client for one trader. It takes amounts in whole units and returns them as integers.

async with MatcherClient("http://127.0.0.1:8080", key=key, subaccount_id=2) as client:
    order = await client.place("BASE-QUOTE", "buy", price="100.5", size="2")
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import aiohttp
from pydantic import BaseModel

from surefill_contracts.derive import eip712
from surefill_contracts.derive.match import Action, TradeData
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import from_hex, parse_address, to_hex
from surefill_infra.http import client as http
from surefill_infra.tasks import cancel_tasks, spawn_task
from surefill_matcher.domain.amounts import from_text
from surefill_matcher.domain.candles import Interval
from surefill_matcher.domain.checks import DATA_FIELD
from surefill_matcher.domain.markets import WHOLE_BPS, Market
from surefill_matcher.domain.orders import TimeInForce
from surefill_matcher.interface import messages, wire
from surefill_matcher.interface.client_socket import Connection, Refused, Unknown

__all__ = ["MatcherClient", "Refused", "Unknown"]

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)
Units = str | int | Decimal

TIMEOUT_S = 30
ORDER_TTL_S = 7 * 86400
MESSAGE_TTL_S = 300
MARKETS_TTL_S = 10
ARM_TIMEOUT_S = 8


class MatcherClient(http.JsonClient):
    """`key` signs. Pass `owner` too if it is a session key, or `wallet` if it signs for an ERC-1271 owner."""

    def __init__(
        self,
        url: str,
        *,
        key: str | Key | None = None,
        subaccount_id: int = 0,
        owner: str | None = None,
        wallet: str | None = None,
    ) -> None:
        self._subaccount_id = subaccount_id
        self._key = Key(from_hex(key)) if isinstance(key, str) else key
        self._signer = parse_address(wallet) if wallet else self._key.address if self._key else ""
        self.owner = parse_address(owner) if owner else self._signer
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_S))
        super().__init__(url, timeout_s=TIMEOUT_S, session=session)
        self._venue: wire.Markets | None = None
        self._markets: dict[str, Market] = {}
        self._markets_expire_at = 0.0
        self._markets_task: asyncio.Task[wire.Markets] | None = None
        self._domain = b""
        self._last_nonce = 0
        self._armed: list[tuple[asyncio.Event, asyncio.Task[None]]] = []

    async def place(
        self, symbol: str, side: wire.Side, *, price: Units, size: Units, **options: Any
    ) -> wire.Order:
        """Sign and submit an order. `options` are passed to `sign`."""
        return await self._sign_and_submit(self.submit, symbol, side, price=price, size=size, **options)

    async def sign(
        self,
        symbol: str,
        side: wire.Side,
        *,
        price: Units,
        size: Units,
        post_only: bool = False,
        time_in_force: TimeInForce = "gtc",
        expiry: int | None = None,
        worst_fee: Units | None = None,
        nonce: int | None = None,
        order_id: str | None = None,
    ) -> wire.OrderRequest:
        """Sign an order. `expiry` defaults to a week from now, and `worst_fee` to the market's fee."""
        if side not in ("buy", "sell"):
            raise ValueError(f"side must be buy or sell, not {side!r}")
        venue, market = await self._resolve_market(symbol)
        bps = max(market.maker_fee_bps, market.taker_fee_bps)
        terms = TradeData(
            asset=market.asset,
            sub_id=market.sub_id,
            limit_price=from_text(price),
            desired_amount=from_text(size),
            worst_fee=-(-from_text(price) * bps // WHOLE_BPS) if worst_fee is None else from_text(worst_fee),
            recipient_id=self._subaccount_id,
            is_bid=side == "buy",
        )
        action = Action(
            subaccount_id=self._subaccount_id,
            nonce=self._generate_nonce() if nonce is None else nonce,
            module=market.module or venue.trade_module_address,
            data=terms.encode(),
            expiry=int(time.time()) + ORDER_TTL_S if expiry is None else expiry,
            owner=self.owner,
            signer=self._signer,
        )
        return wire.OrderRequest(
            action_json=action,
            signature=self._sign_digest(eip712.action_digest(self._domain, action)),
            order_id=order_id,
            post_only=post_only,
            time_in_force=time_in_force,
        )

    async def submit(self, request: wire.OrderRequest) -> wire.Order:
        await self._wait_until_armed()
        return (await self._request_model("/v1/orders", wire.Placed, request)).order

    async def replace(self, order: wire.Order, *, price: Units, size: Units, **options: Any) -> wire.Replaced:
        """Atomically cancel `order` and place one with the same market, side and `post_only`."""
        options = {"post_only": order.post_only} | options
        submit = partial(self.submit_replace, order)
        return await self._sign_and_submit(
            submit, order.symbol, order.side, price=price, size=size, **options
        )

    async def submit_replace(self, order: wire.Order, request: wire.OrderRequest) -> wire.Replaced:
        await self._wait_until_armed()
        return await self._request_model(
            "/v1/orders/replace", wire.Replaced, await self._build_replace_request(order, request)
        )

    async def batch(
        self,
        *,
        cancels: Iterable[wire.Order] = (),
        replaces: Iterable[tuple[wire.Order, wire.OrderRequest]] = (),
        orders: Iterable[wire.OrderRequest] = (),
    ) -> wire.BatchResult:
        """Send one request, applied in one commit. A failed item has an `ItemRefusal` at its index."""
        request = wire.BatchRequest(
            cancels=[await self._build_cancel_request(order) for order in cancels],
            replaces=[await self._build_replace_request(order, new_order) for order, new_order in replaces],
            orders=list(orders),
        )
        if request.replaces or request.orders:
            await self._wait_until_armed()
        result = await self._request_model("/v1/orders/batch", wire.BatchResult, request)
        for item in (*result.replaces, *result.orders):
            if isinstance(item, wire.ItemRefusal):
                self._invalidate_markets(item.field)
        return result

    async def cancel(self, order: wire.Order) -> wire.Order:
        request = await self._build_cancel_request(order)
        return (await self._request_model("/v1/orders/cancel", wire.Cancelled, request)).order or order

    async def cancel_all(self, symbol: str | None = None) -> int:
        """Cancel the orders in `symbol`, or in all markets, and return how many were open."""
        nonce, expiry, symbol = (
            self._generate_nonce(),
            int(time.time()) + MESSAGE_TTL_S,
            symbol and symbol.strip(),
        )
        digest = messages.hash_cancel_all(await self._fetch_separator(), self.owner, nonce, expiry, symbol)
        request = wire.CancelRequest(
            owner_address=self.owner,
            nonce=nonce,
            signature=self._sign_digest(digest),
            all=True,
            expiry=expiry,
            symbol=symbol,
        )
        return (await self._request_model("/v1/orders/cancel", wire.Cancelled, request)).cancelled

    @contextlib.asynccontextmanager
    async def cancel_on_disconnect(
        self, symbol: str | None = None, *, timeout_s: int = 10
    ) -> AsyncIterator[None]:
        """Cancel the owner's orders whenever this block's connection is lost, and when the block exits.

        The client reconnects automatically. Until it has, new orders wait, so that none rests unprotected.
        """
        command = wire.Command(op="cancel_on_disconnect", symbol=symbol, timeout_s=timeout_s)
        armed = asyncio.Event()
        connection = Connection(self._session, self._url, lambda: command, self._build_sign_in, timeout_s / 2)

        async def track_connection() -> None:
            async for notice in connection.receive_messages():
                (armed.set if notice else armed.clear)()

        connection_task = asyncio.create_task(track_connection())
        self._armed.append((armed, connection_task))
        try:
            await self._wait_until_armed()
            yield
        finally:
            self._armed.remove((armed, connection_task))
            try:
                # The matcher cancels before it acknowledges the close, so no later order is cancelled.
                if armed.is_set():
                    await connection.close()
                    await asyncio.wait([connection_task], timeout=ARM_TIMEOUT_S)
            finally:
                await cancel_tasks(connection_task)

    async def order(self, order_id: str) -> wire.Order:
        headers = await self._build_owner_header() if self._key else None
        return await self._request_model(
            f"/v1/orders/{quote(order_id, safe='')}", wire.Order, headers=headers
        )

    async def orders(
        self,
        symbol: str | None = None,
        *,
        status: Literal["open"] | None = None,
        limit: int = 100,
        cursor: int | None = None,
    ) -> wire.Orders:
        """Return a page of the owner's orders, newest first."""
        query = {"symbol": symbol, "status": status, "limit": limit, "cursor": cursor}
        return await self._request_model(
            "/v1/orders", wire.Orders, headers=await self._build_owner_header(), query=query
        )

    async def fills(
        self, symbol: str | None = None, *, limit: int = 100, cursor: int | None = None
    ) -> wire.Fills:
        """Return a page of the owner's fills, newest first."""
        query = {"symbol": symbol, "limit": limit, "cursor": cursor}
        return await self._request_model(
            "/v1/fills", wire.Fills, headers=await self._build_owner_header(), query=query
        )

    async def book(self, symbol: str, *, depth: int | None = None) -> wire.Book:
        return await self._request_model("/v1/book", wire.Book, query={"symbol": symbol, "depth": depth})

    async def trades(
        self, symbol: str | None = None, *, limit: int = 100, before_trade_id: int | None = None
    ) -> wire.Trades:
        query = {"symbol": symbol, "limit": limit, "before_trade_id": before_trade_id}
        return await self._request_model("/v1/trades", wire.Trades, query=query)

    async def ticker(self, symbol: str) -> wire.Ticker:
        return await self._request_model("/v1/ticker", wire.Ticker, query={"symbol": symbol})

    async def candles(
        self, symbol: str, interval: Interval = "1m", *, limit: int = 100, before: int | None = None
    ) -> wire.Candles:
        query = {"symbol": symbol, "interval": interval, "limit": limit, "before": before}
        return await self._request_model("/v1/candles", wire.Candles, query=query)

    async def markets(self) -> wire.Markets:
        """Fetch the markets. Concurrent calls share one request."""
        if self._markets_task is None or self._markets_task.done():
            self._markets_task = spawn_task(self._request_model("/v1/markets", wire.Markets))
        if (venue := await asyncio.shield(self._markets_task)) is not self._venue:
            self._venue, self._markets = venue, {market.symbol.upper(): market for market in venue.markets}
            self._markets_expire_at = time.monotonic() + MARKETS_TTL_S
            self._domain = eip712.domain_separator(venue.chain_id, venue.matching_address)
        return venue

    async def stream(
        self, channel: wire.Channel, symbol: str | None = None, *, since_seq: int | None = None
    ) -> AsyncGenerator[wire.Message, None]:
        """Yield messages, reconnecting indefinitely. If it cannot resume, it yields a new snapshot."""

        def build_subscribe() -> wire.Command:
            return wire.Command(op="subscribe", channel=channel, symbol=symbol, since_seq=since_seq)

        sign_in = self._build_sign_in if channel == "orders" else None
        async with contextlib.aclosing(
            Connection(self._session, self._url, build_subscribe, sign_in).receive_messages()
        ) as incoming:
            async for message in incoming:
                if isinstance(message, wire.Message):
                    since_seq = message.seq
                    if message.type != "resumed":
                        yield message

    async def _sign_and_submit(
        self, submit: Callable[[wire.OrderRequest], Awaitable[T]], symbol: str, side: wire.Side, **terms: Any
    ) -> T:
        """If the order is rejected and its market has changed since it was signed, sign it once more."""
        _, market = await self._resolve_market(symbol)
        try:
            return await submit(await self.sign(symbol, side, **terms))
        except Refused as error:
            if error.field != DATA_FIELD or (await self._resolve_market(symbol))[1] == market:
                raise
        return await submit(await self.sign(symbol, side, **terms))

    async def _resolve_market(self, symbol: str) -> tuple[wire.Markets, Market]:
        venue, name = self._venue, symbol.strip().upper()
        if venue is None or name not in self._markets or time.monotonic() > self._markets_expire_at:
            venue = await self.markets()
        if name not in self._markets:
            raise ValueError(f"symbol must be one of {', '.join(m.symbol for m in venue.markets)}")
        return venue, self._markets[name]

    def _invalidate_markets(self, rejected_field: str | None) -> None:
        if rejected_field == DATA_FIELD:
            self._markets_expire_at = 0

    async def _build_cancel_request(self, order: wire.Order) -> wire.CancelRequest:
        signature = self._sign_digest(
            messages.hash_cancel(await self._fetch_separator(), self.owner, order.nonce)
        )
        return wire.CancelRequest(owner_address=self.owner, nonce=order.nonce, signature=signature)

    async def _build_replace_request(
        self, order: wire.Order, new_order: wire.OrderRequest
    ) -> wire.ReplaceRequest:
        signature = (await self._build_cancel_request(order)).signature
        return wire.ReplaceRequest(**vars(new_order), cancel_nonce=order.nonce, cancel_signature=signature)

    async def _build_owner_header(self) -> dict[str, str]:
        expiry = int(time.time()) + 3600
        signature = self._sign_digest(
            messages.hash_read_orders(await self._fetch_separator(), self.owner, expiry)
        )
        return {wire.OWNER_HEADER: f"{self.owner}:{expiry}:{to_hex(signature)}"}

    async def _build_sign_in(self, challenge: bytes) -> wire.Command:
        digest = messages.hash_sign_in(await self._fetch_separator(), self.owner, challenge)
        return wire.Command(op="sign_in", owner_address=self.owner, signature=self._sign_digest(digest))

    async def _wait_until_armed(self) -> None:
        for armed, connection_task in list(self._armed):
            if not armed.is_set():
                wait_task = asyncio.create_task(armed.wait())
                try:
                    tasks = (wait_task, connection_task)
                    await asyncio.wait(tasks, timeout=ARM_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    wait_task.cancel()
            if connection_task.done() and not connection_task.cancelled():
                connection_task.result()
            if not armed.is_set():
                raise Unknown("the connection of cancel_on_disconnect is down")

    async def _request_model(
        self,
        path: str,
        model: type[Model],
        body: BaseModel | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Model:
        """Every request is idempotent, so retry for long enough to outlast a standby's takeover."""
        method = "POST" if body else "GET"
        response = await self._retry_while_unknown(
            lambda: self._send_request(method, path, model, body, query=query, headers=headers)
        )
        if isinstance(response, http.Unknown):
            raise Unknown(response.cause)
        if isinstance(response, http.Refused):
            self._invalidate_markets(response.field)
            raise Refused(response.status, response.error, response.field)
        return response

    async def _fetch_separator(self) -> bytes:
        if not self._domain:
            await self.markets()
        return self._domain

    def _sign_digest(self, digest: bytes) -> bytes:
        if self._key is None:
            raise ValueError("this client has no key to sign with")
        return self._key.sign(digest)

    def _generate_nonce(self) -> int:
        self._last_nonce = max(self._last_nonce + 1, time.time_ns())
        return self._last_nonce
