"""Records which reservations were open in a store that went back."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column(
        "matcher_reservations", sa.Column("restored", sa.Boolean, nullable=False, server_default=sa.false())
    )
