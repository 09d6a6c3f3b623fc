"""The event stream with many concurrent readers."""

import contextlib
import socket

from surefill_executor.api.events import PAGE_SIZE
from tests.support.trades import Trade


async def read_events(executor, after, last_seq):
    events = []
    async with contextlib.aclosing(executor.stream_events(after)) as stream:
        async for event in stream:
            events.append(event)
            if event["seq"] == last_seq:
                break
    return events


async def test_stalled_readers_block_nothing_and_cached_events_equal_stored_events(net, executor):
    await executor.cancel("parent")
    body, last_seq = Trade.create_signed(net).body, 3 * PAGE_SIZE
    await executor.submit(
        *(body | {"id": f"child-{n}", "depends_on": ["parent"]} for n in range(last_seq - 1))
    )
    from_memory = await read_events(executor, 0, last_seq)
    assert [event["seq"] for event in from_memory] == list(range(1, last_seq + 1))

    await executor.terminate()
    await executor.start()
    with contextlib.ExitStack() as stack:
        for after in range(0, 300, 3):
            reader = stack.enter_context(
                socket.create_connection(("127.0.0.1", int(executor.settings["PORT"])))
            )
            reader.sendall(f"GET /v1/events?after={after} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert (await executor.execute(Trade.create_signed(net).body))["accepted"]
        events = await read_events(executor, 7, last_seq + 3)
    assert events[:-3] == from_memory[7:]
    assert [event["type"] for event in events[-3:]] == ["queued", "pending", "success"]
