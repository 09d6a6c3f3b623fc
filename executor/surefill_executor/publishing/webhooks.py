"""Posts the event log to each of `WEBHOOK_URLS`: at least once, in order, signed as Standard Webhooks."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import itertools
import time
from collections.abc import AsyncIterator, Collection, Sequence
from datetime import UTC, datetime

import aiohttp
import structlog
from sqlalchemy import select

from surefill_executor.journal import tables
from surefill_executor.journal.store import Journal
from surefill_executor.journal.unit_of_work import UnitOfWork
from surefill_executor.keys.key_leases import KeyLeases
from surefill_executor.publishing.event_cache import EventCache, SerializedEvent
from surefill_executor.settings import ExecutorSettings, parse_webhook_secret
from surefill_infra.alerts import Alerts
from surefill_infra.backoff import ExponentialBackoff
from surefill_infra.db import is_in_values
from surefill_infra.errors import Unavailable
from surefill_infra.tasks import cancel_tasks, run_with_backoff

log = structlog.get_logger()

MAX_EVENTS_PER_MESSAGE = 1000
"""Only one message is in flight, to preserve the order, so throughput depends on batching."""
TIMEOUT_S = 15
MAX_BACKOFF_S = 30
ALERT_AFTER_ATTEMPTS = 4
SAVE_INTERVAL_S = 1

_deliveries = tables.deliveries.c


def build_message(events: Sequence[SerializedEvent]) -> tuple[str, bytes]:
    """Return the id and body. Both depend only on `events`, so a retry is identical on any instance."""
    timestamp = datetime.fromtimestamp(events[-1].at, UTC).isoformat().encode()
    events_json = b",".join([event.json for event in events])
    body = b'{"type":"settlements.changed","timestamp":"%b","data":{"events":[%b]}}' % (
        timestamp,
        events_json,
    )
    return "msg_" + hashlib.sha256(body).hexdigest()[:32], body


def build_signed_headers(signing_keys: Sequence[bytes], id: str, body: bytes, now: int) -> dict[str, str]:
    digests = (hmac.digest(key, f"{id}.{now}.".encode() + body, "sha256") for key in signing_keys)
    return {
        "Content-Type": "application/json",
        "webhook-id": id,
        "webhook-timestamp": str(now),
        "webhook-signature": " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests),
    }


def _advance_cursor(unit: UnitOfWork, target: str, seq: int) -> int:
    """Advance the cursor of `target` to at least `seq`, and return its value."""
    connection, condition = unit.connection, _deliveries.target == target
    stored_seq: int | None = connection.scalar(select(_deliveries.event_seq).where(condition))
    if stored_seq is None:
        stored_seq = seq or unit.header.event_seq
        connection.execute(tables.deliveries.insert().values(target=target, event_seq=stored_seq))
    elif seq > stored_seq:
        connection.execute(tables.deliveries.update().where(condition).values(event_seq=seq))
    return max(seq, stored_seq)


def _delete_other_cursors(unit: UnitOfWork, url_hashes: Collection[str]) -> int:
    return unit.connection.execute(
        tables.deliveries.delete().where(~is_in_values(_deliveries.target, url_hashes))
    ).rowcount


class WebhookSender:
    """Sends to one URL. `name` has its index in the setting, since a URL is a secret."""

    def __init__(
        self,
        name: str,
        url: str,
        signing_keys: Sequence[bytes],
        *,
        session: aiohttp.ClientSession,
        journal: Journal,
        event_cache: EventCache,
        key_leases: KeyLeases,
        alerts: Alerts,
    ) -> None:
        self._journal, self._key_leases, self._alerts, self._session = journal, key_leases, alerts, session
        self.name, self._url, self.url_hash = name, url, hashlib.sha256(url.encode()).hexdigest()
        self._signing_keys, self._event_cache = signing_keys, event_cache
        self._max_events = MAX_EVENTS_PER_MESSAGE
        self._delivered_seq = self._saved_seq = 0

    @property
    def backlog(self) -> int:
        return max(0, self._journal.feed.cursor - self._delivered_seq) if self._key_leases.is_leader else 0

    async def save_cursor(self) -> None:
        """Merge this instance's cursor with the stored one. A new URL starts at the newest event."""
        self._delivered_seq = self._saved_seq = await self._journal.write(
            _advance_cursor, self.url_hash, self._delivered_seq
        )

    async def step(self) -> None:
        """Deliver events while this instance is the leader. Otherwise sleep briefly."""
        self._alerts.clear_alert("webhook_failing", self.name)
        if not self._key_leases.is_leader:
            await asyncio.sleep(0.25)
            return
        await self.save_cursor()
        journal, saved_at = self._journal, time.monotonic()
        while self._key_leases.is_leader:
            await journal.feed.wait_for_change(self._delivered_seq, SAVE_INTERVAL_S)
            events = await self._event_cache.read_page(self._delivered_seq, self._max_events)
            if events and await self._deliver_events(events):
                self._delivered_seq = events[-1].seq
            if self._delivered_seq > self._saved_seq and time.monotonic() - saved_at > SAVE_INTERVAL_S:
                await self.save_cursor()
                saved_at = time.monotonic()
            # A short delay batches events, so that a fast receiver does not cause one request per event.
            await asyncio.sleep(0 if len(events) == self._max_events else 0.02)

    async def _deliver_events(self, events: Sequence[SerializedEvent]) -> bool:
        """Retry one message until it is accepted (True), is too large, or leadership is lost (False)."""
        id, body = build_message(events)
        backoff = ExponentialBackoff(0.2, MAX_BACKOFF_S)
        for attempt in itertools.count(1):
            match await self._post_message(id, body):
                case int(status) if 200 <= status < 300:
                    self._alerts.clear_alert("webhook_failing", self.name)
                    return True
                case 413 if len(events) > 1:
                    self._max_events = len(events) // 2
                    break
                case failure if attempt >= ALERT_AFTER_ATTEMPTS:
                    cause = f"it responds with HTTP {failure}" if isinstance(failure, int) else failure
                    self._alerts.raise_alert("webhook_failing", self.name, cause)
            await asyncio.sleep(backoff.increase())
            if not self._key_leases.is_leader:
                break
        return False

    async def _post_message(self, id: str, body: bytes) -> int | str:
        """Return the HTTP status, or a description of the transport error."""
        headers = build_signed_headers(self._signing_keys, id, body, int(time.time()))
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return response.status
        except (aiohttp.ClientError, TimeoutError) as error:
            return f"it does not respond ({type(error).__name__})"


@contextlib.asynccontextmanager
async def run_webhook_senders(
    settings: ExecutorSettings,
    journal: Journal,
    event_cache: EventCache,
    key_leases: KeyLeases,
    alerts: Alerts,
) -> AsyncIterator[list[WebhookSender]]:
    signing_keys = list(map(parse_webhook_secret, settings.webhook_secret))
    urls = dict.fromkeys(url.get_secret_value() for url in settings.webhook_urls)
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_S), cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        # A dry run's rejections are not about the real journal, and would make a receiver release pairs.
        senders = [
            WebhookSender(
                f"WEBHOOK_URLS[{index}]",
                url,
                signing_keys,
                session=session,
                journal=journal,
                event_cache=event_cache,
                key_leases=key_leases,
                alerts=alerts,
            )
            for index, url in enumerate(() if settings.dry_run else urls)
        ]

        was_leader = False

        async def delete_unused_cursors() -> None:
            """On becoming leader, delete the cursors of other URLs, which would block pruning."""
            nonlocal was_leader
            is_leader, url_hashes = key_leases.is_leader, [sender.url_hash for sender in senders]
            if (
                is_leader
                and not was_leader
                and (count := await journal.write(_delete_other_cursors, url_hashes))
            ):
                log.warning("webhooks_forgotten", count=count, cause="they are no longer in WEBHOOK_URLS")
            was_leader = is_leader
            await asyncio.sleep(1)

        for sender in senders:
            await sender.save_cursor()
        steps = {"webhooks": delete_unused_cursors} | {sender.name: sender.step for sender in senders}
        tasks = [asyncio.create_task(run_with_backoff(name, step, alerts)) for name, step in steps.items()]
        try:
            yield senders
        finally:
            await cancel_tasks(*tasks)
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(1):
                for sender in senders:
                    await sender.save_cursor()
