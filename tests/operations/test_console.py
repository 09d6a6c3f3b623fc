import asyncio
import itertools
import re

import pytest
from playwright.async_api import expect

from surefill.operations.resolve_output import format_amount
from surefill_executor.console.activity import WINDOW_S, RecentActivity
from surefill_executor.domain.settlement import Change, Settlement
from surefill_executor.interface.wire import State
from tests.operations.browser import confirm_prompt, find_button, open_console, sign_in, submit_search
from tests.support.chain import derive_address
from tests.support.node_proxy import ANY
from tests.support.proxy import return_status
from tests.support.service import OPERATOR, OPERATOR_TOKEN
from tests.support.trades import Trade
from tests.support.waiting import wait_until

API_TOKEN, READ_TOKEN = "an-api-token-for-tests", "a-read-token-for-tests"
MARKUP = """{id}<img src=x onerror="document.title='broken'"> & "quotes" #?/%20"""


async def test_an_operator_can_search_by_hash_and_act_on_stuck_settlements(cluster, net, chain):
    executor = await cluster.add_executor(STALLED_AFTER_S=3600)
    settled, cancelled, released = (Trade.create_signed(net) for _ in range(3))
    tx_hash = (await executor.execute(settled.body | {"taker_order_id": "order-7"}))["tx_hash"]
    chain.pause_automine()
    await executor.submit(cancelled.body, released.body)
    await executor.wait_for_state(released.id, "pending")

    async with open_console(executor) as page:
        record, prompt = page.locator("#record"), page.locator("#prompt")
        await expect(page.locator("#list tbody .pill")).to_have_text(["pending", "pending"])
        await expect(page.locator("#keys")).to_contain_text("Nonce 2In flight 2Balance 9,999.99")
        await expect(page.locator("#keys code")).to_have_attribute(
            "title", derive_address(net.executor_keys[0])
        )
        await expect(page.locator("#throughput rect.good")).to_have_count(1)
        await expect(page.locator("#latency path.info")).not_to_have_attribute("d", "")

        await expect(page.locator("#keys")).to_contain_text(" ETH")

        pasted = (
            f"  {tx_hash[2:].upper()} ",
            f"https://etherscan.io/tx/{tx_hash}",
            f'"{tx_hash}"',
            f"{tx_hash},",
        )
        for text in (*pasted, settled.id, "order-7"):
            await submit_search(page, text)
            await expect(record).to_be_visible()
            await expect(record).to_contain_text(["1 at 100, account"])
            await expect(record.locator(".timeline b")).to_have_text(["queued", "pending", "success"])
            await expect(find_button(page, "Resolve now")).to_be_disabled()
            await page.keyboard.press("Escape")
            await page.wait_for_url(lambda url: "id=" not in url)
        await submit_search(page, "0x" + "ab" * 32)
        await expect(page.locator("#list")).to_contain_text("This journal has nothing for")
        await submit_search(page, tx_hash[:-3])
        await expect(page.locator("#list")).to_contain_text("This is a hash that was cut short")

        await expect(find_button(page, "Pause signing")).to_be_disabled()
        await sign_in(page, "a wröng token ✗")
        await expect(prompt).to_contain_text("not one of the executor's OPERATOR_TOKENS")
        await confirm_prompt(page, OPERATOR_TOKEN)
        await find_button(page, "Pause signing").click()
        await confirm_prompt(page)
        await expect(page.locator("#notices")).to_contain_text(f"Pausedby {OPERATOR}")
        await find_button(page, "Resume signing").click()
        await confirm_prompt(page)
        await expect(page.locator("#notices")).to_be_empty()
        assert (await executor.get_status())["paused_by"] is None

        await page.get_by_role("link", name="open").click()
        await page.get_by_role("link", name=cancelled.id).click()
        await find_button(page, "Resolve now").click()
        await expect(record.locator(".evidence")).to_contain_text("2 is unused at block")
        await find_button(page, "Release").click()
        await find_button(page, "Back").click()
        await find_button(page, "Cancel").click()
        await confirm_prompt(page)
        await expect(record.locator(".timeline")).to_contain_text("cancel requested")
        await expect(record).to_contain_text(f"A cancel was accepted by {OPERATOR}")
        await expect(find_button(page, "Cancel")).to_be_disabled()
        await expect(record.locator(".timeline")).not_to_contain_text("release accepted")
        await find_button(page, "Close").click()

        await page.get_by_role("link", name=released.id).click()
        await find_button(page, "Release").click()
        await confirm_prompt(page, MARKUP)
        await expect(record.locator(".timeline")).to_contain_text(f"UTC{MARKUP}")
        await expect(record.locator(".timeline")).to_contain_text(f"Done by {OPERATOR} at")
        await expect(record.locator(".rows .pill")).to_contain_text(["cancel"])
        async with chain.mine_in_background():
            await expect(record.locator("header")).to_contain_text("dropped")
        assert released.count_fills() == 0
        await find_button(page, "Resolve now").click()
        await expect(record.locator(".evidence")).to_contain_text("Our cancel mined in block")
        await expect(record.locator(".evidence")).not_to_contain_text("succeeded")


@pytest.mark.slow
async def test_the_mobile_read_only_view_paginates_escapes_text_and_flags_stale_data(cluster, node, net):
    executor = await cluster.add_executor(API_TOKEN=API_TOKEN, READ_TOKEN=READ_TOKEN, RPC_URL=node.url)
    body = Trade.create_signed(net).anonymous
    node.on(ANY, return_status(503))
    await executor.submit(
        body | {"id": MARKUP, "market": MARKUP, "taker_order_id": MARKUP},
        *(body | {"id": f"a-long-prefix-{index}-and-a-long-suffix"} for index in range(1, 1200)),
    )

    async with open_console(executor, viewport={"width": 390, "height": 800}) as page:
        await expect(page.locator("#freshness")).to_contain_text("needs a token")
        await sign_in(page, "wrong")
        await expect(page.locator("#prompt")).to_contain_text("missing or wrong")
        await confirm_prompt(page, READ_TOKEN)
        await expect(page.locator("#tiles")).to_contain_text("1,200 queued")
        await expect(page.locator("#nodes .pill")).to_have_text("down")
        await expect(page.locator("#nodes")).to_contain_text("It answers with an error")
        await expect(page.locator("#list tbody tr")).to_have_count(20)
        await expect(find_button(page, "Pause signing")).to_be_disabled()
        assert await page.evaluate("document.documentElement.scrollWidth") == 390

        top_row = page.locator("#list tbody a").first
        for name, first_indexes in (("Next page", (20, 40, 60)), ("Previous page", (40, 20))):
            await page.get_by_role("link", name=name).focus()
            for first_index in first_indexes:
                await page.keyboard.press("Enter")
                await expect(top_row).to_have_text(f"a-long-prefix-{first_index}-and-a-long-suffix")
        await page.keyboard.press("Enter")
        await expect(top_row).to_have_text(MARKUP)

        for invalid_fragment in ("after=12x", "tab=relea", "before=-1"):
            await page.goto(f"{executor.url}/console#{invalid_fragment}")
            await page.get_by_role("link", name="Show the open settlements").click()
            await expect(top_row).to_have_text(MARKUP)
        await page.get_by_role("link", name="released").click()
        await expect(page.locator("#list")).to_have_text("There are none.")

        await submit_search(page, "nobody")
        await expect(page.get_by_text("No settlement has the id")).to_be_in_viewport(ratio=1)
        await submit_search(page, MARKUP)
        await expect(page.locator("#record h2")).to_have_text(MARKUP)
        await page.reload()
        await expect(page.locator("#record dd").first).to_have_text(MARKUP)
        await expect(page.locator("main img, dialog img")).to_have_count(0)
        assert READ_TOKEN not in page.url

        executor.kill()
        await expect(page.locator("#freshness")).to_contain_text("Out of date")
        await executor.start(
            RPC_URL=net.rpc_url, PRIVATE_KEY=net.executor_keys[1], MAX_FEE_PER_GAS_GWEI="1e-9"
        )
        await expect(page.locator("#notices")).to_contain_text("fee_ceiling")

    page = await executor.request("GET", "/console/", headers={"Authorization": ""})
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert (await executor.request("GET", "/console/activity", headers={"Authorization": ""})).status == 401
    assert (await executor.request("GET", "/console/routes.py")).status == 404


@pytest.mark.slow
async def test_focus_survives_refreshes_and_stale_state_is_flagged(executor, net, chain):
    chain.pause_automine()
    first, second = Trade.create_signed(net), Trade.create_signed(net)
    await executor.submit(first.body)
    await executor.wait_for_state(first.id, "pending")
    waiting = asyncio.create_task(executor.execute(second.body))
    await wait_until(lambda: _is_pending(executor, second.id))
    waiting.cancel()  # Its caller disconnects, so its success will be unclaimed.

    async with open_console(executor) as page:
        record, prompt, focused = page.locator("#record"), page.locator("#prompt"), page.locator(":focus")
        await sign_in(page, OPERATOR_TOKEN)
        await expect(prompt).to_be_hidden()
        await page.get_by_role("link", name="all", exact=True).click()
        await expect(page.locator("#list tbody a")).to_have_text([second.id, first.id])
        await page.get_by_role("link", name=second.id).focus()
        await executor.cancel("a-newer-row")
        await expect(page.locator("#list tbody a").first).to_have_text("a-newer-row")
        await expect(focused).to_have_text(second.id)

        async def is_refresh_paused():
            await page.locator("#list tbody td").nth(next(columns)).hover()
            return "Held still" in await page.locator("#held").inner_text()

        columns = itertools.cycle((1, 2))
        await wait_until(is_refresh_paused)
        await page.keyboard.press("Enter")
        await expect(record.locator("h2")).to_have_text(second.id)

        await find_button(page, "Resolve now").click()
        await expect(record.locator(".evidence")).to_contain_text("is unused")
        await find_button(page, "Release").click()
        await prompt.locator("input").fill("half a reference")
        executor.suspend_process()
        await expect(page.locator("#record-freshness")).to_contain_text("Out of date")
        await executor.start()
        await expect(page.locator("#record-freshness")).to_be_empty()
        await expect(prompt.locator("input")).to_have_value("half a reference")
        await find_button(page, "Back").click()  # It could not be clicked if the drawer covered it.

        await find_button(page, "Cancel").focus()
        chain.mine()
        await expect(find_button(page, "Mark as booked")).to_be_visible()
        await expect(focused).to_have_id("record")
        await expect(record.locator(".evidence")).to_have_count(0)

        late = Trade.create_signed(net)
        await executor.submit(late.body)
        tx_hash = (await executor.wait_for_state(late.id, "pending"))["tx_hash"]
        await wait_until(lambda: chain.has_transaction(tx_hash))
        await page.goto(f"{executor.url}/console#id={late.id}")
        await find_button(page, "Cancel").click()
        chain.mine()
        await executor.wait_for_state(late.id, "success")
        await confirm_prompt(page)
        await expect(prompt).to_contain_text("Too late: it has settled")
        await find_button(page, "Back").click()
        await find_button(page, "Close").click()

        net.rpc("anvil_setBalance", derive_address(net.executor_keys[0]), "0x0")
        await executor.start()
        await expect(page.locator("#keys .pill.bad")).to_have_text("empty wallet")


@pytest.mark.slow
async def test_each_call_kind_shows_its_fee_and_who_booked_it(cluster, node, net, chain):
    executor = await cluster.add_executor(calls=True, RPC_URL=node.url, FORCE_RELEASE_AFTER_S=1)
    withdrawal, payout, displaced, unresolved = map(
        cluster.request_factory.create_request, ("withdrawal", "payout", "trade", "increment")
    )
    await executor.execute(withdrawal.body)
    chain.pause_automine()
    waiting = asyncio.create_task(executor.execute(payout.body))
    await wait_until(lambda: _is_pending(executor, payout.id))
    waiting.cancel()
    await executor.submit(displaced.body)
    [attempt] = (await executor.wait_for_state(displaced.id, "pending"))["attempts"]
    await wait_until(lambda: chain.has_transaction(attempt["tx_hash"]))
    competing_tx = chain.send(chain.sign(net.executor_keys[0], attempt["nonce"]))

    async with open_console(executor) as page:
        record = page.locator("#record")
        await sign_in(page, OPERATOR_TOKEN)
        chain.mine()
        await expect(page.locator("#tiles")).to_contain_text(
            re.compile(r"Gas fees, ETH0\.000\d+over the last")
        )
        await expect(page.locator("#tiles")).to_contain_text(
            re.compile("99% within .*, over the last minute")
        )
        await page.get_by_role("link", name="success").click()
        await expect(page.locator("#list tbody tr")).to_contain_text(["payouts.pay", "action of module 0x"])
        await page.get_by_role("link", name=payout.id).click()
        paid = await executor.get_settlement(payout.id)
        await expect(record).to_contain_text(
            f"{format_amount(int(paid['fee_wei']))} ETH for {int(paid['gas_used']):,} gas"
        )
        await expect(record).to_contain_text("Paid(to: 0x")
        await expect(record).not_to_contain_text("pair")
        await find_button(page, "Mark as booked").click()
        await confirm_prompt(page)
        await expect(record.locator(".timeline li").last).to_contain_text(
            re.compile(rf"marked as booked.*Done by {OPERATOR} at \d{{4}}-\d\d-\d\d [\d:]+ UTC")
        )
        await find_button(page, "Close").click()

        await executor.wait_for_state(displaced.id, "dropped")
        await submit_search(page, competing_tx.hash)
        await expect(record.locator("h2")).to_have_text(displaced.id)
        await expect(record).to_contain_text(f"Nonce taken by{competing_tx.hash}")
        await find_button(page, "Close").click()

        await executor.submit(unresolved.body)
        await executor.wait_for_state(unresolved.id, "pending")
        node.on(ANY, return_status(503))
        await executor.release(unresolved.id)
        await page.get_by_role("link", name="released").click()
        await page.get_by_role("link", name=unresolved.id).click()
        await expect(record).to_contain_text("may still turn out to have settled. Do not send it again.")


async def _is_pending(executor, id):
    return id in [
        settlement["id"]
        for settlement in (await executor.get("/v1/settlements", state="pending"))["settlements"]
    ]


def test_recent_activity_aggregates_whole_seconds_and_the_last_minute():
    def build_change(state, took_s):
        return Change(1, state, 10.5, Settlement(1, "id", 10.5 - took_s, state, fee_wei=3))

    recent = RecentActivity()
    recent.count_changes([build_change(State.SUCCESS, took_s) for took_s in range(100)], 10.5)
    recent.count_changes([build_change(State.REVERTED, 1), build_change(State.PENDING, 1)], 10.9)
    assert recent.list_seconds(10.99) == []
    [second] = recent.list_seconds(11)
    assert second.model_dump() == {
        "at": 10,
        "settled": 100,
        "failed": 1,
        "median_s": 50,
        "p99_s": 99,
        "fee_wei": 303,
    }
    recent.count_changes([build_change(State.SUCCESS, 1)] * 20, 30)
    assert (recent.summarize_last_minute(31).settled, recent.summarize_last_minute(31).median_s) == (120, 40)
    assert recent.summarize_last_minute(71).median_s == 1
    assert recent.list_seconds(31 + WINDOW_S) == []
