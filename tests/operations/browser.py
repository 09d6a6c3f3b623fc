"""The console in real Chromium, with network access disabled."""

from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.operations.support import require_program
from tests.support.waiting import TIMEOUT_S

FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@asynccontextmanager
async def open_console(executor, **options):
    """Open the console. Fail on a script error, a CSP violation, or a request to another origin."""
    chromium, problems = require_program("chromium"), []
    expect.set_options(timeout=TIMEOUT_S * 1000)

    def on_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            problems.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        try:
            page = await browser.new_page(**{"viewport": {"width": 1440, "height": 900}} | options)
            page.on("console", on_message)
            page.on("pageerror", problems.append)
            page.on("request", lambda r: r.url.startswith(f"{executor.url}/") or problems.append(r.url))
            await page.goto(f"{executor.url}/console")
            yield page
        finally:
            await browser.close()
    assert not problems


def find_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def confirm_prompt(page, text=None):
    if text is not None:
        await page.locator("#prompt input").fill(text)
    await page.locator("#prompt-go").click()


async def sign_in(page, token):
    await page.locator("#controls").get_by_text("Sign in").click()
    await confirm_prompt(page, token)


async def submit_search(page, text):
    await page.get_by_role("searchbox").fill(text)
    await page.keyboard.press("Enter")
