"""The routes of the API."""

from surefill_executor.api.events import EventsApi
from surefill_executor.api.execute import ExecuteApi
from surefill_executor.api.matcher_starts import MatcherStartsApi
from surefill_executor.api.operations import OperationsApi
from surefill_executor.api.reads import ReadApi
from surefill_executor.api.settlements import SettlementsApi
from surefill_executor.startup import Executor, Setup
from surefill_infra.http import HttpRoute


def build_routes(setup: Setup, executor: Executor) -> list[HttpRoute]:
    journal, admission, adapters = executor.journal, executor.admission, setup.adapters
    apis = (
        ExecuteApi(journal, admission, adapters, setup.settings.receipt_timeout_ms),
        SettlementsApi(journal, admission, adapters, executor.manual_resolver, executor.nodes),
        ReadApi(journal, executor.monitor.read_status),
        EventsApi(journal, executor.event_cache),
        OperationsApi(journal, executor.monitor, executor.history),
        MatcherStartsApi(journal),
    )
    return [route for api in apis for route in api.build_routes()]
