"""The matcher's working state, and what has changed in it since the last commit.

It holds the orders that are live and the reservations that a reorg could still change, with their orders.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sortedcontainers import SortedList

from surefill_infra.rollback import Rollback
from surefill_matcher.domain.backoffs import Backoffs
from surefill_matcher.domain.book import Book
from surefill_matcher.domain.gas import GasCaps
from surefill_matcher.domain.markets import Market
from surefill_matcher.domain.orders import CancelReason, Order
from surefill_matcher.domain.owners import Fault, Owners
from surefill_matcher.domain.records import Records
from surefill_matcher.domain.reservations import RESERVING, Reservation, Stage
from surefill_matcher.domain.wallets import Wallets

AuditKind = Literal["taken_back", "booked_late", "forced_release", "orphaned"]


@dataclass(frozen=True, slots=True, kw_only=True)
class MatchingRules:
    """The operator's settings that matching depends on."""

    max_makers_per_match: int
    max_open_orders_per_owner: int
    max_open_orders: int
    manager_data: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class JournalCursor:
    """The matcher's position in the executor's journal. `epoch` increases when a journal is lost."""

    epoch: int = 0
    position: str | None = None
    cursor: int = 0
    """The last event applied."""
    senders: frozenset[str] = frozenset()
    """The executor's keys, with which an open reservation may have been signed."""


class Clock(NamedTuple):
    wall: float
    chain: float
    """The earliest possible timestamp of the next block."""
    block: int
    lead_s: float = 0
    """How long a match made now may take to mine."""

    @property
    def horizon(self) -> float:
        """An order that expires by this time would pass simulation, and then revert on chain."""
        return self.chain + self.lead_s


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEntry:
    kind: AuditKind
    reservation: Reservation
    detail: str


@dataclass(slots=True)
class Changes:
    """Each value is the one from before the change, or None for a new entry."""

    orders: dict[str, Order | None] = field(default_factory=dict)
    reservations: dict[str, Reservation | None] = field(default_factory=dict)
    levels: dict[tuple[str, bool, int], int] = field(default_factory=dict)
    audit: list[AuditEntry] = field(default_factory=list)
    spent_digests: dict[str, int] = field(default_factory=dict)
    journal: bool = False
    bulk_cancels: int = 0

    def __bool__(self) -> bool:
        return bool(self.orders or self.reservations or self.audit or self.spent_digests or self.journal)


class Ledger:
    def __init__(self, rules: MatchingRules, markets: Mapping[str, Market], clock: Clock) -> None:
        self.rules, self.markets, self.clock = rules, markets, clock
        self.orders: dict[str, Order] = {}
        self.ids_by_key: dict[str, str] = {}
        self.ids_by_owner: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.books: defaultdict[str, Book] = defaultdict(Book)
        self.expiries: SortedList[tuple[int, int, str]] = SortedList()
        """The expiry, `seq` and id of each order with a free amount."""
        self.live_counts_by_owner: Counter[str] = Counter()
        self.live_order_count = 0
        self.reservations: dict[str, Reservation] = {}
        self.unsent: set[str] = set()
        """Ids of reservations that provably no executor has received."""
        self.reposts: set[str] = set()
        """Ids of reservations that the executor needs posted again."""
        self.rollbacks: list[Rollback] = []
        """The rollbacks of the store that no operator has cleared, oldest first."""
        self.suspended_ids: dict[str, None] = {}
        self.pending_cancels: dict[str, CancelReason] = {}
        """Orders that are queued in a bulk cancel. They no longer match."""
        # These are not stored, and are derived again after a restart.
        self.backoffs = Backoffs()
        self.retry_causes: dict[str, dict[str, Counter[str]]] = {}
        """By taker id and maker id, the causes of the pair's failures that no probe reproduced."""
        self.faults: dict[str, Fault] = {}
        """By order id. An invalid order can be in many reservations, and is diagnosed once."""
        self.gas_caps = GasCaps()

        self.owners, self.wallets = Owners(), Wallets()
        self.records: dict[str, Records[Any]] = {
            "owner": self.owners.records,
            "total": self.owners.totals,
            "settled": self.wallets.settled,
            "waste": self.wallets.waste,
        }
        """The stored risk records, by the `kind` of their rows."""

        self.spent_digests: dict[str, int] = {}
        """The digests of executed cancel-all requests, with their expiries."""
        self.unsaved_digests: dict[str, tuple[str, int]] = {}
        """The spent digests whose orders may still be in `pending_cancels`, with owner and expiry."""
        self.journal = JournalCursor()
        self.last_order_seq = self.last_trade_id = self.last_fill_block = 0
        self.changes = Changes()
        # Ids derive from the clock and not the store, so that a new or restored store cannot repeat one.
        self._id_prefix, self._id_count = f"m{int(clock.wall * 1e6):x}", 0
        self._reference_counts: Counter[str] = Counter()
        self._loaded_ids: list[str] = []

    @property
    def has_changes(self) -> bool:
        return bool(self.changes) or any(records.unsaved for records in self.records.values())

    def generate_reservation_id(self) -> str:
        self._id_count += 1
        return f"{self._id_prefix}-{self._id_count}"

    def put_order(self, order: Order) -> Order:
        before = self.orders.get(order.signed.id)
        self.changes.orders.setdefault(order.signed.id, before)
        self._index_order(before, order)
        return order

    def load_order(self, order: Order) -> None:
        """Add a stored order. It is evicted after the next commit unless it is live or referenced."""
        if order.id not in self.orders:
            self._index_order(None, order)
            self._loaded_ids.append(order.id)

    def put_reservation(self, reservation: Reservation) -> None:
        before = self.reservations.get(reservation.id)
        self.changes.reservations.setdefault(reservation.id, before)
        self.reservations[reservation.id] = reservation
        if before is None:
            self._reference_counts.update(reservation.amounts.keys())

    def set_journal(self, journal: JournalCursor) -> None:
        self.changes.journal |= journal != self.journal
        self.journal = journal

    def move_amount(self, order_id: str, amount: int, source: Stage, target: Stage) -> None:
        """Move `amount` between the parts of an order. A released amount is free, or else cancelled."""
        order = self.orders[order_id]
        parts = {
            Stage.FILLED: order.filled,
            Stage.RESERVED: order.reserved,
            Stage.WRITTEN_OFF: order.written_off,
        }
        for stage, change in ((source, -amount), (target, amount)):
            if stage is not Stage.RELEASED:
                parts[Stage.RESERVED if stage in RESERVING else stage] += change
        filled, reserved, written_off = parts.values()
        self.put_order(order._replace(filled=filled, reserved=reserved, written_off=written_off))

    def mark_committed(self) -> None:
        """Start a new set of changes, and evict the orders and reservations that are no longer needed."""
        changes, self.changes = self.changes, Changes()
        eviction_candidates, self._loaded_ids = [*changes.orders, *self._loaded_ids], []
        for reservation_id in changes.reservations:
            if not (reservation := self.reservations[reservation_id]).is_live:
                del self.reservations[reservation_id]
                self.unsent.discard(reservation_id)
                self.reposts.discard(reservation_id)
                self._reference_counts.subtract(order_ids := reservation.amounts.keys())
                eviction_candidates += order_ids
        for order_id in eviction_candidates:
            order = self.orders.get(order_id)
            if order and not order.is_live and not self._reference_counts[order_id]:
                del self.orders[order_id], self.ids_by_key[order.signed.key], self._reference_counts[order_id]
                del self.ids_by_owner[order.owner][order_id]
                self.faults.pop(order_id, None)
                self.retry_causes.pop(order_id, None)
                self.pending_cancels.pop(order_id, None)
                self.suspended_ids.pop(order_id, None)

    def _index_order(self, before: Order | None, order: Order) -> None:
        signed = order.signed
        self.orders[signed.id] = order
        if before is None:
            self.ids_by_key[signed.key] = signed.id
            self.ids_by_owner[signed.action.owner][signed.id] = None
        was_free, free = before.free if before else 0, order.free
        was_live, is_live = bool(was_free or (before and before.reserved)), bool(free or order.reserved)
        if is_live != was_live:
            delta = 1 if is_live else -1
            self.live_counts_by_owner[signed.action.owner] += delta
            self.live_order_count += delta
        if free and not was_free:
            self.expiries.add((signed.action.expiry, order.seq, signed.id))
        elif was_free and not free:
            self.expiries.remove((signed.action.expiry, order.seq, signed.id))
        if before and before.is_suspended:
            was_free = 0
            if not order.is_suspended:
                del self.suspended_ids[signed.id]
        if order.is_suspended:
            self.suspended_ids[signed.id], free = None, 0
        if free != was_free:
            price, is_bid = signed.terms.limit_price, signed.terms.is_bid
            size_before = self.books[signed.symbol].get_side(is_bid).resize_order(order, was_free, free)
            self.changes.levels.setdefault((signed.symbol, is_bid, price), size_before)
