"""Records the transactions that the chain has and the journal lacks, with their epochs and settlements."""

from collections import defaultdict
from collections.abc import Sequence

import orjson
from sqlalchemy import select

from surefill_executor.domain import tags
from surefill_executor.domain.call import NO_EXPIRY, StoredCall
from surefill_executor.domain.epochs import IDLE_RESERVED_NONCES, LEGACY_EPOCH
from surefill_executor.domain.evidence import NonceUse
from surefill_executor.domain.history import CallDescriber, FoundCall, decode_calls
from surefill_executor.domain.ids import build_recovered_id, get_recovered_ids
from surefill_executor.domain.settlement import Settlement, mark_reopened, mark_signed
from surefill_executor.domain.states import OPEN, UNSIGNED, State
from surefill_executor.domain.tags import Reservation
from surefill_executor.domain.transaction import Attempt, SignedAttempt, Transaction
from surefill_executor.journal import epoch_records, holds, key_histories, rows, signing, tables
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_infra.db import is_in_values

_settlements, _calls, _transactions = tables.settlements.c, tables.calls.c, tables.transactions.c
_OPEN = is_in_values(_settlements.state, sorted(OPEN))


def record_lost_transactions(unit: UnitOfWork, uses: Sequence[NonceUse], describe: CallDescriber) -> int:
    """Store each of `uses` that includes settlements, in chain order, and return their count.

    They are stored as open, so that the resolver evaluates their receipts like any others.
    """
    known = signing.find_known_hashes(unit.connection, (use.inclusion.tx_hash for use in uses))
    found = [(use, *decode_calls(use)) for use in uses if use.inclusion.tx_hash not in known]
    index = _SettlementIndex(unit, [call for _, _, calls in found for call in calls], describe)
    count, lost_uses = 0, []
    for use, batcher_version, calls in found:
        items = {seq: call.gas for call in calls if (seq := index.find_or_create_seq(call))}
        _, tag = use.extract_tag()
        reservation = tag.reservation if tag else None
        if items and use.to:
            _add_transaction(unit, use, batcher_version, items, reservation)
            count += 1
        elif not reservation or _replaces_own_no_op(unit, use, reservation):
            continue
        reservation = reservation or Reservation(LEGACY_EPOCH, use.nonce + 1 + IDLE_RESERVED_NONCES)
        if epoch_records.record_epoch(
            unit, use.sender, reservation, use.nonce, use.timestamp, has_calls=bool(items)
        ):
            key_histories.mark_unread(unit, [use.sender])
        lost_uses.append(use)
    if lost_uses:
        cause = f"it lacked transaction {lost_uses[0].inclusion.tx_hash}, which its key sent"
        holds.mark_rolled_back(unit, cause, is_proven=True)
    return count


def mark_recovered(summary: bytes) -> bytes:
    return orjson.dumps(orjson.loads(summary) | {"recovered": True})


def _replaces_own_no_op(unit: UnitOfWork, use: NonceUse, reservation: Reservation) -> bool:
    """Return whether `use` is one of the journal's no-ops at another price, as after a manual fee bump."""
    same_nonce = _transactions.sender == use.sender, _transactions.nonce == use.nonce
    return any(
        transaction.reservation == reservation and transaction.target == use.to
        for transaction in rows.read_transactions(unit.connection, *same_nonce)
    )


def _add_transaction(
    unit: UnitOfWork,
    use: NonceUse,
    batcher_version: int | None,
    gas_limits: dict[int, int],
    reservation: Reservation | None,
) -> None:
    transaction = Transaction(
        id=0,
        sender=use.sender,
        nonce=use.nonce,
        target=str(use.to),
        batcher_version=batcher_version,
        gas=use.gas,
        cost_gwei=0,
        expiry=min(unit.get_settlement(seq).expiry for seq in gas_limits),
        since=unit.now,
        since_block=use.inclusion.block_number - 1,
        offer=use.inclusion.tx_hash,
        recovered=True,
        epoch=reservation.epoch if reservation else None,
        nonce_limit=reservation.nonce_limit if reservation else None,
    )
    attempt = SignedAttempt(Attempt(transaction.offer, "adopted", use.fees, unit.now), None)
    id = unit.add_transaction(transaction, attempt, gas_limits.items())
    for settlement in map(unit.get_settlement, gas_limits):
        if settlement.state is not State.SUCCESS:
            settlement = mark_reopened(settlement)._replace(summary=mark_recovered(settlement.summary))
            unit.record_change(mark_signed(settlement, id, transaction.offer))


class _SettlementIndex:
    """Finds the settlement that each call on chain belongs to, or creates one."""

    def __init__(self, unit: UnitOfWork, found: Sequence[FoundCall], describe: CallDescriber) -> None:
        self._unit, self._describe_call = unit, describe
        self._seq_by_identifier: dict[bytes, int] = {}
        self._untagged: defaultdict[tuple[str, bytes], list[int]] = defaultdict(list)
        if not found:
            return
        identifiers = {
            identifier for call in found for identifier in (call.tag, call.replay_key) if identifier
        }
        query = select(_calls.seq, _calls.tag, _calls.replay_key).join_from(
            tables.settlements, tables.calls, _calls.seq == _settlements.seq
        )
        # A later try under a derived id shares its tag with the earlier ones, and comes last.
        for seq, *stored in unit.connection.execute(query.where(_OPEN).order_by(_calls.seq)).all():
            self._seq_by_identifier |= dict.fromkeys(identifiers.intersection(stored), seq)
        unit.load_by_seqs(self._seq_by_identifier.values())
        for settlement in unit.load_settlements(
            is_in_values(_settlements.id, map(build_recovered_id, identifiers))
        ):
            self._seq_by_identifier[bytes.fromhex(settlement.id.rpartition("-")[2])] = settlement.seq
        if untagged_calls := {(call.to, call.data) for call in found if not (call.tag or call.replay_key)}:
            for call in rows.read_calls(unit.connection, is_in_values(_settlements.state, sorted(UNSIGNED))):
                if (call.to, call.data) in untagged_calls and call.policy.predates_tags:
                    self._untagged[call.to, call.data].append(call.seq)
            unit.load_by_seqs(seq for seqs in self._untagged.values() for seq in seqs)

    def find_or_create_seq(self, call: FoundCall) -> int | None:
        if not (identifier := call.tag or call.replay_key):
            candidates = self._untagged[call.to, call.data]
            return candidates.pop(0) if candidates else None
        id_hash = identifier[: tags.TAG_BYTES]
        if seq := self._seq_by_identifier.get(identifier) or self._seq_by_identifier.get(id_hash):
            return seq
        unit = self._unit
        self._seq_by_identifier[id_hash] = seq = unit.allocate_seq()
        summary, policy, references = self._describe_call(call)
        settlement = Settlement(
            seq, build_recovered_id(identifier), unit.now, State.PENDING, expiry=NO_EXPIRY, unconfirmed=True
        )
        unit.update_settlement(settlement._replace(summary=orjson.dumps(summary)))
        for reference in dict.fromkeys(references):
            unit.insert_row(tables.recovered_references, reference=reference, seq=seq)
        key = call.replay_key or b""
        unit.add_call(StoredCall(seq, 0, NO_EXPIRY, id_hash, key, policy, call.to, call.value, call.data))
        unit.header = unit.header._replace(recovered=unit.header.recovered + 1)
        return seq


def find_settlement(unit: UnitOfWork, id: str) -> Settlement | None:
    """Return the settlement `id`, or else the one that was recovered from the chain under it."""
    found = unit.load_settlements(_settlements.id == id) or unit.load_settlements(
        is_in_values(_settlements.id, get_recovered_ids(id))
    )
    return found[0] if found else None
