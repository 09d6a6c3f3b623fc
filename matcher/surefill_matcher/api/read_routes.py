"""Read routes for traders. A handler's docstring is its description in OpenAPI."""

from collections.abc import Awaitable, Callable
from functools import partial

import orjson
from aiohttp import web
from pydantic import BaseModel
from sqlalchemy import Connection

from surefill_contracts.derive.eip712 import action_digest
from surefill_executor.interface.wire import Id
from surefill_infra.evm.values import to_hex
from surefill_infra.http import Access, HttpError, HttpRequest, HttpRoute, build_response
from surefill_matcher.api.errors import translate_rejections
from surefill_matcher.api.exchange import Exchange, check_expires_within
from surefill_matcher.api.streams import ORDERS_PER_PAGE, encode_message
from surefill_matcher.domain.orders import Order
from surefill_matcher.interface import messages, wire
from surefill_matcher.interface.wire import OWNER_HEADER
from surefill_matcher.read_model import history, reports, views
from surefill_matcher.store import loading

MAX_PROOF_TTL_S = 86400


class _OrderPath(BaseModel):
    order_id: Id


class ReadApi:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def build_routes(self) -> list[HttpRoute]:
        get = partial(HttpRoute, method="GET", access=Access.PUBLIC)
        get_owned = partial(get, headers=(OWNER_HEADER,))
        return [
            get_owned(
                path="/v1/orders",
                handler=self.list_orders,
                query=wire.OrdersQuery,
                response_model=wire.Orders,
            ),
            get_owned(path="/v1/orders/{order_id}", handler=self.get_order, response_model=wire.Order),
            get_owned(
                path="/v1/fills", handler=self.list_fills, query=wire.FillsQuery, response_model=wire.Fills
            ),
            get(path="/v1/book", handler=self.get_book, query=wire.BookQuery, response_model=wire.Book),
            get(
                path="/v1/trades",
                handler=self.list_trades,
                query=wire.TradesQuery,
                response_model=wire.Trades,
            ),
            get(
                path="/v1/ticker", handler=self.get_ticker, query=wire.TickerQuery, response_model=wire.Ticker
            ),
            get(
                path="/v1/candles",
                handler=self.list_candles,
                query=wire.CandlesQuery,
                response_model=wire.Candles,
            ),
        ]

    async def get_order(self, request: HttpRequest) -> web.Response:
        """Return one order. An order with a custom id needs the owner header until it has traded."""
        order_id = request.parse_path(_OrderPath).order_id

        def read_order(connection: Connection, owner: str | None) -> wire.Order:
            for order in loading.read_orders(connection, ids=[order_id]):
                if order.owner == owner or self._is_public(order):
                    return views.build_order(order)
            problem = (
                f"belongs to no order, or to one that has not traded and needs its {OWNER_HEADER} header"
            )
            raise HttpError(404, problem, field="order_id")

        try:
            return await self._read_paced("order", partial(read_order, owner=None))
        except HttpError:
            if OWNER_HEADER not in request.request.headers:
                raise
        return await self._read_paced(
            "order", partial(read_order, owner=await self._authenticate_owner(request))
        )

    async def list_orders(self, request: HttpRequest) -> web.Response:
        """List the owner's orders, newest first. A page may be short: read until `next_cursor` is null."""
        query = request.parse_query(wire.OrdersQuery)
        symbol, owner = self._resolve_optional_symbol(query.symbol), await self._authenticate_owner(request)

        def read_page(connection: Connection, page_query: wire.OrdersQuery) -> tuple[list[bytes], int | None]:
            orders, cursor = history.read_orders(connection, owner, symbol, page_query)
            return [encode_message(views.build_order(order)) for order in orders], cursor

        encoded, cursor = list[bytes](), query.cursor
        async with self._exchange.pacer.get_owner_lock(owner, "history"):
            for start in range(0, query.limit, ORDERS_PER_PAGE):
                page_query = query.model_copy(
                    update={"limit": min(ORDERS_PER_PAGE, query.limit - start), "cursor": cursor}
                )
                read = partial(self._exchange.database.read, partial(read_page, page_query=page_query))
                page, cursor = await self._exchange.pacer.run("history", read)
                encoded += page
                if cursor is None:
                    break
        body = b'{"orders":[%b],"next_cursor":%b}' % (b",".join(encoded), orjson.dumps(cursor))
        return web.Response(body=body, content_type="application/json")

    async def list_fills(self, request: HttpRequest) -> web.Response:
        """List the owner's fills, newest first. A page may be short: read until `next_cursor` is null."""
        query = request.parse_query(wire.FillsQuery)
        symbol, owner = self._resolve_optional_symbol(query.symbol), await self._authenticate_owner(request)
        return await self._read_paced(
            "history", partial(history.read_fills, owner=owner, symbol=symbol, query=query)
        )

    async def get_book(self, request: HttpRequest) -> web.Response:
        """Return the free amounts by price, best first."""
        query = request.parse_query(wire.BookQuery)
        symbol = self._exchange.resolve_symbol(query.symbol)

        async def build_response() -> web.Response:
            return web.Response(
                body=self._get_book_json(symbol, query.depth), content_type="application/json"
            )

        return await self._exchange.pacer.run("book", build_response)

    async def list_trades(self, request: HttpRequest) -> web.Response:
        """List the trades that have settled on chain, newest first."""
        query = request.parse_query(wire.TradesQuery)
        symbol, before = self._resolve_optional_symbol(query.symbol), query.before_trade_id
        read_page = partial(reports.read_trades, symbol=symbol, limit=query.limit, before=before)
        return await self._read_paced("trades", read_page)

    async def get_ticker(self, request: HttpRequest) -> web.Response:
        """Return the best prices, the last trade's price, and statistics of the last 24 hours."""
        symbol = self._exchange.resolve_symbol(request.parse_query(wire.TickerQuery).symbol)

        def read_ticker(connection: Connection) -> wire.Ticker:
            day, last_price = history.read_last_day(connection, symbol, self._exchange.database.now())
            top_of_book = wire.Book.model_validate_json(self._get_book_json(symbol, 1))
            is_halted = self._exchange.require_active().ledger.backoffs.is_halted(symbol)
            return views.build_ticker(top_of_book, day, last_price, halted=is_halted)

        return await self._read_paced("candles", read_ticker)

    async def list_candles(self, request: HttpRequest) -> web.Response:
        """List candles, newest first. An interval with no trades has no candle."""
        query = request.parse_query(wire.CandlesQuery)
        symbol = self._exchange.resolve_symbol(query.symbol)
        return await self._read_paced("candles", partial(history.read_candles, symbol=symbol, query=query))

    def _read_paced(self, kind: str, unit: Callable[[Connection], BaseModel]) -> Awaitable[web.Response]:
        async def read() -> web.Response:
            return build_response(await self._exchange.database.read(unit))

        return self._exchange.pacer.run(kind, read)

    def _get_book_json(self, symbol: str, depth: int) -> bytes:
        self._exchange.require_active()
        return self._exchange.streams.books.get_json(symbol, depth)

    def _resolve_optional_symbol(self, symbol: str | None) -> str | None:
        return symbol and self._exchange.resolve_symbol(symbol)

    def _is_public(self, order: Order) -> bool:
        """An order that has traded is public on chain, and a caller with its digest knows all its terms."""
        return order.filled > order.filled_before or order.id == to_hex(
            action_digest(self._exchange.chain.separator, order.signed.action)
        )

    @translate_rejections()
    async def _authenticate_owner(self, request: HttpRequest) -> str:
        parts = request.request.headers.get(OWNER_HEADER, "").split(":")
        if len(parts) != len(wire.OwnerProof.model_fields):
            raise HttpError(401, "must be owner_address:expiry:signature", field=OWNER_HEADER)
        try:
            proof = request.validate_values(
                wire.OwnerProof, dict(zip(wire.OwnerProof.model_fields, parts, strict=True))
            )
        except HttpError as error:
            raise error.prefix_field(OWNER_HEADER) from None
        exchange, owner = self._exchange, proof.owner_address
        now = exchange.database.now()
        check_expires_within(proof.expiry, MAX_PROOF_TTL_S, now, f"{OWNER_HEADER}.expiry")
        digest = messages.hash_read_orders(exchange.chain.separator, owner, proof.expiry)
        await exchange.require_owner(owner, digest, proof.signature, f"{OWNER_HEADER}.signature")
        return owner
