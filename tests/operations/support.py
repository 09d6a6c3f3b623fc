"""Shared helpers: external programs, a webhook receiver, and a metrics scraper."""

import asyncio
import json
import os
import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "infra" / "deploy"


def require_program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
    return path


@dataclass(frozen=True)
class WebhookRequest:
    path: str
    headers: dict
    body: bytes
    status: int | None

    @property
    def json(self):
        return json.loads(self.body)


class WebhookReceiver:
    """Responds to each post with `status`. If that is None, it never responds."""

    def __init__(self):
        self.url, self.posts = None, []
        self.status, self.max_bytes = 200, 2**30

    @property
    def accepted_posts(self):
        return [post for post in self.posts if post.status == 200]

    async def handle(self, request):
        body = await request.read()
        status = 413 if len(body) > self.max_bytes else self.status
        self.posts.append(WebhookRequest(request.path, dict(request.headers), body, status))
        if status is None:
            await asyncio.Event().wait()
        return web.Response(status=status, headers={"Location": "/elsewhere"})

    @classmethod
    @asynccontextmanager
    async def open(cls):
        receiver, app = cls(), web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", receiver.handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            receiver.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield receiver
        finally:
            await runner.cleanup()


async def scrape_metrics(service):
    """Return the samples of `service`, keyed by `name` or `name{label_value,...}`."""
    reply = await service.request("GET", "/metrics")
    assert reply.status == 200, reply
    return {
        sample.name + (f"{{{','.join(sample.labels.values())}}}" if sample.labels else ""): sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
    }
