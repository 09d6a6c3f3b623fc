"""Finalization of transactions in the journal."""

from surefill_executor.domain.transaction import Phase, Transaction
from surefill_executor.journal import outcomes, rows, tables
from surefill_executor.journal.store import Journal
from surefill_infra.db import Database
from surefill_infra.evm.blocks import Block

BLOCK = Block(number=1, hash="block", parent_hash="", timestamp=0, gas_limit=1, base_fee_wei=1)


async def test_a_transaction_that_is_still_open_is_not_finalized_with_its_block(store_url):
    """This occurs when a result was unreadable, and a lagging node then reported the nonce as unused."""

    def insert_transactions(unit):
        for id, phase in enumerate((Phase.OPEN, Phase.ENDED), start=1):
            row = Transaction(id, "key", id, "batcher", 1, 1, 1, 1, 0, 0, "hash")._asdict()
            del row["attempts"]
            unit.insert_row(tables.transactions, **row | {"phase": phase, "block_hash": BLOCK.hash})

    database = await Database.open(store_url, tables.SCHEMA)
    try:
        journal = await Journal.bind(database, 1, None, BLOCK)
        await journal.write(insert_transactions)
        await journal.write(outcomes.finalize_outcomes, [BLOCK.hash], BLOCK)
        assert [t.phase for t in await journal.read(rows.read_transactions)] == [Phase.OPEN, Phase.FINAL]
    finally:
        await database.close()
