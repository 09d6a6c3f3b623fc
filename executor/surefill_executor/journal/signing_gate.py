"""The conditions that block the signing of new settlements."""

from collections.abc import Collection

from surefill_executor.journal.rows import Header
from surefill_infra.tasks import Wakeup

_UNWRITTEN = "unwritten "


class SigningGate:
    """Transactions that are already signed are still resent, re-priced and cancelled while it is closed."""

    def __init__(self, instance: str) -> None:
        self._lease = _UNWRITTEN + instance
        self._unwritten: set[str] = set()
        self.changed = Wakeup()
        self.disconnected_seqs: set[int] = set()
        """Settlements whose last caller has disconnected, and whose withdrawal has not committed yet."""

    def set_unwritten(self, observer: str, is_unwritten: bool) -> None:
        """Set whether `observer` has a chain result that it failed to write to the journal."""
        if is_unwritten != (observer in self._unwritten):
            self._unwritten ^= {observer}
            self.changed.set()

    @property
    def leases(self) -> list[str]:
        """The lease by which this instance blocks signing in the others, while it has an unwritten result."""
        return [self._lease] if self._unwritten else []

    def find_block_cause(self, header: Header, held_leases: Collection[str]) -> str | None:
        if header.paused_by:
            return f"{header.paused_by} has paused signing"
        if header.history_unread:
            return (
                "a key's history has not been read from the chain, or its opening no-op is not confirmed yet"
            )
        if self._unwritten or any(n.startswith(_UNWRITTEN) and n != self._lease for n in held_leases):
            return "an instance has seen something on chain that it cannot write to the journal"
        return None
