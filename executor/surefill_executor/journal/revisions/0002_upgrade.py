"""Brings a store of release 0.1.0 up to date: any contract call, the keys' histories, and costs."""

from collections.abc import Iterator, Sequence
from typing import Any

import orjson
import sqlalchemy as sa
from alembic import op

from surefill_infra.db.watermark import watermark_columns
from surefill_infra.evm.values import keccak

revision = "0002"
down_revision = "0001"

_PAGE = 5_000
_FILLED = keccak(b"filled(address,uint256)")[:4]


def upgrade() -> None:
    op.create_table("executor_watermark", *watermark_columns())
    _create_tables()
    _rename_tables()
    _upgrade_calls()
    _upgrade_settlements()
    _upgrade_events()
    _upgrade_transactions()
    _upgrade_journal()


def _create_tables() -> None:
    op.create_table(
        "keys",
        sa.Column("address", sa.Text(), primary_key=True),
        sa.Column("nonce", sa.BigInteger(), nullable=False),
        sa.Column("from_block", sa.BigInteger(), nullable=False),
        sa.Column("may_skip", sa.Boolean(), nullable=False),
        sa.Column("unread", sa.Boolean(), nullable=False),
    )
    # 0.1.0 stepped over other senders' nonces without recording them, so those before the anchor are let be.
    op.execute(
        "INSERT INTO keys SELECT sender, 0, finalized_number, true, false FROM journal,"
        " (SELECT sender FROM transactions UNION SELECT name FROM leases WHERE name LIKE '0x%') AS senders"
    )
    op.create_table(
        "claims",
        sa.Column("sender", sa.Text(), primary_key=True),
        sa.Column("until", sa.Double(), nullable=False),
        sa.Column("seqs", sa.JSON(), nullable=False),
    )
    op.create_table(
        "gas_spending",
        sa.Column("transaction_id", sa.BigInteger(), primary_key=True),
        sa.Column("seq", sa.BigInteger(), primary_key=True),
        sa.Column("contract", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("gwei", sa.Double(), nullable=False),
        sa.Column("mined", sa.Boolean(), nullable=False),
    )


def _rename_tables() -> None:
    op.drop_index("holds_by_child")
    op.drop_index("cargo_by_settlement")
    op.rename_table("holds", "dependencies")
    op.rename_table("cargo", "transaction_items")
    op.create_index("dependencies_by_child", "dependencies", ["child"])
    op.create_index("transaction_items_by_settlement", "transaction_items", ["seq"])


def _upgrade_calls() -> None:
    added = {"tag": sa.LargeBinary(), "policy": sa.Text(), "target": sa.Text(), "value_wei": sa.Text()}
    _add("calls", added)
    op.alter_column("calls", "legs", new_column_name="limits")
    connection = op.get_bind()
    matching, module = connection.execute(sa.text("SELECT matching, module FROM journal")).first() or ("", "")
    calls = sa.table("calls", sa.column("seq"), sa.column("limits", sa.JSON), *map(sa.column, added))
    settlements = sa.table("settlements", sa.column("seq"), sa.column("id"), sa.column("family"))
    query = sa.select(calls.c.seq, calls.c.limits, sa.func.coalesce(settlements.c.family, settlements.c.id))
    for page in _pages(query.where(settlements.c.seq == calls.c.seq), calls.c.seq):
        rows = [
            {
                "key": seq,
                "tag": keccak(id.encode())[:12],
                "policy": '{"batched":true,"predates_tags":true}',
                "target": matching,
                "value_wei": "0",
                "limits": [
                    [module, _FILLED.hex() + owner[2:].zfill(64) + f"{int(nonce):064x}", amount, size]
                    for owner, nonce, amount, size in legs
                ],
            }
            for seq, legs, id in page
        ]
        connection.execute(calls.update().where(calls.c.seq == sa.bindparam("key")), rows)
    # The calldata goes last, so that SQLite can read the other columns without it.
    order = ("seq", "replay_key", *added, "limits", "calldata")
    with op.batch_alter_table("calls", partial_reordering=[order]) as batch:
        for name in added:
            batch.alter_column(name, nullable=False)


def _upgrade_settlements() -> None:
    status = {"logs": sa.JSON(), "gas_used": sa.BigInteger(), "fee_wei": sa.Text()}
    _add("settlements", {"summary": sa.LargeBinary(), "unconfirmed": sa.Boolean(), **status})
    for index in ("by_taker_order", "by_maker_order", "by_family", "awaited"):
        op.drop_index(f"settlements_{index}")
    names = ("seq", "market", "taker_order_id", "maker_order_id")
    table = sa.table("settlements", *map(sa.column, names), sa.column("fills", sa.JSON), sa.column("summary"))
    for page in _pages(sa.select(*table.c[names], table.c.fills), table.c.seq):
        rows = [{"key": seq, "summary": _summary(*trade)} for seq, *trade in page]
        op.get_bind().execute(table.update().where(table.c.seq == sa.bindparam("key")), rows)
    with op.batch_alter_table("settlements") as batch:
        batch.alter_column("summary", nullable=False)
        batch.alter_column("taker_order_id", new_column_name="reference_1")
        batch.alter_column("maker_order_id", new_column_name="reference_2")
        for name in ("market", "fills", "available_at"):
            batch.drop_column(name)
    _partial("settlements_by_reference_1", "settlements", "reference_1")
    _partial("settlements_by_reference_2", "settlements", "reference_2")
    _partial("settlements_by_replacement", "settlements", "replaced_by")
    _partial("settlements_by_family", "settlements", "family")
    _partial("settlements_awaited", "settlements", "awaited")
    _partial("settlements_unconfirmed", "settlements", "unconfirmed")


def _summary(market: str | None, taker: str | None, maker: str | None, fills: list[list[str]]) -> bytes:
    if market is None:
        return b"{}"
    named = [
        {"filled_account": account, "amount_filled": amount, "price": price}
        for account, amount, price in fills
    ]
    fields = {"market": market, "taker_order_id": taker, "maker_order_id": maker, "fills": named}
    return orjson.dumps({"kind": "trade", **fields})


def _upgrade_events() -> None:
    _add("events", dict.fromkeys(("logs", "costs"), sa.JSON()))
    op.add_column("events", sa.Column("length", sa.Integer(), nullable=False, server_default="1"))


def _upgrade_transactions() -> None:
    _add("attempts", {"cuts": sa.JSON()})
    mined = dict.fromkeys(("block_number", "mined_at", "gas_used"), sa.BigInteger())
    _add("transactions", {"batcher_version": sa.Integer(), "recovered": sa.Boolean(), **mined})
    _add("transactions", dict.fromkeys(("fee_wei", "value_wei"), sa.Text()))
    op.execute("UPDATE transactions SET recovered = false, batcher_version = CASE WHEN batched THEN 1 END")
    op.drop_index("transactions_by_block")
    with op.batch_alter_table("transactions") as batch:
        batch.alter_column("recovered", nullable=False)
        batch.drop_constraint("one_transaction_per_nonce")
        batch.drop_column("batched")
    op.create_index("transactions_by_nonce", "transactions", ["sender", "nonce"])
    _partial("one_signed_transaction_per_nonce", "transactions", "sender", "nonce", where="NOT recovered")
    _partial("transactions_by_block", "transactions", "block_hash")
    _partial("transactions_by_time", "transactions", "mined_at")


def _upgrade_journal() -> None:
    required = {"created_at": sa.Double(), "history_unread": sa.Boolean(), "recovered": sa.BigInteger()}
    _add("journal", {"history_block": sa.BigInteger(), **required})
    op.execute(
        "UPDATE journal SET created_at = 0, history_block = finalized_number,"
        " history_unread = false, recovered = 0"
    )
    with op.batch_alter_table("journal") as batch:
        batch.alter_column("matching", new_column_name="venue", nullable=True)
        batch.drop_column("module")
        for name in required:
            batch.alter_column(name, nullable=False)


def _add(table: str, columns: dict[str, Any]) -> None:
    for name, kind in columns.items():
        op.add_column(table, sa.Column(name, kind))


def _partial(name: str, table: str, *columns: str, where: str | None = None) -> None:
    """With `where`, the index is unique."""
    condition = sa.text(where or f"{columns[0]} IS NOT NULL")
    op.create_index(
        name, table, columns, unique=bool(where), sqlite_where=condition, postgresql_where=condition
    )


def _pages(query: sa.Select[*tuple[Any, ...]], seq: sa.ColumnClause[Any]) -> Iterator[Sequence[Any]]:
    """The query's first column is `seq`."""
    after = 0
    while page := op.get_bind().execute(query.where(seq > after).order_by(seq).limit(_PAGE)).all():
        after = page[-1][0]
        yield page
