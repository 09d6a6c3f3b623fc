"""Order throughput of the matcher. Run as a module, it serves the minimal handler used as a baseline."""

import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from random import Random

import orjson
import uvloop
from aiohttp import web

from benchmarks.bench import Bench, Metric
from benchmarks.environment import HOSTED, Environment, Service, start_environment, start_service
from benchmarks.matcher_setup import (
    CONNECTIONS,
    STORES,
    Json,
    post_timed,
    sign_order_at_price,
    sign_replace_fields,
    sign_resting_order,
    split_into_batches,
    start_matcher,
    start_venue,
)
from benchmarks.throughput import FILLS, measure_hosted_burst
from benchmarks.workload import check_on_chain
from surefill.devnet import Devnet
from surefill_contracts.derive import eip712
from surefill_contracts.derive.match import Action
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import ONE, from_hex, to_hex

SAMPLE = 10_000
TIMEOUT_S = 300


def measure_orders(bench: Bench) -> Iterator[Metric]:
    with (
        start_environment(HOSTED) as environment,
        environment.start_relay("batched") as executor,
        start_matcher(environment, executor.url) as matcher,
    ):
        rate = _measure_fill_rate(environment, matcher, bench.scale_size(FILLS))
    yield Metric("Orders to fills in the books, batched, hosted", rate, " fills/s")
    own_rate = measure_hosted_burst(bench, "batched").rate
    yield Metric("Orders to fills, against the executor's own rate", 100 * rate / own_rate, "%", at_least=70)


def measure_intake(bench: Bench) -> Iterator[Metric]:
    sample, warm = 10 * bench.scale_size(SAMPLE // 10), bench.scale_size(1_000)
    for store in STORES:
        with start_venue(store) as (environment, matcher):
            net = environment.net
            bodies = _sign_resting_orders(net, warm + 4 * sample)
            first, *parts = (bodies[start : start + sample] for start in range(warm, len(bodies), sample))
            replaces = [new | _sign_replace_of(net, old) for old, new in zip(first, parts[0], strict=True)]
            second_replaces = [
                new | _sign_replace_of(net, old) for old, new in zip(parts[0], parts[1], strict=True)
            ]
            post_timed(matcher, "/v1/orders", bodies[:warm])
            for name, path, requests, connections in (
                ("Orders", "", first, CONNECTIONS),
                ("Replaces", "/replace", replaces, CONNECTIONS),
                (
                    "Replaces in batches of 100",
                    "/batch",
                    split_into_batches("replaces", second_replaces, 100),
                    4,
                ),
                ("Orders in batches of 100", "/batch", split_into_batches("orders", parts[2], 100), 4),
            ):
                elapsed_s, cpu_s = post_timed(matcher, f"/v1/orders{path}", requests, connections)
                yield Metric(f"{name} acknowledged durably, {store}", sample / elapsed_s, "/s", at_least=2000)
                row = {"Store": store, "Requests": name, "Microseconds": 1e6 * cpu_s / sample}
                bench.tables["The matcher's processor time for each order"].append(row)


def measure_depth(bench: Bench) -> Iterator[Metric]:
    sample, shallow, deep = bench.scale_size(SAMPLE), bench.scale_size(1_000), bench.scale_size(100_000)
    with start_venue("SQLite") as (environment, matcher):
        bodies, place_orders = (
            _sign_resting_orders(environment.net, deep + sample),
            partial(post_timed, matcher, "/v1/orders"),
        )
        domain = {
            "SEPARATOR": to_hex(eip712.domain_separator(environment.net.chain_id, environment.net.matching))
        }
        with start_service(
            [sys.executable, "-m", "benchmarks.orders"], environment.directory, domain
        ) as bare:
            bare_s, _ = post_timed(bare, "/v1/orders", bodies[:sample])
        place_orders(bodies[:shallow])
        _, shallow_cpu_s = place_orders(bodies[shallow : shallow + sample])
        post_timed(
            matcher, "/v1/orders/batch", split_into_batches("orders", bodies[shallow + sample : deep], 250), 2
        )
        _, deep_cpu_s = place_orders(bodies[deep:])
        peak_mb = matcher.read_peak_mb()
    yield Metric("Orders to a bare handler that recovers the signature", sample / bare_s, "/s")
    name = f"Cost of an order, {deep:,} resting against {shallow:,}"
    yield Metric(name, deep_cpu_s / shallow_cpu_s, "x", at_most=1.5)
    yield Metric(f"Matcher's memory with {deep + sample:,} resting orders", peak_mb, " MB")


def _measure_fill_rate(environment: Environment, matcher: Service, count: int) -> float:
    """Return fills per second. Each fill takes two orders, and both are timed."""
    net, bodies, expected = environment.net, [], {}
    for nonce in range(2 * count):
        is_bid = bool(nonce % 2)
        trader = net.traders[nonce % len(net.traders)]
        bodies.append(sign_order_at_price(net, trader, nonce, 100 * ONE, is_bid=is_bid))
        expected[trader.address, nonce] = ONE
    started_at = time.perf_counter()
    post_timed(matcher, "/v1/orders", bodies, connections=4 * CONNECTIONS)
    while [trade["trade_id"] for trade in matcher.get("/v1/trades?limit=1")["trades"]] != [count]:
        if time.perf_counter() - started_at > TIMEOUT_S:
            raise RuntimeError("the orders were not all filled")
        time.sleep(0.02)
    elapsed_s = time.perf_counter() - started_at
    check_on_chain(net, expected)
    return count / elapsed_s


def _sign_resting_orders(net: Devnet, count: int) -> list[Json]:
    """Sign orders on both sides, over 10,000 prices. Orders whose nonces are equal mod 10 share an owner."""
    random = Random(0)
    return [
        sign_resting_order(
            net, net.traders[nonce % 10], nonce, random.choice((-1, 1)) * random.randint(1, 5_000)
        )
        for nonce in range(count)
    ]


def _sign_replace_of(net: Devnet, old: Json) -> Json:
    nonce = int(old["action_json"]["nonce"])
    return sign_replace_fields(net, net.traders[nonce % 10], nonce)


def _serve_baseline() -> None:
    separator = from_hex(os.environ["SEPARATOR"])

    async def place_order(request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        action = Action.model_validate(body["action_json"])
        signer = recover_signer(eip712.action_digest(separator, action), from_hex(body["signature"]))
        return web.json_response({}, status=201 if signer == action.signer else 400)

    async def get_health(request: web.Request) -> web.Response:
        return web.json_response({})

    app = web.Application()
    app.add_routes([web.post("/v1/orders", place_order), web.get("/healthz", get_health)])
    port = int(os.environ["PORT"])
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    _serve_baseline()
