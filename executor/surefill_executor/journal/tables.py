"""The journal's tables."""

import enum
from pathlib import Path

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Enum,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

from surefill_executor.domain.states import Reason, State
from surefill_executor.domain.transaction import Phase
from surefill_infra.db import Integer256, Schema, Serial
from surefill_infra.db.leases import Leases
from surefill_infra.db.watermark import define_watermark_table

metadata = MetaData()
SCHEMA = Schema(service="executor", metadata=metadata, revisions=Path(__file__).with_name("revisions"))
define_watermark_table("executor", metadata)


def _build_enum_type(kind: type[enum.StrEnum]) -> Enum:
    return Enum(kind, native_enum=False, length=32, values_callable=lambda members: list(map(str, members)))


def _build_partial_index(name: str, *columns: str, where: str | None = None, unique: bool = False) -> Index:
    """Build a partial index, by default of the rows in which the first column is not null."""
    condition = text(where or f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, unique=unique, sqlite_where=condition, postgresql_where=condition)


def _build_status_columns() -> list[Column[object]]:
    """Build the columns that a run of events copies from its settlements."""
    return [
        Column("state", _build_enum_type(State), nullable=False),
        Column("final", Boolean, nullable=False),
        Column("tx_hash", Text),
        Column("block_number", BigInteger),
        Column("block_hash", Text),
        Column("replaced_by", Text),
        Column("reason", _build_enum_type(Reason)),
        Column("detail", Text),
        Column("revert", JSON(none_as_null=True)),
        Column("logs", JSON(none_as_null=True)),
    ]


STATUS_COLUMNS = tuple(column.name for column in _build_status_columns())

journal = Table(
    "journal",
    metadata,
    Column("identity", Text, primary_key=True),
    Column("chain_id", BigInteger, nullable=False),
    Column("venue", Text),
    Column("finalized_number", BigInteger, nullable=False),
    Column("finalized_hash", Text, nullable=False),
    Column("settlement_seq", BigInteger, nullable=False),
    Column("transaction_id", BigInteger, nullable=False),
    Column("event_seq", BigInteger, nullable=False),
    Column("event_at", Double, nullable=False),
    Column("pruned_seq", BigInteger, nullable=False),
    Column("unsigned", BigInteger, nullable=False),
    Column("paused_by", Text),
    Column("created_at", Double, nullable=False),
    Column("history_block", BigInteger),
    Column("history_unread", Boolean, nullable=False),
    Column("recovered", BigInteger, nullable=False),
    Column("rollback_cause", Text),
    Column("rollback_is_proven", Boolean, nullable=False, server_default=false()),
)

settlements = Table(
    "settlements",
    metadata,
    Column("seq", Serial, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, unique=True),
    Column("created_at", Double, nullable=False),
    Column("family", Text),
    Column("tries", BigInteger, nullable=False),
    Column("fingerprint", LargeBinary),
    Column("summary", LargeBinary, nullable=False),
    Column("reference_1", Text),
    Column("reference_2", Text),
    Column("depends_on", JSON, nullable=False),
    Column("expiry", BigInteger, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("updated_at", Double, nullable=False),
    *_build_status_columns(),
    Column("gas_used", BigInteger),
    Column("fee_wei", Integer256),
    Column("transaction_id", BigInteger),
    Column("reported", _build_enum_type(State)),
    Column("cancel", _build_enum_type(Reason)),
    Column("requeues", Integer, nullable=False),
    Column("sign_by", Double),
    Column("caller", Text),
    Column("awaited", Boolean),
    Column("unconfirmed", Boolean),
    Index("settlements_by_state", "state", "seq"),
    _build_partial_index("settlements_by_reference_1", "reference_1"),
    _build_partial_index("settlements_by_reference_2", "reference_2"),
    _build_partial_index("settlements_by_replacement", "replaced_by"),
    _build_partial_index("settlements_by_family", "family"),
    _build_partial_index("settlements_awaited", "awaited"),
    _build_partial_index("settlements_unconfirmed", "unconfirmed"),
)

# Apart from `settlements`, so that a change of state does not write the calldata again.
calls = Table(
    "calls",
    metadata,
    Column("seq", Serial, primary_key=True, autoincrement=False),
    Column("replay_key", LargeBinary, nullable=False),
    Column("tag", LargeBinary, nullable=False),
    Column("policy", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("value_wei", Integer256, nullable=False),
    Column("limits", JSON, nullable=False),
    Column("calldata", LargeBinary, nullable=False),
)

# A row lasts for as long as the child waits for the parent.
dependencies = Table(
    "dependencies",
    metadata,
    Column("parent", BigInteger, primary_key=True),
    Column("child", BigInteger, primary_key=True),
    Index("dependencies_by_child", "child"),
)

transactions = Table(
    "transactions",
    metadata,
    Column("id", Serial, primary_key=True, autoincrement=False),
    Column("sender", Text, nullable=False),
    Column("nonce", BigInteger, nullable=False),
    Column("target", Text, nullable=False),
    Column("batcher_version", Integer),
    Column("gas", BigInteger, nullable=False),
    Column("cost_gwei", BigInteger, nullable=False),
    Column("expiry", BigInteger, nullable=False),
    Column("since", Double, nullable=False),
    Column("since_block", BigInteger, nullable=False),
    Column("offer", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("phase", _build_enum_type(Phase), nullable=False),
    Column("uncertain", Boolean, nullable=False),
    Column("cancel", _build_enum_type(Reason)),
    Column("released_at", Double),
    Column("block_hash", Text),
    Column("recovered", Boolean, nullable=False),
    Column("block_number", BigInteger),
    Column("mined_at", BigInteger),
    Column("gas_used", BigInteger),
    Column("fee_wei", Integer256),
    Column("value_wei", Integer256),
    Column("epoch", BigInteger),
    Column("nonce_limit", BigInteger),
    _build_partial_index(
        "one_signed_transaction_per_nonce", "sender", "nonce", where="NOT recovered", unique=True
    ),
    Index("transactions_by_nonce", "sender", "nonce"),
    _build_partial_index("transactions_by_time", "mined_at"),
    Index("transactions_by_phase", "phase", "sender", "nonce"),
    _build_partial_index("transactions_by_block", "block_hash"),
)

transaction_items = Table(
    "transaction_items",
    metadata,
    Column("transaction_id", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("seq", BigInteger, nullable=False),
    Column("gas", BigInteger, nullable=False),
    Index("transaction_items_by_settlement", "seq"),
)

attempts = Table(
    "attempts",
    metadata,
    Column("transaction_id", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("hash", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("max_fee_wei", Integer256, nullable=False),
    Column("tip_wei", Integer256),
    Column("signed_at", Double, nullable=False),
    # See `signed_bytes`.
    Column("raw", LargeBinary),
    Column("cuts", JSON(none_as_null=True)),
)

# The blocks that contain an outcome, until they are finalized.
blocks = Table(
    "blocks",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("number", BigInteger, nullable=False),
)

# A row is a run of `length` events; see `event_log`. `costs` has the gas and the fee of each settlement.
events = Table(
    "events",
    metadata,
    Column("seq", Serial, primary_key=True, autoincrement=False),
    Column("settlement_seq", BigInteger, nullable=False),
    Column("type", Text, nullable=False),
    Column("at", Double, nullable=False),
    *_build_status_columns(),
    Column("corrects", _build_enum_type(State)),
    Column("operator", Text),
    Column("reference", Text),
    Column("length", Integer, nullable=False, server_default="1"),
    Column("costs", JSON(none_as_null=True)),
    Index("events_by_settlement", "settlement_seq"),
)

# How much of each key's history on chain the journal has accounted for.
keys = Table(
    "keys",
    metadata,
    Column("address", Text, primary_key=True),
    Column("nonce", BigInteger, nullable=False),
    Column("from_block", BigInteger, nullable=False),
    Column("may_skip", Boolean, nullable=False),
    Column("unread", Boolean, nullable=False),
    Column("min_fence_limit", BigInteger, nullable=False, server_default="0"),
)

# `nonce_limit` covers only transactions that were read from the chain. The others are in `transactions`.
epochs = Table(
    "epochs",
    metadata,
    Column("sender", Text, primary_key=True),
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("first_nonce", BigInteger, nullable=False),
    Column("nonce_limit", BigInteger, nullable=False),
    Column("opened_at", Double, nullable=False),
    Column("is_closed", Boolean, nullable=False),
    Column("has_calls", Boolean, nullable=False),
)

# The order ids under which a settlement that was recovered from the chain may be known.
recovered_references = Table(
    "recovered_references",
    metadata,
    Column("reference", Text, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
)

# The queued settlements that a key has claimed, so that other instances skip them.
claims = Table(
    "claims",
    metadata,
    Column("sender", Text, primary_key=True),
    Column("until", Double, nullable=False),
    Column("seqs", JSON, nullable=False),
)

# What the last hour's calls to contracts with a gas budget cost. Until one mines, the most that it can cost.
gas_spending = Table(
    "gas_spending",
    metadata,
    Column("transaction_id", BigInteger, primary_key=True),
    Column("seq", BigInteger, primary_key=True),
    Column("contract", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("gwei", Double, nullable=False),
    Column("mined", Boolean, nullable=False),
)

# The functions that a simulation or a receipt has shown to emit their proof event.
seen_proofs = Table(
    "seen_proofs",
    metadata,
    Column("contract", Text, primary_key=True),
    Column("selector", LargeBinary, primary_key=True),
    Column("topic", Text, primary_key=True),
)

# Each webhook's cursor, by a hash of its URL.
deliveries = Table(
    "deliveries",
    metadata,
    Column("target", Text, primary_key=True),
    Column("event_seq", BigInteger, nullable=False),
)

# Each start of the matcher, which detects by this that its own store is rolled back.
matcher_starts = Table(
    "matcher_starts",
    metadata,
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, unique=True),
    Column("at", Double, nullable=False),
    Column("is_gap", Boolean, nullable=False),
)

leases = Leases("leases", metadata)
