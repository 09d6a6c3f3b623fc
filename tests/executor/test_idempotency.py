"""One id, one settlement, on real commits."""

import asyncio
import copy
import sqlite3
from contextlib import closing

import pytest

from surefill_infra.evm.values import ONE
from tests.executor.queries import list_settlements
from tests.support.callers import CallerAction
from tests.support.chain import Chain
from tests.support.stores import SqliteStore
from tests.support.trades import Trade
from tests.support.waiting import wait_until

CONFLICT_AT_COMMIT = (
    "CREATE SEQUENCE commits",
    """CREATE FUNCTION conflict() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       IF nextval('commits') <= {times} THEN RAISE serialization_failure; END IF; RETURN NULL; END $$""",
    """CREATE CONSTRAINT TRIGGER conflict AFTER INSERT ON settlements INITIALLY DEFERRED
       FOR EACH ROW EXECUTE FUNCTION conflict()""",
)


def change_manager_data(body):
    body = copy.deepcopy(body)
    body["order_data"]["manager_data"] = "0x1234"
    return body


@pytest.mark.stores
async def test_an_id_always_returns_its_settlement_and_conflicts_with_another_body(net, executor):
    trade = Trade.create_signed(net)
    first = await executor.execute(trade.anonymous, headers={"Idempotency-Key": trade.id})
    await executor.start()
    assert (await executor.execute(trade.body)).body == first.body
    assert (await executor.submit(trade.body))[0]["tx_hash"] == first["tx_hash"]
    assert (await executor.execute(change_manager_data(trade.body))).status == 409
    assert (await executor.execute(trade.body, headers={"Idempotency-Key": "other"}))["field"] == "id"
    assert trade.count_fills() == 1


@pytest.mark.send_modes
async def test_two_ids_for_the_same_trade_are_two_fills(net, executor):
    trade = Trade.create_signed(net)
    for id in ("a/b ?#%", "ü'\"; --"):
        await executor.execute(trade.anonymous | {"id": id})
        assert (await executor.get_settlement(id))["state"] == "success"
    assert trade.count_fills() == 2


@pytest.mark.send_modes
@pytest.mark.stores
async def test_a_derived_id_ignores_refreshable_fields_and_advances_only_after_a_failure(net, executor):
    trade = Trade.create_signed(net)
    net.set_balance(trade.taker.subaccount_id, "quote", 0)
    failures = [await executor.execute(trade.anonymous) for _ in range(2)]
    net.set_balance(trade.taker.subaccount_id, "quote", 10**6 * ONE)
    success, repeat = (
        await executor.execute(trade.anonymous),
        await executor.execute(change_manager_data(trade.anonymous)),
    )
    base = failures[0]["id"]
    assert [(r["id"], r["state"]) for r in (*failures, success, repeat)] == [
        (base, "rejected"),
        (f"{base}-2", "rejected"),
        (f"{base}-3", "success"),
        (f"{base}-3", "success"),
    ]
    assert trade.count_fills() == 1
    assert (await executor.execute(trade.anonymous | {"id": f"{base}-4"})).status == 400


async def test_a_submission_is_stored_atomically(net, executor):
    known, new = Trade.create_signed(net), Trade.create_signed(net)
    await executor.submit(known.body)
    reply = await executor.post(
        "/v1/settlements", {"settlements": [new.body, change_manager_data(known.body)]}
    )
    assert (reply.status, reply["field"]) == (409, "settlements[1].id")
    assert [settlement["id"] for settlement in await list_settlements(executor)] == [known.id]
    results = await executor.submit(new.body, known.body, new.body)
    assert [result["id"] for result in results] == [new.id, known.id, new.id]


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(("times", "status", "rows"), [(3, 202, "1"), (4, 503, "0")])
async def test_a_commit_conflict_is_retried_three_times(
    net, executor, postgres, store_url, times, status, rows
):
    for statement in CONFLICT_AT_COMMIT:
        postgres.run_sql(store_url, statement.replace("{times}", str(times)))
    trade = Trade.create_signed(net)
    reply = await executor.post("/v1/settlements", {"settlements": [trade.body]})
    assert (reply.status, "Retry-After" in reply.headers) == (status, status == 503)
    for table in ("settlements", "calls", "events WHERE type = 'queued'"):
        assert str(postgres.run_sql(store_url, f"SELECT count(*) FROM {table}")).strip() == rows
    if status == 503:
        assert (
            await executor.execute(change_manager_data(trade.body))
        ).caller_action is CallerAction.FINALIZE


async def test_a_locked_store_rejects_new_work_but_never_a_live_match(net, executor, store_url):
    live, new = Trade.create_signed(net), Trade.create_signed(net)
    Chain(net).pause_automine()
    await executor.submit(live.body)
    await executor.wait_for_state(live.id, "pending")
    with SqliteStore(store_url).block_writes():
        rejected = await executor.execute(new.body)
        kept = await executor.execute(live.body, wait_ms=50)
    assert (rejected.status, rejected.headers["Retry-After"], kept.caller_action) == (
        503,
        "1",
        CallerAction.KEEP,
    )
    with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as store:
        assert store.execute("SELECT id FROM settlements").fetchall() == [(live.id,)]
        assert store.execute("SELECT DISTINCT settlement_seq FROM events").fetchall() == [(1,)]


async def test_a_position_from_another_journal_returns_412(net, cluster, executor):
    trade = Trade.create_signed(net)
    position_header = {"Surefill-Position": (await executor.execute(trade.body))["position"]}
    assert (
        await executor.execute(trade.body, headers=position_header)
    ).caller_action is CallerAction.FINALIZE
    await executor.start(DATABASE_URL=cluster.create_store())
    assert ((await executor.execute(trade.body, headers=position_header)).status, trade.count_fills()) == (
        412,
        1,
    )


@pytest.mark.stores("postgres")
async def test_a_simulation_begun_before_a_failed_commit_is_not_used_for_the_next_call(
    net, executor, node, postgres, store_url
):
    assert (await executor.execute(Trade.create_signed(net).body))["accepted"]
    for statement in CONFLICT_AT_COMMIT:
        postgres.run_sql(store_url, statement.replace("{times}", "4"))
    unstored, expired, simulations = (
        Trade.create_signed(net),
        Trade.create_signed(net, expiry=1),
        node.count("eth_simulateV1"),
    )

    rejected = asyncio.create_task(executor.execute(unstored.body))
    await wait_until(lambda: node.count("eth_simulateV1") > simulations)
    # This request waits for the failing commit, and then gets the `seq` that `unstored` would have had.
    reply = await executor.execute(expired.body)
    assert ((await rejected).status, reply["reason"], len(node.sent)) == (503, "simulation", 1)
