"""Binds a store to one venue on one chain, since its fills are invalid anywhere else."""

from typing import Any

from sqlalchemy import Connection, Row, select

from surefill_infra.db import Database
from surefill_infra.errors import SetupError
from surefill_infra.evm.reads import fetch_block
from surefill_matcher.chain.reader import ChainReader
from surefill_matcher.store import tables as t


async def bind_store(database: Database, chain: ChainReader) -> None:
    stored = await database.read(lambda connection: connection.execute(select(t.state)).first())
    if stored is None:
        anchor = await chain.fetch_finalized_block()

        def insert_state(connection: Connection) -> None:
            if connection.scalar(select(t.state.c.id)) is None:
                binding = {"venue": chain.venue, "anchor_number": anchor.number, "anchor_hash": anchor.hash}
                connection.execute(
                    t.state.insert().values(id=1, epoch=0, cursor=0, last_trade_id=0, **binding)
                )

        await database.write(insert_state)
        stored = await database.read(lambda connection: connection.execute(select(t.state)).one())
    if stored.venue != chain.venue:
        raise SetupError(f"DATABASE_URL: the store belongs to {stored.venue}, not to {chain.venue}")
    if not await _has_anchor(chain, stored):
        raise SetupError(
            f"DATABASE_URL: the chain lacks block {stored.anchor_number}, which the store saw finalized;"
            " after a restart of Anvil, delete the store"
        )


async def advance_anchor(database: Database, chain: ChainReader) -> None:
    """Advance to the newest finalized block, so that an older copy of the same chain is rejected too."""
    stored = await database.read(lambda connection: connection.execute(select(t.state)).one())
    anchor = await chain.fetch_finalized_block()
    if anchor.number > stored.anchor_number and await _has_anchor(chain, stored):
        statement = t.state.update().values(anchor_number=anchor.number, anchor_hash=anchor.hash)
        await database.write(lambda connection: connection.execute(statement).close())


async def _has_anchor(chain: ChainReader, state: Row[Any]) -> bool:
    block = await fetch_block(chain.nodes, state.anchor_number)
    return block is not None and block.hash == state.anchor_hash
