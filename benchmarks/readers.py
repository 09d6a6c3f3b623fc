"""Order latency while many readers request the matcher's largest responses."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from http.client import HTTPConnection
from multiprocessing import get_context
from urllib.parse import urlsplit

import aiohttp
import orjson
import uvloop

from benchmarks.bench import Bench, Metric
from benchmarks.environment import Service
from benchmarks.matcher_setup import STORES, build_book, sign_resting_order, start_venue
from benchmarks.past_trades import add_trades
from surefill.devnet import Devnet
from surefill_contracts.derive import eip712
from surefill_infra.evm.values import from_hex, to_hex
from surefill_matcher.interface import messages, wire
from surefill_matcher.interface.client import MatcherClient

LEVELS = 10_000
DURATION_S = 3
PAUSE_S = 0.02
MAX_ORDERS = int(DURATION_S / PAUSE_S) + 1

Reader = Callable[[aiohttp.ClientSession, Callable[[], None]], Awaitable[None]]
"""Reads until it is done or cancelled, and calls its second argument after each response."""


def measure_readers(bench: Bench) -> Iterator[Metric]:
    levels = bench.scale_size(LEVELS)
    for store in STORES:
        with (
            start_venue(store, partial(add_trades, bench.scale_size(2000))) as (environment, matcher),
            ProcessPoolExecutor(1, get_context("fork")) as trader,
        ):
            net, longest_ms = environment.net, 0.0
            build_book(net, matcher, net.traders[0], levels)
            # Each of these changes the book, so no snapshot stays good for long.
            orders = (
                orjson.dumps(sign_resting_order(net, net.traders[1], n, 1 + n % 50))
                for n in itertools.count()
            )
            for name, count, reader in _build_reader_groups(net, matcher.url):
                probe = trader.submit(
                    _place_sequentially, matcher, list(itertools.islice(orders, MAX_ORDERS))
                )
                latencies_ms, responses = uvloop.run(
                    _measure_under_load(probe, reader, bench.scale_size(count))
                )
                longest_ms = max(longest_ms, *latencies_ms)
                row: dict[str, str | float] = {
                    "Store": store,
                    "Readers": f"{bench.scale_size(count):,} {name}",
                }
                row |= {
                    "Answers": responses,
                    "Median ms": statistics.median(latencies_ms),
                    "Longest ms": max(latencies_ms),
                }
                bench.tables[f"An order's wait behind readers, with {levels:,} levels"].append(row)
            probe = trader.submit(_place_sequentially, matcher, list(itertools.islice(orders, MAX_ORDERS)))
            uvloop.run(_cancel_all(net, matcher.url))
            behind_cancel_ms = max(probe.result())
        yield Metric(f"Longest wait of an order behind readers, {store}", longest_ms, " ms", at_most=250)
        name = f"Longest wait of an order behind a cancel of {levels:,}, {store}"
        yield Metric(name, behind_cancel_ms, " ms", at_most=250)


def sign_owner_header(net: Devnet) -> dict[str, str]:
    """Return the owner header of the first trader."""
    owner, expiry = net.traders[0], int(time.time()) + 3600
    digest = messages.hash_read_orders(
        eip712.domain_separator(net.chain_id, net.matching), owner.address, expiry
    )
    return {wire.OWNER_HEADER: f"{owner.address}:{expiry}:{to_hex(owner.signer.sign(digest))}"}


async def subscribe(socket: aiohttp.ClientWebSocketResponse, net: Devnet, channel: str) -> None:
    """Subscribe as the first trader on a new connection. The next message is the snapshot."""
    challenge, owner = from_hex((await socket.receive_json())["challenge"]), net.traders[0]
    if channel == "orders":
        separator = eip712.domain_separator(net.chain_id, net.matching)
        signature = to_hex(owner.signer.sign(messages.hash_sign_in(separator, owner.address, challenge)))
        await socket.send_json({"op": "sign_in", "owner_address": owner.address, "signature": signature})
        await socket.receive()
    await socket.send_json({"op": "subscribe", "channel": channel})


def _build_reader_groups(net: Devnet, url: str) -> list[tuple[str, int, Reader]]:
    def build_http_reader(path: str, *, repeat: bool = True) -> Reader:
        async def read(session: aiohttp.ClientSession, on_response: Callable[[], None]) -> None:
            for _ in itertools.count() if repeat else range(1):
                async with session.get(url + path, headers=headers, raise_for_status=True) as reply:
                    await reply.read()
                on_response()

        return read

    def build_websocket_reader(channel: str, *, repeat: bool) -> Reader:
        async def read(session: aiohttp.ClientSession, on_response: Callable[[], None]) -> None:
            async with session.ws_connect(f"{url}/v1/ws", max_msg_size=0) as socket:
                await subscribe(socket, net, channel)
                async for frame in socket:
                    on_response()
                    if repeat and frame.data.startswith('{"type":"snapshot"'):
                        await socket.send_json({"op": "subscribe", "channel": channel})
            raise RuntimeError("a reader was disconnected")

        return read

    headers = sign_owner_header(net)
    return [
        ("ask once for the whole book", 100, build_http_reader("/v1/book?depth=10000", repeat=False)),
        ("keep asking for the whole book", 200, build_http_reader("/v1/book?depth=10000")),
        ("keep asking for 1,000 trades", 200, build_http_reader("/v1/trades?limit=1000")),
        ("keep asking for 1,000 own orders", 200, build_http_reader("/v1/orders?limit=1000")),
        ("keep asking for the ticker", 200, build_http_reader("/v1/ticker")),
        ("keep subscribing to the book", 200, build_websocket_reader("book", repeat=True)),
        ("keep subscribing to all own orders", 20, build_websocket_reader("orders", repeat=True)),
        ("follow the book", 1000, build_websocket_reader("book", repeat=False)),
    ]


async def _cancel_all(net: Devnet, url: str) -> None:
    async with MatcherClient(url, key=net.traders[0].key) as client:
        await client.cancel_all()


async def _measure_under_load(
    probe: Future[list[float]], reader: Reader, count: int
) -> tuple[list[float], int]:
    """Return the orders' latencies in ms, and the number of responses that the readers got meanwhile."""
    responses: list[None] = []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        tasks = [
            asyncio.ensure_future(reader(session, partial(responses.append, None))) for _ in range(count)
        ]
        latencies_ms, response_count = await asyncio.wrap_future(probe), len(responses)
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
    return latencies_ms, response_count


def _place_sequentially(matcher: Service, orders: list[bytes]) -> list[float]:
    """Return each order's latency in ms. Run it in its own process, so that only the matcher delays it."""
    connection, latencies_ms = HTTPConnection(urlsplit(matcher.url).netloc), list[float]()
    ends_at = time.perf_counter() + DURATION_S
    while time.perf_counter() < ends_at:
        body, sent_at = orders.pop(), time.perf_counter()
        connection.request("POST", "/v1/orders", body, {"Content-Type": "application/json"})
        content = (reply := connection.getresponse()).read()
        latencies_ms.append(1000 * (time.perf_counter() - sent_at))
        if reply.status != 201:
            raise RuntimeError(f"an order was rejected: {content!r}")
        time.sleep(PAUSE_S)
    connection.close()
    return latencies_ms
