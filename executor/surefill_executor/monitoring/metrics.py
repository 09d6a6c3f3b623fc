"""Prometheus metrics. Changes are counted as they commit; the rest is read at each scrape."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from surefill_executor.domain.settlement import Change
from surefill_executor.interface import wire
from surefill_executor.interface.wire import State
from surefill_executor.journal.store import Journal
from surefill_executor.keys.key_leases import KeyLeases
from surefill_executor.monitoring.monitor import Monitor
from surefill_executor.publishing.webhooks import WebhookSender
from surefill_infra.alerts import Alerts
from surefill_infra.errors import Unavailable
from surefill_infra.evm.rpc import Nodes
from surefill_infra.http import Access, HttpRequest, HttpRoute

BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0, 1800.0)
_PREFIX = "surefill_executor_"
_FIRST_OUTCOMES = frozenset({State.SUCCESS, State.REVERTED, State.DROPPED, State.REJECTED})
_EVENT_TYPES = (*State, *get_args(get_args(wire.EventType)[1]))


class Metrics(Collector):
    def __init__(
        self,
        journal: Journal,
        monitor: Monitor,
        key_leases: KeyLeases,
        nodes: Nodes,
        alerts: Alerts,
        webhook_senders: Sequence[WebhookSender],
    ) -> None:
        self._monitor, self._key_leases, self._nodes, self._alerts = monitor, key_leases, nodes, alerts
        self._webhook_senders = webhook_senders
        self._gas_used = self._fee_wei = 0
        # Each counter starts at zero, or Prometheus would miss the first event of a rare type.
        self._event_counts: Counter[str] = Counter(dict.fromkeys(_EVENT_TYPES, 0))
        self._status: wire.Status | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._latency = Histogram(
            f"{_PREFIX}settle_seconds",
            "From admission to success",
            buckets=BUCKETS_S,
            registry=self._registry,
        )
        journal.feed.listeners.append(self._count_changes)

    def build_routes(self) -> list[HttpRoute]:
        return [
            HttpRoute(
                method="GET",
                path="/metrics",
                handler=self.get_metrics,
                operation_id="metrics",
                access=Access.READ,
                response_model="text/plain",
            )
        ]

    async def get_metrics(self, request: HttpRequest) -> web.Response:
        """Return Prometheus metrics. Those read from the store are omitted while it is down."""
        status = None
        with contextlib.suppress(Unavailable):
            status = await self._monitor.read_status()
        self._status = status
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    def _count_changes(self, changes: Sequence[Change]) -> None:
        self._event_counts.update([change.type for change in changes])
        for change in changes:
            if change.type in _FIRST_OUTCOMES:
                self._gas_used += change.settlement.gas_used or 0
                self._fee_wei += change.settlement.fee_wei or 0
        for latency_s in compute_latencies_s(changes):
            self._latency.observe(latency_s)

    def collect(self) -> Iterator[Metric]:
        is_ready = self._status is not None and not self._monitor.get_unready_cause()
        alerts = Counter(alert.name for alert in self._alerts.get_active())
        yield _build_gauge("ready", "1 while a node and the store both respond", is_ready)
        yield _build_gauge("leader", "1 on the instance that sends webhooks", self._key_leases.is_leader)
        yield _build_gauge("alerts", "Alerts that are active", alerts.total())
        yield _build_labeled_gauge("alert", "Alerts that are active, by name", "name", alerts)
        backlogs = {sender.name: sender.backlog for sender in self._webhook_senders}
        yield _build_labeled_gauge(
            "webhook_backlog", "Events that a webhook has not accepted yet", "webhook", backlogs
        )
        health = {node.name: not node.failure for node in self._nodes.endpoints}
        yield _build_labeled_gauge("node_up", "1 if the node replied to its last RPC call", "node", health)

        rpc_calls = CounterMetricFamily(f"{_PREFIX}rpc_calls", "Calls to nodes", labels=["node", "method"])
        for node in self._nodes.endpoints:
            for method, count in node.calls.items():
                rpc_calls.add_metric([node.name, method], count)
        yield rpc_calls
        events = CounterMetricFamily(f"{_PREFIX}events", "Changes in the whole journal", labels=["type"])
        for type, count in self._event_counts.items():
            events.add_metric([str(type)], count)
        yield events
        yield CounterMetricFamily(
            f"{_PREFIX}gas_used", "Gas of the settlements that have ended", self._gas_used
        )
        yield CounterMetricFamily(
            f"{_PREFIX}fees_wei", "What the settlements that have ended cost", self._fee_wei
        )
        if self._status:
            yield from _collect_status_metrics(self._status)


def compute_latencies_s(changes: Iterable[Change]) -> list[float]:
    """Return the time from admission to each success, at least 0 since instances' clocks may differ."""
    return [
        max(0.0, change.at - change.settlement.created_at) for change in changes if change.type == "success"
    ]


def _collect_status_metrics(status: wire.Status) -> Iterator[Metric]:
    yield _build_labeled_gauge(
        "open",
        "Settlements that have not ended",
        "state",
        {str(state): count for state, count in status.open.items()},
    )
    yield _build_gauge(
        "uncertain", "Signed, and the chain's evidence is missing", status.open[State.UNCERTAIN]
    )
    yield _build_gauge("oldest_open_seconds", "Age of the oldest open settlement", status.oldest_open_s)
    yield _build_gauge("unclaimed", "Successes not delivered to any caller of /execute", status.unclaimed)
    yield _build_gauge("paused", "1 while an operator has paused signing", status.paused_by is not None)
    yield _build_gauge("finalized_block", "The newest block known to be finalized", status.finalized)
    if status.head is not None:
        yield _build_gauge("head_block", "The newest block", status.head)
    keys = {key.address: key for key in status.keys}
    for name, description, values in (
        ("key_balance_wei", "The key's balance", [key.balance_wei for key in status.keys]),
        ("key_nonce", "The key's next nonce on chain", [key.chain_nonce for key in status.keys]),
        ("key_open_transactions", "Signed and not ended", [key.open_transactions for key in status.keys]),
        ("key_blocked", "1 while it signs nothing new", [bool(key.blocked_by) for key in status.keys]),
    ):
        yield _build_labeled_gauge(name, description, "key", dict(zip(keys, values, strict=True)))


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, description, float(value))


def _build_labeled_gauge(
    name: str, description: str, label: str, values: Mapping[str, float | None]
) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, description, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], float(value))
    return family
