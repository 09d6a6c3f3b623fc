import ast
import asyncio
import re

from surefill_infra.alerts import INCIDENT_EXPIRY_S, MIN_RESEND_INTERVAL_S, Alerts
from surefill_infra.tasks import cancel_tasks
from tests.operations.support import ROOT, WebhookReceiver
from tests.operations.test_monitoring import GROUP
from tests.operations.test_webhooks import SECRET
from tests.support.chain import derive_address
from tests.support.node_faults import return_error
from tests.support.node_proxy import ANY
from tests.support.proxy import drop_connection, return_status
from tests.support.service import OPERATOR_TOKEN
from tests.support.trades import Trade
from tests.support.waiting import wait_until


async def test_an_incident_is_posted_once_and_again_when_its_cause_changes(receiver):
    now, receiver.status = 0, 302
    alerts = Alerts("executor", clock=lambda: now)
    delivery = asyncio.create_task(alerts.deliver_to_webhook(receiver.url))
    for cause in ("3 wait at 0xab12 for 1.5 s", "41 wait at 0xFF for 1,200 s", "<!channel> & co"):
        alerts.raise_alert("stuck", "key 1", cause)
    alerts.raise_alert("stuck", "key 2", "3 wait at 0xab12 for 1.5 s")
    await wait_until(lambda: receiver.posts)
    receiver.status = 200

    for now in range(0, 3 * INCIDENT_EXPIRY_S, 100):  # noqa: B007
        alerts.raise_alert("lasting", "node", "down")
    assert [alert.name for alert in alerts.get_active()] == ["lasting"]
    for _ in range(5):
        alerts.update_alert("flapping", "node", "down")
        alerts.update_alert("flapping", "node", None)
    now += MIN_RESEND_INTERVAL_S + 1
    alerts.update_alert("flapping", "node", "down")
    now += INCIDENT_EXPIRY_S + 1
    alerts.raise_alert("lasting", "node", "down")

    expected = [
        "stuck (key 1): 3 wait at 0xab12 for 1.5 s",
        "stuck (key 1): &lt;!channel&gt; &amp; co",
        "stuck (key 2): 3 wait at 0xab12 for 1.5 s",
        "lasting (node): down",
        "flapping (node): down",
        "flapping (node): down",
        "lasting (node): down",
    ]
    await wait_until(lambda: len(receiver.accepted_posts) >= len(expected))
    await cancel_tasks(delivery)
    assert [post.json["text"] for post in receiver.accepted_posts] == [
        f"Surefill executor: {text}" for text in expected
    ]
    assert {post.path for post in receiver.posts} == {"/"}


async def test_success_sends_no_alert_and_an_empty_wallet_sends_one(cluster, net, receiver):
    executor = await cluster.add_executor(ALERT_WEBHOOK_URL=receiver.url)
    for _ in range(3):
        assert (await executor.execute(Trade.create_signed(net).body))["accepted"]
    address, queued = derive_address(net.executor_keys[0]), [Trade.create_signed(net) for _ in range(3)]
    for wei, trade in enumerate(queued, start=1):
        net.rpc("anvil_setBalance", address, hex(wei))
        net.rpc("evm_mine")
        await executor.submit(trade.body)

        async def has_updated_alert(wei=wei):
            return f"its {wei} wei" in str((await executor.get_status())["alerts"])

        await wait_until(has_updated_alert)
    net.rpc("anvil_setBalance", address, hex(10**20))
    net.rpc("evm_mine")
    await executor.wait_for_state(queued[-1].id, "success")

    [post] = await wait_until(lambda: receiver.posts)
    assert post.json["text"].startswith(f"Surefill executor: empty_wallet ({address})")
    assert not await executor.get_alerts()


async def test_no_key_token_or_url_reaches_a_log_reply_metric_or_alert(cluster, node, net, receiver):
    path, password, api_token = "provider-key-5f3a9c", "n0de-passw0rd", "an-api-token-for-tests"
    rpc_url = f"{node.url.replace('//', f'//user:{password}@')}/v2/{path}"
    async with WebhookReceiver.open() as event_receiver:
        event_receiver.status = 500
        shared = {"RPC_URL": rpc_url, "API_TOKEN": api_token, "LOG_LEVEL": "debug"}
        shared["ALERT_WEBHOOK_URL"] = f"{receiver.url}/slack-secret-path"
        executor = await cluster.add_executor(
            **shared, WEBHOOK_URLS=f"{event_receiver.url}/hook-secret-path", WEBHOOK_SECRET=SECRET
        )
        matcher = await cluster.add_matcher(executor.url, **shared)
        trade, replies = Trade.create_signed(net), []
        await executor.execute(trade.body)
        for fault in (
            return_error(f"bad key {path} at {rpc_url}"),
            return_status(401, rpc_url),
            return_status(200, rpc_url),
            drop_connection(),
        ):
            with node.on(ANY, fault):
                replies.append(await executor.execute(Trade.create_signed(net).body, wait_ms=300))
                replies.append(await executor.post("/v1/resolve", {"id": trade.id}))
                replies.append(await executor.request("GET", "/v1/status"))
                for service in (executor, matcher):
                    replies += [await service.request("GET", p) for p in ("/healthz", "/readyz", "/metrics")]
                    replies.append(await service.post("/nowhere", b"{"))
        await wait_until(lambda: receiver.posts)

    texts = [executor.log, matcher.log, *(f"{reply.headers} {reply.text}" for reply in replies)]
    all_text = "\n".join([*texts, *(post.body.decode() for post in receiver.posts + event_receiver.posts)])
    assert "RPC_URL[0]" in all_text and "WEBHOOK_URLS[0]" in all_text
    keys = net.executor_keys[0][2:], SECRET.removeprefix("whsec_"), api_token, OPERATOR_TOKEN
    for secret in (*keys, path, password, "secret-path", node.url.removeprefix("http://")):
        assert secret not in all_text


def extract_alert_names(function, module):
    """Yield the alert names that `function` raises.

    A name is a literal, the `ALERT` constant of `module`, a key of a dict, or the first item of a row in a
    loop.
    """
    for call in ast.walk(function):
        if isinstance(call, ast.Call) and re.search(
            r"(alerts\.(raise_alert|update_alert)|self\.raise_alert)$", ast.unparse(call.func)
        ):
            if isinstance(name := call.args[0], ast.Constant):
                yield name.value
                continue
            if ast.unparse(name) == "ALERT":
                yield from re.findall(r'^ALERT = "(\w+)"', module, re.M)
                continue
            for node in ast.walk(function):
                first_items = node.keys if isinstance(node, ast.Dict) else []
                if isinstance(node, ast.For) and isinstance(node.iter, ast.Tuple):
                    first_items = [row.elts[0] for row in node.iter.elts]
                yield from (first.value for first in first_items)


def test_the_runbook_has_a_section_for_each_alert_and_rule_and_no_other():
    names = {rule["alert"] for rule in GROUP["rules"]}
    for package in ("executor", "matcher", "infra"):
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(source := file.read_text())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    names.update(extract_alert_names(node, source))
    assert set(re.findall(r"^### (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.M)) == names
