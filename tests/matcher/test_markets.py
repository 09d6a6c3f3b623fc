"""Parsing and live reloading of `MARKETS_FILE`."""

import asyncio

import pytest

from surefill_infra.errors import SetupError
from surefill_matcher.market_config.loader import load_markets
from tests.matcher.running import SYMBOL, RunningMatcher, format_market_toml
from tests.support.proxy import RequestGate
from tests.support.waiting import wait_until

ASSET = "0x" + "ab" * 20
MODULE = "0x" + "cd" * 20
CLEAN = format_market_toml("ETH-USD", ASSET, sub_id=3, min_size=1000, maker_fee_bps="2.5")


def load_content(tmp_path, content):
    (file := tmp_path / "markets.toml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return load_markets(file, [MODULE])


def test_bare_numbers_a_bom_and_mixed_case_are_normalized(tmp_path):
    unnormalized = f"""# ours
        [[markets]]
        symbol = ' ETH-USD'
        asset = "0x{ASSET[2:].upper()}"
        sub_id = 3
        tick = 0.010
        lot = 1e-3
        min_size = 1_000
        maker_fee_bps = 2.5"""
    assert load_content(tmp_path, unnormalized.replace("\n", "\r\n").encode("utf-8-sig")) == load_content(
        tmp_path, CLEAN
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "markets: Field required"),
        ("[[markets", "is not TOML"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("0.01", "0,01"), r"markets\[0\].tick: must be a decimal"),
        (CLEAN.replace("0.01", "0"), "tick: must be above zero"),
        (CLEAN.replace('"0.01"', "nan"), "tick: must be a decimal"),
        (CLEAN.replace("2.5", "-1"), "maker_fee_bps"),
        (CLEAN.replace("maker_fee_bps", "maker_fee"), "maker_fee: Extra"),
        (CLEAN * 2, "ETH-USD twice"),
        (CLEAN + CLEAN.replace("ETH", "BTC"), "same asset"),
        (CLEAN + f'module = "{ASSET}"', "ETH-USD a module"),
    ],
    ids=range(11),
)
def test_an_invalid_file_raises_a_one_line_error_with_the_cause(tmp_path, content, cause):
    with pytest.raises(SetupError, match=f"^MARKETS_FILE: [^\n]*{cause}[^\n]*$"):
        load_content(tmp_path, content)


async def test_markets_reload_at_runtime_and_the_client_refreshes_them(cluster, net, tmp_path):
    first, second = format_market_toml(SYMBOL, net.asset), format_market_toml("B", net.asset, sub_id=1)
    (file := tmp_path / "live.toml").write_text(first)
    exchange = await RunningMatcher.open(cluster, with_executor=False, MARKETS_FILE=file)

    async def apply_markets(content):
        async def is_applied():
            found = (await exchange.matcher.get("/v1/markets"))["markets"]
            expected = load_markets(file, [net.trade_module]).values()
            assert found == [market.model_dump(mode="json") for market in expected]
            return not await exchange.get_alerts() & {"markets_file_refused"}

        file.write_text(content)
        await wait_until(is_applied)

    async with exchange.create_client(0) as client:
        resting = await client.place(SYMBOL, "buy", price=1, size=1)
        await apply_markets(first + second)
        added = await client.place("B", "buy", price=1, size=1)
        await apply_markets(first + second + "taker_fee_bps = 10")
        assert (await client.place("B", "buy", price=1, size=1)).status == "open"

        for invalid_content in ("[[markets", first, first + second.replace('"1"', '"2"')):
            file.write_text(invalid_content)
            await exchange.wait_for_alert("markets_file_refused")
            assert await exchange.get_book("B") == [[("1", "2")], []]
            await apply_markets(first + second)

        await apply_markets(first + second + "closed = true")
        assert (await client.order(added.order_id)).cancel_reason == "market_closed"
        await apply_markets(first)
        with pytest.raises(ValueError, match=f"one of {SYMBOL}$"):
            await client.place("B", "buy", price=1, size=1)
        assert await client.order(resting.order_id) == resting


@pytest.mark.slow
@pytest.mark.stores("postgres")
async def test_a_standby_reloads_the_file_and_a_late_order_is_rejected_by_a_closed_market(
    cluster, net, tmp_path
):
    first, second = format_market_toml(SYMBOL, net.asset), format_market_toml("B", net.asset, sub_id=1)
    (file := tmp_path / "live.toml").write_text(first)
    exchange = await RunningMatcher.open(cluster, with_executor=False, MARKETS_FILE=file)
    active = exchange.matcher
    standby = await cluster.add_matcher(
        exchange.executor_proxy.url, MARKETS_FILE=file, DATABASE_URL=active.settings["DATABASE_URL"]
    )

    async def wait_for_both(check):
        async def is_true_for_both():
            return all([await check(matcher) for matcher in (active, standby)])

        await wait_until(is_true_for_both)

    async def has_closed_first_market(matcher):
        return [market["closed"] for market in (await matcher.get("/v1/markets"))["markets"]] == [True, False]

    async def has_rejected_file(matcher):
        return "B (module" in (text := str(await matcher.get("/healthz"))) or "B still has orders" in text

    with exchange.node.on("eth_call", gate := RequestGate()):
        late = asyncio.create_task(active.post("/v1/orders", exchange.build_order_body(0, "buy", 1, 1)))
        await wait_until(lambda: gate.held)
        file.write_text(first + "closed = true\n" + second)
        await wait_for_both(has_closed_first_market)
    gate.deliver()
    assert "is closed" in (await late)["error"]

    await exchange.place_order(0, "buy", 1, 1, sub_id=1)
    file.write_text(first)
    await wait_for_both(has_rejected_file)
    assert await active.terminate() == 0
    exchange.matcher = standby

    async def fetch_bids():
        return (await standby.request("GET", "/v1/book", symbol="B")).body.get("bids")

    assert await wait_until(fetch_bids) == [{"price": "1", "size": "1"}]
