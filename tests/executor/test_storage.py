"""Deduplicated journal data round-trips: event runs and signed bytes."""

from random import Random

import pytest
from sqlalchemy import func, select

from surefill_executor.domain.call import NO_EXPIRY, Policy, StoredCall
from surefill_executor.domain.settlement import Settlement, add_cost
from surefill_executor.domain.states import Position, State
from surefill_executor.domain.transaction import Attempt, SignedAttempt, Transaction
from surefill_executor.interface.wire import TransactionsQuery
from surefill_executor.journal import event_log, pruning, queries, signed_bytes, tables
from surefill_executor.journal.event_log import MAX_RUN_LENGTH
from surefill_executor.read_model.records import MAX_SHARES_PER_PAGE, read_transaction_page
from surefill_infra.evm.transaction import Fees
from surefill_infra.evm.values import keccak, to_hex
from tests.executor.journals import open_journal

COUNT = 2 * MAX_RUN_LENGTH + 10


def queue_settlements(unit, calldata):
    calls = []
    for data in calldata:
        seq = unit.allocate_seq()
        unit.record_change(Settlement(seq, f"id-{seq}", unit.now, State.QUEUED, depends_on=[]))
        calls.append(StoredCall(seq, 0, NO_EXPIRY, b"tag", b"key", Policy(), "0x", 0, data))
        unit.add_call(calls[-1])
    return calls


def record_outcomes(unit, seqs):
    """Record an outcome and a distinct cost for each of `seqs`. Every hundredth reverts."""
    for seq, settlement in unit.load_by_seqs(seqs).items():
        outcome = {"state": State.SUCCESS} if seq % 100 else {"state": State.REVERTED, "revert": {"seq": seq}}
        unit.record_change(
            add_cost(settlement, seq, seq * 2**200)._replace(final=True, tx_hash="0x01", **outcome)
        )


def count_runs(connection):
    return connection.scalar(select(func.count()).select_from(tables.events))


def normalize_changes(changes):
    """Return `changes` without `updated_at` and `reported`, which events omit."""
    return [c._replace(settlement=c.settlement._replace(updated_at=0, reported=None)) for c in changes]


@pytest.mark.stores
async def test_runs_expand_into_the_events_that_were_committed(store_url):
    async with open_journal(store_url) as journal:
        await journal.write(queue_settlements, [b""] * COUNT)
        await journal.write(record_outcomes, [seq for seq in range(1, COUNT + 1) if seq != 50])
        committed = normalize_changes(await journal.feed.get_changes_after(0))
        assert (len(committed), await journal.read(count_runs)) == (2 * COUNT - 1, 9)

        for after in (
            0,
            1,
            MAX_RUN_LENGTH - 1,
            MAX_RUN_LENGTH,
            COUNT + 99,
            len(committed) - 1,
            len(committed),
        ):
            for limit in (1, MAX_RUN_LENGTH + 1, 1000):
                assert (
                    normalize_changes(await journal.read(event_log.read_events_after, after, limit))
                    == committed[after:][:limit]
                )
        for seq in (1, 50, 100, MAX_RUN_LENGTH, MAX_RUN_LENGTH + 1, COUNT):
            history = [change for change in committed if change.settlement.seq == seq]
            assert normalize_changes(await journal.read(event_log.read_history, seq)) == history
            position = Position.from_time(journal.identity, history[-1].seq, history[-1].at)
            assert await journal.read(queries.contains_position, position)
            assert not await journal.read(queries.contains_position, position._replace(at_ms=1))


@pytest.mark.stores
async def test_pruning_keeps_a_run_until_all_of_its_settlements_are_final(store_url):
    async with open_journal(store_url) as journal:
        await journal.write(queue_settlements, [b""] * 3)
        await journal.write(record_outcomes, [1, 3])
        assert await journal.write(pruning.prune_settlements, journal.now() + 1) == 2
        assert [change.type for change in await journal.read(event_log.read_history, 2)] == ["queued"]

        await journal.write(record_outcomes, [2])
        assert await journal.write(pruning.prune_settlements, journal.now() + 1) == 1
        assert await journal.read(count_runs) == 0


@pytest.mark.stores
async def test_signed_bytes_round_trip_or_raise(store_url):
    random = Random(0)
    first, second, absent = (random.randbytes(500) for _ in range(3))
    raw = b"head" + first + first + b"\0" + second + b"signature"
    tx_hash = to_hex(keccak(raw))

    def add_signed_transaction(unit):
        calls = queue_settlements(unit, [first, first, b"", absent, second])
        transaction = Transaction(0, "0x", 0, "0x", None, 1, 1, NO_EXPIRY, 0, 0, tx_hash)
        unit.add_transaction(
            transaction, SignedAttempt(Attempt(tx_hash, "settle", Fees(1, 1), 0), raw), (), calls
        )

    async with open_journal(store_url) as journal:
        await journal.write(add_signed_transaction)
        stored = await journal.read(lambda connection: connection.scalar(select(tables.attempts.c.raw)))
        assert stored == b"head\0signature"
        assert await journal.read(signed_bytes.read_signed_bytes, [tx_hash]) == {tx_hash: raw}

        await journal.write(lambda unit: unit.connection.execute(tables.calls.update().values(calldata=b"1")))
        with pytest.raises(ValueError, match="no longer holds the bytes"):
            await journal.read(signed_bytes.read_signed_bytes, [tx_hash])


@pytest.mark.stores
async def test_pages_of_large_transactions_are_shortened_and_omit_none(store_url):
    size = MAX_SHARES_PER_PAGE * 2 // 3

    def add_mined_transactions(unit):
        for nonce in range(5):
            tx_hash, items = f"0x{nonce}", [(call.seq, 1) for call in queue_settlements(unit, [b""] * size)]
            transaction = Transaction(0, "0x", nonce, "0x", 2, 1, 1, NO_EXPIRY, 0, 0, tx_hash, mined_at=1)
            unit.add_transaction(
                transaction, SignedAttempt(Attempt(tx_hash, "settle", Fees(1, 1), 0), None), items
            )

    async with open_journal(store_url) as journal:
        await journal.write(add_mined_transactions)
        for limit, expected in ((1000, [[0, 1], [2, 3], [4]]), (1, [[0], [1], [2], [3], [4]])):
            nonces, cursor = [], 0
            while cursor is not None:
                page = await journal.read(
                    read_transaction_page, TransactionsQuery(cursor=cursor, limit=limit)
                )
                assert {len(item.settlements) for item in page.transactions} == {size}
                nonces.append([item.nonce for item in page.transactions])
                cursor = page.next_cursor
            assert nonces == expected
