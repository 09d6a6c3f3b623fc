"""A step of the host's clock expires no lease and marks no store as stale."""

import time
from email.utils import parsedate_to_datetime

from tests.support.clock import SteppedClock
from tests.support.trades import Trade
from tests.support.waiting import wait_until


async def test_a_step_of_the_hosts_clock_does_not_make_the_store_stale(cluster, net, tmp_path):
    clock = SteppedClock(tmp_path)
    executor = await cluster.add_executor(**clock.settings)

    async def has_clock_offset(step_s):
        date = (await executor.request("GET", "/healthz")).headers["Date"]
        return abs(parsedate_to_datetime(date).timestamp() - time.time() - step_s) < 600

    for step_s in (3600, -3600, 0):
        clock.step(step_s)
        await wait_until(lambda step_s=step_s: has_clock_offset(step_s))
        trade = Trade.create_signed(net)
        await executor.execute(trade.body)
        await executor.wait_for_state(trade.id, "success")
    await executor.start()
    assert "store_may_be_stale" not in executor.log and "store_went_back" not in executor.log
