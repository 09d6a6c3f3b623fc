"""The executor's process, and its API in plain JSON."""

import json
from urllib.parse import quote

from tests.support.callers import check_caller_action
from tests.support.service import OPERATOR_HEADERS, Service
from tests.support.waiting import wait_until

_BLOCKING_PATHS = ("/", "/execute", "/v1/calls", "/v1/actions")


def _build_path(id, action=""):
    return f"/v1/settlements/{quote(id, safe='')}{action}"


class Executor(Service):
    command = "executor"

    async def request(self, method, path, body=None, **options):
        reply = await super().request(method, path, body, **options)
        return check_caller_action(reply) if method == "POST" and path in _BLOCKING_PATHS else reply

    async def execute(self, body, **options):
        """Post a trade, an action or a call to the blocking route for its kind."""
        fields = body.keys() if isinstance(body, dict) else set()
        is_action = "actions" in fields and not fields & {"order_data", "market"}
        path = "/v1/calls" if fields & {"contract", "to"} else "/v1/actions" if is_action else "/execute"
        return await self.post(path, body, **options)

    async def submit(self, *bodies):
        reply = await self.post("/v1/settlements", {"settlements": bodies})
        assert reply.status == 202, reply
        return reply["settlements"]

    async def get_settlement(self, id):
        return await self.get(_build_path(id))

    async def wait_for_state(self, id, *states, **fields):
        """Wait until the settlement is in one of `states` and has these `fields`. Return its record."""

        async def get_matching_record():
            record = await self.get_settlement(id)
            summary = record | {"history": [event["type"] for event in record["history"]]}
            assert record["state"] in states and fields.items() <= record.items(), json.dumps(summary)
            return record

        return await wait_until(get_matching_record)

    async def cancel(self, id):
        return await self.post(_build_path(id, "/cancel"))

    async def release(self, id, reference="checked on the explorer", headers=OPERATOR_HEADERS):
        return await self.post(_build_path(id, "/release"), {"reference": reference}, headers=headers)

    async def resolve(self, **id_or_hash):
        reply = await self.post("/v1/resolve", id_or_hash, headers=OPERATOR_HEADERS)
        assert reply.status == 200, reply
        return reply.body

    async def get_status(self):
        return await self.get("/v1/status", headers=OPERATOR_HEADERS)

    async def has_read_history(self):
        return not (await self.get_status()).get("history_unread")

    async def get_alerts(self):
        """Return the names of the active alerts."""
        return {alert["name"] for alert in (await self.get_status())["alerts"]}

    async def stream_events(self, after=0):
        """Yield the events that follow sequence number `after`."""
        headers = OPERATOR_HEADERS | {"Last-Event-ID": str(after)}
        async with self.session.get(f"{self.url}/v1/events", headers=headers, raise_for_status=True) as feed:
            async for line in feed.content:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])
