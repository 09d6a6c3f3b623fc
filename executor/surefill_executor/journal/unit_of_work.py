"""One unit of work on the journal: changes of state commit together with their events."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter, is_not
from typing import Any, TypeAlias

from sqlalchemy import ColumnElement, Connection, Table, select

from surefill_executor.domain.call import StoredCall
from surefill_executor.domain.settlement import Change, Settlement, replace_fields
from surefill_executor.domain.states import OPEN, UNSIGNED, EventType, State
from surefill_executor.domain.transaction import SignedAttempt, Transaction
from surefill_executor.journal import event_log, rows, signed_bytes, tables
from surefill_executor.journal.cache import Cache
from surefill_infra.db import insert_many, is_in_parameter, is_in_values, update_many

_Rows: TypeAlias = defaultdict[tuple[Table, tuple[str, ...]], list[tuple[Any, ...]]]
_ITEM = ("transaction_id", "position", "seq", "gas")
_BY_ID = rows.SETTLEMENTS.where(is_in_parameter(tables.settlements.c.id, "ids"))
_VERSIONS = select(*tables.transactions.c["id", "version"]).where(
    is_in_parameter(tables.transactions.c.id, "ids")
)


class UnitOfWork:
    """Collects changes, and writes them with one statement per table.

    Writes are serialized, so a unit's reads stay valid until it commits. A unit that acts on something read
    earlier compares its `version` first.
    """

    def __init__(self, connection: Connection, now: float, cache: Cache | None = None) -> None:
        self.connection, self.now, self.cache = connection, now, cache or Cache()
        self.header = self._stored_header = rows.read_header(connection)
        self.changes: list[Change] = []
        self.settlements: dict[int, Settlement] = {}
        """The current value of each loaded or created settlement, by `seq`."""
        self.posted: list[StoredCall] = []
        """The calls that it has stored for callers."""
        self._stored: dict[int, Settlement] = {}
        self._last_seq = self.header.settlement_seq
        self._inserts: _Rows = defaultdict(list)
        self._updates: _Rows = defaultdict(list)

    def load_settlements(
        self, *conditions: ColumnElement[bool], limit: int | None = None
    ) -> list[Settlement]:
        """Load the matching settlements, oldest first, with this unit's changes applied."""
        query = rows.SETTLEMENTS.where(*conditions)
        if limit:
            query = query.order_by(tables.settlements.c.seq).limit(limit)
        return self._track_settlements(rows.read_settlements(self.connection, query))

    def load_by_ids(self, ids: Iterable[str]) -> list[Settlement]:
        """Load the settlements `ids`. Every request calls this, so its statement is prebuilt."""
        return self._track_settlements(rows.read_settlements(self.connection, _BY_ID, ids=list(ids)))

    def _track_settlements(self, found: Sequence[Settlement]) -> list[Settlement]:
        self._stored.update((settlement.seq, settlement) for settlement in found)
        return [self.settlements.setdefault(settlement.seq, settlement) for settlement in sorted(found)]

    def load_by_seqs(self, seqs: Iterable[int]) -> dict[int, Settlement]:
        seqs = list(seqs)
        cached = self.cache.settlements
        known = {seq: cached[seq] for seq in seqs if seq in cached and seq not in self.settlements}
        self._stored |= known
        self.settlements |= known
        if missing := [seq for seq in seqs if seq not in self.settlements]:
            self.load_settlements(is_in_values(tables.settlements.c.seq, missing))
        return {seq: self.settlements[seq] for seq in seqs}

    def get_settlement(self, seq: int) -> Settlement:
        return self.settlements[seq]

    def get_stored(self, seq: int) -> Settlement | None:
        """Return a loaded settlement as it was before this unit, or None if this unit created it."""
        return self._stored.get(seq)

    def load_item_gas_limits(self, transactions: Iterable[Transaction]) -> dict[int, dict[int, int]]:
        """Return each transaction's item gas limits by `seq`, in order, and load those settlements."""
        gas_limits: dict[int, dict[int, int]] = {transaction.id: {} for transaction in transactions}
        for id, seq, gas in self.connection.execute(rows.ITEMS, {"ids": list(gas_limits)}).all():
            gas_limits[id][seq] = gas
        self.load_by_seqs(seq for seqs in gas_limits.values() for seq in seqs)
        return gas_limits

    def allocate_seq(self) -> int:
        self._last_seq += 1
        return self._last_seq

    def record_change(
        self,
        settlement: Settlement,
        type: EventType | None = None,
        *,
        operator: str | None = None,
        reference: str | None = None,
    ) -> Settlement:
        """Store `settlement` with an event. A terminal state other than the reported one is a correction.

        A recovered settlement has no events until its caller posts it, since no reader knows its id.
        """
        seq, state = self.header.event_seq + len(self.changes) + 1, settlement.state
        reported, awaited, corrects = settlement.reported, settlement.awaited, None
        if state not in OPEN:
            corrects, reported = reported if reported != state else None, state
            awaited = awaited if state is State.SUCCESS else None
            if settlement.family and settlement.final and state is not State.SUCCESS:
                settlement = settlement._replace(family=None)
        if settlement.is_recovered:
            return self.update_settlement(settlement._replace(updated_at=self.now, reported=reported))
        settlement = replace_fields(
            settlement, version=seq, updated_at=self.now, reported=reported, awaited=awaited
        )
        type = "corrected" if corrects else type or state
        self.changes.append(Change(seq, type, self.now, settlement, corrects, operator, reference))
        return self.update_settlement(settlement)

    def update_settlement(self, settlement: Settlement) -> Settlement:
        """Store `settlement` without an event, for changes that are not state transitions."""
        self.settlements[settlement.seq] = settlement
        return settlement

    def insert_row(self, table: Table, **values: Any) -> None:
        self._inserts[table, tuple(values)].append(tuple(values.values()))

    def add_call(self, call: StoredCall) -> None:
        self._inserts[tables.calls, rows.CALL_COLUMNS].append(rows.encode_call(call))

    def replace_call(self, call: StoredCall) -> None:
        self._updates[tables.calls, rows.CALL_COLUMNS].append(rows.encode_call(call))

    def add_transaction(
        self,
        transaction: Transaction,
        first_attempt: SignedAttempt,
        items: Iterable[tuple[int, int]],
        calls: Iterable[StoredCall] = (),
    ) -> int:
        """Insert `transaction` and return its id. `items` has each settlement's `seq` and gas limit."""
        id = self.header.transaction_id + 1
        self.header = self.header._replace(transaction_id=id)
        transaction = transaction._replace(id=id)
        self._inserts[tables.transactions, Transaction._fields[:-1]].append(transaction[:-1])
        self._inserts[tables.transaction_items, _ITEM] += [
            (id, index, *item) for index, item in enumerate(items)
        ]
        self.add_attempt(transaction, first_attempt, calls)
        return id

    def add_attempt(
        self, transaction: Transaction, signed: SignedAttempt, calls: Iterable[StoredCall]
    ) -> None:
        """Insert an attempt. The data of `calls`, which is already stored, is stripped from its bytes."""
        tx_hash, kind, fees, signed_at = signed.attempt
        raw, cuts = signed_bytes.strip_calldata(signed.raw, calls) if signed.raw else (None, None)
        self.insert_row(
            tables.attempts,
            transaction_id=transaction.id,
            number=len(transaction.attempts),
            hash=tx_hash,
            kind=kind,
            max_fee_wei=fees.max_fee_wei,
            tip_wei=fees.tip_wei,
            signed_at=signed_at,
            raw=raw,
            cuts=cuts,
        )

    def update_transaction(self, transaction: Transaction, **values: Any) -> None:
        """Update `values` and increment the version. Call it at most once per transaction in a unit."""
        row = (transaction.id, transaction.version + 1, *values.values())
        self._updates[tables.transactions, ("id", "version", *values)].append(row)

    def find_unchanged_ids(self, transactions: Iterable[Transaction]) -> set[int]:
        """Return the ids of the `transactions` whose version still matches the stored one."""
        read = {t.id: t.version for t in transactions}
        stored = self.connection.execute(_VERSIONS, {"ids": list(read)}).all()
        return {id for id, version in stored if read[id] == version}

    def flush(self) -> None:
        unsigned = self.header.unsigned
        by_difference: defaultdict[tuple[bool, ...], list[Settlement]] = defaultdict(list)
        for seq, settlement in self.settlements.items():
            stored = self._stored.get(seq)
            unsigned += (settlement.state in UNSIGNED) - bool(stored and stored.state in UNSIGNED)
            if stored is None:
                self._inserts[tables.settlements, Settlement._fields].append(settlement)
            elif stored is not settlement and any(differs := tuple(map(is_not, stored, settlement))):
                by_difference[differs].append(settlement)
        for differs, settlements in by_difference.items():
            names = ("seq", *compress(Settlement._fields[1:], differs[1:]))
            if len(names) > 1:
                self._updates[tables.settlements, names] += map(attrgetter(*names), settlements)
        self._inserts[tables.events, event_log.COLUMNS] += event_log.encode_runs(self.changes)
        for (table, names), values in self._inserts.items():
            insert_many(self.connection, table, names, values)
        for (table, names), values in self._updates.items():
            update_many(self.connection, table, names, values)
        if self.changes:
            self.header = self.header._replace(event_seq=self.changes[-1].seq, event_at=self.now)
        self.header = self.header._replace(unsigned=unsigned, settlement_seq=self._last_seq)
        if self.header != self._stored_header:
            update_many(self.connection, tables.journal, rows.Header._fields, [self.header])
