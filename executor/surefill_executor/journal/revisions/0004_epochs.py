"""Adds epochs, and what detects a rollback of either service's store."""

import sqlalchemy as sa
from alembic import op

from surefill_infra.db.migrations import add_version_vector

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    add_version_vector("executor_watermark", "leases")
    op.create_table(
        "matcher_starts",
        sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("is_gap", sa.Boolean, nullable=False),
    )
    op.create_table(
        "seen_proofs",
        sa.Column("contract", sa.Text, primary_key=True),
        sa.Column("selector", sa.LargeBinary, primary_key=True),
        sa.Column("topic", sa.Text, primary_key=True),
    )
    _add_epochs()


def _add_epochs() -> None:
    op.add_column("journal", sa.Column("rollback_cause", sa.Text))
    op.add_column(
        "journal", sa.Column("rollback_is_proven", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("transactions", sa.Column("epoch", sa.BigInteger))
    op.add_column("transactions", sa.Column("nonce_limit", sa.BigInteger))
    op.create_table(
        "epochs",
        sa.Column("sender", sa.Text, primary_key=True),
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("first_nonce", sa.BigInteger, nullable=False),
        sa.Column("nonce_limit", sa.BigInteger, nullable=False),
        sa.Column("opened_at", sa.Double, nullable=False),
        sa.Column("is_closed", sa.Boolean, nullable=False),
        sa.Column("has_calls", sa.Boolean, nullable=False),
    )
    op.create_table(
        "recovered_references",
        sa.Column("reference", sa.Text, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
    )
    # Nonces that were still to be cancelled become a reservation to fence, and holds keep a cause.
    op.execute(
        "INSERT INTO epochs (sender, id, first_nonce, nonce_limit, opened_at, is_closed, has_calls)"
        " SELECT address, 0, nonce, cancel_until, 0, false, true FROM keys WHERE cancel_until > 0"
    )
    op.execute(
        "UPDATE journal SET rollback_cause = 'the previous release took it for an older copy' WHERE EXISTS"
        " (SELECT 1 FROM settlements WHERE unconfirmed AND state IN ('held', 'pending', 'uncertain'))"
    )
    op.drop_column("keys", "cancel_until")
    op.add_column("keys", sa.Column("min_fence_limit", sa.BigInteger, nullable=False, server_default="0"))
