"""Bulk writes behave identically on both databases, for one row and for many."""

import pytest
from sqlalchemy import JSON, Column, Integer, LargeBinary, MetaData, Table, Text, select

from surefill_executor.journal.tables import SCHEMA
from surefill_infra.db import Database, Integer256, insert_many, update_many

TABLE = Table(
    "things",
    MetaData(),
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("text", Text),
    Column("wei", Integer256),
    Column("bytes", LargeBinary),
    Column("json", JSON(none_as_null=True)),
)
NAMES = tuple(TABLE.c.keys())
VALUES = [
    ('{a,"b"}\\', 2**256 - 1, b"\0\xff", [[1, "2"], [3, "4"]]),
    (None, None, None, None),
    ("NULL", 0, b"", {"é": None}),
]


@pytest.mark.stores
@pytest.mark.parametrize("count", [1, 3])
async def test_rows_round_trip_and_the_last_update_of_a_key_wins(store_url, count):
    inserted = [(id, *values) for id, values in enumerate(VALUES[:count])]
    updated = [(id, *values) for id, values in enumerate(VALUES[::-1][:count])]

    def write_rows(connection):
        TABLE.create(connection)
        insert_many(connection, TABLE, NAMES, inserted)
        first = connection.execute(select(TABLE).order_by(TABLE.c.id)).all()
        update_many(connection, TABLE, NAMES, [(0, "overwritten", 1, b"1", 1), *updated])
        return first, connection.execute(select(TABLE).order_by(TABLE.c.id)).all()

    database = await Database.open(store_url, SCHEMA)
    try:
        assert await database.write(write_rows) == (inserted, updated)
    finally:
        await database.close()
