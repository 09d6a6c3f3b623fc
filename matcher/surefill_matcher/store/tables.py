"""The matcher's tables."""

from pathlib import Path
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

from surefill_infra.db import Integer256, Schema, Serial
from surefill_infra.db.leases import Leases
from surefill_infra.db.watermark import define_watermark_table

metadata = MetaData()
SCHEMA = Schema(service="matcher", metadata=metadata, revisions=Path(__file__).with_name("revisions"))
define_watermark_table("matcher", metadata)
leases = Leases("matcher_leases", metadata)

IS_LIVE = text("is_live")
"""Queries must spell the condition as the partial indexes do, or SQLite will not use them."""


def _define_required_columns(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


state = Table(
    "matcher_state",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    *_define_required_columns(Text, "venue", "anchor_hash"),
    *_define_required_columns(BigInteger, "anchor_number", "epoch", "cursor", "last_trade_id"),
    Column("position", Text),
    Column("senders", JSON, nullable=False, server_default="[]"),
)

# The ids from the executor's list of matcher starts that this store has accounted for.
known_starts = Table("matcher_known_starts", metadata, Column("id", Text, primary_key=True))

rollbacks = Table(
    "matcher_rollbacks",
    metadata,
    Column("number", Serial, primary_key=True),
    *_define_required_columns(Text, "cause"),
    *_define_required_columns(Boolean, "is_proven"),
    *_define_required_columns(Double, "lost_since", "detected_at"),
    Column("cleared_by", Text),
)

orders = Table(
    "matcher_orders",
    metadata,
    Column("seq", Serial, primary_key=True, autoincrement=False),
    *_define_required_columns(Text, "id", "key", "symbol", "module", "owner", "signer", "time_in_force"),
    *_define_required_columns(Integer256, "subaccount_id", "nonce", "expiry"),
    *_define_required_columns(LargeBinary, "data", "signature"),
    *_define_required_columns(Boolean, "post_only", "is_live"),
    *_define_required_columns(Integer256, "filled_before", "filled", "reserved", "written_off"),
    Column("cancel_reason", Text),
    Column("is_suspended", Boolean, nullable=False, server_default=false()),
    Column("created_at", Double, nullable=False),
    Index("matcher_orders_by_id", "id", unique=True),
    Index("matcher_orders_by_key", "key", unique=True),
    Index("matcher_orders_live", "seq", sqlite_where=IS_LIVE, postgresql_where=IS_LIVE),
    Index("matcher_orders_by_owner", "owner", "seq"),
    Index("matcher_orders_live_by_owner", "owner", "seq", sqlite_where=IS_LIVE, postgresql_where=IS_LIVE),
)

reservations = Table(
    "matcher_reservations",
    metadata,
    Column("number", Serial, primary_key=True),
    *_define_required_columns(Text, "id", "symbol", "taker_id", "stage"),
    Column("fills", JSON, nullable=False),
    Column("manager_data", LargeBinary, nullable=False),
    Column("created_at", Double, nullable=False),
    *_define_required_columns(BigInteger, "created_block", "epoch", "seq"),
    *_define_required_columns(Boolean, "forced", "final", "is_live"),
    Column("state", Text),
    Column("reason", Text),
    Column("revert", LargeBinary),
    Column("tx_hash", Text),
    Column("block_number", BigInteger),
    Column("first_trade_id", BigInteger),
    Column("max_gas", BigInteger),
    Column("gas_used", BigInteger, nullable=False, server_default="0"),
    Column("restored", Boolean, nullable=False, server_default=false()),
    Index("matcher_reservations_by_id", "id", unique=True),
    Index("matcher_reservations_live", "number", sqlite_where=IS_LIVE, postgresql_where=IS_LIVE),
)

trades = Table(
    "matcher_trades",
    metadata,
    Column("trade_id", Serial, primary_key=True, autoincrement=False),
    *_define_required_columns(Text, "symbol", "aggressor_side", "taker_order_id", "maker_order_id"),
    *_define_required_columns(Text, "settlement_id", "tx_hash"),
    *_define_required_columns(Integer256, "price", "size", "taker_fee", "maker_fee"),
    Column("block_number", BigInteger, nullable=False),
    Column("final", Boolean, nullable=False),
    Column("matched_at", Double, nullable=False),
    Column("taker_owner", Text),
    Column("maker_owner", Text),
    Index("matcher_trades_by_symbol", "symbol", "trade_id"),
    Index("matcher_trades_by_block", "block_number"),
    Index("matcher_trades_by_time", "symbol", "matched_at"),
    Index("matcher_trades_by_taker", "taker_owner", "trade_id"),
    Index("matcher_trades_by_maker", "maker_owner", "trade_id"),
)

candles = Table(
    "matcher_candles",
    metadata,
    Column("symbol", Text, primary_key=True),
    Column("interval_s", BigInteger, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    *_define_required_columns(Integer256, "open", "high", "low", "close", "volume", "quote_volume"),
    *_define_required_columns(BigInteger, "trades"),
    *_define_required_columns(Double, "opened_at", "closed_at"),
)

candle_cursor = Table(
    "matcher_candle_cursor",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    *_define_required_columns(BigInteger, "trade_id", "audit_number"),
)

disconnect_cancels = Table(
    "matcher_disconnect_cancels",
    metadata,
    Column("id", Text, primary_key=True),
    *_define_required_columns(Text, "owner"),
    Column("symbol", Text),
)

defence = Table(
    "matcher_defence",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("record", Text, nullable=False),
)

audit = Table(
    "matcher_audit",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("at", Double, nullable=False),
    *_define_required_columns(Text, "kind", "settlement_id", "detail"),
    Column("tx_hash", Text),
    Column("block_number", BigInteger),
    Column("first_trade_id", BigInteger),
)

spent_digests = Table(
    "matcher_spent_digests",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("expiry", BigInteger, nullable=False),
    Index("matcher_spent_digests_by_expiry", "expiry"),
)
