"""Runs a service's revisions inside the transaction passed to `Schema.upgrade()`."""

from alembic import context

schema = context.config.attributes["schema"]
context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=schema.metadata,
    version_table=schema.version_table,
)
context.run_migrations()
