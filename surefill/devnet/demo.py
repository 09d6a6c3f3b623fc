"""`surefill demo`: a chain, an executor and a matcher as real processes, and what they settle."""

import asyncio
import random
import secrets
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import SecretStr

from surefill.devnet import Devnet, NodeName, devnet
from surefill.devnet.services import run_service
from surefill.devnet.venue import MARKET
from surefill.devnet.workspace import STARTUP_MESSAGES
from surefill.operations.audit import run_audit
from surefill.operations.connections import Connections
from surefill.operations.replies import fetch_settlements, require_reply
from surefill.operations.report import CommandError
from surefill.operations.settings import OperatorSettings
from surefill.terminal import print_field, print_line, show_progress, style_status
from surefill_contracts.compiled import load_artifact
from surefill_executor.interface import wire
from surefill_executor.interface.client import ExecutorClient, Reverted, Success, Timeout, verdict_of
from surefill_executor.interface.requests import CallRequest
from surefill_infra.evm.values import ONE
from surefill_matcher.domain.amounts import to_text
from surefill_matcher.interface.client import MatcherClient
from surefill_matcher.interface.wire import Order, Side

T = TypeVar("T")

TIMEOUT_S = 60


def run_demo(*, keep: bool, node: NodeName = "anvil") -> None:
    """Run the demo. Raise `CommandError` if a step has an unexpected result."""
    token = secrets.token_urlsafe(18)
    with ExitStack() as stack:
        with show_progress(f"{STARTUP_MESSAGES[node]}, then an executor and a matcher"):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="surefill-demo-")))
            net = stack.enter_context(devnet(directory, node=node, extras=True))
            tokens = {"OPERATOR_TOKENS": f"demo:{token}"}
            executor = stack.enter_context(run_service("executor", directory, tokens))
            matcher = stack.enter_context(
                run_service("matcher", directory, tokens | {"EXECUTOR_URL": executor.url})
            )
            executor.wait_until_serving()
            matcher.wait_until_serving()
        with (directory / ".env").open("a") as env:
            env.write(f"EXECUTOR_URL={executor.url}\nMATCHER_URL={matcher.url}\nOPERATOR_TOKEN={token}\n")
        print_line(
            ("Surefill", "bold"), " settles each call exactly once, and says only what the chain has shown."
        )
        print_line()
        print_field("Chain", net.rpc_url, (f"  {node}, with an exchange and a token", "dim"))
        print_field("Executor", executor.url, ("  signs, sends, and follows the chain", "dim"))
        print_field("Matcher", matcher.url, ("  keeps the order book", "dim"))
        # Constructed directly, so that the user's environment is ignored.
        settings = OperatorSettings.model_construct(
            executor_url=SecretStr(executor.url),
            matcher_url=SecretStr(matcher.url),
            operator_token=SecretStr(token),
            rpc_url=[SecretStr(net.rpc_url)],
            trade_module_address=[net.trade_module],
            contracts_file=None,
        )
        asyncio.run(_run_scenario(net, settings, directory if keep else None))


async def _run_scenario(net: Devnet, settings: OperatorSettings, kept_directory: Path | None) -> None:
    async with Connections(settings) as connections:
        assert settings.matcher_url
        url = settings.matcher_url.get_secret_value()
        traders = [
            await connections.enter_async_context(
                MatcherClient(url, key=t.key, subaccount_id=t.subaccount_id)
            )
            for t in net.traders
        ]
        scenario = _Scenario(net, await connections.connect_executor(), traders)
        ask = await scenario.show_fill()
        await scenario.show_revert(ask)
        await scenario.show_timeout(ask)
        await scenario.show_payout()
        _print_heading("5. The books, the journal and the chain")
        (report := await run_audit(connections)).print_text()
        _check_equal("findings and fills", (report.findings, report.fills["chain"]), ([], 2))
        print_line()
        if not kept_directory:
            print_line(("`surefill demo --keep` leaves it trading, with a console to watch.", "dim"))
            return
        assert settings.operator_token
        print_line(("Still trading. Ctrl-C stops it all.", "bold"))
        print_field("Console", f"{settings.executor_url.get_secret_value()}/console")
        print_field("Token", settings.operator_token.get_secret_value())
        print_field("Trades", f"{url}/v1/trades")
        print_field("Commands", f"cd {kept_directory} && surefill audit")
        await scenario.trade_randomly()


@dataclass(frozen=True)
class _Scenario:
    net: Devnet
    executor: ExecutorClient
    traders: list[MatcherClient]

    async def show_fill(self) -> Order:
        _print_heading("1. A fill")
        ask = await self.traders[0].place(MARKET, "sell", price=100, size=10)
        print_field("Alice", "offers 10 BASE at 100")
        print_field("Bob", "buys 4")
        settlement = await self._buy_and_show_broadcast(self.traders[1], size=4)
        await self._show_outcome(settlement, Success)
        await self._show_maker_order(ask, filled=4, reserved=0)
        return ask

    async def show_revert(self, ask: Order) -> None:
        _print_heading("2. A transaction that mines, and reverts")
        with self.net.stalled():
            print_field("Carol", "buys 3, and her money is gone before the block comes")
            settlement = await self._buy_and_show_broadcast(self.traders[2], size=3)
            self.net.set_balance(self.net.traders[2].subaccount_id, "quote", 0)
        await self._show_outcome(settlement, Reverted)
        remark = "The transaction has a hash but filled nothing, so the 3 are for sale again."
        await self._show_maker_order(ask, filled=4, reserved=0, remark=remark)

    async def show_timeout(self, ask: Order) -> None:
        _print_heading("3. A timeout that resolves")
        with self.net.stalled():
            print_field("Dave", "buys 5, and the chain stalls")
            settlement = await self._buy_and_show_broadcast(self.traders[3], size=5)
            record = require_reply(await self.executor.get(settlement.id, wait_ms=1000))
            _check_equal("verdict", type(verdict_of(record)), Timeout)
            print_field("Executor", ("timeout", "yellow"), " after 1 s with no receipt")
            await self._show_maker_order(
                ask, filled=4, reserved=5, remark="It may still mine, so the 5 stay reserved."
            )
        print_field("Chain", "mines again")
        await self._show_outcome(settlement, Success)
        await self._show_maker_order(
            ask, filled=9, reserved=0, remark="It filled once, and nobody had to step in."
        )

    async def show_payout(self) -> None:
        _print_heading("4. A call of any other contract, posted twice")
        assert self.net.token
        erin = self.net.traders[4].address
        request = CallRequest(
            id="payout-1", contract="token", function="transfer", args=[erin, str(25 * ONE)]
        )
        for caption in ("pay Erin 25 tokens, under the id payout-1", "lose the reply, and post it again"):
            print_field("You", caption)
            _check_equal("outcome", type(await self.executor.execute(request)), Success)
            record = require_reply(await self.executor.get("payout-1"))
            print_field("Executor", style_status(record.state), " in ", (str(record.tx_hash), "cyan"))
        balance = self.net.call_uint(self.net.token, load_artifact("Token").encode_call("balanceOf", erin))
        print_field("Erin has", f"{to_text(balance)} tokens")
        _check_equal("balance", balance, 25 * ONE)

    async def trade_randomly(self) -> None:
        while True:
            trader, price = random.choice(self.traders[3:]), f"{random.gauss(100, 0.2):.2f}"
            side: Side = random.choice(("buy", "sell"))
            await trader.place(
                MARKET, side, price=price, size=random.randint(1, 5), expiry=int(time.time()) + 900
            )
            await asyncio.sleep(random.expovariate(4))

    async def _buy_and_show_broadcast(self, buyer: MatcherClient, size: int) -> wire.Settlement:
        order = await buyer.place(MARKET, "buy", price=100, size=size)

        async def find_broadcast() -> wire.Settlement | None:
            for settlement in await fetch_settlements(self.executor, order_id=order.order_id):
                if settlement.tx_hash and self.net.rpc("eth_getTransactionByHash", settlement.tx_hash):
                    return settlement
            return None

        settlement = await _wait_until(find_broadcast)
        print_field("Executor", "sends ", (str(settlement.tx_hash), "cyan"))
        return settlement

    async def _show_outcome(self, settlement: wire.Settlement, expected: type[Success | Reverted]) -> None:
        record = require_reply(await self.executor.get(settlement.id, wait_ms=TIMEOUT_S * 1000))
        reason = f": {record.detail}" if record.detail else ""
        print_field("Executor", style_status(record.state), f" in block {record.block_number}{reason}")
        _check_equal("verdict", type(verdict_of(record)), expected)

    async def _show_maker_order(self, ask: Order, *, filled: int, reserved: int, remark: str = "") -> None:
        async def find_booked_order() -> Order | None:
            order = await self.traders[0].order(ask.order_id)
            is_booked = (order.filled_amount, order.reserved_amount) == (filled * ONE, reserved * ONE)
            return order if is_booked else None

        order = await _wait_until(find_booked_order)
        parts = (
            (order.filled_amount, "█", "green"),
            (order.reserved_amount, "▒", "yellow"),
            (order.remaining_amount, "·", "dim"),
        )
        bar = ((mark * (2 * amount // ONE), style) for amount, mark, style in parts)
        amounts = "{} filled, {} reserved, {} for sale".format(*(to_text(amount) for amount, *_ in parts))
        print_field("Alice has", *bar, f"  {amounts}")
        if remark:
            print_field("", (remark, "italic"))


def _print_heading(text: str) -> None:
    print_line()
    print_line((text, "bold"))


def _check_equal(name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise CommandError(f"demo failed: {name} is {actual}, expected {expected}")


async def _wait_until(check: Callable[[], Awaitable[T | None]]) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while (result := await check()) is None:
        if time.monotonic() > deadline:
            raise CommandError(f"demo failed: {check.__name__} timed out after {TIMEOUT_S} s")
        await asyncio.sleep(0.02)
    return result
