import asyncio
import contextlib

from surefill_infra.errors import Unavailable
from surefill_infra.tasks import cancel_tasks


async def test_a_task_stops_even_if_its_cancellation_raises_unavailable():
    started = asyncio.Event()

    async def fail_when_cancelled():
        started.set()
        try:
            await asyncio.Future()
        finally:
            raise Unavailable("the store failed")

    async def run_loop():
        with contextlib.suppress(Unavailable):
            await asyncio.gather(fail_when_cancelled())
        await asyncio.Future()

    task = asyncio.create_task(run_loop())
    await started.wait()
    done, _ = await asyncio.wait([asyncio.create_task(cancel_tasks(task))], timeout=30)
    assert done and task.cancelled()
