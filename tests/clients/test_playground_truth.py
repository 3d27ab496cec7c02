"""The playground shows what the model read and wrote, and what the server kept."""

import re

import pytest
from playwright.sync_api import expect

from okazu.store.captures import read_captured
from tests.harness.browser import choose, is_uncovered, phone_page, send, set_settings
from tests.harness.inprocess import hosting
from tests.harness.processes import until
from tests.harness.projects import append
from tests.harness.stubs import add_adapter, stub_project

pytestmark = pytest.mark.suite("slow")  # It needs Chromium.
TOKEN_SECONDS = 0.02
CODE = r"__init__, _private_, a*b*c, 2**3**4, f(x)*y*(z), src/*/a/*.py, C:\\a\_b, &amp;"
WRITTEN = f"**Bold** and *slanted*: {CODE}\n\n[1]: source\n\n1. one\n1. again"
FILTERS = f"""
def code(_): return {WRITTEN!r}
def long(_): return 'word\\n' * 60
def same(text): return text
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("playground"))
    append(project / "models/stub.yaml", "context_length: 1000\ngeneration: {max_tokens: 4}")
    (project / "filters.py").write_text(FILTERS)
    for name in ("code", "long", "same"):
        add_adapter(project, name, f"output: {{function: filters:{name}}}")
    add_adapter(project, "brief", "generation: {max_tokens: 7, temperature: 0.7}")
    add_adapter(project, "slow", "generation: {max_tokens: 900}")
    add_adapter(project, "router", "labels: [billing, other]")
    env = {"OKAZU_CAPTURE": project / "captured", "OKAZU_CAPTURE_MB": 1, "OKAZU_API_KEY": "key"}
    with hosting(project, FAKE_TOKEN_SECONDS=TOKEN_SECONDS, **env) as server:
        yield server


@pytest.fixture
def page(server):
    """Its `bodies` are the chat requests that it has sent."""
    with phone_page(server.url) as page:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        send(page, "key")
        expect(page.locator("#prompt")).to_be_focused()
        page.bodies = []
        page.on(
            "request",
            lambda sent: "/v1/chat" in sent.url and page.bodies.append(sent.post_data_json),
        )
        yield page


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def start(page, question, model=None):
    if model:
        page.locator("#model").select_option(model)
    page.locator("#prompt").fill(question)
    page.keyboard.press("Enter")


def wait(page):
    expect(page.locator("#send")).to_be_enabled()


def ask(page, question, model=None):
    """The card of the answer, once that has ended."""
    start(page, question, model)
    wait(page)
    return page.locator(".answer:visible").last


def reload(page):
    page.reload()
    expect(page.locator("#prompt")).to_be_focused()


def last_sent(page):
    return [message["content"] for message in page.bodies[-1]["messages"]]


def shown(page):
    return page.locator("#transcript :is(.question, .text)").all_text_contents()


def fail_next(page):
    """The route stays, since a request that starts just as one is removed may never be sent."""
    ways = iter(["abort"])
    page.route("**/v1/chat/**", lambda route: getattr(route, next(ways, "continue_"))())


def captured(server, kind):
    return list(read_captured(server.project / "captured", kind))


@pytest.mark.parametrize("ending", ["stop", "stop and reload", "reload"])
def test_a_stopped_answer_is_part_of_the_chat(page, ending):
    start(page, "first", "slow")
    expect(page.locator(".text")).to_contain_text("first..")
    if "stop" in ending:
        button(page, "Stop").click()
        wait(page)
    if "reload" in ending:
        reload(page)
    expect(page.locator(".figures")).to_have_text("stopped")
    expect(page.locator("#prompt")).to_have_value("")
    ask(page, "second", "stub")
    assert last_sent(page) == shown(page)[:3] and "first.." in last_sent(page)[1]


def test_a_turn_that_is_stopped_before_its_first_word_is_sent_too(page):
    page.route("**/v1/chat/**", lambda route: None, times=1)
    start(page, "first")
    button(page, "Stop").click()
    wait(page)
    expect(ask(page, "second").locator(".text")).to_contain_text("base second")
    assert last_sent(page) == ["first", "", "second"]


def test_a_card_says_when_the_model_does_not_read_what_is_shown(page):
    fail_next(page)
    expect(ask(page, "lost")).to_contain_text("later messages are sent without this turn")
    reload(page)
    expect(page.locator(".answer")).to_contain_text("The server did not answer")
    expect(ask(page, "first")).not_to_contain_text("without")
    assert last_sent(page) == ["first"]
    expect(ask(page, "second", "cron")).to_contain_text("asked without the earlier messages")
    assert last_sent(page) == ["second"]


def test_code_in_markdown_keeps_its_characters_and_has_a_raw_view(page):
    text = ask(page, "Hi", "code").locator(".text")
    expect(text.locator("strong, em")).to_have_text(["Bold", "slanted"])
    assert CODE in text.text_content() and "[1]: source" in text.text_content()
    assert text.locator("li").evaluate_all("(items) => items.map((it) => it.value)") == [1, 1]
    button(page, "Raw").click()
    assert text.inner_text() == WRITTEN
    reload(page)
    expect(button(page, "Raw")).to_have_attribute("aria-pressed", "true")
    assert text.inner_text() == WRITTEN
    button(page, "Raw").click()
    expect(text.locator("strong")).to_have_text("Bold")


def test_declared_defaults_hold_until_a_setting_is_filled_in(page, server):
    card = ask(page, "Hi", "brief")
    assert page.bodies[-1].keys() == {"model", "messages", "stream", "stream_options"}
    messages = [{"role": "user", "content": "Hi"}]
    reply = server.client.chat.completions.create(model="brief", messages=messages)
    assert card.locator(".text").text_content() == reply.choices[0].message.content
    expect(page.locator("#temperature")).to_have_attribute("placeholder", "0.7")
    expect(page.locator("#length")).to_have_attribute("placeholder", "7")
    set_settings(page, temperature="0", length="3")
    expect(ask(page, "Hi").locator(".notes")).to_contain_text("temperature 0 · at most 3 tokens")
    assert (page.bodies[-1]["temperature"], page.bodies[-1]["max_tokens"]) == (0, 3)


def test_a_reload_keeps_the_settings_the_draft_and_every_answer(page):
    ask(page, "think")
    page.locator("#model").select_option("support")
    page.locator("#remember").check()
    set_settings(page, temperature="0.5", length="6", system="Be brief.")
    choose(page, "brief", "router")
    ask(page, "billing")
    page.locator("#prompt").fill("a draft")
    parts = page.locator("#asked, .answer")
    before = parts.all_text_contents()
    assert len(before) == 4 and "Hm yes" in before[0] and "brief@1" in before[2]
    reload(page)
    assert parts.all_text_contents() == before
    fields = {"temperature": "0.5", "length": "6", "system": "Be brief.", "prompt": "a draft"}
    for name, value in (fields | {"model": "support"}).items():
        expect(page.locator(f"#{name}")).to_have_value(value)
    expect(page.locator("#remember")).to_be_checked()
    expect(page.locator("#choices label:has(:checked)")).to_have_text(["brief", "router"])
    expect(page.locator("#settings summary")).to_contain_text("temperature 0.5")


def test_a_page_that_is_too_large_to_keep_says_so_and_keeps_its_settings(page):
    set_settings(page, length="3")
    page.evaluate("""() => {
        let size = 2 ** 23;
        for (let key = 0; size > 100; key++) {
            try { sessionStorage.setItem(key, "x".repeat(size)); } catch { size /= 2; }
        }
    }""")
    ask(page, "Hi")
    expect(page.get_by_text("a reload will lose its answers")).to_be_visible()
    reload(page)
    expect(page.locator("#length")).to_have_value("3")


@pytest.mark.parametrize("mode", ["chat", "compare"])
def test_the_correction_form_is_in_view_and_the_card_shows_what_was_kept(page, server, mode):
    if mode == "compare":
        choose(page, "long")
    card = ask(page, "Hi", "long" if mode == "chat" else None)
    button(card, "Bad").click()
    expect(card.locator(".said")).to_have_text("Rated bad")
    reload(page)
    expect(card.locator("[aria-pressed=true]")).to_have_text(["Bad"])
    button(card, "Correct").click()
    assert is_uncovered(card.locator("textarea")) and is_uncovered(button(card, "Send correction"))
    card.get_by_label("The right answer").fill(f"Hello, {mode}")
    button(card, "Send correction").click()
    expect(card.locator(".said")).to_have_text("Corrected")
    reload(page)
    expect(card.locator(".corrected")).to_have_text(f"Hello, {mode}")
    [kept] = [it for it in captured(server, "corrections") if it["correction"] == f"Hello, {mode}"]
    assert kept["id"] in {request["id"] for request in captured(server, "requests")}
    assert [it["good"] for it in captured(server, "feedback") if it["id"] == kept["id"]] == [False]


def test_a_rating_of_an_answer_that_is_gone_shows_the_error_and_no_rating(page, server):
    card = ask(page, "soon gone")
    until(lambda: "soon gone" in str(captured(server, "requests")))
    for file in (server.project / "captured").glob("requests-*"):
        file.unlink()
    button(card, "Good").click()
    expect(card.locator(".unsent")).to_contain_text("No captured answer has this id")
    assert is_uncovered(card.locator(".unsent"))
    expect(card.locator(".said")).to_be_empty()
    expect(button(card, "Good")).to_have_attribute("aria-pressed", "false")


def test_a_correction_that_has_no_room_shows_the_error_and_stays_in_its_form(page):
    card, long = ask(page, "Hi", "long"), "x" * 10**6
    button(card, "Correct").click()
    card.locator("textarea").evaluate("(box, text) => { box.value = text; }", long)
    button(card, "Send correction").click()
    expect(card.locator(".unsent")).to_contain_text("Raise OKAZU_CAPTURE_MB")
    assert is_uncovered(card.locator(".unsent")) and is_uncovered(card.locator("textarea"))
    assert card.locator("textarea").input_value() == long
    expect(card.locator(".said")).to_be_empty()


def test_a_key_that_is_refused_in_mid_chat_is_asked_for_in_view(page):
    ask(page, "first", "long")
    page.evaluate("sessionStorage.setItem('key', 'revoked')")
    card = ask(page, "second")
    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate("scrollY") > 700
    assert is_uncovered(page.locator("#unlock")) and is_uncovered(card.locator("> .error"))
    expect(page.locator("#unlock")).to_contain_text("not one of this server's")
    send(page, "key")
    expect(page.locator("#unlock")).to_be_hidden()
    expect(page.locator("#model")).to_have_value("long")
    button(card, "Retry").click()
    wait(page)
    assert shown(page) == ["first", "word\n" * 60, "second", "word\n" * 60]


def test_retry_asks_one_column_again_with_its_own_model_and_settings(page):
    set_settings(page, length="3")
    choose(page, "cron", "support")
    fail_next(page)
    other = ask(page, "Hi")
    before = other.text_content()
    set_settings(page, length="5")
    choose(page)
    ask(page, "another question")
    expect(page.locator("#problem")).to_have_text("Tick at least one model.")
    button(page, "Retry").click()
    wait(page)
    sent = [(body["model"], body["max_tokens"]) for body in page.bodies]
    assert sent == [("cron", 3), ("support", 3), ("cron", 3)] and last_sent(page) == ["Hi"]
    expect(page.locator("#columns .text").first).to_contain_text(re.compile("^cron.* Hi"))
    assert other.text_content() == before


def test_retry_in_a_chat_asks_the_model_of_its_card(page):
    fail_next(page)
    ask(page, "Hi", "cron")
    page.locator("#model").select_option("support")
    button(page, "Retry").click()
    wait(page)
    assert [body["model"] for body in page.bodies] == ["cron", "cron"]
    expect(page.locator(".text")).to_contain_text("cron")


def test_stop_leaves_each_column_to_be_asked_by_itself(page):
    choose(page, "slow", "support")
    start(page, "Hi")
    expect(page.locator(".text").first).to_contain_text("Hi")
    expect(page.locator(".figures").last).to_have_text("waiting")
    button(page, "Stop").click()
    expect(page.locator(".figures")).to_have_text(["stopped", "stopped"])
    button(page, "Retry").last.click()
    expect(page.locator(".text").last).to_contain_text("support")
    assert [body["model"] for body in page.bodies] == ["slow", "support"]


def test_an_answer_that_a_filter_holds_back_has_the_rate_of_its_whole_time(page):
    set_settings(page, length="30")
    figures = ask(page, "Hi", "same").locator(".figures").text_content()
    found = re.match(r"30 tokens in (\d+) ms · (\d+) tokens/s overall", figures)
    assert int(found[2]) == pytest.approx(30_000 / int(found[1]), abs=1)
    assert int(found[2]) <= 1 / TOKEN_SECONDS  # The fake engine can only be slower than this.


def test_a_first_message_that_is_too_long_gets_the_servers_numbers(page, server):
    messages = [{"role": "user", "content": "word " * 1200}]
    refused = server.call("POST", "/v1/chat/completions", {"model": "stub", "messages": messages})
    message = refused.json()["error"]["message"]
    assert re.search(r"12\d\d tokens.*1000", message)
    expect(ask(page, messages[0]["content"]).locator("> .error")).to_have_text(message)
    expect(page.locator("#prompt")).to_have_value(messages[0]["content"])


def test_a_label_has_its_probability_and_no_rate(page, server):
    [found] = server.post("/classify", model="router", input="billing").json()["data"]
    card = ask(page, "billing", "router")
    expect(card.locator(".text")).to_have_text("billing")
    figures = re.fullmatch(r"probability (.*)% · \d+ ms", card.locator(".figures").text_content())
    assert 0 <= 100 * max(found["probs"]) - float(figures[1]) < 0.1
