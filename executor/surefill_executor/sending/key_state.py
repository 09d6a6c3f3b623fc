"""One key's in-memory state. It holds only hints: the journal and the chain are authoritative."""

import secrets
from dataclasses import dataclass, field

from surefill_executor.domain.epochs import Epoch
from surefill_executor.domain.tags import EPOCH_BYTES
from surefill_infra.tasks import Wakeup

MAX_WINDOW = 4096


@dataclass(slots=True)
class KeyState:
    address: str
    epoch: Epoch = field(default_factory=lambda: Epoch(int.from_bytes(secrets.token_bytes(EPOCH_BYTES)) or 1))
    chain_nonce: int | None = None
    nonce_head_hash: str = ""
    """The hash of the head at which `chain_nonce` was last observed."""
    balance_wei: int | None = None
    balance_read_at: float = float("-inf")
    window: int = MAX_WINDOW
    """The maximum number of its unmined transactions that the nodes' pools accept."""
    unfunded: bool = False
    """A node has rejected its latest transactions for lack of funds."""
    stalled: bool = False
    """Its nonce is not advancing, so other keys claim from the queue first."""
    blocked_by: str | None = None
    """The name of the alert that explains why it signs no new transaction."""
    queue_cause: str | None = None
    """Why the calls that it last tried to sign are still queued."""
    send_cause: str | None = None
    """Why the nodes rejected its latest broadcast."""
    awaits_confirmation: bool = False
    """Its lowest open transaction has mined, and only needs more confirmations."""
    pending_cause: str | None = None
    """Why its lowest open transaction has no outcome yet."""
    wake_sender: Wakeup = field(default_factory=Wakeup)
    wake_resolver: Wakeup = field(default_factory=Wakeup)
