"""One store, on SQLite or PostgreSQL, through the same queries."""

from surefill_infra.db.bulk import insert_many, update_many
from surefill_infra.db.database import Database
from surefill_infra.db.engines import StoreError
from surefill_infra.db.migrations import Schema
from surefill_infra.db.sql import Integer256, Serial, is_in_parameter, is_in_values
from surefill_infra.rollback import Rollback

__all__ = [
    "Database",
    "Integer256",
    "Rollback",
    "Schema",
    "Serial",
    "StoreError",
    "insert_many",
    "is_in_parameter",
    "is_in_values",
    "update_many",
]
