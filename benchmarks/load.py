"""The load generator. It shares the CPU with what it measures, so its HTTP client is minimal."""

import asyncio
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import orjson

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_MAX_CONNECTING = 64
"""Concurrent connection attempts. More would overflow the listen queue, and retry after a second."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: bytes
    sent_at: float
    received_at: float
    """Both by `time.perf_counter`."""

    def json(self) -> Any:
        return orjson.loads(self.body)


async def post_all(url: str, bodies: Iterable[bytes], *, connections: int) -> list[Reply]:
    """Post each body once, over keep-alive `connections` that each have one request in flight."""
    target = urlsplit(url)
    head = (
        f"POST {target.path} HTTP/1.1\r\nHost: {target.netloc}\r\nContent-Type: application/json\r\n".encode()
    )
    work = enumerate(bodies)
    replies: dict[int, Reply] = {}
    connecting = asyncio.Semaphore(_MAX_CONNECTING)

    async def run_connection() -> None:
        async with connecting:
            reader, writer = await asyncio.open_connection(target.hostname, target.port)
        try:
            for index, body in work:
                sent_at = time.perf_counter()
                writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
                headers = await reader.readuntil(b"\r\n\r\n")
                length = _LENGTH.search(headers)
                assert length, headers
                content = await reader.readexactly(int(length[1]))
                replies[index] = Reply(int(headers[9:12]), content, sent_at, time.perf_counter())
        finally:
            writer.close()

    async with asyncio.TaskGroup() as group:
        for _ in range(connections):
            group.create_task(run_connection())
    return [replies[index] for index in range(len(replies))]


async def post_on_schedule(url: str, bodies: Iterable[bytes], times_s: Iterable[float]) -> list[Reply]:
    """Post each body at its offset in `times_s`, without waiting for earlier replies."""
    started_at, posts = time.perf_counter(), []
    for body, time_s in zip(bodies, times_s, strict=True):
        await asyncio.sleep(started_at + time_s - time.perf_counter())
        posts.append(asyncio.create_task(post_all(url, [body], connections=1)))
    return [reply for [reply] in await asyncio.gather(*posts)]


async def count_events(url: str, type: str, count: int) -> None:
    """Read the event stream at `url` until it has delivered `count` events of this `type`."""
    target, marker, tail = urlsplit(url), f"\nevent: {type}\n".encode(), b""
    reader, writer = await asyncio.open_connection(target.hostname, target.port)
    # In HTTP/1.0 the stream has no chunk headers, which could split a marker.
    writer.write(f"GET {target.path}?{target.query} HTTP/1.0\r\nHost: {target.netloc}\r\n\r\n".encode())
    while count > 0:
        if not (chunk := await reader.read(2**20)):
            raise ConnectionError("the event stream ended")
        count -= (tail + chunk).count(marker)
        tail = (tail + chunk)[1 - len(marker) :]
    writer.close()
