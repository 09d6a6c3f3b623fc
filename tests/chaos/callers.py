"""External callers. A contract would accept each request twice, so a duplicate shows on chain."""

import asyncio
import json
from dataclasses import dataclass

import aiohttp

from tests.support.callers import CallerAction, Reply, check_caller_action

RETRY_PAUSE_S = 1
CANCELLED_SHARE = 0.02
KINDS = ("trade", "trade", "trade", "increment", "payout", "match", "deposit")
OPEN_STATES = ("queued", "held", "pending", "uncertain")


@dataclass
class TrackedRequest:
    """A request to settle or cancel, and the last terminal status that its caller received."""

    request: object
    cancelled: bool = False
    keyless: bool = False
    attempt: int = 0
    last_status: dict | None = None
    released: bool = False
    """It was cancelled, and its caller has received a final failure."""

    @property
    def body(self):
        return self.request.anonymous if self.keyless else self.request.body | {"id": self.id}

    @property
    def id(self):
        return f"{self.request.id}.{self.attempt}"


class Callers:
    def __init__(self, request_factory, session, url, random):
        self._request_factory, self._session, self._url, self._random = request_factory, session, url, random
        self.tracked_requests, self.tasks = [], []

    @property
    def waiting_count(self):
        return sum(not task.done() for task in self.tasks)

    def start_requests(self, count):
        random = self._random
        for _ in range(count):
            kind, cancelled = random.choice(KINDS), random.random() < CANCELLED_SHARE
            keyless = kind == "trade" and not cancelled and random.random() < 0.5
            self.tracked_requests.append(
                tracked := TrackedRequest(self._request_factory.create_request(kind), cancelled, keyless)
            )
            send = (
                self._execute_request
                if keyless
                else random.choice([self._execute_request, self._submit_request])
            )
            self.tasks.append(
                asyncio.create_task(
                    self._drive_request(tracked, self._submit_and_cancel if cancelled else send)
                )
            )

    def repeat_requests(self):
        """Repeat every finished request. Each must keep its first outcome, whatever the store lost."""
        semaphore = asyncio.Semaphore(64)

        async def repeat_request(tracked):
            async with semaphore:
                await self._drive_request(
                    tracked, self._cancel_request if tracked.released else self._execute_request
                )

        finished = [
            tracked for tracked, task in zip(self.tracked_requests, self.tasks, strict=True) if task.done()
        ]
        self.tasks += [asyncio.create_task(repeat_request(tracked)) for tracked in finished]

    async def _drive_request(self, tracked, send):
        """Drive `tracked` to success with `send`. After a final failure, retry it under a new id."""
        while True:
            status = await send(tracked)
            while status and status["state"] != "success" and not status["final"]:
                await asyncio.sleep(RETRY_PAUSE_S * (status["state"] not in OPEN_STATES))
                status = await self._fetch_status(status["id"])
            if status:
                tracked.last_status = status
                tracked.released |= tracked.cancelled and status["state"] != "success"
                if status["state"] == "success" or tracked.cancelled:
                    return
                tracked.attempt += 1
            send = self._cancel_request if tracked.cancelled else send

    async def _execute_request(self, tracked):
        path = "/execute" if "actions" in tracked.body else "/v1/calls"
        while True:
            reply = check_caller_action(await self._request_with_retries("POST", path, tracked.body))
            if reply.caller_action is not CallerAction.KEEP:
                return reply.body
            await asyncio.sleep(RETRY_PAUSE_S)

    async def _submit_request(self, tracked):
        return (await self._request_with_retries("POST", "/v1/settlements", {"settlements": [tracked.body]}))[
            "settlements"
        ][0]

    async def _cancel_request(self, tracked):
        return (await self._request_with_retries("POST", f"{_build_path(tracked.id)}/cancel")).body

    async def _submit_and_cancel(self, tracked):
        """Submit and cancel concurrently. Half of the cancels race the request, and half its transaction."""

        async def cancel_after_delay():
            await asyncio.sleep(self._random.random() / 10)
            unsigned = self._random.random() < 0.5
            while unsigned:
                await asyncio.sleep(0.05)
                unsigned = (await self._submit_request(tracked))["state"] == "queued"
            await self._cancel_request(tracked)

        await asyncio.gather(self._submit_request(tracked), cancel_after_delay())
        return await self._cancel_request(tracked)

    async def _fetch_status(self, id):
        """Return the status, or None if the journal was rolled back and the request must be repeated."""
        reply = await self._request_with_retries("GET", f"{_build_path(id)}?wait_ms=5000", allowed_status=404)
        return None if reply.status == 404 or reply.body.get("reason") == "stale_store" else reply.body

    async def _request_with_retries(self, method, path, body=None, allowed_status=None):
        """Retry until the executor itself responds. Assert that the status is 2xx or `allowed_status`."""
        while True:
            try:
                async with self._session.request(method, self._url + path, json=body) as response:
                    reply = Reply(response.status, await response.text(), response.headers)
                if reply.status < 500 and json.loads(reply.text):
                    assert reply.status < 300 or reply.status == allowed_status, reply
                    return reply
            except (aiohttp.ClientError, TimeoutError, ValueError):
                pass
            await asyncio.sleep(RETRY_PAUSE_S * (1 + self._random.random()))


def _build_path(id):
    return f"/v1/settlements/{id}"
