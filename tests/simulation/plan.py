"""The parameters that a seed determines before its run starts."""

from dataclasses import dataclass, field

from tests.support.corrupt_responses import CORRUPTIONS

RANDOM_FAULTS = (
    "lost_rpc",
    "slow_rpc",
    "lost_http",
    "slow_http",
    "failed_commit",
    "slow_commit",
    "old_attempt",
)
"""Each affects a fraction of all messages, commits or blocks."""
OPTIONAL_METHODS = ("eth_getBlockReceipts", "eth_simulateV1")


@dataclass(frozen=True, kw_only=True)
class Plan:
    batcher_version: int | None
    keys: int
    executors: int
    shared_stores: bool
    """The stores behave as on a database server, and not as files."""
    has_rollbacks: bool
    fills_never_repeat: bool
    has_sample_calls: bool
    """Callers also call the counter, the payout contract and the exchange."""
    nodes: int
    confirmations: int | str
    finality_blocks: int
    legacy_fees: bool
    pool_limit: int
    idle_reserved_nonces: int
    """Small values make a run's few calls exhaust their reservation."""
    unsupported: tuple[str, ...]
    deadline_s: int
    lower_head_s: int
    resend_s: int
    fault_phase_s: int
    timer_resolution_s: float
    calls: int
    orders: int
    faults: int
    rates: dict[str, float]
    cancel_delay_s: float = field(default=0, repr=False)
    """Added to the time between a post and its cancel."""
    frequent_faults: tuple[str, ...] = ()
    """Faults that are injected far more often than the others."""
    rollback_signals: tuple[str, ...] = field(default=("location", "heartbeat", "commits"), repr=False)
    """The signals by which a restored store can be detected."""
    corruptions: tuple[str, ...] = field(default=tuple(CORRUPTIONS), repr=False)

    @property
    def depth(self):
        return 3 if self.confirmations == "safe" else self.confirmations

    @classmethod
    def draw_random(cls, rng):
        """Draw a plan. Each enables only some faults, since with all of them little would make progress."""
        scale = 4 if rng.random() < 0.02 else 1
        calls, orders = rng.choice(((2, 0), (3, 0), (4, 0), (0, 4), (1, 3)))
        executors, has_rollbacks = rng.choice((1, 1, 1, 1, 1, 2)), rng.random() < 0.35
        return cls(
            batcher_version=rng.choice((None, None, None, 1, 2, 2)),
            keys=rng.choice((1, 1, 2)),
            executors=executors,
            shared_stores=executors > 1 or rng.random() < (0.3 if has_rollbacks else 0.05),
            has_rollbacks=has_rollbacks,
            fills_never_repeat=rng.random() < 0.5,
            has_sample_calls=bool(calls) and rng.random() < 0.5,
            nodes=rng.choice((1, 2)),
            confirmations=rng.choice((1, 1, 1, 1, 2, 2, 3, "safe")),
            finality_blocks=rng.choice((4, 8)),
            legacy_fees=rng.random() < 0.1,
            pool_limit=rng.choice((1, 64, 64, 64)),
            idle_reserved_nonces=rng.choice((1, 2, 4, 16)),
            unsupported=tuple(method for method in OPTIONAL_METHODS if rng.random() < 0.2),
            deadline_s=rng.choice((5, 1800, 1800)),
            lower_head_s=rng.choice((3, 120)),
            resend_s=1 if has_rollbacks and rng.random() < 0.5 else 3,
            fault_phase_s=8 * scale,
            timer_resolution_s=rng.choice((0.25, 0.5, 0.5)),
            calls=calls * scale,
            orders=orders * scale,
            faults=rng.randint(3, 10) * scale,
            rates={fault_name: rng.choice((0, 0, 0.03, 0.1)) for fault_name in RANDOM_FAULTS},
        )
