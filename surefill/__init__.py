"""Surefill settles contract calls on an EVM chain, each exactly once.

Import from `surefill` alone: `client` and `wire` for the executor, `matcher` for the matcher, `derive` for
Derive's orders, and `devnet` and `testing` for your tests. The `surefill_…` packages are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["ExecutorClient", "MatcherClient", "client", "derive", "matcher", "wire"]

if TYPE_CHECKING:
    from surefill import client, derive, matcher, wire
    from surefill.client import ExecutorClient
    from surefill.matcher import MatcherClient
else:
    # Each name is imported at its first use, since the command line and pytest load this on every run.
    def __getattr__(name: str) -> object:
        if module := {"ExecutorClient": "client", "MatcherClient": "matcher"}.get(name):
            return getattr(import_module(f"surefill.{module}"), name)
        if name in __all__:
            return import_module(f"surefill.{name}")
        raise AttributeError(f"module 'surefill' has no attribute {name!r}")
