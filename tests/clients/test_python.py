"""The typed client never reports a lost reply as a failure."""

import subprocess
import sys
from contextlib import aclosing

import pytest

from surefill.client import ExecutorClient, Gap, Refused, Rejected, Success, Timeout, Unknown
from surefill.wire import POSITION_HEADER, ActionRequest, CallRequest, SettlementRequest
from tests.support.chain import Chain
from tests.support.contracts import load_test_artifact
from tests.support.proxy import apply_after_forwarding, drop_connection, return_status
from tests.support.trades import Trade


def build_request(trade, **changes):
    return SettlementRequest.model_validate(trade.body | changes)


async def test_each_outcome_has_its_type(net, executor):
    async with ExecutorClient(executor.url) as client:
        trade, slow = Trade.create_signed(net), Trade.create_signed(net)
        success = await client.execute(build_request(trade))
        assert isinstance(success, Success) and Chain(net).fetch_receipt(success.tx_hash)
        assert isinstance(await client.execute(build_request(Trade.create_signed(net, expiry=1))), Rejected)
        assert (await client.execute(build_request(trade, market="other"))).status == 409
        Chain(net).pause_automine()
        await client.submit([build_request(slow)])
        assert isinstance(await client.execute(build_request(slow), wait_ms=20), Timeout)
        assert await client.get(slow.id, position="another.1.1") == Refused(
            412, "Surefill-Position: this is another journal, or an old back-up of that one"
        )


async def test_transport_faults_return_unknown(net, cluster, executor):
    proxy, trade = await cluster.start_http_proxy(executor.url), Trade.create_signed(net)
    faults = [
        drop_connection(),
        return_status(200, ""),
        return_status(200, "{}"),
        return_status(404, "<html>"),
        return_status(502, '{"error": "x"}'),
    ]
    async with ExecutorClient(proxy.url, retry_pauses_s=[0]) as client:
        for fault in faults:
            with proxy.on("", apply_after_forwarding(fault)):
                assert isinstance(await client.execute(build_request(trade)), Unknown)
        assert isinstance(await client.execute(build_request(trade)), Success)
    assert trade.count_fills() == 1


async def test_every_kind_is_retried_under_its_id_and_web3_functions_are_accepted(net, cluster):
    executor, kinds = await cluster.add_executor(calls=True), cluster.request_factory
    proxy = await cluster.start_http_proxy(executor.url)
    token = net.w3.eth.contract(
        net.w3.to_checksum_address(kinds.own.token), abi=load_test_artifact("token").abi
    )
    alice = net.w3.to_checksum_address(net.traders[0].address)
    trade, withdrawal, match = map(kinds.create_request, ("trade", "withdrawal", "match"))
    requests = [build_request(trade), ActionRequest(**withdrawal.body), CallRequest(**match.body)]
    async with ExecutorClient(proxy.url) as client:
        for item in requests:
            proxy.on("", apply_after_forwarding(drop_connection()), times=1)
            assert isinstance(await client.execute(item), Success)
        proxy.on("", apply_after_forwarding(drop_connection()), times=1)
        paid = await client.call(token.functions.transfer(alice, 5), id="pay", depends_on=[trade.id])
        assert paid.settlement.logs[0].args["value"] == "5"
        assert [item.state for item in (await client.submit(requests)).settlements] == ["success"] * 3

        unlisted = token.functions.approve(alice, 5)
        assert (await client.call(unlisted, id="approve")).field == "data"
        proxy.on("", drop_connection(), times=1)
        assert isinstance(await client.call(unlisted, id="approve"), Unknown)
    assert [trade.count_fills(), withdrawal.count_fills(), match.count_fills()] == [1, 1, 1]
    assert token.functions.balanceOf(alice).call() == 5


@pytest.mark.slow
async def test_a_lost_journal_is_reported_as_a_feed_gap_and_work_continues(net, cluster, executor):
    proxy, changes = await cluster.start_http_proxy(executor.url), []
    old, new = Trade.create_signed(net), Trade.create_signed(net)

    async def read_until_success(feed, trade):
        async for item in feed:
            assert isinstance(item, list)
            if any((event.id, event.type) == (trade.id, "success") for event in item):
                return

    async with (
        ExecutorClient(proxy.url, on_journal_change=changes.append) as client,
        aclosing(client.follow()) as feed,
    ):
        first = await client.execute(build_request(old))
        await read_until_success(feed, old)
        position = client.position
        await client.get(old.id)
        assert proxy.requests[-1].headers[POSITION_HEADER] == position

        await executor.start(DATABASE_URL=cluster.create_store())
        while not isinstance(await anext(feed), Gap):
            pass
        assert (await client.execute(build_request(old))).tx_hash == first.tx_hash
        assert isinstance(await client.execute(build_request(new)), Success)
        await read_until_success(feed, new)
        assert [rejection.status for rejection in changes] == [412]
        assert (await client.execute(build_request(old), position=position)).status == 412
    assert (old.count_fills(), new.count_fills()) == (1, 1)


def test_public_names_are_imported_lazily():
    program = """
import sys, surefill
assert not {"aiohttp", "pydantic"} & set(sys.modules)
from surefill import *
assert ExecutorClient is client.ExecutorClient and MatcherClient is matcher.MatcherClient
assert wire.CallRequest and derive.ONE and "web3" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
