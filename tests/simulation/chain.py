"""A model chain with one transaction pool. It retains every fork."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field

import rlp

from surefill_contracts import batcher
from surefill_infra.evm.signing import recover_signer
from surefill_infra.evm.values import keccak, to_hex
from tests.simulation import venue
from tests.simulation.execution import BATCHER, Execution

BASE_FEE_WEI, TIP_WEI = 10**8, 10**7


@dataclass(frozen=True, kw_only=True)
class Transaction:
    hash: str
    sender: str
    nonce: int
    to: str
    data: bytes = b""
    access_list: tuple = ()
    value: int = 0
    gas: int = 21_000
    max_fee_wei: int = 10**12
    tip_wei: int = 10**12

    @property
    def slot(self):
        return self.sender, self.nonce

    def __str__(self):
        return f"{self.hash[:8]}({self.sender[2:6]}/{self.nonce}{'' if self.data else ' empty'})"

    @classmethod
    def decode(cls, raw):
        access_list = ()
        if raw[0] in (1, 2):
            *signed, parity, r, s = rlp.decode(raw[1:])
            _, nonce, *prices, gas, to, value, data, entries = signed
            tip, fee, access_list = prices[0], prices[-1], tuple(to_hex(address) for address, _ in entries)
            digest, parity = (
                keccak(raw[:1] + rlp.encode(signed, infer_serializer=False)),
                int.from_bytes(parity),
            )
        else:
            *signed, v, r, s = rlp.decode(raw)
            nonce, fee, gas, to, value, data = signed
            digest, tip = keccak(rlp.encode([*signed, venue.CHAIN_ID, 0, 0])), fee
            parity = int.from_bytes(v) - 35 - 2 * venue.CHAIN_ID
        return cls(
            hash=to_hex(keccak(raw)),
            sender=recover_signer(digest, r.rjust(32, b"\0") + s.rjust(32, b"\0") + bytes([27 + parity])),
            nonce=int.from_bytes(nonce),
            to=to_hex(to),
            data=data,
            access_list=access_list,
            value=int.from_bytes(value),
            gas=int.from_bytes(gas),
            max_fee_wei=int.from_bytes(fee),
            tip_wei=int.from_bytes(tip),
        )


@dataclass(eq=False, kw_only=True)
class Block:
    number: int
    hash: str
    timestamp: int
    base_fee_wei: int
    finalized_number: int
    state: dict
    path: list = field(default_factory=list)
    """Its ancestors and itself, by number."""
    receipts: list = field(default_factory=list)
    was_confirmed: bool = False
    """It has been canonical at the executor's confirmation depth."""

    def get_nonce(self, sender):
        return self.state.get(sender, 0)


@dataclass(eq=False)
class Receipt:
    transaction: Transaction
    block: Block
    succeeded: bool = False
    gas_used: int = 21_000
    logs: list = field(default_factory=list)
    effects: list = field(default_factory=list)

    @property
    def price_wei(self):
        return min(self.transaction.max_fee_wei, self.block.base_fee_wei + self.transaction.tip_wei)

    def has_settled_tag(self, tag):
        return any(effect.tag == tag for effect in self.effects)


class Chain:
    def __init__(self, world, state):
        self._world = world
        self.head = Block(
            number=0,
            hash=self.draw_hash(),
            timestamp=int(world.get_time()) - 1,
            base_fee_wei=BASE_FEE_WEI,
            finalized_number=0,
            state=state,
        )
        self.head.path.append(self.head)
        self.finalized_number = 0
        self.pool = {}
        self.seen_transactions = {}
        """Every transaction that ever reached a node. A miner may still include it."""
        self.receipts_by_slot = defaultdict(list)
        """The receipts of each sender and nonce, on any fork."""
        self.receipts = defaultdict(list)
        self.effects = []
        """Each effect with its receipt, on any fork."""
        self.simulated_at = defaultdict(set)
        """For each call, every block and timestamp at which a node has simulated it."""
        self.injected_keys = set()
        """The keys of the state that a fault has set, on any fork."""
        self.deep_reorg_count = 0
        self.on_block = lambda block: None
        self.clear_faults()
        self.mine()

    def clear_faults(self):
        self.base_fee_wei, self.min_tip_wei, self.gas_factor = BASE_FEE_WEI, TIP_WEI, 1
        self.empty_wallets, self.congested_until = set(), 0
        self.withheld_hashes = set()
        """Hashes of pooled transactions that are not mined."""

    def draw_hash(self):
        return to_hex(self._world.rng.randbytes(32))

    def is_canonical(self, block):
        return block.number <= self.head.number and self.head.path[block.number] is block

    def is_finalized(self, number, block_hash):
        return number <= self.finalized_number and self.head.path[number].hash == block_hash

    def is_ready(self, slot):
        return slot in self.pool and self.pool[slot].hash not in self.withheld_hashes

    def get_pending_nonce(self, sender, head):
        nonce = head.get_nonce(sender)
        while self.is_ready((sender, nonce)):
            nonce += 1
        return nonce

    def list_canonical_effects(self):
        return [(effect, receipt) for effect, receipt in self.effects if self.is_canonical(receipt.block)]

    def add_to_pool(self, transaction):
        """Add `transaction` to the pool. Return the error message if it is rejected."""
        self.seen_transactions[transaction.hash] = transaction
        nonce, existing = self.head.get_nonce(transaction.sender), self.pool.get(transaction.slot)
        if transaction.nonce < nonce:
            return "nonce too low"
        if transaction.sender in self.empty_wallets:
            return "insufficient funds for gas * price + value"
        if transaction.nonce >= nonce + self._world.plan.pool_limit:
            return "txpool is full"
        if existing and existing.hash == transaction.hash:
            return "already known"
        if existing and (
            10 * transaction.max_fee_wei < 11 * existing.max_fee_wei
            or 10 * transaction.tip_wei < 11 * existing.tip_wei
        ):
            return "replacement transaction underpriced"
        self.pool[transaction.slot] = transaction
        return None

    def mine(self, first_transactions=(), changes=None):
        """Mine a block: apply `changes` to the state, then `first_transactions`, then the pool."""
        world, parent = self._world, self.head
        self.injected_keys.update(changes or ())
        self.finalized_number = max(self.finalized_number, parent.number + 1 - world.plan.finality_blocks)
        self.head = block = Block(
            number=parent.number + 1,
            hash=self.draw_hash(),
            timestamp=int(world.get_time()),
            base_fee_wei=self.base_fee_wei,
            finalized_number=self.finalized_number,
            state=parent.state | (changes or {}),
        )
        block.path = [*parent.path, block]
        if self.seen_transactions and world.should_inject("old_attempt"):
            first_transactions = [*first_transactions, *self.seen_transactions.values()]
        ready = [self.pool[slot] for slot in sorted(self.pool) if self.is_ready(slot)]
        pooled = ready if world.loop.now >= self.congested_until else []
        for transaction in (*first_transactions, *(t for t in pooled if t.tip_wei >= self.min_tip_wei)):
            can_pay = (
                transaction.max_fee_wei >= self.base_fee_wei and transaction.sender not in self.empty_wallets
            )
            if can_pay and transaction.nonce == block.get_nonce(transaction.sender):
                self._include_transaction(transaction, block)
        block.path[max(0, block.number - world.plan.depth + 1)].was_confirmed = True
        contents = (f"{r.transaction}:{len(r.effects)}" for r in block.receipts)
        world.record_event("mined" if block.receipts else "block", block.number, block.hash[:8], *contents)
        self.on_block(block)

    def rewind(self, count):
        """Remove up to `count` unfinalized blocks, and return them."""
        kept_number = max(self.finalized_number, self.head.number - count, 1)
        removed, self.head = self.head.path[kept_number + 1 :], self.head.path[kept_number]
        is_deep = any(block.was_confirmed for block in removed)
        self.deep_reorg_count += is_deep
        self._world.record_event("deep_reorg" if is_deep else "shallow_reorg", "back to", kept_number)
        return removed

    def _include_transaction(self, transaction, block):
        receipt, state = Receipt(transaction, block), block.state
        state[transaction.sender] = transaction.nonce + 1
        execution = Execution(
            state, block.number, block.timestamp, self.gas_factor, block.base_fee_wei, receipt.price_wei
        )
        with contextlib.suppress(venue.Revert):
            if transaction.to == BATCHER:
                execution.execute_batch(transaction.data, transaction.value, batcher.decode_settle)
            elif transaction.data:
                execution.execute_direct(
                    transaction.to,
                    transaction.data,
                    transaction.value,
                    transaction.gas,
                    transaction.access_list,
                )
            receipt.succeeded = True
        receipt.gas_used, receipt.logs, receipt.effects = (
            execution.gas_used,
            execution.logs,
            execution.effects,
        )
        self.effects += [(effect, receipt) for effect in receipt.effects]
        self.pool.pop(transaction.slot, None)
        for receipts in (
            block.receipts,
            self.receipts_by_slot[transaction.slot],
            self.receipts[transaction.hash],
        ):
            receipts.append(receipt)
