"""Adds what detects a rollback of the store, and suspends orders after one."""

import sqlalchemy as sa
from alembic import op

from surefill_infra.db import Serial
from surefill_infra.db.migrations import add_version_vector

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    add_version_vector("matcher_watermark", "matcher_leases")
    op.add_column("matcher_state", sa.Column("senders", sa.JSON, nullable=False, server_default="[]"))
    op.add_column(
        "matcher_orders", sa.Column("is_suspended", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_table("matcher_known_starts", sa.Column("id", sa.Text, primary_key=True))
    op.create_table(
        "matcher_rollbacks",
        sa.Column("number", Serial, primary_key=True),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("is_proven", sa.Boolean, nullable=False),
        sa.Column("lost_since", sa.Double, nullable=False),
        sa.Column("detected_at", sa.Double, nullable=False),
        sa.Column("cleared_by", sa.Text),
    )
