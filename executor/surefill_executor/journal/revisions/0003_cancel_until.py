"""Records how far each key's nonces must be cancelled after the journal went back."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("keys", sa.Column("cancel_until", sa.BigInteger, nullable=False, server_default="0"))
