"""Prometheus metrics, read from the ledger at each scrape."""

import time
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from surefill_infra.alerts import Alerts
from surefill_matcher.api.exchange import Exchange
from surefill_matcher.domain.reservations import RESERVING
from surefill_matcher.domain.rollbacks import count_suspended_orders


class MetricsCollector(Collector):
    def __init__(self, exchange: Exchange, alerts: Alerts) -> None:
        self._exchange, self._alerts = exchange, alerts

    def collect(self) -> Iterator[Metric]:
        commands = self._exchange.commands
        yield _build_gauge("active", "1 on the active matcher, 0 on a standby", commands is not None)
        yield _build_gauge("alerts", "Alerts that are active", len(self._alerts.get_active()))
        yield _build_gauge(
            "websockets", "Open WebSocket connections", len(self._exchange.streams.subscribers)
        )
        if commands is None:
            return
        ledger, now = commands.ledger, time.time()
        pending = [r for r in ledger.reservations.values() if r.stage in RESERVING]
        orphan_count = sum(r.epoch != ledger.journal.epoch for r in pending)
        oldest_s = now - min((r.created_at for r in pending), default=now)
        yield _build_gauge("open_orders", "Orders with a free or reserved amount", ledger.live_order_count)
        yield _build_gauge(
            "suspended_orders", "Orders out of the book after a rollback", count_suspended_orders(ledger)
        )
        yield _build_gauge("reservations", "Reservations that wait for an outcome", len(pending))
        yield _build_gauge(
            "uncertain",
            "Reservations whose settlement is uncertain",
            sum(r.state == "uncertain" for r in pending),
        )
        yield _build_gauge("orphans", "Reservations whose journal is lost", orphan_count)
        yield _build_gauge("oldest_reservation_seconds", "Age of the oldest pending reservation", oldest_s)
        yield _build_gauge(
            "parked_pairs",
            "Parked pairs of orders",
            ledger.backoffs.count_parked_pairs(),
        )
        yield CounterMetricFamily("surefill_matcher_orders", "Orders accepted", ledger.last_order_seq)
        yield CounterMetricFamily("surefill_matcher_fills", "Fills booked", ledger.last_trade_id)

        owners, wall_time = ledger.owners, commands.clock().wall
        suspended_count = sum(record.suspended_until > wall_time for record in owners.records.values())
        yield _build_gauge("suspended_owners", "Owners whose new orders are refused", suspended_count)
        halted_count = sum(map(ledger.backoffs.is_halted, ledger.markets))
        yield _build_gauge("halted_markets", "Markets in which one error fails every trade", halted_count)
        yield _build_gauge(
            "backoffs", "Prices, orders, accounts and markets that are skipped", len(ledger.backoffs)
        )
        yield CounterMetricFamily(
            "surefill_matcher_wasted_gas", "Gas of matches that failed", owners.wasted_gas
        )
        unfunded_count = self._exchange.risk_manager.unfunded_order_count
        yield CounterMetricFamily(
            "surefill_matcher_unfunded_orders", "Orders refused for lack of funds", unfunded_count
        )
        failures = CounterMetricFamily("surefill_matcher_failures", "Matches that failed", labels=["reason"])
        for reason, total in owners.totals.items():
            failures.add_metric([reason], total.failures)
        yield failures


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"surefill_matcher_{name}", description, float(value))
