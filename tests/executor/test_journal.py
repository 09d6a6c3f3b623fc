"""The store's format, pruning, and a full disk."""

import resource

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from surefill_executor.journal.tables import SCHEMA
from surefill_infra.db import Database
from tests.executor.queries import list_settlements
from tests.support.callers import CallerAction
from tests.support.chain import FINALITY_BLOCKS, Chain
from tests.support.service import OPERATOR_HEADERS
from tests.support.trades import Trade


@pytest.mark.stores
async def test_the_migrations_build_the_tables_that_the_code_uses(store_url):
    def diff_schema(connection):
        context = MigrationContext.configure(connection, opts={"version_table": SCHEMA.version_table})
        return compare_metadata(context, SCHEMA.metadata)

    database = await Database.open(store_url, SCHEMA)
    try:
        assert await database.read(diff_schema) == []
    finally:
        await database.close()


@pytest.mark.send_modes
@pytest.mark.stores
async def test_pruning_keeps_ids_outcomes_and_everything_not_final(net, executor):
    old, recent = Trade.create_signed(net), Trade.create_signed(net)
    first = await executor.execute(old.anonymous)
    Chain(net).mine(FINALITY_BLOCKS)
    await executor.wait_for_state(first["id"], "success", final=True)
    await executor.execute(recent.body)

    async def prune_settlements(days):
        return (await executor.post("/v1/prune", {"older_than_days": days}, headers=OPERATOR_HEADERS))[
            "settlements"
        ]

    assert (await prune_settlements(1), await prune_settlements(0), await prune_settlements(0)) == (0, 1, 0)
    assert (await executor.get_settlement(first["id"]))["history"] == []
    assert len((await executor.get_settlement(recent.id))["history"]) == 3
    repeat = await executor.execute(old.anonymous)
    assert (repeat["id"], repeat["tx_hash"], old.count_fills()) == (first["id"], first["tx_hash"], 1)
    assert (await executor.resolve(tx_hash=first["tx_hash"]))["settlements"][0]["state"] == "success"
    assert (await executor.request("GET", "/v1/events", after=0)).status == 410
    Chain(net).mine(FINALITY_BLOCKS)
    await executor.wait_for_state(recent.id, "success", final=True)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
async def test_a_full_disk_loses_nothing_that_was_acknowledged(net, executor):
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(executor.process.pid, resource.RLIMIT_FSIZE, (1_500_000, unlimited))
    acknowledged, rejected = [], []
    while len(rejected) < 2 and len(acknowledged) < 500:
        trade = Trade.create_signed(net)
        reply = await executor.post("/v1/settlements", {"settlements": [trade.body]})
        assert reply.status in (202, 503)
        (acknowledged if reply.status == 202 else rejected).append(trade)
    assert acknowledged and rejected
    assert (
        await executor.execute(acknowledged[-1].body, wait_ms=50)
    ).caller_action is not CallerAction.RELEASE

    await executor.start()
    assert [s["id"] for s in await list_settlements(executor, limit=1000)] == [
        trade.id for trade in acknowledged
    ]
    for trade in acknowledged:
        await executor.wait_for_state(trade.id, "success")
    assert ({t.count_fills() for t in acknowledged}, {t.count_fills() for t in rejected}) == ({1}, {0})
