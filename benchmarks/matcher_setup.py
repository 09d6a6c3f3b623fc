"""A matcher with its executor on either store, and signed requests for it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import orjson
import uvloop

from benchmarks.environment import LOCAL, Environment, Service, start_environment, start_service
from benchmarks.load import post_all
from surefill.devnet import Devnet, Trader
from surefill_contracts.derive import eip712
from surefill_infra.evm.values import ONE, to_hex
from surefill_matcher.interface import messages
from tests.support.postgres import Postgres, find_binaries

SYMBOL = "BASE-QUOTE"
STORES = ("SQLite", "PostgreSQL")
CONNECTIONS = 256
MID_PRICE, TICK = 1000 * ONE, ONE // 100

Json = dict[str, Any]


def start_matcher(
    environment: Environment, executor_url: str, **settings: str
) -> AbstractContextManager[Service]:
    defaults = {
        "EXECUTOR_URL": executor_url,
        "RPC_URL": environment.proxy.url,
        "MAX_REQUESTS_PER_S": "1000000",
    }
    return start_service(
        [sys.executable, "-m", "surefill", "matcher"], environment.directory, defaults | settings
    )


@contextmanager
def start_venue(
    store: str, prepare: Callable[[Devnet, str], None] | None = None
) -> Iterator[tuple[Environment, Service]]:
    """Start a matcher, and an executor so that funds are checked. `prepare` first gets the store's URL."""
    with ExitStack() as stack:
        environment = stack.enter_context(start_environment(LOCAL))
        url = f"sqlite:///{environment.directory}/books.db"
        if store == "PostgreSQL":
            if not (binaries := find_binaries()):
                raise RuntimeError("PostgreSQL's server programs, such as initdb, are not installed")
            url = stack.enter_context(Postgres.run_server(binaries, durable=True)).create_database()
        if prepare:
            prepare(environment.net, url)
        executor = stack.enter_context(environment.start_relay("batched"))
        yield environment, stack.enter_context(start_matcher(environment, executor.url, DATABASE_URL=url))


def sign_resting_order(net: Devnet, trader: Trader, nonce: int, ticks: int) -> Json:
    """Sign an ask `ticks` above the mid price, or a bid if `ticks` is negative. These never cross."""
    return sign_order_at_price(net, trader, nonce, MID_PRICE + ticks * TICK, is_bid=ticks < 0)


def sign_order_at_price(net: Devnet, trader: Trader, nonce: int, price: int, *, is_bid: bool) -> Json:
    action, signature = net.sign_order(trader, nonce=nonce, price=price, amount=ONE, is_bid=is_bid)
    return {"action_json": action.model_dump(mode="json"), "signature": to_hex(signature)}


def sign_replace_fields(net: Devnet, trader: Trader, nonce: int) -> Json:
    """Return the fields that make an order replace the order with this `nonce`."""
    digest = messages.hash_cancel(eip712.domain_separator(net.chain_id, net.matching), trader.address, nonce)
    return {"cancel_nonce": str(nonce), "cancel_signature": to_hex(trader.signer.sign(digest))}


def split_into_batches(name: str, items: Sequence[Json], size: int) -> list[Json]:
    return [{name: items[start : start + size]} for start in range(0, len(items), size)]


def post_timed(
    target: Service, path: str, bodies: Sequence[Json], connections: int = CONNECTIONS
) -> tuple[float, float]:
    """Post `bodies`, and return the elapsed and CPU seconds. Raise if any is rejected."""
    encoded, cpu_s = list(map(orjson.dumps, bodies)), target.read_cpu_s()
    replies = uvloop.run(post_all(target.url + path, encoded, connections=connections))
    if rejected := [reply for reply in replies if reply.status >= 300 or b'"error"' in reply.body]:
        raise RuntimeError(f"{len(rejected)} requests were rejected: {rejected[0].body[:500]!r}")
    elapsed_s = max((r.received_at for r in replies), default=0) - min(
        (r.sent_at for r in replies), default=0
    )
    return elapsed_s, target.read_cpu_s() - cpu_s


def build_book(net: Devnet, matcher: Service, trader: Trader, levels: int) -> None:
    """Place one order at each of `levels` prices, with nonces from 1."""
    orders = [sign_resting_order(net, trader, n, (n + 1) // 2 * (-1) ** n) for n in range(1, levels + 1)]
    post_timed(matcher, "/v1/orders/batch", split_into_batches("orders", orders, 250), connections=2)
