"""The time range that `audit` covers, and its conversion to block numbers."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Self

from surefill_infra.errors import SetupError
from surefill_infra.evm.reads import fetch_block_at_or_below
from surefill_infra.evm.rpc import Nodes


@dataclass(frozen=True)
class Period:
    """Bounds in seconds of chain time. None means unbounded."""

    since: int | None = None
    until: int | None = None
    """Exclusive."""

    @classmethod
    def parse(cls, since: str | None, until: str | None) -> Self:
        """Parse `--since` and `--until`. A date without a time includes that whole day."""
        period = cls(
            _parse_timestamp("--since", since, timedelta()),
            _parse_timestamp("--until", until, timedelta(days=1)),
        )
        if period.until is not None and period.until <= (period.since or 0):
            raise SetupError("--until: must not be before --since")
        return period


def _parse_timestamp(option: str, text: str | None, date_offset: timedelta) -> int | None:
    if text is None:
        return None
    text = text.strip().upper().removesuffix("UTC").strip().replace("/", "-")
    try:
        if len(text) <= len("2027-01-31"):
            parsed = datetime.combine(date.fromisoformat(text), time()) + date_offset
        else:
            parsed = datetime.fromisoformat(text)
        return max(0, int(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()))
    except (ValueError, OverflowError):
        raise SetupError(f"{option}: must be a date such as 2027-01-31, or 2027-01-31T09:30 (UTC)") from None


async def find_first_block_at(nodes: Nodes, timestamp: int, head_number: int) -> int:
    """Return the first block at `timestamp` or later, or `head_number + 1` if there is none yet."""
    low, high = 0, head_number + 1
    while low < high:
        middle = (low + high) // 2
        if (await fetch_block_at_or_below(nodes, middle)).timestamp < timestamp:
            low = middle + 1
        else:
            high = middle
    return low
