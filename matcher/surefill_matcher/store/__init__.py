"""The matcher's store: its tables, and the units of work on them."""

from surefill_matcher.store.tables import SCHEMA

__all__ = ["SCHEMA"]
