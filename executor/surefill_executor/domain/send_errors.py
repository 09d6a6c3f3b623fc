"""Classifies a node's send errors by their text. The result selects the next action, never an outcome."""

import enum
import re
from decimal import Decimal


class SendAction(enum.Enum):
    KNOWN = enum.auto()
    """The node claims to hold these exact bytes, so a resend has no effect."""
    WATCH = enum.auto()
    """The node accepted it, or the nonce is used. Receipts decide the outcome."""
    REPRICE = enum.auto()
    """It must outbid an earlier attempt, or the base fee."""
    RAISE_TIP = enum.auto()
    """Its tip is below the node's minimum."""
    SHRINK_WINDOW = enum.auto()
    """The pool is at its limit for this key. Resend when an earlier nonce has mined."""
    FUND = enum.auto()
    CANCEL = enum.auto()
    """No node will accept these bytes, and they block every later nonce."""
    USE_TRAILER = enum.auto()
    """The chain rejects access lists."""
    RETRY = enum.auto()
    """The default for unrecognized text, since resending the same bytes is always safe."""

    @property
    def is_accepted(self) -> bool:
        return self in (SendAction.KNOWN, SendAction.WATCH)


_FEE_CAP = "fee cap exceeded|configured cap"
_PATTERN_BY_ACTION = {
    SendAction.KNOWN: "already ?known|^known transaction|already (imported|in (the )?mempool)|same hash",
    SendAction.WATCH: "nonce too low|oldnonce|added to the (transaction pool|mempool)|confirmation timeout",
    SendAction.USE_TRAILER: "access ?lists? .*(not|un) ?supported|(transaction|tx) type (is )?not supported"
    "|(unsupported|invalid) ?(transaction|tx) ?type",
    SendAction.SHRINK_WINDOW: "pool (is )?full|queue full|account limit|spammer|delegat|replace pending"
    "|too (far|distant)",
    SendAction.REPRICE: "replacement|could not replace|base fee|too low for the next block",
    SendAction.RAISE_TIP: "underpriced|(fee|price) ?too ?low|below (configured )?minimum|insufficient fee"
    r"|tip cap \d+, minimum needed",
    SendAction.FUND: "insufficient ?(funds|balance)|exceeds account balance|enough funds",
    SendAction.CANCEL: f"{_FEE_CAP}|oversized|transaction too large|rlptoolong|intrinsic ?gas|floor data gas"
    "|gas ?limit (is )?too low|not enough gas|exceeds .*gas limit"
    "|gas ?limit ?(is )?(too high|reached|exceeded|cap)",
}
_PATTERNS = [(re.compile(pattern, re.IGNORECASE), action) for action, pattern in _PATTERN_BY_ACTION.items()]
_MINIMUM_TIP = re.compile(r"(?:needed|minimum[a-z ]*|\d <):? (\d{1,30})\b", re.IGNORECASE)
_NAMED_FEE_CAP = re.compile(r"cap \((\d{1,30}(?:\.\d{1,18})?) (wei)?")


def classify_send_error(message: str) -> SendAction:
    return next((action for pattern, action in _PATTERNS if pattern.search(message)), SendAction.RETRY)


def parse_min_tip_wei(message: str) -> int:
    """Return the minimum tip in a `RAISE_TIP` error, or 0 if `message` has none."""
    match = _MINIMUM_TIP.search(message)
    return int(match[1]) if match else 0


def parse_fee_cap_wei(message: str) -> int | None:
    """Return the node's cap on gas limit times fee, 0 if `message` omits it, or None for another error."""
    if not re.search(_FEE_CAP, message, re.IGNORECASE):
        return None
    match = _NAMED_FEE_CAP.search(message)
    return int(Decimal(match[1]) * (1 if match[2] else 10**18)) if match else 0
