import base64

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.operations.support import WebhookReceiver, scrape_metrics
from tests.support.service import OPERATOR_HEADERS, EarlyExitError
from tests.support.trades import Trade
from tests.support.waiting import wait_until

SECRET, NEXT_SECRET, OTHER_SECRET = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2, 3))


def verify_events(receiver, secret=SECRET):
    """Return the delivered events, verified by the Standard Webhooks library."""
    messages = (Webhook(secret).verify(post.body, post.headers) for post in receiver.accepted_posts)
    return [event for message in messages for event in message["data"]["events"]]


async def wait_for_all_events(executor, receiver, *, first=1):
    """Wait for every event, assert that first deliveries are in order, and return the duplicate count."""
    last = int((await executor.get_status())["position"].split(".")[1])
    await wait_until(
        lambda: (
            receiver.accepted_posts and receiver.accepted_posts[-1].json["data"]["events"][-1]["seq"] >= last
        )
    )
    seqs = [event["seq"] for event in verify_events(receiver)]
    assert list(dict.fromkeys(seqs)) == list(range(first, max(seqs) + 1))
    return len(seqs) - len(set(seqs))


async def test_events_are_signed_and_ordered_while_another_receiver_is_down(cluster, net, receiver):
    async with WebhookReceiver.open() as silent, WebhookReceiver.open() as redirecting:
        silent.status, redirecting.status = None, 307
        urls = f"{silent.url}/a, {redirecting.url}/b, {receiver.url}/c"
        executor = await cluster.add_executor(WEBHOOK_URLS=urls, WEBHOOK_SECRET=f"{SECRET},{NEXT_SECRET}")
        trade = Trade.create_signed(net)
        reply = await executor.execute(trade.body)

        assert await wait_for_all_events(executor, receiver) == 0
        assert [event["type"] for event in verify_events(receiver)] == ["queued", "pending", "success"]
        success = verify_events(receiver, NEXT_SECRET)[-1]
        for field in ("id", "tx_hash", "block_number", "market", "taker_order_id", "maker_order_id", "fills"):
            assert success[field] == reply[field]
        with pytest.raises(WebhookVerificationError):
            verify_events(receiver, OTHER_SECRET)

        await wait_until(executor.get_alerts)
        [alert] = (await executor.get_status())["alerts"]
        assert alert == {
            "name": "webhook_failing",
            "subject": "WEBHOOK_URLS[1]",
            "cause": "it responds with HTTP 307",
        }
        assert {post.path for post in redirecting.posts} == {"/b"}
        assert len({post.headers["webhook-id"] for post in redirecting.posts}) == 1
        assert (await scrape_metrics(executor))["surefill_executor_webhook_backlog{WEBHOOK_URLS[1]}"] == 3

        redirecting.status = 200
        assert await wait_for_all_events(executor, redirecting) == 0
        assert not await executor.get_alerts()


async def test_a_backlog_survives_a_crash_and_is_split_to_fit_the_receiver(cluster, net, receiver):
    executor = await cluster.add_executor(WEBHOOK_URLS=receiver.url, WEBHOOK_SECRET=SECRET)
    receiver.status, body = 500, Trade.create_signed(net).anonymous
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    await executor.submit(*(body | {"id": f"queued-{index}"} for index in range(1500)))
    await wait_until(lambda: receiver.posts)
    executor.kill()

    receiver.status, receiver.max_bytes = 200, 100_000
    await executor.start()
    assert await wait_for_all_events(executor, receiver) == 0
    assert len(receiver.accepted_posts) < 20

    assert await executor.terminate() == 0
    await executor.start()
    await executor.cancel("queued-0")
    assert await wait_for_all_events(executor, receiver) == 0


@pytest.mark.stores("postgres")
async def test_one_instance_delivers_and_its_successor_resumes_from_its_cursor(
    cluster, net, receiver, store_url, postgres
):
    settings = {"WEBHOOK_URLS": receiver.url, "WEBHOOK_SECRET": SECRET, "DATABASE_URL": store_url}
    leader = await cluster.add_executor(**settings)
    other = await cluster.add_executor(**settings, PRIVATE_KEY=net.executor_keys[1])
    await other.execute(Trade.create_signed(net).body)
    assert await wait_for_all_events(other, receiver) == 0

    leader.kill()
    await other.execute(Trade.create_signed(net).body)
    await wait_for_all_events(other, receiver)

    await other.terminate()
    await other.start(WEBHOOK_URLS=f"{receiver.url}/new")
    await wait_until(lambda: "webhooks_forgotten" in other.log)
    assert postgres.run_sql(store_url, "SELECT count(*) FROM deliveries").strip() == "1"
    receiver.posts.clear()
    await other.cancel("a-tombstone")
    await wait_for_all_events(other, receiver, first=7)


@pytest.mark.parametrize(("secret", "problem"), [(None, "must be set"), ("hunter2!", "must be 24 bytes")])
async def test_startup_requires_a_valid_webhook_secret(cluster, receiver, secret, problem):
    with pytest.raises(EarlyExitError, match=f"WEBHOOK_SECRET: {problem}"):
        await cluster.add_executor(WEBHOOK_URLS=receiver.url, WEBHOOK_SECRET=secret)
