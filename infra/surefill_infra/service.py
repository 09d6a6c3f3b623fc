"""The lifecycle of a service's process: logging, resource limits, signals and exit."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import structlog
import tenacity
import uvloop

from surefill_infra import logs
from surefill_infra.alerts import Alerts
from surefill_infra.errors import SetupError, Unavailable
from surefill_infra.settings import ServiceSettings
from surefill_infra.tasks import spawn_task

log = structlog.get_logger()

SHUTDOWN_TIMEOUT_S = 9
MAX_START_ATTEMPTS = 5
START_RETRY_TIMEOUT_S = 10

Start = Callable[[Alerts], AbstractAsyncContextManager[object]]


def run_service(service: str, settings: ServiceSettings, start: Start) -> None:
    """Enter the context `start`, and run until SIGTERM or SIGINT. Raise `SetupError` if startup fails."""

    async def main() -> None:
        alerts, stopped = Alerts(service), asyncio.Event()
        if settings.alert_webhook_url:
            spawn_task(alerts.deliver_to_webhook(settings.alert_webhook_url.get_secret_value()))
        async with contextlib.AsyncExitStack() as stack:
            await _start_with_retries(stack, start, alerts)
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, stopped.set)
            # With thousands of pending requests, the default GC thresholds cost a third of the CPU.
            gc.freeze()
            gc.set_threshold(200_000, 20, 20)
            for warning in settings.find_misspelled_names():
                log.warning("setting_ignored", cause=warning)
            log.info("started", service=service, host=settings.host, port=settings.port)
            await stopped.wait()
            log.info("stopping", service=service)
            # All acknowledged work is durable, so a forced exit is safe if a store or a node hangs.
            asyncio.get_running_loop().call_later(SHUTDOWN_TIMEOUT_S, os._exit, 1)

    logs.configure_logging(settings.log_level, settings.list_secrets())
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    try:
        uvloop.run(main())
    except Unavailable as error:
        raise SetupError(f"cannot start: {error}") from None


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(Unavailable),
    stop=tenacity.stop_after_attempt(MAX_START_ATTEMPTS) | tenacity.stop_after_delay(START_RETRY_TIMEOUT_S),
    wait=tenacity.wait_fixed(0.1),
    reraise=True,
)
async def _start_with_retries(stack: contextlib.AsyncExitStack, start: Start, alerts: Alerts) -> None:
    """One invalid reply from a node must not prevent startup."""
    await stack.enter_async_context(start(alerts))
