"""The journal's cache never hides a change in the store."""

import pytest

from surefill_executor.domain.settlement import Settlement
from surefill_executor.domain.states import State
from surefill_executor.journal import commands
from tests.executor.journals import open_journal


def queue_settlement(unit):
    return unit.record_change(Settlement(unit.allocate_seq(), "a", unit.now, State.QUEUED, awaited=True)).seq


def load_settlement(unit, seq):
    return unit.load_by_seqs([seq])[seq]


@pytest.mark.stores("postgres")
async def test_a_cancel_by_another_instance_invalidates_the_cache(store_url):
    async with open_journal(store_url) as journal, open_journal(store_url) as other_journal:
        seq = await journal.write(queue_settlement)
        assert journal.cache.settlements[seq].state is State.QUEUED
        await other_journal.write(commands.cancel_settlement, "a", None)
        assert (await journal.write(load_settlement, seq)).state is State.REJECTED


async def test_a_failed_write_is_not_cached_and_a_direct_update_invalidates_the_cache(store_url):
    def write_and_fail(unit, seq):
        unit.record_change(load_settlement(unit, seq)._replace(state=State.HELD))
        raise ZeroDivisionError

    async with open_journal(store_url) as journal:
        seq = await journal.write(queue_settlement)
        with pytest.raises(ZeroDivisionError):
            await journal.write(write_and_fail, seq)
        assert (await journal.write(load_settlement, seq)).state is State.QUEUED
        await journal.write(commands.mark_delivered, [seq])
        assert (await journal.write(load_settlement, seq)).awaited is None
