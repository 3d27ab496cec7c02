import re

import pytest
from playwright.sync_api import expect

from tests.harness.browser import phone_page, send, set_settings
from tests.harness.processes import until
from tests.harness.projects import CRON, CRON_PROMPT


@pytest.fixture
def page(server):
    """Unlocked by the keyboard alone."""
    with phone_page(server.url) as page:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        send(page, "wröng-狐")
        expect(page.get_by_text("not one of this server's")).to_be_visible()
        page.keyboard.press("Control+A")
        send(page, "key")
        expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
        set_settings(page, temperature="0", length="256")
        yield page


def test_an_adapter_gets_its_second_question_without_the_first(page):
    page.get_by_label("Model", exact=True).select_option("cron")
    expect(page.get_by_label("Send earlier messages along")).not_to_be_checked()
    for count, prompt in enumerate(["every day at noon", CRON_PROMPT], 1):
        send(page, prompt)
        expect(page.get_by_role("button", name="Copy")).to_have_count(count)
    expect(page.locator(".text").last).to_have_text(CRON)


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
