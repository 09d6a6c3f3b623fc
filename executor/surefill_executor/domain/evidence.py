"""Evidence from the chain about a transaction."""

from dataclasses import dataclass, field
from typing import Any

from surefill_executor.domain import tags
from surefill_infra.evm.blocks import Block
from surefill_infra.evm.transaction import Fees


@dataclass(frozen=True, slots=True)
class Inclusion:
    tx_hash: str
    block_number: int
    block_hash: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    inclusion: Inclusion
    succeeded: bool
    canonical: bool
    """Its block is sealed, and is the head or one of its ancestors."""
    is_confirmed: bool
    logs: list[dict[str, Any]] = field(default_factory=list, repr=False)
    gas_used: int = 0
    fee_wei: int = 0
    """The total fee, including any L1 fee."""
    timestamp: int = 0
    """The block's timestamp."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NonceUse:
    """A mined transaction, or an EIP-7702 authorisation in one, that used a nonce of one of our keys."""

    sender: str
    nonce: int
    inclusion: Inclusion
    by_authorization: bool = False
    to: str | None = None
    data: bytes = field(default=b"", repr=False)
    value: int = 0
    gas: int = 0
    fees: Fees = field(default=Fees(0, None))
    access_list: tuple[str, ...] = ()
    timestamp: int = 0
    """The block's timestamp."""

    def extract_tag(self) -> tuple[bytes, tags.Tag | None]:
        """Return the calldata without any trailer, and the tag if an executor signed the transaction."""
        return tags.extract_tag(tags.TaggedInput(self.data, self.access_list), self.nonce)


@dataclass(frozen=True, slots=True, kw_only=True)
class NonceUser:
    """The canonical use of a nonce that the journal has a transaction for."""

    use: NonceUse
    is_confirmed: bool
    has_same_call: bool

    @property
    def inclusion(self) -> Inclusion:
        return self.use.inclusion


@dataclass(frozen=True, slots=True, kw_only=True)
class Evidence:
    head: Block
    nonce_used: bool
    receipts: tuple[Receipt, ...] = ()
    """Newest attempt first."""
    user: NonceUser | None = None
