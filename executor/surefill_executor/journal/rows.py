"""Converts between rows and the domain's values."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import orjson
from sqlalchemy import ColumnElement, Connection, LargeBinary, Select, func, select

from surefill_executor.domain.call import Limit, Policy, Proof, StoredCall
from surefill_executor.domain.routes import BatchItem
from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import Position
from surefill_executor.domain.transaction import Attempt, Transaction
from surefill_executor.journal import tables
from surefill_infra.db import is_in_parameter, is_in_values
from surefill_infra.evm.transaction import Fees


class Header(NamedTuple):
    """The single row of the `journal` table."""

    identity: str
    chain_id: int
    venue: str | None
    """The Matching contract that its derived ids refer to."""
    finalized_number: int
    finalized_hash: str
    created_at: float
    settlement_seq: int = 0
    transaction_id: int = 0
    event_seq: int = 0
    event_at: float = 0
    pruned_seq: int = 0
    """Events up to this `seq` may have been deleted."""
    unsigned: int = 0
    """How many settlements are queued or held."""
    paused_by: str | None = None
    history_block: int | None = None
    """The first block of the keys' history, as set by an operator."""
    history_unread: bool = False
    """Whether any key is `unread`."""
    recovered: int = 0
    """How many settlements were found on chain."""
    rollback_cause: str | None = None
    """Why the journal is or may be rolled back, for as long as that affects an open settlement."""
    rollback_is_proven: bool = False

    @property
    def position(self) -> Position:
        return Position.from_time(self.identity, self.event_seq, self.event_at)


CALL_COLUMNS = ("seq", "tag", "replay_key", "policy", "target", "value_wei", "calldata", "limits")
SETTLEMENTS = select(*tables.settlements.c[Settlement._fields])
_items, _attempts = tables.transaction_items.c, tables.attempts.c
ITEMS = (
    select(*_items["transaction_id", "seq", "gas"])
    .where(is_in_parameter(_items.transaction_id, "ids"))
    .order_by(_items.transaction_id, _items.position)
)
_ATTEMPTS = (
    select(*_attempts["transaction_id", "hash", "kind", "max_fee_wei", "tip_wei", "signed_at"])
    .where(is_in_parameter(_attempts.transaction_id, "ids"))
    .order_by(_attempts.number.desc())
)
_HEADER = select(*tables.journal.c[Header._fields])
_TRANSACTIONS = select(*tables.transactions.c[Transaction._fields[:-1]])
_CALL = (*tables.settlements.c["seq", "version", "expiry"], *tables.calls.c[CALL_COLUMNS[1:]])
_CALL_WITHOUT_ARGUMENTS = (*_CALL[:-2], func.substr(tables.calls.c.calldata, 1, 4, type_=LargeBinary))
_WITH_CALLS = tables.settlements.join(tables.calls, tables.calls.c.seq == tables.settlements.c.seq)


def read_header(connection: Connection) -> Header:
    return Header._make(connection.execute(_HEADER).one())


def read_settlements(
    connection: Connection, query: Select[*tuple[Any, ...]], **parameters: Any
) -> list[Settlement]:
    """Run `query`, which must be derived from `SETTLEMENTS`."""
    return list(map(Settlement._make, connection.execute(query, parameters).all()))


def read_transactions(connection: Connection, *conditions: ColumnElement[bool]) -> list[Transaction]:
    """Return the matching transactions with their attempts, ordered by sender and nonce."""
    table = tables.transactions.c
    rows = connection.execute(_TRANSACTIONS.where(*conditions).order_by(table.sender, table.nonce)).all()
    signed: defaultdict[int, list[Attempt]] = defaultdict(list)
    if rows:
        attempts = connection.execute(_ATTEMPTS, {"ids": [row.id for row in rows]}).all()
        for id, tx_hash, kind, max_fee_wei, tip_wei, signed_at in attempts:
            signed[id].append(Attempt(tx_hash, kind, Fees(max_fee_wei, tip_wei), signed_at))
    return [Transaction._make((*row, tuple(signed[row.id]))) for row in rows]


def read_calls(
    connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[StoredCall]:
    """Return the matching calls, oldest first."""
    query = select(*_CALL).select_from(_WITH_CALLS).where(*conditions).order_by(tables.settlements.c.seq)
    return [_decode_call(*row) for row in connection.execute(query.limit(limit)).all()]


def read_calls_by_seq(
    connection: Connection, seqs: Iterable[int], known: Mapping[int, StoredCall], *, with_data: bool = True
) -> dict[int, StoredCall]:
    """Return the calls `seqs`, reading only those not in `known`. Pruned calls are omitted."""
    seqs = list(seqs)
    found = {seq: known[seq] for seq in seqs if seq in known}
    if missing := [seq for seq in seqs if seq not in found]:
        query = select(*(_CALL if with_data else _CALL_WITHOUT_ARGUMENTS)).select_from(_WITH_CALLS)
        read = connection.execute(query.where(is_in_values(tables.settlements.c.seq, missing))).all()
        found.update((row[0], _decode_call(*row)) for row in read)
    return found


def read_items(
    connection: Connection,
    transaction_ids: Iterable[int],
    known: Mapping[int, StoredCall] = MappingProxyType({}),
    *,
    with_data: bool = True,
) -> dict[int, list[BatchItem]]:
    """Return each transaction's items in order, by transaction id."""
    item_rows = connection.execute(ITEMS, {"ids": list(transaction_ids)}).all()
    calls = read_calls_by_seq(connection, [row[1] for row in item_rows], known, with_data=with_data)
    items_by_id: defaultdict[int, list[BatchItem]] = defaultdict(list)
    for id, seq, gas in item_rows:
        if seq in calls:
            items_by_id[id].append(BatchItem(calls[seq], gas))
    return items_by_id


def encode_call(call: StoredCall) -> tuple[Any, ...]:
    """Return the values of `CALL_COLUMNS`."""
    limits = [(to, read.hex(), str(amount), str(size), kind) for to, read, amount, size, kind in call.limits]
    policy = _encode_policy(call.policy)
    return call.seq, call.tag, call.replay_key, policy, call.to, call.value, call.data, limits


def _decode_call(
    seq: int,
    version: int,
    expiry: int,
    tag: bytes,
    replay_key: bytes,
    policy: str,
    to: str,
    value: int,
    data: bytes = b"",
    limits: Iterable[list[Any]] = (),
) -> StoredCall:
    parsed = tuple(
        [
            Limit(to, bytes.fromhex(read), int(amount), int(size), *kind)
            for to, read, amount, size, *kind in limits
        ]
    )
    return StoredCall(seq, version, expiry, tag, replay_key, _decode_policy(policy), to, value, data, parsed)


@functools.lru_cache(maxsize=1024)
def _encode_policy(policy: Policy) -> str:
    fields = policy._asdict() | {"proof": policy.proof and tuple(policy.proof)}
    fields["gas_budget_wei"] = None if policy.gas_budget_wei is None else str(policy.gas_budget_wei)
    return orjson.dumps({name: value for name, value in fields.items() if value}).decode()


@functools.lru_cache(maxsize=1024)
def _decode_policy(text: str) -> Policy:
    fields = orjson.loads(text)
    proof, budget = fields.pop("proof", None), fields.pop("gas_budget_wei", None)
    return Policy(proof and _parse_proof(*proof), gas_budget_wei=budget and int(budget), **fields)


def _parse_proof(contract: str, topics: str | list[str]) -> Proof:
    """Parse a stored proof. Release 0.2.0 stored a single topic as a string."""
    return Proof(contract, (topics,) if isinstance(topics, str) else tuple(topics))
