"""Builds a large history in a stopped executor's SQLite store, by copying its finished settlements."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

_SETTLEMENT, _TRANSACTION = "{} + :copy * :settlements", "{} + :copy * :transactions"
_RANDOM = "substr({0}, 1, length({0}) - 24) || lower(hex(randomblob(12)))"
_HASH = "substr({}, 1, 58) || printf('%08x', :copy)"
_SUFFIXED = "{} || '-' || :copy"

# For each table: which rows are the originals, and what differs in a copy.
_COPIES = {
    "settlements": (
        "seq <= :settlements",
        {
            "seq": _SETTLEMENT,
            "transaction_id": _TRANSACTION,
            "id": _RANDOM,
            "tx_hash": _HASH,
            "reference_1": _SUFFIXED,
            "reference_2": _SUFFIXED,
        },
    ),
    "calls": ("seq <= :settlements", {"seq": _SETTLEMENT}),
    "events": ("seq <= :events", {"seq": "{} + :copy * :events", "settlement_seq": _SETTLEMENT}),
    "transactions": ("id <= :transactions", {"id": _TRANSACTION, "nonce": _TRANSACTION, "offer": _HASH}),
    "attempts": ("transaction_id <= :transactions", {"transaction_id": _TRANSACTION, "hash": _HASH}),
    "transaction_items": (
        "transaction_id <= :transactions",
        {"transaction_id": _TRANSACTION, "seq": _SETTLEMENT},
    ),
}


def count_unfinished(file: Path) -> int:
    with closing(sqlite3.connect(file)) as store:
        return int(store.execute("SELECT count(*) FROM settlements WHERE NOT final").fetchone()[0])


def multiply_history(file: Path, times: int) -> int:
    """Multiply the store's history by `times`, and return the key's resulting nonce."""
    with closing(sqlite3.connect(file)) as store:
        store.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-500000")
        counters = store.execute("SELECT settlement_seq, transaction_id, event_seq FROM journal").fetchone()
        sizes = dict(zip(("settlements", "transactions", "events"), counters, strict=True))
        # Building an index afterwards is several times quicker than inserting into it.
        indexes = store.execute(
            "SELECT name, sql FROM sqlite_schema WHERE sql LIKE 'CREATE%INDEX%'"
        ).fetchall()
        for name, _ in indexes:
            store.execute(f"DROP INDEX {name}")
        for table, (originals, changed) in _COPIES.items():
            columns = [name for _, name, *_ in store.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(changed.get(name, "{}").format(f'"{name}"') for name in columns)
            statement = f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {originals}"
            store.executemany(statement, (sizes | {"copy": copy} for copy in range(1, times)))
        for _, definition in indexes:
            store.execute(definition)
        totals = [counter * times for counter in counters]
        store.execute("UPDATE journal SET settlement_seq = ?, transaction_id = ?, event_seq = ?", totals)
        store.execute("UPDATE keys SET nonce = ?", (totals[1],))
        # The copying may take minutes, after which the executor would take the store for an old back-up.
        store.execute("UPDATE executor_watermark SET heartbeat_at = ?", (time.time(),))
        store.commit()
        return int(store.execute("SELECT max(nonce) + 1 FROM transactions").fetchone()[0])
