"""The time of each of the matcher's routes, through HTTP or a WebSocket and through the Python client."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

import aiohttp
import orjson
import uvloop

from benchmarks.bench import Bench, Metric
from benchmarks.matcher_setup import (
    STORES,
    SYMBOL,
    Json,
    build_book,
    sign_replace_fields,
    sign_resting_order,
    start_venue,
)
from benchmarks.past_trades import add_trades
from benchmarks.readers import sign_owner_header, subscribe
from surefill.devnet import Devnet
from surefill_matcher.interface import wire
from surefill_matcher.interface.client import MatcherClient

SAMPLES = 7
TIMEOUT_S = 120

Operation = Callable[[], Awaitable[object]]


def measure_routes(bench: Bench) -> Iterator[Metric]:
    sizes = {"small": (10, 10), "large": (bench.scale_size(10_000), bench.scale_size(100_000))}
    rows: dict[str, dict[str, str | float]] = {}
    for store, (size, (orders, trades)) in itertools.product(STORES, sizes.items()):
        with start_venue(store, partial(add_trades, trades)) as (environment, matcher):
            build_book(environment.net, matcher, environment.net.traders[0], orders)
            for name, ms in uvloop.run(_time_requests(environment.net, matcher.url, orders, trades)).items():
                rows.setdefault(name, {"Request": name})[f"{store}, {size}"] = ms
    title = "Median ms of a request. Small is {} orders and {} trades, and large is {:,} and {:,}"
    bench.tables[title.format(*sizes["small"], *sizes["large"])] += rows.values()
    yield from ()


async def _time_requests(net: Devnet, url: str, orders: int, trades: int) -> dict[str, float]:
    owner, times_ms = net.traders[0], dict[str, float]()
    async with (
        aiohttp.ClientSession(url, headers=sign_owner_header(net), raise_for_status=True) as session,
        MatcherClient(url, key=owner.key, subaccount_id=owner.subaccount_id) as client,
    ):
        async with asyncio.timeout(TIMEOUT_S):
            while (await client.ticker(SYMBOL)).trades_24h < trades:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        for name, call in _build_reads(net, session, client).items():
            times_ms[name] = statistics.median([await _time_call_ms(call) for _ in range(SAMPLES)])
        async for name, calls in _build_writes(net, session, client, min(orders, wire.MAX_BATCH_ITEMS)):
            times_ms[name] = statistics.median([await _time_call_ms(call) for call in calls])
    return times_ms


def _build_reads(net: Devnet, session: aiohttp.ClientSession, client: MatcherClient) -> dict[str, Operation]:
    async def get(path: str) -> None:
        async with session.get(path) as reply:
            await reply.read()

    async def fetch_snapshot(channel: str) -> None:
        async with session.ws_connect("/v1/ws", max_msg_size=0) as socket:
            await subscribe(socket, net, channel)
            await socket.receive_str()

    async def fetch_first_message(channel: wire.Channel) -> None:
        async with contextlib.aclosing(client.stream(channel)) as stream:
            await anext(stream)

    calls: dict[str, Operation] = {}
    for path, call in {
        "book?depth=10000": partial(client.book, SYMBOL, depth=10_000),
        "trades?limit=1000": partial(client.trades, limit=1000),
        "orders?limit=1000&status=open": partial(client.orders, status="open", limit=1000),
        f"fills?limit=1000&symbol={SYMBOL}": partial(client.fills, SYMBOL, limit=1000),
        "ticker": partial(client.ticker, SYMBOL),
        "candles?limit=1000": partial(client.candles, SYMBOL, limit=1000),
    }.items():
        calls |= {f"`{path}`, HTTP": partial(get, f"/v1/{path}"), f"`{path}`, client": call}
    for channel in ("book", "trades", "orders"):
        calls[f"Snapshot of {channel}, WebSocket"] = partial(fetch_snapshot, channel)
        calls[f"Snapshot of {channel}, client"] = partial(fetch_first_message, channel)
    return calls


async def _build_writes(
    net: Devnet, session: aiohttp.ClientSession, client: MatcherClient, batch: int
) -> AsyncIterator[tuple[str, list[Operation]]]:
    """Requests over HTTP are signed beforehand. The client's times include signing."""
    owner, nonces = net.traders[0], itertools.count(10**6)

    async def post(path: str, body: Json) -> None:
        async with session.post(
            path, data=orjson.dumps(body), headers={"Content-Type": "application/json"}
        ) as reply:
            if b'"error"' in (content := await reply.read()):
                raise RuntimeError(f"an item was rejected: {content[:500]!r}")

    async def replace() -> None:
        quotes[0] = (await client.replace(quotes[0], price=2000, size=1)).order

    async def replace_all() -> None:
        pairs = [(quote, await client.sign(SYMBOL, "sell", price=2000, size=1)) for quote in quotes]
        results = (await client.batch(replaces=pairs)).replaces
        quotes[:] = [result.order for result in results if isinstance(result, wire.Replaced)]
        if len(quotes) != batch:
            raise RuntimeError("an item was rejected")

    async def arm_and_disconnect() -> None:
        async with client.cancel_on_disconnect():
            pass

    def sign_replaces(count: int) -> list[Json]:
        old, resting[:count] = resting[:count], itertools.islice(nonces, count)
        return [
            sign_resting_order(net, owner, new, 9) | sign_replace_fields(net, owner, n)
            for n, new in zip(old, resting, strict=False)
        ]

    resting = list(range(1, batch + 1))
    yield "Replace, HTTP", [partial(post, "/v1/orders/replace", *sign_replaces(1)) for _ in range(SAMPLES)]
    name = f"Batch of up to {wire.MAX_BATCH_ITEMS} replaces"
    yield (
        f"{name}, HTTP",
        [partial(post, "/v1/orders/batch", {"replaces": sign_replaces(batch)}) for _ in range(3)],
    )
    signed = [await client.sign(SYMBOL, "sell", price=2000, size=1) for _ in range(batch)]
    quotes = [
        item.order for item in (await client.batch(orders=signed)).orders if isinstance(item, wire.Placed)
    ]
    yield "Replace, client", [replace] * SAMPLES
    yield f"{name}, client", [replace_all] * 3
    yield "Cancel all of a market, client (once)", [partial(client.cancel_all, SYMBOL)]
    yield "Arm and disconnect, client", [arm_and_disconnect] * SAMPLES


async def _time_call_ms(call: Operation) -> float:
    started_at = time.perf_counter()
    await call()
    return 1000 * (time.perf_counter() - started_at)
