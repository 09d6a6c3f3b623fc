"""Commands after a proven or possible store rollback."""

import sqlite3
from contextlib import closing

from surefill_infra.evm.values import ONE
from tests.commands.deployment import poll_until
from tests.support.trades import Trade


def update_watermark(deployment, service, assignments):
    with closing(sqlite3.connect(deployment.directory / f"{service}.db")) as store, store:
        store.execute(f"UPDATE {service}_watermark SET {assignments}")


def get_rollback_checks(deployment):
    checks = deployment.run("doctor", "--json").json["checks"]
    return [f"{check['detail']} {check['mend']}" for check in checks if check["name"] == "rollback"]


def test_doctor_explains_each_hold_and_recover_needs_force_for_a_proven_rollback(isolated_deployment):
    deployment, trade = (
        isolated_deployment.start("executor").start("matcher"),
        Trade.create_signed(isolated_deployment.net),
    )
    order = deployment.place_order(3, is_bid=True, nonce=1, price=ONE, amount=ONE)
    deployment.run("pause")
    deployment.send_request("/v1/settlements", {"settlements": [trade.body]})
    deployment.kill("executor", "matcher")
    update_watermark(deployment, "executor", "heartbeat_at = heartbeat_at - 600, clock_at = clock_at - 600")
    update_watermark(deployment, "matcher", "stale = 'the store is a restored back-up'")
    deployment.start("executor").start("matcher").run("resume")

    journal, book = get_rollback_checks(deployment)
    assert "10 minutes" in journal and "1 settlement is held" in journal and "--no-data-loss" in journal
    assert "restored back-up" in book and "1 order is suspended" in book and "--no-data-loss" not in book
    assert "suspended" in deployment.run("resolve", order["order_id"]).out
    for options in (["--force"], ["--matcher"], ["--no-data-loss", "--first-start"]):
        assert deployment.run("recover", "--yes", *options).code == 2
    assert deployment.run("recover", "--no-data-loss", typed="n\n").code == 1
    assert deployment.get_settlement(trade.id)["state"] == "held"
    assert "Released 1 settlement" in deployment.run("recover", "--no-data-loss", "--yes").out
    deployment.wait_for_state(trade.id, "success")

    rejected = deployment.run("recover", "--no-data-loss", "--matcher", "--yes")
    assert rejected.code == 1 and "proven" in rejected.err and "--force" in rejected.err
    forced = deployment.run("recover", "--no-data-loss", "--matcher", "--force", "--yes")
    assert "Resumed 1 order" in forced.out and get_rollback_checks(deployment) == []


def test_resolve_finds_a_recovered_trade_by_order_id_and_warns_against_double_booking(isolated_deployment):
    deployment = isolated_deployment.start("executor").start("matcher")
    action, signature = deployment.net.sign_order(
        deployment.net.traders[0], is_bid=False, nonce=1, price=ONE, amount=ONE
    )
    order_body = {"action_json": action.model_dump(mode="json"), "signature": f"0x{signature.hex()}"}
    deployment.send_request("/v1/orders", order_body | {"order_id": "my-order"}, "matcher")
    taker = deployment.place_order(1, is_bid=True, nonce=1, price=ONE, amount=ONE)
    poll_until(lambda: deployment.send_request("/v1/trades", service="matcher")["trades"])
    # The matcher keeps the old executor's port, so it cannot post the id again.
    deployment.kill("executor")
    deployment.start("executor", DATABASE_URL="sqlite:///new.db")
    poll_until(lambda: deployment.send_request("/v1/settlements?state=success")["settlements"])
    for order_id in ("my-order", taker["order_id"]):
        result = deployment.run("resolve", order_id)
        text = " ".join(result.out.split())
        assert result.code == 0 and "may have booked it already" in text
        assert "Book it" not in text and "Finalize" not in text
