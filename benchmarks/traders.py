"""What dishonest traders cost honest ones and the operator. Each case has a chain and services of its own."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import orjson
import uvloop

from benchmarks.bench import Bench, Metric, run_concurrently
from benchmarks.environment import (
    BENCHMARKS_DIRECTORY,
    LOCAL,
    ChainConfig,
    RelayKind,
    Service,
    start_environment,
)
from benchmarks.load import Reply, post_all, post_on_schedule
from benchmarks.matcher_setup import start_matcher
from benchmarks.report import build_metric_row
from surefill.devnet import Devnet, Trader
from surefill_contracts.compiled import load_artifact
from surefill_infra.evm.signing import Key
from surefill_infra.evm.values import ONE, to_hex

WALLETS = BENCHMARKS_DIRECTORY.parent / "tests" / "support" / "artifacts"
BLOCKS = ChainConfig(block_time_s=2)
TIMEOUT_S = 120


@dataclass
class Market:
    """Trader 0 is the honest maker, and traders 2 and up are the honest takers."""

    net: Devnet
    matcher: Service
    executor: Service
    nonces: Iterator[int] = field(default_factory=itertools.count)

    def sign_order(
        self, trader: Trader, is_bid: bool, price: int, size: int, time_in_force: str = "gtc"
    ) -> bytes:
        terms: dict[str, Any] = {"price": price * ONE, "amount": size * ONE, "is_bid": is_bid}
        action, signature = self.net.sign_order(trader, nonce=next(self.nonces), **terms)
        body = {"action_json": action.model_dump(mode="json"), "signature": to_hex(signature)}
        return orjson.dumps(body | {"time_in_force": time_in_force})

    async def post(self, *bodies: bytes) -> list[Reply]:
        return await post_all(f"{self.matcher.url}/v1/orders", bodies, connections=min(32, len(bodies)))

    async def post_each(self, bodies: Sequence[bytes], interval_s: float) -> list[Reply]:
        times_s = [interval_s * index for index in range(len(bodies))]
        return await post_on_schedule(f"{self.matcher.url}/v1/orders", bodies, times_s)

    async def place_resting(self, *bodies: bytes) -> None:
        if rejected := [reply for reply in await self.post(*bodies) if reply.status != 201]:
            raise RuntimeError(f"an order was rejected: {rejected[0].body!r}")

    async def place_honest_ask(self, size: int) -> None:
        await self.place_resting(self.sign_order(self.net.traders[0], False, 100, size))

    def sign_buys(self, count: int) -> list[bytes]:
        takers = itertools.islice(itertools.cycle(self.net.traders[2:]), count)
        return [self.sign_order(taker, True, 100, 1, "ioc") for taker in takers]

    def create_unfunded_traders(self, count: int) -> list[Trader]:
        """Create traders that each have a subaccount and no funds."""
        secrets = [(10**9 + number).to_bytes(32) for number in range(count)]
        owners = [Key(secret).address for secret in secrets]
        return list(map(Trader, map(to_hex, secrets), owners, self.net.create_subaccounts(owners)))

    def create_wallets(self, count: int, name: str, *arguments: int) -> list[Trader]:
        creation = load_artifact(name, WALLETS).encode_deployment(*arguments)
        return [self.net.create_wallet(self.net.traders[1], creation) for _ in range(count)]

    async def wait_for_reservations(self) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while self.matcher.get("/healthz")["reservations"]:
            if time.monotonic() > deadline:
                raise RuntimeError("some reservations never finished")
            await asyncio.sleep(0.05)

    async def measure_fill_rate(self, bodies: Sequence[bytes]) -> float:
        """Return the percentage of these orders that filled on chain."""
        await self.wait_for_reservations()
        actions = [orjson.loads(body)["action_json"] for body in bodies]
        return 100 * sum(self.net.filled(a["owner"], int(a["nonce"])) == ONE for a in actions) / len(actions)

    def sum_gas_since(self, block: int) -> int:
        blocks = range(block + 1, int(self.net.rpc("eth_blockNumber"), 16) + 1)
        return sum(int(self.net.rpc("eth_getBlockByNumber", hex(n), False)["gasUsed"], 16) for n in blocks)


Case = Callable[[Market], Coroutine[None, None, list[Metric]]]


def measure_traders(bench: Bench) -> Iterator[Metric]:
    size = bench.scale_size
    cpu_bound: list[tuple[ChainConfig, RelayKind, Case]] = [
        (LOCAL, "direct", partial(_measure_unfunded_asks, size(2000), 1)),
        (LOCAL, "direct", partial(_measure_unfunded_asks, size(2000), size(2000))),
        (LOCAL, "direct", partial(_measure_emptied_accounts, size(200))),
        (LOCAL, "direct", partial(_measure_defunded_asks, size(20_000))),
    ]
    io_bound: list[tuple[ChainConfig, RelayKind, Case]] = [
        (LOCAL, "direct", partial(_measure_unfunded_bids, size(30))),
        (BLOCKS, "direct", partial(_measure_funds_for_one_fill, size(100))),
        (BLOCKS, "batched", partial(_measure_gas_burners, size(40), 1, 9_000_000)),
        (BLOCKS, "batched", partial(_measure_gas_burners, size(40), size(20), 700_000)),
        (LOCAL, "direct", _measure_gas_sensitive_wallets),
    ]
    results = [_run_case(*case) for case in cpu_bound] + run_concurrently(
        [partial(_run_case, *case) for case in io_bound]
    )
    bench.tables["Bad traders"] += map(build_metric_row, itertools.chain(*results))
    yield from ()


def _run_case(chain: ChainConfig, relay_kind: RelayKind, case: Case) -> list[Metric]:
    with (
        start_environment(chain) as environment,
        environment.start_relay(relay_kind) as executor,
        start_matcher(environment, executor.url) as matcher,
    ):
        return uvloop.run(case(Market(environment.net, matcher, executor)))


def _build_fill_metric(attack: str, percent: float) -> Metric:
    return Metric(f"{attack}: honest IOC buys that fill", percent, "%", at_least=95)


def _format_address_count(count: int) -> str:
    return "one address" if count == 1 else f"{count:,} addresses"


async def _measure_unfunded_asks(asks: int, addresses: int, market: Market) -> list[Metric]:
    await market.place_honest_ask(20)
    sellers = itertools.islice(itertools.cycle(market.create_unfunded_traders(addresses)), asks)
    await market.post(*(market.sign_order(seller, False, 99, 1) for seller in sellers))
    await market.post_each(buys := market.sign_buys(20), 0.1)
    attack = f"{asks:,} asks inside the best price with no funds, from {_format_address_count(addresses)}"
    return [_build_fill_metric(attack, await market.measure_fill_rate(buys))]


async def _measure_emptied_accounts(addresses: int, market: Market) -> list[Metric]:
    await market.place_honest_ask(20)
    for seller in market.create_unfunded_traders(addresses):
        market.net.set_balance(seller.subaccount_id, "base", ONE)
        await market.place_resting(market.sign_order(seller, False, 99, 1))
        market.net.set_balance(seller.subaccount_id, "base", 0)
    await market.post_each(buys := market.sign_buys(20), 0.1)
    attack = f"Asks from {_format_address_count(addresses)}, each emptied once its ask rests"
    return [_build_fill_metric(attack, await market.measure_fill_rate(buys))]


async def _measure_unfunded_bids(seconds: int, market: Market) -> list[Metric]:
    await market.place_resting(
        *(market.sign_order(market.net.traders[0], False, 100, 1) for _ in range(1000))
    )
    bids = [market.sign_order(buyer, True, 100, 1000) for buyer in market.create_unfunded_traders(seconds)]
    buys = market.sign_buys(seconds)
    await market.post_each([body for pair in zip(bids, buys, strict=True) for body in pair], 0.5)
    attack = "A book-sized bid each second with no funds, each from a new address"
    return [_build_fill_metric(attack, await market.measure_fill_rate(buys))]


async def _measure_funds_for_one_fill(takers: int, market: Market) -> list[Metric]:
    """Remove the funds after the ask rests, since intake would otherwise reject it."""
    await market.place_honest_ask(takers)
    await market.place_resting(market.sign_order(seller := market.net.traders[1], False, 99, 1000))
    market.net.set_balance(seller.subaccount_id, "base", ONE)
    await market.post_each(buys := market.sign_buys(takers), 1 / 25)
    attack = "A large ask with funds for one fill, 2 s blocks, 25 takers a second"
    filled = _build_fill_metric(attack, await market.measure_fill_rate(buys))
    reverts = market.executor.get("/v1/settlements?state=reverted&limit=1000")["settlements"]
    return [filled, Metric("The same: paid reverts", len(reverts))]


async def _measure_gas_burners(
    seconds: int, addresses: int, simulation_gas: int, market: Market
) -> list[Metric]:
    await market.place_honest_ask(1000)
    wallets = itertools.cycle(market.create_wallets(addresses, "GasBurningWallet", simulation_gas))
    honest = [market.net.create_wallet(trader) for trader in market.net.traders[2:4]]
    start = int(market.net.rpc("eth_blockNumber"), 16)
    await market.post_each([market.sign_order(next(wallets), True, 100, 1) for _ in range(5 * seconds)], 0.2)
    await market.wait_for_reservations()
    attack = f"Wallets that use {simulation_gas / 1e6:g}M gas in simulation and all gas when mined"
    measure = (
        f"{attack}, {_format_address_count(addresses)}, 5 bids a second for {seconds} s, batched: gas wasted"
    )
    wasted = Metric(measure, market.sum_gas_since(start) / 1e6, "M", at_most=3)
    await market.post_each(buys := [market.sign_order(each, True, 100, 1, "ioc") for each in honest], 2)
    return [
        wasted,
        _build_fill_metric("The same, and then new honest wallets", await market.measure_fill_rate(buys)),
    ]


async def _measure_gas_sensitive_wallets(market: Market) -> list[Metric]:
    await market.place_honest_ask(100)
    wallets, buys = market.create_wallets(6, "GasSensitiveWallet"), market.sign_buys(30)
    for wallet, buy in zip(itertools.cycle(wallets), buys):
        await market.post(market.sign_order(wallet, True, 100, 1))
        await market.wait_for_reservations()
        await market.post(buy)
    attack = "Six wallets that accept a signature at 1M gas and refuse it with more"
    return [
        Metric(
            f"{attack}: honest IOC buys that fill", await market.measure_fill_rate(buys), "%", at_least=100
        )
    ]


async def _measure_defunded_asks(asks: int, market: Market) -> list[Metric]:
    async def measure_median_reply_s() -> float:
        replies = []
        for buy in market.sign_buys(100):
            replies += await market.post(buy)
            await market.wait_for_reservations()
        return statistics.median(reply.received_at - reply.sent_at for reply in replies)

    await market.place_honest_ask(200)
    before_s, seller = await measure_median_reply_s(), market.net.traders[1]
    await market.place_resting(*(market.sign_order(seller, False, 99, 1) for _ in range(asks)))
    market.net.set_balance(seller.subaccount_id, "base", 0)
    measure = f"{asks:,} asks inside the best price whose funds have gone: median reply to other orders"
    return [Metric(f"{measure}, against none", await measure_median_reply_s() / before_s, "x", at_most=2)]
