"""A program written from the docs of 0.2.0: `python program_0_2_0.py EXECUTOR_PORT MATCHER_PORT`.

It uses only documented names. Change it only by applying an upgrade step from CHANGELOG.md.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import aclosing, contextmanager
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from web3 import Web3

from surefill import ExecutorClient, MatcherClient, client, derive, matcher, wire
from surefill.derive import ONE
from surefill.devnet import Devnet, devnet

EXECUTOR_PORT, MATCHER_PORT = sys.argv[1:]
EXECUTOR_URL, MATCHER_URL = f"http://127.0.0.1:{EXECUTOR_PORT}", f"http://127.0.0.1:{MATCHER_PORT}"
SETTINGS = {"EXECUTOR_URL": EXECUTOR_URL, "MATCHER_URL": MATCHER_URL}
ALICE = "0xfB6916095ca1df60bB79Ce92cE3Ea74c37c5d359"
SYMBOL = "BASE-QUOTE"


@contextmanager
def run_service(name, port):
    with subprocess.Popen(["surefill", name], env=os.environ | SETTINGS | {"PORT": port}) as process:
        try:
            yield
        finally:
            process.terminate()


def run_command(*args):
    process = subprocess.run(["surefill", *args, "--json"], env=os.environ | SETTINGS, stdout=subprocess.PIPE)
    return process.returncode, json.loads(process.stdout)


def send_request(url, body=None, headers=None):
    headers = {"Content-Type": "application/json"} | (headers or {})
    try:
        response = urlopen(Request(url, body and json.dumps(body).encode(), headers))
    except HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


async def wait_until_ready(url):
    while True:
        try:
            urlopen(f"{url}/readyz").close()  # noqa: ASYNC210
            return
        except URLError:
            await asyncio.sleep(0.1)


def build_trade(net, nonce, amount=ONE):
    buyer, seller = net.traders[:2]
    bid = net.sign_order(buyer, nonce=nonce, price=100 * ONE, amount=5 * ONE, is_bid=True)
    ask = net.sign_order(seller, nonce=nonce, price=100 * ONE, amount=5 * ONE, is_bid=False)
    assert isinstance(net.match(bid, [ask], amount), derive.Match)
    return net.request(bid, [ask], amount)


async def use_matcher_client(net):
    alice, bob = net.traders[2:4]
    async with (
        MatcherClient(MATCHER_URL, key=alice.key, subaccount_id=alice.subaccount_id) as seller,
        MatcherClient(MATCHER_URL, key=bob.key, subaccount_id=bob.subaccount_id) as buyer,
    ):
        async with seller.cancel_on_disconnect(symbol=SYMBOL, timeout_s=60):
            quote = await seller.place(SYMBOL, "sell", price="101", size="3", post_only=True)
            quote = (await seller.replace(quote, price="100.5", size="3")).order
            assert matcher.to_text((await seller.ticker(SYMBOL)).best_ask.price) == "100.5"
            order = await buyer.place(SYMBOL, "buy", price="100.5", size="2", time_in_force="ioc")
            async with aclosing(buyer.stream("trades", SYMBOL)) as stream:
                [trade] = await anext(message.trades async for message in stream if message.trades)
        assert (trade.taker_order_id, trade.size) == (order.order_id, 2 * ONE)
        assert (await seller.order(quote.order_id)).cancel_reason == "disconnected"
        assert [fill.role for fill in (await buyer.fills()).fills] == ["taker"]

        signed = [await buyer.sign(SYMBOL, "buy", price=price, size=1) for price in ("90", "90.001")]
        placed, invalid = (await buyer.batch(orders=signed)).orders
        assert isinstance(invalid, matcher.wire.ItemRefusal) and invalid.status == 400
        assert [level.price for level in (await buyer.book(SYMBOL)).bids] == [90 * ONE]
        await buyer.cancel(placed.order)
        assert await buyer.cancel_all(symbol=SYMBOL) == 0
        try:
            await buyer.submit(signed[1])
        except matcher.Refused as error:
            assert (error.status, error.field) == (400, "action_json.data")
        else:
            raise AssertionError("a price off the tick was accepted")
    assert send_request(f"{MATCHER_URL}/v1/trades?symbol={SYMBOL}")[1]["trades"][0]["price"] == "100.5"

    code, audit = run_command("audit")
    assert (code, audit["findings"]) == (0, [])


def use_http_api(net):
    url, body, headers = f"{EXECUTOR_URL}/execute", build_trade(net, 1), {"Idempotency-Key": "http-1"}
    status, reply = send_request(url, body, headers)
    assert (status, reply["accepted"], reply["receipt_status"]) == (200, True, "success")
    assert send_request(url, body, headers)[1]["tx_hash"] == reply["tx_hash"]
    assert net.filled(net.traders[0].address, 1) == ONE
    assert send_request(url, build_trade(net, 2), headers)[0] == 409
    status, reply = send_request(url, body)
    assert (status, reply["field"]) == (400, "id")
    _, reply = send_request(url, build_trade(net, 2, 6 * ONE) | {"id": "overfill"})
    assert (reply["receipt_status"], reply["error"]) == (None, "Error: FillLimitExceeded()")
    assert reply["revert"]["name"] == "TM_FillLimitCrossed"
    _, record = send_request(f"{EXECUTOR_URL}/v1/settlements/http-1")
    assert [event["type"] for event in record["history"]] == ["queued", "pending", "success"]


async def use_executor_client(net):
    files = json.loads(Path("devnet.json").read_text())  # noqa: ASYNC240
    abi = json.loads(Path("Token.json").read_text())  # noqa: ASYNC240
    token = net.w3.eth.contract(Web3.to_checksum_address(files["token"]), abi=abi)
    withdrawal = net.withdrawal(net.traders[0], files["withdrawal_module"], ONE, nonce=9)
    trade = wire.SettlementRequest(id="trade-1", **build_trade(net, 3))
    async with ExecutorClient(EXECUTOR_URL, None, on_journal_change=print) as executor:
        payout = await executor.call(token.functions.transfer(ALICE, 5_000_000), id="payout-1")
        assert isinstance(payout, client.Success) and payout.block_number > 0
        repeat = wire.CallRequest(
            id="payout-1", contract="token", function="transfer", args=[ALICE, 5_000_000]
        )
        assert (await executor.execute(repeat)).tx_hash == payout.tx_hash
        assert token.functions.balanceOf(ALICE).call() == 5_000_000
        assert isinstance(await executor.execute(wire.ActionRequest(**withdrawal)), client.Success)
        conflict = await executor.call(token.functions.transfer(ALICE, 1), id="payout-1")
        assert isinstance(conflict, client.Refused) and conflict.error

        with net.stalled():
            await executor.submit([trade])
            assert isinstance(await executor.execute(trade, wait_ms=50), client.Timeout)
            code, pending = run_command("pending")
            assert (code, [row["id"] for row in pending["settlements"]]) == (0, ["trade-1"])
        async with aclosing(executor.follow(None)) as feed:
            events = (event async for batch in feed for event in batch)
            event = await anext(e async for e in events if (e.id, e.type) == ("trade-1", "success"))
        assert isinstance(event, wire.Event) and event.position
        assert client.verdict_of(event).tx_hash == (await executor.get("trade-1", wait_ms=1000)).tx_hash
        assert not isinstance(await executor.acknowledge("trade-1"), client.Unknown)
        assert isinstance(client.verdict_of(await executor.cancel("never-sent")), client.Rejected)
        page = await executor.page(wire.ListQuery(state="rejected"))
        assert {settlement.id for settlement in page.settlements} >= {"overfill", "never-sent"}

    for subject, expected in ((payout.tx_hash, (0, "settled")), ("overfill", (3, "not_settled"))):
        code, report = run_command("resolve", subject)
        assert (code, report["answers"][0]["outcome"]) == expected


async def use_services(net):
    async with asyncio.timeout(200):
        await asyncio.gather(wait_until_ready(EXECUTOR_URL), wait_until_ready(MATCHER_URL))
        await use_matcher_client(net)
        use_http_api(net)
        await use_executor_client(net)


with devnet(".", extras=True), run_service("executor", EXECUTOR_PORT), run_service("matcher", MATCHER_PORT):
    asyncio.run(use_services(Devnet.load(Path("devnet.json"))))
