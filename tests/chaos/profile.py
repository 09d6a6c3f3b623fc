"""The configurations of a chaos run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Profile:
    batched: bool
    node: str = "anvil"
    executors: int = 1
    keys: int = 1
    matchers: int = 1
    settlements: int = 10_000
    kills: int = 50
    seed: int = 0

    @property
    def is_clustered(self):
        """Whether it uses PostgreSQL, which is restarted once, and includes SIGSTOP faults."""
        return self.executors > 1


PROFILES = {
    "direct": Profile(batched=False),
    "batched": Profile(batched=True),
    "geth": Profile(batched=False, node="geth"),
    "cluster": Profile(batched=True, executors=3, keys=4, matchers=2),
    "cluster-direct": Profile(batched=False, executors=3, keys=4, matchers=2),
}
