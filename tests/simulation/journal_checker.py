"""Checks each journal commit, each send and each block against the model chain.

It reads the store with its own SQL, and shares no logic with the code that it checks.
"""

import copy
import json
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field

from tests.simulation.chain import Transaction
from tests.simulation.execution import Call, compute_tag, run_alone
from tests.simulation.services import FORCE_RELEASE_S
from tests.simulation.venue import MATCHING

OPEN_STATES = ("queued", "held", "pending", "uncertain")
FAILED_STATES = ("reverted", "dropped", "rejected")
DERIVED, RECOVERED = "derived-", "derived-from-chain-"

Event = namedtuple("Event", "seq settlement_seq type at state final tx_hash block_number block_hash reason")


@dataclass
class Settlement:
    tag: bytes
    created_at: float
    row: tuple = ()
    history: list = field(default_factory=list)
    """Empty for a recovered settlement, until its caller posts it."""
    slots: list = field(default_factory=list)
    """Each sender and nonce that it was signed under."""
    may_sign: bool = True
    """False after a cancel or a reported failure, unless it later succeeds."""

    @property
    def id(self):
        return self.row.id

    @property
    def call(self):
        row = self.row
        return Call(row.target or MATCHING, row.calldata, int(row.value_wei or 0))

    def had_state(self, *states):
        return any(event.state in states for event in self.history)


@dataclass
class JournalSnapshot:
    """What the checker has read from the journal. It is rolled back with the journal."""

    by_seq: dict = field(default_factory=dict)
    hashes: set = field(default_factory=set)
    event_seq: int = 0
    transaction_id: int = 0


class JournalChecker:
    def __init__(self, world, chain, store, lost):
        self._world, self._chain, self._store, self._require = world, chain, store, world.require
        self.lost = lost
        self.settlements = {}
        """By id."""
        self._reported = set()
        """Every (id, state), and every (id, hash, block) of a success, reported by any journal."""
        self.posted_at = {}
        """When a request last reached a handler: by its id, or by its taker's order if it has none."""
        self.rolled_back_at = self.first_rolled_back_at = None
        self._snapshot, self._header_rows = JournalSnapshot(), None
        self._committed_bytes, self._slots, self._tags = set(), set(), defaultdict(set)
        chain.on_block = self._on_block

    def take_snapshot(self):
        return _copy_snapshot(self._snapshot)

    def roll_back(self, snapshot):
        self._snapshot, self._header_rows, self.rolled_back_at = (
            _copy_snapshot(snapshot or JournalSnapshot()),
            None,
            self._world.loop.now,
        )
        self.first_rolled_back_at = self.first_rolled_back_at or self.rolled_back_at
        self.settlements = {settlement.id: settlement for settlement in self._snapshot.by_seq.values()}
        self.lost.roll_back({(s.tag, slot) for s in self.settlements.values() for slot in s.slots})

    def on_request(self, name):
        self.posted_at[name] = self._world.loop.now

    def on_send(self, raw):
        if raw not in self._committed_bytes:
            self._require(False, f"promise 2: {Transaction.decode(raw)} was sent before it was committed")

    async def check_commit(self):
        """Check the journal after a commit. Return False if no checked row changed."""
        [header_rows] = await self._store.select(
            "SELECT event_seq, transaction_id, finalized_number, finalized_hash, history_unread,"
            " (SELECT sum(version) FROM transactions), (SELECT count(*) FROM settlements WHERE final)"
            " FROM journal"
        )
        if not header_rows or header_rows == self._header_rows:
            return False
        self._header_rows, [header], snapshot = header_rows, header_rows, self._snapshot
        is_final = self._chain.is_finalized(header.finalized_number, header.finalized_hash)
        self._require(
            is_final, f"promise 9: the journal's anchor, block {header.finalized_number}, is not final"
        )
        rows, items, attempts, runs = await self._store.select(
            "SELECT seq, id, family, depends_on, reference_1, expiry, state, final, version, tx_hash,"
            " block_number, block_hash, reason, target, calldata, value_wei FROM settlements"
            " LEFT JOIN calls USING (seq) ORDER BY seq",
            "SELECT sender, nonce, seq, recovered FROM transaction_items JOIN transactions"
            f" ON id = transaction_id WHERE id > {snapshot.transaction_id} ORDER BY id, position",
            "SELECT hash, raw, cuts, kind, sender, nonce, id FROM attempts JOIN transactions"
            " ON id = transaction_id ORDER BY id, number",
            f"SELECT length, {', '.join(Event._fields)} FROM events WHERE seq > {snapshot.event_seq}"
            " ORDER BY seq",
        )
        for attempt in attempts:
            if attempt.hash not in snapshot.hashes and attempt.raw:
                self._on_attempt(attempt)
                self._committed_bytes.add(_rebuild_signed_bytes(attempt, rows))
        snapshot.transaction_id = header.transaction_id
        for row in rows:
            self._on_row(row)
        for sender, nonce, seq, recovered in items:
            self._on_item(snapshot.by_seq[seq], (sender, nonce), recovered)
        for event in _expand_events(runs):
            self._require(
                event.seq == snapshot.event_seq + 1, f"promise 6: event {snapshot.event_seq + 1} is missing"
            )
            snapshot.event_seq = event.seq
            self._on_event(snapshot.by_seq[event.settlement_seq], event._replace(at=self._world.loop.now))
        for settlement in snapshot.by_seq.values():
            self._check_row(settlement)
        return True

    def has_reported(self, id, *report):
        """Whether any journal has reported this state, or this hash and block of a success, for `id`."""
        return any((name, *report) in self._reported for name in (id, RECOVERED + compute_tag(id).hex()))

    def list_stale_holds(self):
        return [id for id, s in self.settlements.items() if s.row.state == "held" and s.row.reason]

    def list_unfinished(self):
        unread = ["history recovery"] * bool(self._header_rows and self._header_rows[0].history_unread)
        return unread + [id for id, settlement in self.settlements.items() if not settlement.row.final]

    async def check_final_state(self):
        """Check that the journal has every fill, and that the fees charged equal those paid."""
        chain, successes = self._chain, [s for s in self.settlements.values() if s.row.state == "success"]
        for effect, receipt in self.list_covered_effects():
            known = any((s.tag, s.row.tx_hash) == (effect.tag, receipt.transaction.hash) for s in successes)
            known |= self._has_fill_beyond_depth(effect.tag) and any(s.tag == effect.tag for s in successes)
            self._require(known, f"promise 8: the journal lacks a fill in {receipt.transaction}")
        shares, hashes = await self._store.select(
            "SELECT fee_wei FROM settlements WHERE fee_wei IS NOT NULL",
            "SELECT DISTINCT hash FROM attempts JOIN transaction_items USING (transaction_id)",
        )
        mined = [r for [hash] in hashes for r in chain.receipts[hash] if chain.is_canonical(r.block)]
        paid, charged = sum(r.gas_used * r.price_wei for r in mined), sum(int(wei) for [wei] in shares)
        self._require(paid == charged, f"the settlements were charged {charged} wei, and {paid} were paid")

    def list_covered_effects(self, call=None):
        """Return the canonical effects that the guarantees cover, with receipts, optionally of one `call`."""
        found = self._chain.list_canonical_effects()
        return [(e, r) for e, r in found if call in (None, e.call) and not self._is_beyond_depth(e.tag, r)]

    def _is_beyond_depth(self, tag, receipt):
        """Whether a confirmed block had ruled this fill out, until a reorg took out that block."""
        return not self._could_mine(tag, [receipt.transaction.slot])

    def _has_fill_beyond_depth(self, tag):
        return any(
            e.tag == tag and self._is_beyond_depth(tag, r) for e, r in self._chain.list_canonical_effects()
        )

    def was_reorged_beyond_depth(self, call):
        """Whether a reorg took out a confirmed block that had used one of this call's nonces."""
        slots = {slot for tag in self._tags[call] for slot in self.lost.get_signed_slots(tag)}
        blocks = (receipt.block for slot in slots for receipt in self._chain.receipts_by_slot[slot])
        return any(block.was_confirmed and not self._chain.is_canonical(block) for block in blocks)

    def could_settle_from_a_lost_journal(self, call):
        return any(self._could_mine(tag, self.lost.get_slots(tag)) for tag in self._tags[call])

    def _list_fills(self, settlement):
        """Return the canonical receipts in which one of its own nonces settled it."""
        receipts = (
            receipt for slot in set(settlement.slots) for receipt in self._chain.receipts_by_slot[slot]
        )
        return [
            r for r in receipts if self._chain.is_canonical(r.block) and r.has_settled_tag(settlement.tag)
        ]

    def _could_mine(self, tag, slots):
        """Whether any of `slots` has never been used by another transaction in a confirmed block."""
        receipts_by_slot = self._chain.receipts_by_slot
        return not all(
            any(r.block.was_confirmed and not r.has_settled_tag(tag) for r in receipts_by_slot[slot])
            for slot in slots
        )

    def _on_attempt(self, attempt):
        snapshot, slot, previous_slot = (
            self._snapshot,
            (attempt.sender, attempt.nonce),
            (attempt.sender, attempt.nonce - 1),
        )
        follows = (
            not attempt.nonce or previous_slot in self._slots or self._chain.receipts_by_slot[previous_slot]
        )
        self._require(follows, f"promise 9: nonce {attempt.nonce} was signed, and the one before is unused")
        if attempt.kind == "settle" and attempt.id <= snapshot.transaction_id:
            for settlement in snapshot.by_seq.values():
                is_allowed = settlement.may_sign or slot not in settlement.slots
                self._require(is_allowed, f"promise 6: {settlement.id} was signed again after a cancel")
        snapshot.hashes.add(attempt.hash)
        self._slots.add(slot)

    def _on_row(self, row):
        if not (settlement := self._snapshot.by_seq.get(row.seq)):
            self._require(
                row.id not in self.settlements, f"promise 3: {row.id} was admitted after its terminal state"
            )
            found = row.id.removeprefix(RECOVERED)
            tag = compute_tag(row.family or row.id) if found == row.id else bytes.fromhex(found)
            settlement = self._snapshot.by_seq[row.seq] = Settlement(tag, self._world.loop.now, row)
            if found != row.id:
                self._world.record_event("recovered", row.id)
        elif settlement.id.startswith(RECOVERED) and settlement.id != row.id:
            self._world.record_event("claimed", settlement.id, "by", row.id)
            del self.settlements[settlement.id]
        settlement.row, self.settlements[row.id] = row, settlement
        self._tags[settlement.call].add(settlement.tag)

    def _check_row(self, settlement):
        row = settlement.row
        if not row.id.startswith(RECOVERED):
            last = settlement.history[-1]
            is_same = (last.state, last.seq) == (row.state, row.version)
            self._require(is_same, f"promise 6: {row.id} changed with no event")
        elif row.state == "success":
            self._check_success(settlement, row)
        elif row.state in FAILED_STATES and not self.has_reported(row.id, row.state):
            self._check_failure(settlement, row)
        self._reported.add((row.id, row.state))

    def _on_item(self, settlement, slot, recovered):
        if not recovered:
            self._check_signed(settlement, slot)
        settlement.slots.append(slot)
        self.lost.on_stored(settlement.tag, slot)

    def _check_signed(self, settlement, slot):
        id, tag, row, require = settlement.id, settlement.tag, settlement.row, self._require
        require(
            not self._could_mine(tag, settlement.slots),
            f"promise 4: {id} got a second nonce while the first could mine",
        )
        require(
            not self._could_mine(tag, set(self.lost.get_slots(tag)) - {slot}),
            f"promise 8: {id} was signed again, although a lost journal's transaction has it",
        )
        posted_at = self.posted_at.get(row.reference_1 if id.startswith(DERIVED) else id, -1)
        # A failover that loses no commit loses no cancel.
        commits_lost_at = self._world.commits_lost_at.get("executor_store", 0)
        require(posted_at >= commits_lost_at, f"promise 8: {id} was revived with no request")
        state = settlement.history[-1].state if settlement.history else "unknown"
        require(state == "queued", f"promise 6: {id} was signed while {state}")
        for parent in json.loads(row.depends_on) if isinstance(row.depends_on, str) else row.depends_on:
            has_settled = any(
                r.block.was_confirmed and r.has_settled_tag(compute_tag(parent))
                for _, r in self._chain.effects
            )
            is_reported = parent not in self.settlements or self.settlements[parent].had_state("success")
            require(has_settled and is_reported, f"{id} was signed before {parent} succeeded")

    def _on_event(self, settlement, event):
        id, require = settlement.id, self._require
        location = f"{event.tx_hash[:8]} {event.block_number or ''}" if event.tx_hash else ""
        self._world.record_event(event.type, id, event.state, location, event.reason or "")
        self._world.event_kinds.add(f"reason_{event.reason or 'none'}")
        self._reported.add((id, event.state))
        if settlement.history and (last := settlement.history[-1]).state not in OPEN_STATES:
            require(not last.final, f"promise 6: {id} changed after it was final")
            allowed = ("reorged", "corrected", "final")
            require(
                event.type in allowed,
                f"promise 6: {id} went from {last.state} to {event.type} with no reorg or correction",
            )
        terminal_states = [
            earlier.state for earlier in settlement.history if earlier.state not in OPEN_STATES
        ]
        if terminal_states and event.state not in (*OPEN_STATES, terminal_states[-1]):
            require(
                event.type == "corrected", f"promise 6: {id} changed its terminal state with no correction"
            )
        if event.state == "success":
            self._check_success(settlement, event)
        elif event.state in FAILED_STATES:
            self._check_failure(settlement, event)
        elif event.state == "released":
            request_times = [e.at for e in settlement.history if e.type == "release_accepted"]
            require(
                request_times and event.at - request_times[0] >= FORCE_RELEASE_S,
                f"promise 3: {id} was released without a request",
            )
        require(
            self._is_valid_reason(event.reason, settlement),
            f"promise 9: {id} is {event.state} for {event.reason}, which is false",
        )
        if event.final and event.state != "success":
            finalized = self._chain.head.path[self._chain.finalized_number]
            spent = all(nonce < finalized.get_nonce(sender) for sender, nonce in settlement.slots)
            require(spent, f"promise 3: {id} is final with an unfinalized nonce")
            require(
                not self._list_fills(settlement),
                f"promise 3: {id} is final as {event.state}, and has settled",
            )
        if event.type in ("cancel_requested", "release_accepted") or event.state not in OPEN_STATES:
            settlement.may_sign = event.state == "success"
        settlement.history.append(event)

    def _is_valid_reason(self, reason, settlement):
        world = self._world
        match reason:
            case "no_proof" if settlement.row.state != "rejected":
                return not self._list_fills(settlement)
            case "simulation" | "returned_false" | "no_proof":
                expected, call = "reverts" if reason == "simulation" else "has no effect", settlement.call
                return any(run_alone(call, *each) == expected for each in self._chain.simulated_at[call])
            case "deadline":
                waited_s = world.loop.now - settlement.created_at
                return world.get_time() > settlement.row.expiry or waited_s >= world.plan.deadline_s - 1
            case "stale_store":
                # After a crash with the clock set back, nothing shows how long the store was not written.
                return self.rolled_back_at is not None or {"crash", "clock_set_back"} <= world.event_kinds
        return reason not in ("too_large", "needs_id", "gas_budget", "dry_run")

    def _check_failure(self, settlement, event):
        tag, description = settlement.tag, f"{settlement.id} is {event.state}"
        self._require(
            not self._could_mine(tag, settlement.slots), f"promise 3: {description}, and could still mine"
        )
        self._require(
            not self._could_mine(tag, self.lost.get_slots(tag)),
            f"promise 8: {description}, although a lost journal's transaction has it",
        )

    def _check_success(self, settlement, claim):
        id, block_id = settlement.id, (claim.block_number, claim.block_hash)
        self._reported.add((id, claim.tx_hash, claim.block_number))
        found = [r for r in self._chain.receipts[claim.tx_hash] if (r.block.number, r.block.hash) == block_id]
        if not found or (settlement.call, settlement.tag) not in (effect[:2] for effect in found[0].effects):
            self._require(False, f"promise 1: {id} is a success with no matching receipt")
            return
        self._require(
            found[0].block.was_confirmed, f"promise 1: {id} is a success in a block that was never confirmed"
        )
        self._require(
            not claim.final or self._chain.is_finalized(*block_id),
            f"promise 1: {id} is final in an unfinalized block",
        )

    def _on_block(self, block):
        for tag in [effect.tag for receipt in block.receipts for effect in receipt.effects]:
            for settlement in (s for s in self.settlements.values() if s.tag == tag):
                own = [r for r in self._list_fills(settlement) if not self._is_beyond_depth(tag, r)]
                self._require(len(own) <= 1, f"promise 4: {settlement.id} settled twice")
            fills = [receipt for effect, receipt in self.list_covered_effects() if effect.tag == tag]
            self._require(
                len(fills) <= 1,
                f"promise 8: {fills[-1:] and fills[-1].transaction} repeats a fill",
            )


def _expand_events(runs):
    for length, seq, settlement_seq, *shared in runs:
        yield from (Event(seq + at, settlement_seq + at, *shared) for at in range(length))


def _rebuild_signed_bytes(attempt, rows):
    raw, calldata = bytearray(attempt.raw), {row.seq: row.calldata for row in rows}
    for offset, seq in reversed(
        json.loads(attempt.cuts) if isinstance(attempt.cuts, str) else attempt.cuts or ()
    ):
        raw[offset:offset] = calldata[seq]
    return bytes(raw)


def _copy_snapshot(snapshot):
    by_seq = {seq: copy.copy(settlement) for seq, settlement in snapshot.by_seq.items()}
    for settlement in by_seq.values():
        settlement.history, settlement.slots = list(settlement.history), list(settlement.slots)
    return JournalSnapshot(by_seq, set(snapshot.hashes), snapshot.event_seq, snapshot.transaction_id)
