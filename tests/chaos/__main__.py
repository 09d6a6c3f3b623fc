"""Runs real processes under random faults, and fails unless their records match the chain."""

import argparse
import random
import resource
import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import uvloop

from tests.chaos import runner
from tests.chaos.audit import VIOLATION_KINDS
from tests.chaos.profile import PROFILES, Profile
from tests.support.postgres import Postgres, find_binaries

OPEN_FILE_LIMIT = 10_000


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--profile", nargs="+", choices=PROFILES, default=["direct", "batched", "cluster"])
    parser.add_argument("--settlements", type=int, default=Profile.settlements)
    parser.add_argument("--kills", type=int, default=Profile.kills)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if not 0 < 2 * options.kills <= options.settlements:
        parser.error("--kills must be at least 1, and --settlements at least twice that")
    if any(PROFILES[name].is_clustered for name in options.profile) and not find_binaries():
        parser.error("a cluster needs PostgreSQL's initdb; install it, or pass --profile direct batched")
    return options


def run_profile(name, profile):
    directory, started_at = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"{name}: seed {profile.seed}; logs are in {directory}, and are kept if it fails")
    with Postgres.run_server(find_binaries()) if profile.is_clustered else nullcontext() as postgres:
        audit, fault_counts = uvloop.run(runner.run_chaos(profile, directory, postgres))
    print(f"{name}: {profile.settlements} settlements in {time.monotonic() - started_at:.0f} s")
    for title, counts in (("faults", fault_counts), ("events", audit.events)):
        print(f"  {title}: " + ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
    for kind, ids in audit.ids_by_violation.items():
        print(f"  {kind:<11}{len(ids):>6}  {VIOLATION_KINDS[kind]}", *ids[:5])
    if audit.violations:
        return False
    shutil.rmtree(directory)
    return True


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILE_LIMIT, hard)), hard))
    sizes = {"settlements": options.settlements, "kills": options.kills, "seed": options.seed}
    return [name for name in options.profile if not run_profile(name, replace(PROFILES[name], **sizes))]


if __name__ == "__main__":
    failed = main()
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
