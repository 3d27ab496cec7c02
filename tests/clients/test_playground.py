import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.processes import until
from tests.harness.projects import CRON, CRON_PROMPT
from tests.harness.tools import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(browser, server):
    """Unlocked, on a phone's screen, by the keyboard alone."""
    page = browser.new_page(viewport={"width": 360, "height": 700})
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{server.url}/playground")
    expect(page.get_by_label("API key")).to_be_focused()
    send(page, "wrong")
    expect(page.get_by_text("not one of this server's")).to_be_visible()
    page.keyboard.press("Control+A")
    send(page, "key")
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not faults and all(url.startswith(server.url) for url in urls)
    page.close()


def send(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def test_a_chat_streams_and_html_in_it_stays_text(page):
    page.get_by_label("Model", exact=True).select_option("cron")
    send(page, CRON_PROMPT)
    expect(page.locator(".figures")).to_have_text(
        re.compile(r"\d+ ms to first token · \d+ tokens/s")
    )
    expect(page.locator(".text")).to_have_text(CRON)
    page.get_by_label("Model", exact=True).select_option("html")
    send(page, "<i>Hi</i>")
    expect(page.locator(".text").last).to_have_text("<img src=x onerror=alert(1)><b>a</b>")
    assert page.locator("#transcript :is(img, b, i)").count() == 0


def test_escape_stops_the_answer_and_frees_the_slot(page, server):
    before = server.metric("okazu_completion_tokens_total")
    send(page, "Write a long story about a fox, with many chapters.")
    expect(page.locator(".text")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator(".figures")).to_contain_text("stopped")
    until(lambda: server.metric("okazu_running") == 0)
    assert server.metric("okazu_completion_tokens_total") == before


def test_models_are_compared_side_by_side_with_their_evidence(page):
    page.get_by_text("Compare", exact=True).click()
    for name, wanted in {"cron": False, "html": False, "plain": True}.items():
        page.get_by_role("checkbox", name=name).set_checked(wanted)
    page.get_by_label("Prompt", exact=True).focus()
    send(page, CRON_PROMPT)
    base, adapter = page.locator("#columns article").all()
    expect(adapter.locator(".figures")).to_contain_text("tokens/s")
    expect(adapter.locator(".text")).to_have_text(CRON)
    expect(base.locator(".text")).not_to_contain_text(CRON)
    adapter.get_by_text("Passed verification").click()
    expect(adapter.get_by_text(re.compile("divergence: KL"))).to_be_visible()
