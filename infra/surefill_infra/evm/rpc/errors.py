"""Classifies JSON-RPC errors, whose messages vary between nodes and providers."""

import enum
import re

from surefill_infra.errors import Unavailable


class Limit(enum.Enum):
    """A limit of the node or its provider, which implies nothing about the RPC call's result."""

    QUOTA = "its quota is used up"
    RATE = "it limits the rate of requests"
    SIZE = "the request or its reply is too large"


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_LIMITS = {
    Limit.QUOTA: _compile_alternatives(
        r"\b(daily|monthly)\b.*(limit|quota|exceeded|reached)",
        r"quota.*(exceeded|used|reached|exhausted)|(exceeded|over) .*quota",
        r"(out of|insufficient|no more|not enough) credits|payment required|usage limit",
    ),
    Limit.RATE: _compile_alternatives(
        r"rate.?limit|request rate|too many requests|over capacity|throughput|throttl",
        r"per (second|minute)|/sec|request limit|^limit exceeded",
    ),
    Limit.SIZE: _compile_alternatives(
        r"batch.*(too (large|big)|limit|size|exceed|more than|not (supported|allowed))",
        r"(too many|maximum|max|more than).*batch",
        r"(response|reply|request|body|payload|entity|message).{0,20}(too (large|big)|size)",
    ),
}
_REVERTED = _compile_alternatives(
    r"execution (was )?reverted|^revert(ed)?\b|transaction (was )?reverted|reverted (with|0x)",
    r"vm exception while processing|vm execution error|evm error",
    r"out ?of ?gas|gas required exceeds|invalid ?(fe)?opcode|invalid jump|stack underflow",
)
_UNSUPPORTED = _compile_alternatives(
    r"method.*(not (found|supported|available|allowed|whitelisted|implemented)|does not exist|unsupported)",
    r"(unsupported|unknown).*method",
)
_BAD_PARAMETER = _compile_alternatives(
    r"invalid (argument|param|block)",
    r"unknown (block|variant)|cannot unmarshal|(block|tag).*not (found|supported)|unsupported (block|tag)",
)
_EXTRA_PARAMETER = _compile_alternatives(
    r"(too many|number of) (arguments|param)|param(eter)?s? (count|length)"
)
_REVERT_DATA = re.compile(r"(?:revert(?:ed)?:? ?)?0x((?:[0-9a-f]{2})*)", re.IGNORECASE)
_NULL_ROUND = _compile_alternatives(r"null round")


def classify_limit(message: str) -> Limit | None:
    return next((limit for limit, pattern in _LIMITS.items() if pattern.search(message)), None)


def extract_revert_data(data: object) -> bytes:
    """Extract bytes from an error's `data`: hex text, "Reverted 0x…", or an object containing either."""
    if isinstance(data, dict):
        nested = (extract_revert_data(data.get(key)) for key in ("data", "result", "originalError"))
        return next(filter(None, nested), b"")
    match = _REVERT_DATA.fullmatch(data) if isinstance(data, str) else None
    return bytes.fromhex(match[1]) if match else b""


class RpcError(Unavailable):
    """The node is reachable, and replied with an error."""

    def __init__(self, code: object, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.revert_data = extract_revert_data(data)
        # A contract's revert reason is arbitrary text, such as "daily limit reached".
        self.reverted = code == 3 or bool(_REVERTED.search(message))
        """The call ran, and failed in the EVM."""
        self.limit = (
            None if self.reverted else classify_limit(message) or (Limit.RATE if code == 429 else None)
        )
        is_request_error = not (self.reverted or self.limit)
        self.unsupported = is_request_error and (code == -32601 or bool(_UNSUPPORTED.search(message)))
        """The node lacks the method."""
        self.bad_parameter = is_request_error and (code == -32602 or bool(_BAD_PARAMETER.search(message)))
        """The node does not know a parameter or its value, such as a block tag."""
        self.extra_parameter = is_request_error and bool(_EXTRA_PARAMETER.search(message))
        self.no_block = is_request_error and bool(_NULL_ROUND.search(message))
        """The chain has passed this height and made no block at it."""

    @property
    def is_definite(self) -> bool:
        """Whether a retry would return the same error."""
        return self.reverted or self.unsupported or self.no_block


class LimitError(RpcError):
    """A limit that rejected a whole request. `wait_s` is the delay that the node requested."""

    def __init__(self, message: str, limit: Limit, wait_s: float = 0) -> None:
        super().__init__(None, message)
        self.limit, self.wait_s = limit, wait_s
