"""A transaction owns one nonce, carries one or more settlements, and has one or more signed attempts."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from surefill_executor.domain.evidence import Inclusion, NonceUse
from surefill_executor.domain.results import CallResult
from surefill_executor.domain.routes import BatchItem, Route, get_signed_route
from surefill_executor.domain.states import Reason
from surefill_executor.domain.tags import Reservation
from surefill_infra.evm.transaction import Fees


class Phase(enum.StrEnum):
    OPEN = "open"
    ENDED = "ended"
    FINAL = "final"


class Attempt(NamedTuple):
    hash: str
    kind: Literal["settle", "cancel", "adopted"]
    """An adopted attempt was found on chain with our call, under a hash that the journal lacked."""
    fees: Fees
    signed_at: float


class Transaction(NamedTuple):
    id: int
    sender: str
    nonce: int
    target: str
    batcher_version: int | None
    """None for a direct transaction."""
    gas: int
    cost_gwei: int
    """Its maximum cost at the first attempt's fees, including its value."""
    expiry: int
    """The earliest expiry of its settlements, in chain time."""
    since: float
    """When its wait for a block began: the later of the wall clock and chain time."""
    since_block: int
    """A block at which its nonce was still unused."""
    offer: str
    """The hash of the attempt to broadcast: the newest, or the one that mined."""
    version: int = 0
    """Incremented by each update, for compare-and-set."""
    phase: Phase = Phase.OPEN
    uncertain: bool = False
    cancel: Reason | None = None
    released_at: float | None = None
    block_hash: str | None = None
    recovered: bool = False
    """It was found on chain. Only such a transaction can share its nonce with another in the journal."""
    block_number: int | None = None
    """Like the next four fields, it is set while one of its own attempts is on chain."""
    mined_at: int | None = None
    gas_used: int | None = None
    fee_wei: int | None = None
    value_wei: int | None = None
    epoch: int | None = None
    """With `nonce_limit`, the reservation in every attempt's tag. None if release 0.2.0 signed it."""
    nonce_limit: int | None = None
    attempts: tuple[Attempt, ...] = ()
    """Newest first."""

    @property
    def reservation(self) -> Reservation | None:
        return None if self.epoch is None else Reservation(self.epoch, self.nonce_limit or 0)

    def find_attempt(self, tx_hash: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.hash == tx_hash), None)

    @property
    def current_attempt(self) -> Attempt:
        return next(attempt for attempt in self.attempts if attempt.hash == self.offer)

    @property
    def is_broadcastable(self) -> bool:
        """Whether the current attempt may be sent. After a cancel is requested, the call never is."""
        return self.cancel is None or self.current_attempt.kind == "cancel"

    @property
    def route(self) -> Route:
        return get_signed_route(self.target, self.batcher_version)

    def has_same_call(self, use: NonceUse, items: Sequence[BatchItem]) -> bool:
        """Return whether `use` makes the call of `items`.

        An equal call that is tagged with other ids does not.
        """
        data, tag = use.extract_tag()
        is_same = bool(items) and self.route.build_payload(items) == (use.to, data, use.value)
        return is_same and (tag is None or tag.id_hashes == [item.call.tag for item in items])

    def build_cancel_results(
        self, items: Sequence[BatchItem], cancel: Inclusion, chain_time: int
    ) -> list[CallResult]:
        """Return each item's result after our own `cancel` has mined."""
        reason = self.cancel or Reason.CANCELLED
        has_timed_out = reason is Reason.DEADLINE and self.expiry >= chain_time
        overdue = (has_timed_out or item.call.expiry < chain_time for item in items)
        return [
            self.route.build_cancel_result(cancel, Reason.DEADLINE if is_overdue else reason, is_overdue)
            for is_overdue in overdue
        ]


@dataclass(frozen=True, slots=True)
class SignedAttempt:
    """An attempt with its bytes."""

    attempt: Attempt
    raw: bytes | None
