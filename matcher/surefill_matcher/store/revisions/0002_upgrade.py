"""Brings a store of release 0.1.0 up to date."""

import sqlalchemy as sa
from alembic import op

from surefill_infra.db.watermark import watermark_columns

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table("matcher_watermark", *watermark_columns())
    op.add_column("matcher_reservations", sa.Column("max_gas", sa.BigInteger))
    op.add_column(
        "matcher_reservations", sa.Column("gas_used", sa.BigInteger, nullable=False, server_default="0")
    )
    _index_by_owner()
    _create_candles()
    op.create_table(
        "matcher_defence",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "matcher_disconnect_cancels",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("symbol", sa.Text),
    )


def _index_by_owner() -> None:
    live = sa.text("is_live")
    op.create_index("matcher_orders_by_owner", "matcher_orders", ["owner", "seq"])
    op.create_index(
        "matcher_orders_live_by_owner",
        "matcher_orders",
        ["owner", "seq"],
        sqlite_where=live,
        postgresql_where=live,
    )
    for role in ("taker", "maker"):
        op.add_column("matcher_trades", sa.Column(f"{role}_owner", sa.Text))
        owner = f"SELECT owner FROM matcher_orders WHERE id = {role}_order_id"
        op.execute(f"UPDATE matcher_trades SET {role}_owner = ({owner})")
        op.create_index(f"matcher_trades_by_{role}", "matcher_trades", [f"{role}_owner", "trade_id"])


def _create_candles() -> None:
    """The running matcher fills them from the trades."""
    amounts = ("open", "high", "low", "close", "volume", "quote_volume")
    op.create_index("matcher_trades_by_time", "matcher_trades", ["symbol", "matched_at"])
    op.create_table(
        "matcher_candles",
        sa.Column("symbol", sa.Text, primary_key=True),
        sa.Column("interval_s", sa.BigInteger, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in amounts),
        sa.Column("trades", sa.BigInteger, nullable=False),
        sa.Column("opened_at", sa.Double, nullable=False),
        sa.Column("closed_at", sa.Double, nullable=False),
    )
    op.create_table(
        "matcher_candle_cursor",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("trade_id", sa.BigInteger, nullable=False),
        sa.Column("audit_number", sa.BigInteger, nullable=False),
    )
    # A store now serves any number of its venue's modules: "module 0x… of " goes from the venue's name.
    op.execute("UPDATE matcher_state SET venue = substr(venue, 54)")
