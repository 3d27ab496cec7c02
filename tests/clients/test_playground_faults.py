"""The playground in a real browser, on an engine that is scripted."""

import pytest
from playwright.sync_api import expect

from tests.harness import commands
from tests.harness.browser import choose, is_uncovered, phone_page, send, set_settings
from tests.harness.evidence import judge
from tests.harness.inprocess import hosting
from tests.harness.projects import append
from tests.harness.stubs import add_adapter, stub_project, write_adapter

pytestmark = pytest.mark.suite("slow")  # It needs Chromium.
MARKDOWN = "**Bold** <img src=//a/b> ![c](//a/c) [d](javascript:alert(1))\n\n```\nx = 1\n```"


@pytest.fixture(scope="module")
def server(tmp_path_factory, fake):
    project = stub_project(tmp_path_factory.mktemp("playground"))
    append(project / "models/stub.yaml", "context_length: 300")
    (project / "filters.py").write_text(
        f"def rich(_):\n    return {MARKDOWN!r}\ndef long(_):\n    return 'word\\n' * 200"
    )
    for name in ("rich", "long"):
        add_adapter(project, name, f"output: {{function: filters:{name}}}")
    commands.okazu(project, "prepare", "stub", **fake)
    write_adapter(project / "adapters/cron.gguf", seed=2)
    with hosting(project, OKAZU_CAPTURE=project / "captured", FAKE_TOKEN_SECONDS=0.002) as server:
        yield server


@pytest.fixture
def page(server):
    with phone_page(server.url) as page:
        page.goto(f"{server.url}/playground/")
        expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
        page.bodies = []
        page.on(
            "request",
            lambda sent: "/v1/chat" in sent.url and page.bodies.append(sent.post_data_json),
        )
        yield page


def test_an_answer_shows_the_evidence_of_the_version_that_gave_it(stub, fake):
    commands.okazu(stub, "prepare", "stub", **fake)
    with hosting(stub, OKAZU_ADMIN_KEY="admin") as server, phone_page(server.url) as page:
        page.goto(f"{server.url}/playground/")
        page.locator("#model").select_option("cron")
        expect(page.locator("#about")).to_contain_text("Not verified")
        write_adapter(stub / "adapters/cron.gguf", seed=31)
        program = server.runner.settings.llama_server
        judge(stub, "cron@2", True, llama_server=program)
        live = {"OKAZU_ADMIN_KEY": "admin", "OKAZU_LLAMA_SERVER": program}
        commands.okazu(stub, "promote", "cron@2", "--url", server.url, **live)
        send(page, "Hi")
        expect(page.locator("#about")).to_contain_text("Passed verification")


def test_a_bad_setting_is_named_even_when_the_settings_are_folded(page):
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("7")
    page.get_by_text("Settings").click()
    page.get_by_label("Prompt", exact=True).fill("Hi")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#problem")).to_contain_text("Temperature: ")
    assert is_uncovered(page.locator("#problem")) and not page.bodies


def test_a_lost_server_is_explained_and_a_fragment_never_joins_the_history(page):
    chunk = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    page.route("**/v1/chat/**", lambda route: route.fulfill(body=chunk), times=1)
    send(page, "first")
    expect(page.get_by_text("The connection ended before")).to_be_visible()
    page.route("**/v1/chat/**", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_text("The server did not answer")).to_be_visible()
    assert is_uncovered(page.get_by_text("The server did not answer"))
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".figures")).to_contain_text("cut at the limit")
    assert page.bodies[-1]["messages"] == [{"role": "user", "content": "first"}]


def test_markdown_is_rendered_safely_and_its_code_can_be_copied(page):
    page.get_by_label("Model", exact=True).select_option("rich")
    send(page, "Hi")
    expect(page.locator(".text strong")).to_have_text("Bold")
    assert page.locator(".text :is(img, a[href^=javascript])").count() == 0
    page.get_by_role("button", name="Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "x = 1\n"


def test_a_comparison_keeps_its_names_its_prompt_and_one_setting(page):
    set_settings(page, temperature="0")
    choose(page, "cron@1", "cron@2", "long")
    send(page, "My question")
    page.evaluate("document.getElementById('temperature').value = 1")
    expect(page.locator(".figures").last).to_contain_text("tokens/s")
    sent = [(each["model"], each["temperature"]) for each in page.bodies]
    assert sent == [("cron@2", 0), ("cron@1", 0), ("long", 0)]
    page.evaluate("scrollTo(0, document.documentElement.scrollHeight - 1500)")
    assert is_uncovered(page.locator("#asked")) and is_uncovered(page.locator("#columns h2").last)


def test_a_chat_outlasts_a_reload_and_back_and_says_when_it_is_full(page):
    set_settings(page, length="20")
    send(page, "Hi")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    page.get_by_text("Compare", exact=True).click()
    page.reload()
    expect(page.locator("#compare")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("radio", name="Chat")).to_be_checked()
    expect(page.locator("#transcript .text")).to_contain_text("base Hi")
    page.get_by_label("Prompt", exact=True).fill("word " * 400)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Press New chat")).to_be_visible()
    assert len(page.bodies[-1]["messages"]) == 3
