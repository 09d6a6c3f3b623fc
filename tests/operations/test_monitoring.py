import json
import re
import subprocess

import pytest
import yaml

from tests.operations.support import DEPLOY, ROOT, require_program, scrape_metrics
from tests.operations.test_webhooks import SECRET
from tests.support.node_proxy import ANY
from tests.support.proxy import return_status
from tests.support.trades import Trade
from tests.support.waiting import wait_until

[GROUP] = yaml.safe_load((DEPLOY / "rules.yml").read_text())["groups"]
PANELS = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
EXECUTOR = "surefill_executor_"


def run_promtool(*arguments):
    result = subprocess.run([require_program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_rule_fires_in_its_unit_test():
    run_promtool("check", "rules", DEPLOY / "rules.yml")
    run_promtool("test", "rules", DEPLOY / "rules.test.yml")
    tested = set(re.findall(r'alertname="(\w+)"', (DEPLOY / "rules.test.yml").read_text()))
    assert tested == {rule["alert"] for rule in GROUP["rules"]}


def test_prometheus_accepts_its_config_and_the_dashboard_queries(tmp_path):
    run_promtool("check", "config", "--syntax-only", DEPLOY / "prometheus.yml")
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")} for n, q in enumerate(QUERIES)]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    run_promtool("check", "rules", tmp_path / "panels.yml")


async def test_metrics_follow_the_journal_and_cover_the_rules_dashboard_and_docs(
    cluster, node, net, chain, receiver
):
    receiver.status, token = 500, {"API_TOKEN": "an-api-token"}
    executor = await cluster.add_executor(
        RPC_URL=node.url, UNCERTAIN_AFTER_S=0.2, WEBHOOK_URLS=receiver.url, WEBHOOK_SECRET=SECRET, **token
    )
    matcher = await cluster.add_matcher(executor.url, **token)
    assert (await executor.request("GET", "/metrics", headers={"Authorization": ""})).status == 401
    await executor.execute(Trade.create_signed(net).body)
    await executor.execute(Trade.create_signed(net, expiry=1).body)
    chain.pause_automine()
    await executor.submit((stuck := Trade.create_signed(net)).body)
    await executor.wait_for_state(stuck.id, "pending")
    await wait_until(executor.get_alerts)
    healthy = await _scrape_with(executor, "key_balance_wei")

    served = {name.partition("{")[0] for name in healthy | await _scrape_with(matcher, "reservations")}
    # A counter with labels has no sample until its first increment.
    served.update(re.findall(r"^# TYPE (\w+) counter", (await matcher.request("GET", "/metrics")).text, re.M))
    docs = (ROOT / "docs" / "monitoring.md").read_text()
    queries = " ".join([*QUERIES, *(rule["expr"] for rule in GROUP["rules"])])
    assert set(re.findall(r"\b(?:surefill|process)_\w+", queries)) <= served
    for label, values in re.findall(r'(type|state)=~?"([\w|]+)"', queries):
        metric = {"type": "events_total", "state": "open"}[label]
        assert {f"{EXECUTOR}{metric}{{{value}}}" for value in values.split("|")} <= healthy.keys()
    for name in served:
        if name.startswith("surefill_"):
            assert f"`{re.sub('^surefill_[a-z]+_|_(bucket|sum|count)$', '', name)}`" in docs

    expected = {
        "ready": 1,
        "uncertain": 0,
        "open{pending}": 1,
        "events_total{success}": 1,
        "events_total{rejected}": 1,
        "events_total{corrected}": 0,
        "settle_seconds_count": 1,
        "settle_seconds_bucket{300.0}": 1,
        "alert{webhook_failing}": 1,
        "head_block": chain.head,
    }
    assert {name: healthy[EXECUTOR + name] for name in expected} == expected

    node.on(ANY, return_status(503))
    await executor.wait_for_state(stuck.id, "uncertain")
    during_outage = await scrape_metrics(executor)
    assert [during_outage[EXECUTOR + name] for name in ("uncertain", "ready", "node_up{RPC_URL[0]}")] == [
        1,
        0,
        0,
    ]
    assert during_outage[f"{EXECUTOR}oldest_open_seconds"] > healthy[f"{EXECUTOR}oldest_open_seconds"] > 0


async def _scrape_with(service, metric):
    async def find_samples():
        values = await scrape_metrics(service)
        return any(f"{service.command}_{metric}" in name for name in values) and values

    return await wait_until(find_samples)


@pytest.mark.stores("postgres")
async def test_metrics_are_served_while_the_store_is_down(executor, postgres):
    postgres.stop()
    values = await scrape_metrics(executor)
    assert values[f"{EXECUTOR}ready"] == 0 and f"{EXECUTOR}uncertain" not in values
