"""Requests that share an id: their deadline, their errors, and the characters allowed in an id."""

import asyncio
import json

import pytest

from surefill.client import ExecutorClient
from tests.support.callers import CallerAction
from tests.support.chain import Chain
from tests.support.contracts import get_abi_path, load_test_artifact
from tests.support.service import OPERATOR_HEADERS, OPERATOR_TOKEN
from tests.support.stores import SqliteStore
from tests.support.waiting import wait_until

UNUSUAL_IDS = (
    "{3F2504E0-4F89-11D3-9A0C-0305E82C3301}",
    "a/../b/cancel",
    "%2F%25%7B%2e%2e",
    "...",
    "a b+c;d=e?f#g&h\\",
    "\ufeff\u202e\x9b\u2028.",
    "\U0001f4b8" * 256,
)


async def start_waiting(executor, call, wait_ms):
    task = asyncio.create_task(executor.execute(call.body, wait_ms=wait_ms))
    await executor.wait_for_state(call.id, "queued")
    return task


@pytest.mark.stores
async def test_the_latest_deadline_of_an_id_applies(cluster, store_url):
    executor, contracts = (
        await cluster.add_executor(calls=True, DATABASE_URL=store_url),
        cluster.request_factory.own,
    )
    submitted, extended, retried, abandoned, expired = calls = [contracts.build_increment() for _ in range(5)]
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)

    first_wait = await start_waiting(executor, submitted, 2000)
    await executor.submit(submitted.body)
    short_wait = await start_waiting(executor, extended, 2000)
    long_waits = [asyncio.create_task(executor.execute(extended.body))]
    long_waits.append(await start_waiting(executor, retried, 60_000))
    assert (await executor.execute(retried.body, wait_ms=1)).caller_action is CallerAction.KEEP
    disconnected = await start_waiting(executor, abandoned, 60_000)
    await executor.submit(abandoned.body)
    disconnected.cancel()
    both = await asyncio.gather(*(executor.execute(expired.body, wait_ms=ms) for ms in (1, 1000)))
    assert both[1]["reason"] == "wait_ran_out"
    assert [(await task).caller_action for task in (first_wait, short_wait)] == [CallerAction.KEEP] * 2

    await executor.post("/v1/resume", headers=OPERATOR_HEADERS)
    assert [(await task).caller_action for task in long_waits] == [CallerAction.FINALIZE] * 2
    for call in (submitted, abandoned):
        await executor.wait_for_state(call.id, "success")
    assert [call.count_fills() for call in calls] == [1, 1, 1, 1, 0]


@pytest.mark.stores("postgres")
async def test_a_short_wait_on_one_instance_does_not_expire_a_longer_one_on_another(cluster, store_url):
    first, second = [await cluster.add_executor(calls=True, DATABASE_URL=store_url) for _ in range(2)]
    call = cluster.request_factory.own.build_increment()
    await first.post("/v1/pause", headers=OPERATOR_HEADERS)
    long_wait = await start_waiting(first, call, 60_000)
    assert (await second.execute(call.body, wait_ms=1)).caller_action is CallerAction.KEEP
    await first.post("/v1/resume", headers=OPERATOR_HEADERS)
    assert (await long_wait).caller_action is CallerAction.FINALIZE


async def test_a_submission_gets_no_202_unless_it_could_remove_the_deadline(cluster, store_url):
    executor, call = (
        await cluster.add_executor(calls=True, DATABASE_URL=store_url),
        cluster.request_factory.own.build_increment(),
    )
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    waiting = await start_waiting(executor, call, 60_000)
    with SqliteStore(store_url).block_writes():
        assert (await executor.post("/v1/settlements", {"settlements": [call.body]})).status == 503
    waiting.cancel()


async def test_a_repeat_returns_its_state_after_the_contracts_file_changes(cluster, net):
    executor, contracts, chain = (
        await cluster.add_executor(calls=True),
        cluster.request_factory.own,
        Chain(net),
    )
    payout, deposit, increment, transfer = calls = [
        contracts.build_payout(),
        contracts.build_deposit(),
        contracts.build_increment(),
        contracts.build_transfer(),
    ]
    by_name = dict(zip(("to", "amount", "memo"), payout.body["args"], strict=True))
    bodies = [payout.body | {"args": by_name}, deposit.body, increment.body, transfer.body]
    chain.pause_automine()
    await executor.submit(*bodies)
    await executor.wait_for_state(transfer.id, "pending")

    file = executor.settings["CONTRACTS_FILE"]
    text = file.read_text()
    for name, old, new in [
        ("payouts", '"memo"', '"note"'),
        ("exchange", '"payable"', '"nonpayable"'),
        ("token", '"uint256"', '"uint128"'),
    ]:
        changed_abi = cluster.directory / f"{name}.json"
        changed_abi.write_text(json.dumps(load_test_artifact(name).abi).replace(old, new))
        text = text.replace(str(get_abi_path(name)), str(changed_abi))
    file.write_text(
        text.replace('["transfer"]', '["transfer"]\nproof = false').replace(contracts.counter, net.matching)
    )
    await executor.start()

    for body in bodies:
        assert (await executor.execute(body, wait_ms=1)).caller_action is CallerAction.KEEP
    new_trade = cluster.request_factory.create_request("trade")
    assert len(await executor.submit(*bodies, new_trade.body)) == 5
    other_amount = bodies[0] | {"args": by_name | {"amount": "2"}}
    assert (await executor.execute(other_amount)).status == 409
    # After a crash, the history is unread until the next block, so an invalid call may be a lost repeat.
    assert not await executor.has_read_history()
    undecided = await executor.execute(bodies[0] | {"id": "new"})
    assert undecided.caller_action is CallerAction.KEEP and "args.memo" in undecided["detail"]
    async with chain.mine_in_background():
        await executor.wait_for_state(new_trade.id, "success")
        for body in bodies:
            await executor.wait_for_state(body["id"], "success")
            assert (await executor.execute(body)).caller_action is CallerAction.FINALIZE
    assert [call.count_fills() for call in calls] == [1] * 4
    assert (await executor.execute(bodies[0] | {"id": "new"}))["field"] == "args.memo"


@pytest.mark.parametrize("kind", ["trade", "withdrawal", "payout"])
async def test_no_request_with_a_stored_id_gets_a_400(cluster, kind):
    executor = await cluster.add_executor(calls=True)
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    stored = cluster.request_factory.create_request(kind)
    await executor.submit(stored.body)
    contradiction = {"args": [-1]} if kind == "payout" else {"signatures": []}
    key = {"Idempotency-Key": stored.id}

    for fields, options in [
        ({}, {"wait_ms": 0}),
        ({}, {"headers": {"Surefill-Position": "invalid"}}),
        ({}, {"headers": {"Idempotency-Key": "x" * 257}}),
        ({"dependsOn": []}, {}),
    ]:
        assert (await executor.execute(stored.body | fields, **options))["state"] == "queued"
        assert (await executor.execute(stored.body | fields | {"id": "new"}, **options)).status == 400

    for fields in (contradiction, {"depends_on": 5}):
        assert (await executor.execute(stored.body | fields)).status == 409
        assert (await executor.execute(stored.body | fields | {"id": "new"})).status == 400
        reply = await executor.post("/v1/settlements", {"settlements": [stored.body, stored.body | fields]})
        assert (reply.status, reply["field"]) == (409, "settlements[1].id")

    for body, headers, status in [
        (stored.body | {"id": "other"}, {}, 400),
        (stored.body | {"id": "", "depends_on": ["x" * 2**20]}, {}, 413),
        (b"{", {}, 400),
        (b"{}", {"Content-Type": "text/plain"}, 415),
    ]:
        assert (await executor.execute(body, headers=headers | key)).status == 409
        assert (await executor.execute(body, headers=headers | {"Idempotency-Key": "new"})).status == status
    assert [item["id"] for item in (await executor.get("/v1/settlements"))["settlements"]] == [stored.id]


async def test_every_accepted_id_works_on_every_route(cluster):
    executor = await cluster.add_executor(calls=True)
    await executor.post("/v1/pause", headers=OPERATOR_HEADERS)
    async with ExecutorClient(executor.url, OPERATOR_TOKEN) as client:
        for id in UNUSUAL_IDS:
            await executor.submit(cluster.request_factory.own.build_increment().body | {"id": id})
            assert (await client.get(id)).id == id
            assert (await client.acknowledge(id)).status == 409
            assert (await client.cancel(id)).reason == "cancelled"
            assert (await client.release(id, "checked")).status == 409
            assert (await executor.resolve(id=id))["settlements"][0]["id"] == id

    await wait_until(lambda: "\\u202e\\u009b\\u2028" in executor.log)
    assert not set("\u202e\x9b\u2028") & set(executor.log)
    assert set(UNUSUAL_IDS) <= {json.loads(line).get("id") for line in executor.log.splitlines()}
