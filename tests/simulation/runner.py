"""Runs many seeds in one process."""

import contextlib
import gc
import logging
import os
import sys
import tempfile
from pathlib import Path

import structlog

from surefill_executor.journal.tables import SCHEMA as JOURNAL_SCHEMA
from surefill_matcher.store import SCHEMA as MATCHER_SCHEMA
from tests.simulation.run import run_seed
from tests.simulation.stores import Store

TMPFS_DIRECTORY = Path("/dev/shm")


def pin_hash_seed():
    """Re-execute with a fixed hash seed, since the iteration order of sets affects a run."""
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})


def parse_seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end) if end else int(first) + 1)


def run_seeds(seeds, postgres_url=None, *, print_trace=False, plan_overrides=None):
    """Yield each seed with its finished `World`. `postgres_url` is emptied before each seed."""
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.WARNING if print_trace else logging.CRITICAL
        ),
        processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
        cache_logger_on_first_use=True,
    )
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(
            tempfile.TemporaryDirectory(dir=TMPFS_DIRECTORY if TMPFS_DIRECTORY.is_dir() else None)
        )
        journal, matcher_store = (
            stack.enter_context(
                Store.open(postgres_url or f"sqlite:///{directory}/{schema.service}.db", schema)
            )
            for schema in (JOURNAL_SCHEMA, MATCHER_SCHEMA)
        )
        # A collection runs finalizers at a time that depends on the earlier seeds.
        gc.disable()
        gc.freeze()
        for seed in seeds:
            yield (
                seed,
                run_seed(
                    seed, journal, matcher_store, print_trace=print_trace, plan_overrides=plan_overrides
                ),
            )
            gc.collect(1 if seed % 64 else 2)
