"""Finalizes or releases another engine's held pairs from the executor's event feed.

    EXECUTOR_URL=http://127.0.0.1:8081 python follow_events.py engine.db

The engine inserts a pair as `held` before it calls `/execute`, and sends the pair's id as `Idempotency-Key`.
This may be killed at any moment: each event commits together with its position in the feed.
"""

import asyncio
import os
import sqlite3
import sys
from typing import assert_never

from surefill import ExecutorClient, client, wire

SCHEMA = """
CREATE TABLE IF NOT EXISTS pairs (id TEXT PRIMARY KEY, status TEXT NOT NULL, tx_hash TEXT);
CREATE TABLE IF NOT EXISTS to_acknowledge (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS feed (position TEXT);
INSERT INTO feed SELECT NULL WHERE NOT EXISTS (SELECT * FROM feed);
"""


def apply_event(database: sqlite3.Connection, event: wire.Event) -> None:
    """Set the pair to the latest outcome, so that a `corrected` event fixes it in either direction."""
    tx_hash = None
    match verdict := client.verdict_of(event):
        case client.Success():
            status, tx_hash = "filled", verdict.tx_hash
        case client.Reverted() | client.Dropped() | client.Rejected():
            status = "released"
        case client.Released():
            status = "cancelled"  # There is no proof, so this quantity must not be matched again.
        case client.Timeout():
            return  # After a reorg too: the last outcome stands until a correction arrives.
        case _:
            assert_never(verdict)
    update = "UPDATE pairs SET status = ?, tx_hash = ? WHERE id = ?"
    if database.execute(update, (status, tx_hash, event.id)).rowcount and tx_hash and event.type != "final":
        database.execute("INSERT OR IGNORE INTO to_acknowledge VALUES (?)", (event.id,))


async def acknowledge_fills(database: sqlite3.Connection, executor: ExecutorClient) -> None:
    """Acknowledge each booked fill, which clears the executor's `unclaimed_success` alert."""
    for (id,) in database.execute("SELECT id FROM to_acknowledge").fetchall():
        while isinstance(await executor.acknowledge(id), client.Unknown):  # noqa: ASYNC110
            await asyncio.sleep(1)
        with database:
            database.execute("DELETE FROM to_acknowledge WHERE id = ?", (id,))


async def main() -> None:
    database = sqlite3.connect(sys.argv[1])
    database.executescript(SCHEMA)
    (position,) = database.execute("SELECT position FROM feed").fetchone()
    url = os.environ.get("EXECUTOR_URL", "http://127.0.0.1:8081")
    async with ExecutorClient(url, os.environ.get("API_TOKEN")) as executor:
        await acknowledge_fills(database, executor)
        async for item in executor.follow(position):
            if isinstance(item, client.Refused):
                sys.exit(f"The executor refused the feed: {item.error}")
            if isinstance(item, client.Gap):
                print(f"Events may be missing ({item.cause}). Look up each held pair.", flush=True)
                continue
            with database:
                for event in item:
                    apply_event(database, event)
                database.execute("UPDATE feed SET position = ?", (item[-1].position,))
            await acknowledge_fills(database, executor)


if __name__ == "__main__":
    asyncio.run(main())
