"""python -m tests.simulation --seeds A:B"""

import argparse
import hashlib
import sys
import time
from collections import Counter

from tests.simulation.runner import parse_seed_range, pin_hash_seed, run_seeds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=parse_seed_range, default="0:200", help="one seed, or A:B without B")
    parser.add_argument("--trace", action="store_true", help="print every step")
    parser.add_argument("--postgres", metavar="URL", help="a scratch database, emptied before each seed")
    options = parser.parse_args()
    pin_hash_seed()
    failed, reached, digest = 0, Counter(), hashlib.sha256()
    for seed, world in run_seeds(options.seeds, options.postgres, print_trace=options.trace):
        reached.update(world.event_kinds)
        digest.update("\n".join(world.trace).encode())
        if world.failure:
            failed += 1
            replay = f"python -m tests.simulation --seeds {seed} --trace" + " --postgres URL" * bool(
                options.postgres
            )
            print(f"seed {seed}: {world.failure}\n  replay: {replay}", flush=True)
        if (seed + 1) % 1000 == 0:
            print(f"up to seed {seed}: {failed} failed", file=sys.stderr, flush=True)
    print("seeds that reached:", ", ".join(f"{kind} {count}" for kind, count in sorted(reached.items())))
    print(f"digest of the traces: {digest.hexdigest()[:16]}")
    print(f"{len(options.seeds)} seeds, {failed} failed, {time.process_time():.0f} s of CPU")
    sys.exit(bool(failed))


main()
