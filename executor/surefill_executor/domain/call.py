"""A contract call in the protocol-independent form that adapters return."""

from typing import Literal, NamedTuple

NO_EXPIRY = 2**62
"""The `expiry` of a call that has none."""


class Limit(NamedTuple):
    """An on-chain quantity that calls consume, such as the size of an order."""

    contract: str
    read: bytes
    """Calldata that returns one word. With `contract`, it identifies the limit."""
    amount: int
    capacity: int = 0
    kind: Literal["used", "left", "left_for_caller"] = "used"
    """What `read` returns: how much of `capacity` is used, or how much is left.

    For `left_for_caller`, the call's `msg.sender` is appended to `read` as its last argument.
    """


class Proof(NamedTuple):
    """An event that a call must emit to count as a success."""

    contract: str
    topics: tuple[str, ...]
    """The first topic of each overload of the event. A log from `contract` with any of them is proof."""


class Call(NamedTuple):
    to: str
    data: bytes
    digest: bytes
    """A hash of the call's effect, chain, `to` and `value`. It is the same for every retry."""
    terms: tuple[str, ...]
    """Values, besides `data` and the dependencies, that a repeat under the same id must not change."""
    summary: bytes
    """A JSON object of `wire.Summary` fields, for replies, events and the console."""
    value: int = 0
    expiry: int = NO_EXPIRY
    """In chain time."""
    identity: bytes | None = None
    """The source of a derived id. None means that the caller must send an id."""
    references: tuple[str, ...] = ()
    """At most two search keys, such as order ids."""
    limits: tuple[Limit, ...] = ()
    proof: Proof | None = None
    batched: bool = False
    """Whether it is sent through the Batcher, if one is configured."""
    returns_bool: bool = False
    """Its only result is a boolean and no proof is stated, so `false` in simulation is a rejection."""
    keeps_logs: bool = False
    """Whether a success reports the logs of this call."""
    gas_budget_wei: int | None = None
    """The hourly gas budget of all calls to `to`."""
    max_gas: int | None = None
    """The most gas that the call may use, in simulation and when mined."""
    min_gas: int | None = None
    """A floor for the call's gas limit. It is never above `max_gas`."""


class Policy(NamedTuple):
    """The fields of a `Call` that control how it is sent and how its result is evaluated."""

    proof: Proof | None = None
    batched: bool = False
    returns_bool: bool = False
    keeps_logs: bool = False
    gas_budget_wei: int | None = None
    max_gas: int | None = None
    min_gas: int | None = None
    must_be_unique: bool = False
    """It has no id, so it is signed only if its limits leave no capacity for an equal call."""
    predates_tags: bool = False
    """Release 0.1.0 stored it, and may have sent it with no tag."""

    @property
    def is_status_only(self) -> bool:
        """True for a trade: the call reverts unless it has its whole effect, and no logs are reported."""
        return not self.keeps_logs


class StoredCall(NamedTuple):
    """A settlement's call, as stored in the journal."""

    seq: int
    version: int
    """The settlement's version when this was read."""
    expiry: int
    tag: bytes
    replay_key: bytes
    policy: Policy
    to: str
    value: int
    data: bytes = b""
    """Only the selector, and no `limits`, when the call is read to evaluate a receipt."""
    limits: tuple[Limit, ...] = ()
