"""A journal with no service around it."""

import contextlib

from surefill_executor.journal.store import Journal
from surefill_executor.journal.tables import SCHEMA
from surefill_infra.db import Database
from surefill_infra.evm.blocks import Block

GENESIS = Block(number=0, hash="0x00", parent_hash="0x00", timestamp=0, gas_limit=1, base_fee_wei=None)


@contextlib.asynccontextmanager
async def open_journal(url):
    database = await Database.open(url, SCHEMA)
    try:
        yield await Journal.bind(database, 1, None, GENESIS)
    finally:
        await database.close()
