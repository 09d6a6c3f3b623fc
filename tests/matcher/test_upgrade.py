"""A store from an earlier release opens with all its data, and its open work completes."""

import pytest

from tests.matcher.running import RunningMatcher
from tests.matcher.test_store import wait_until_ready
from tests.support.releases import RELEASES, extract_release


@pytest.mark.slow
@pytest.mark.stores
@pytest.mark.parametrize("release", RELEASES)
async def test_orders_trades_and_reservations_survive_the_upgrade(cluster, net, tmp_path, release):
    old = extract_release(release, tmp_path)
    exchange = await RunningMatcher.open(cluster, PYTHONPATH=old)
    maker, filled = await exchange.place_pair()
    cancelled = await exchange.place_order(3, "sell", 105, 1)
    await exchange.cancel(cancelled, net.traders[3].signer)
    [before] = await exchange.assert_matches_chain(maker, filled, trades=1)
    exchange.chain.pause_automine()
    signed = await exchange.place_order(2, "buy", 100, 2)
    await exchange.wait_for_pooled_reservation()
    exchange.executor.kill()
    unsent = await exchange.place_order(4, "buy", 100, 3)
    assert "/v1/recover" not in (await exchange.matcher.get("/openapi.json"))["paths"]
    exchange.matcher.kill()

    await exchange.matcher.start(PYTHONPATH=None)
    await wait_until_ready(exchange.matcher)
    await exchange.wait_for_order(maker, status="open", filled=1, reserved=5, remaining=4)
    await exchange.wait_for_order(cancelled, cancel_reason="requested")
    await exchange.executor.start()
    async with exchange.chain.mine_in_background():
        later = await exchange.place_order(5, "buy", 100, 4)
        trades = await exchange.assert_matches_chain(maker, signed, unsent, later, trades=4)
    assert trades[0] | {"final": False} == before | {"final": False}
    assert [trade["trade_id"] for trade in trades] == [1, 2, 3, 4]
    assert await exchange.get_alerts() == set()
