"""Alerts for operators: logged, listed in the service's status, and posted once to a webhook."""

import asyncio
import html
import math
import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
import structlog

from surefill_infra.backoff import ExponentialBackoff

log = structlog.get_logger()

INCIDENT_EXPIRY_S = 900
"""An incident expires if it is not raised again within this time."""
MIN_RESEND_INTERVAL_S = 60
"""Minimum interval between two posts of an incident that clears and recurs."""
MAX_BACKOFF_S = 30
MAX_TEXT_LENGTH = 1900

_NUMBERS = re.compile(r"0x[0-9a-fA-F]+|[0-9][0-9.,]*")


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    name: str
    """The runbook's section."""
    subject: str
    cause: str
    raised_at: float


@dataclass(slots=True)
class _Incident:
    alert: Alert
    active: bool = True
    sent: bool = False
    sent_at: float = -math.inf


class Alerts:
    def __init__(self, service: str, clock: Callable[[], float] = lambda: time.time()) -> None:
        self._service, self._clock = service, clock
        self._incidents: dict[tuple[str, str], dict[str, _Incident]] = {}
        self._unsent: deque[Alert] = deque(maxlen=1000)
        self._has_unsent = asyncio.Event()

    def raise_alert(self, name: str, subject: str, cause: str) -> None:
        """Idempotent: a `cause` that differs from an active one only in its numbers is not posted again."""
        now = self._clock()
        alert = Alert(name=name, subject=subject, cause=cause, raised_at=now)
        causes = self._incidents.setdefault((name, subject), {})
        for pattern in [
            pattern
            for pattern, existing in causes.items()
            if now - existing.alert.raised_at > INCIDENT_EXPIRY_S
        ]:
            del causes[pattern]
        incident = causes.setdefault(_NUMBERS.sub("#", cause), _Incident(alert))
        incident.alert, incident.active = alert, True
        if not incident.sent and now - incident.sent_at > MIN_RESEND_INTERVAL_S:
            incident.sent, incident.sent_at = True, now
            log.error("alert", alert=name, subject=subject, cause=cause)
            self._unsent.append(alert)
            self._has_unsent.set()

    def clear_alert(self, name: str, subject: str) -> None:
        incidents = self._incidents.get((name, subject), {}).values()
        if any(incident.sent for incident in incidents):
            log.info("alert_cleared", alert=name, subject=subject)
        for incident in incidents:
            incident.active = incident.sent = False

    def update_alert(self, name: str, subject: str, cause: str | None) -> None:
        if cause:
            self.raise_alert(name, subject, cause)
        else:
            self.clear_alert(name, subject)

    def report_bug(self, subject: str, error: BaseException) -> None:
        log.error("unexpected_error", subject=subject, exc_info=error)
        self.raise_alert("unexpected_error", subject, f"{type(error).__name__}; the log has the traceback")

    def get_active(self) -> list[Alert]:
        since = self._clock() - INCIDENT_EXPIRY_S
        incidents = (incident for causes in self._incidents.values() for incident in causes.values())
        return [i.alert for i in incidents if i.active and i.alert.raised_at > since]

    async def deliver_to_webhook(self, url: str) -> None:
        """Post alerts to `url` in Slack's format, in order, until cancelled."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session:
            while True:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                while self._unsent:
                    alert = self._unsent.popleft()
                    text = f"Surefill {self._service}: {alert.name} ({alert.subject}): {alert.cause}"
                    await _post_alert(session, url, text)


async def _post_alert(session: aiohttp.ClientSession, url: str, text: str) -> None:
    """Retry transient failures. Drop an alert that is rejected, since it would block all later ones."""
    # Escaping prevents links and mentions in a cause that quotes user input.
    body = {"text": html.escape(text[:MAX_TEXT_LENGTH], quote=False), "mrkdwn": False}
    backoff = ExponentialBackoff(initial_s=0.5, max_s=MAX_BACKOFF_S)
    while True:
        try:
            async with session.post(url, json=body, allow_redirects=False) as reply:
                if reply.status < 300:
                    return
                cause = f"HTTP {reply.status}"
                if 400 <= reply.status < 500 and reply.status not in (408, 429):
                    log.error("alert_webhook_refused", cause=cause)
                    return
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = type(error).__name__
        log.warning("alert_webhook_failed", cause=cause)
        await asyncio.sleep(backoff.increase())
