"""Reads are scheduled fairly, so that many concurrent readers do not starve other work."""

import asyncio
import time

from surefill_infra.tasks import cancel_tasks
from surefill_matcher.api.pacing import BURST_S, MAX_CONCURRENT_READS, Pacer


async def test_many_readers_yield_to_the_event_loop_and_to_other_readers():
    pacer, completed = Pacer(), []

    async def read_page():
        time.sleep(4 * BURST_S)  # noqa: ASYNC251  Blocks the event loop, like a SQLite query.
        completed.append("page")

    async def count_completed():
        return len(completed)

    with pacer.trading:
        tasks = [asyncio.create_task(pacer.run("pages", read_page)) for _ in range(50)]
        await asyncio.sleep(0)
        assert len(completed) == 1
        assert await pacer.run("other", count_completed) <= 1 + MAX_CONCURRENT_READS
    await cancel_tasks(*tasks)


async def test_a_failed_or_cancelled_read_releases_its_slot():
    pacer, started = Pacer(), asyncio.Semaphore(0)

    async def wait_forever():
        started.release()
        await asyncio.Event().wait()

    async def raise_error():
        await asyncio.sleep(0)
        raise LookupError

    hanging = [asyncio.create_task(pacer.run("kind", wait_forever)) for _ in range(MAX_CONCURRENT_READS)]
    failing = asyncio.gather(*(pacer.run("kind", raise_error) for _ in range(5)), return_exceptions=True)
    for _ in hanging:
        await started.acquire()
    await cancel_tasks(*hanging)
    assert [type(error) for error in await failing] == [LookupError] * 5


async def test_one_owners_long_reads_run_sequentially_and_block_no_other_owner():
    pacer, steps = Pacer(), []

    async def read_history(owner, name):
        async with pacer.get_owner_lock(owner, "history"):
            for _ in range(2):
                steps.append(name)
                await asyncio.sleep(0)

    await asyncio.gather(
        read_history("busy", "first"), read_history("busy", "second"), read_history("quiet", "other")
    )
    assert steps == ["first", "other", "first", "other", "second", "second"]
