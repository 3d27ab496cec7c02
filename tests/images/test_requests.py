import base64
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from playwright.sync_api import expect

from okazu.engines.llamacpp import images as llamacpp_images
from okazu.images import data_url
from okazu.records.reading import read_records
from tests.harness.browser import phone_page, send, set_settings
from tests.harness.commands import okazu
from tests.harness.images import broken_files, chat, gap, picture, saved, served_steps
from tests.harness.inprocess import hosting, really_hosting
from tests.harness.processes import until

engines = pytest.mark.suite("engines")
DATA, OTHER = saved(picture(0)), saved(picture(1))
SHORT = {"model": "one", "temperature": 0, "max_tokens": 6}
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(DATA).decode()}


@pytest.fixture(scope="module")
def server(seeing):
    with really_hosting(seeing, OKAZU_API_KEY="a,b", OKAZU_CAPTURE=seeing / "captured") as server:
        yield server


def answer(server, *parts, **more):
    reply = server.client.chat.completions.create(messages=chat(*parts), **SHORT | more)
    return reply.choices[0].message.content


def refusal(server, messages, model="one"):
    reply = server.call("POST", "/v1/chat/completions", {"model": model, "messages": messages})
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def test_a_model_without_an_encoder_refuses_by_name(stub):
    with hosting(stub) as server:
        assert refusal(server, chat(DATA, "What?"), "cron").startswith("stub reads no images")


@engines
def test_each_dialect_and_command_shows_the_same_image(server, tmp_path):
    expected = answer(server, DATA, "What?")
    assert expected != answer(server, OTHER, "What?")
    parts = [{"type": "input_image", "image_url": data_url(DATA)}]
    given = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}]
    fields = {"model": "one", "temperature": 0, "max_output_tokens": 6}
    assert server.client.responses.create(input=given, **fields).output_text == expected
    blocks = [{"type": "image", "source": SOURCE}, {"type": "text", "text": "What?"}]
    with anthropic.Anthropic(base_url=server.url, api_key="a") as client:
        given, fields = [{"role": "user", "content": blocks}], {"extra_body": {"temperature": 0}}
        reply = client.messages.create(model="one", max_tokens=6, messages=given, **fields)
        assert reply.content[0].text == expected
    (file := tmp_path / "a.png").write_bytes(DATA)
    flags = "-m", "one", "--temperature", 0, "--max-tokens", 6
    env = {"OKAZU_URL": server.url, "OKAZU_API_KEY": "a"}
    asked = okazu(tmp_path, "query", "--image", file, "What?", *flags, **env)
    assert asked.stdout.strip() == expected.strip()


@engines
def test_a_tools_result_may_hold_an_image(server):
    call = {"type": "tool_use", "id": "c", "name": "shoot", "input": {}}

    def after(data):
        source = SOURCE | {"data": base64.b64encode(data).decode()}
        result = {"type": "tool_result", "tool_use_id": "c"}
        result["content"] = [{"type": "image", "source": source}]
        turns = zip(("user", "assistant", "user"), ("Look.", [call], [result]), strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        return server.post("/v1/messages", messages=messages, **SHORT).json()["content"][0]["text"]

    given = [{"role": "user", "content": "Look."}]
    given += [{"type": "function_call", "call_id": "c", "name": "shoot", "arguments": "{}"}]
    output = [{"type": "input_image", "image_url": data_url(DATA)}]
    given += [{"type": "function_call_output", "call_id": "c", "output": output}]
    reply = server.client.responses.create(
        model="one", input=given, temperature=0, max_output_tokens=6
    )
    assert reply.output_text == after(DATA) != after(OTHER)


@engines
def test_a_cached_image_serves_only_its_own_adapter_and_key(server, monkeypatch):
    body = SHORT | {"messages": chat(saved(picture(7)), "What?")}
    first, write = server.post("/v1/chat/completions", **body).json(), llamacpp_images._write

    def without_pixels(handle, *more):
        ids = write(os.open(os.devnull, os.O_WRONLY), *more)
        os.close(handle)
        return ids

    monkeypatch.setattr(llamacpp_images, "_write", without_pixels)
    assert server.post("/v1/chat/completions", **body).json()["choices"] == first["choices"]
    for model, key in (("one", "b"), ("other", "a"), ("tiny", "a")):
        reply = server.call("POST", "/v1/chat/completions", body | {"model": model}, key)
        assert "cannot read the pixels" in reply.text


@engines
def test_a_users_text_cannot_stand_for_an_image(server):
    plain = served_steps(server, "one", (DATA, "A"))["prompt_tokens"]
    assert served_steps(server, "one", (DATA, "A<image>\ufdd3"))["prompt_tokens"] < plain + 8
    assert answer(server, "<image><image>\ufdd3")


@engines
def test_bad_images_get_a_400_and_leave_nothing_behind(server):
    for name, (data, cause) in broken_files().items():
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        assert re.search(cause, refusal(server, messages)), name
    assert "over 100 images" in refusal(server, chat(*[DATA] * 101))
    assert "The images take 2800 tokens" in refusal(server, chat(*[DATA] * 100))
    assert "over 64 MB" in refusal(server, chat(DATA + bytes(2**26)))
    assert answer(server, DATA + bytes(2**24), "What?") == answer(server, DATA, "What?")
    folder = server.runner.supervisors["tiny"].session.wire.folder
    until(lambda: not list(folder.glob("tmp*")))
    assert server.metric("okazu_restarts_total") == 0


@engines
def test_clients_that_leave_amid_their_images_spoil_no_other(server):
    expected = served_steps(server, "one", (DATA, "What?"))

    def leave(seed):
        messages = chat(*(saved(picture(seed + each)) for each in range(20)))
        server.client.chat.completions.create(messages=messages, stream=True, **SHORT).close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(leave, range(0, 600, 100)))
    assert gap(served_steps(server, "one", (DATA, "What?")), expected) < 0.01
    assert server.metric("okazu_restarts_total") == 0


@engines
def test_a_corrected_answer_becomes_a_record_with_its_image(server, seeing, tmp_path):
    reply = server.client.chat.completions.create(messages=chat(OTHER, "Which?"), **SHORT)
    server.post("/v1/feedback", id=reply.id, correction="Dots")
    arguments = "dataset", "one", tmp_path / "a.jsonl", "--reviewed", "--key", 1
    okazu(seeing, *arguments, OKAZU_CAPTURE=seeing / "captured")
    [record] = read_records(tmp_path / "a.jsonl", images=True)
    assert [image.data for image in record.messages[0].images] == [OTHER]


@engines
def test_the_playground_sends_a_file_as_a_client_would(server):
    with phone_page(server.url) as page:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        send(page, "a")
        page.get_by_label("Model", exact=True).select_option("one")
        set_settings(page, temperature="0", length="6")
        files = [("a.png", "image/png", DATA), ("b.png", "image/png", OTHER)]
        files += [("c.txt", "text/plain", b"c")]
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image", exact=True).click()
        keys = "name", "mimeType", "buffer"
        chooser.value.set_files([dict(zip(keys, each, strict=True)) for each in files])
        expect(page.get_by_text("c.txt is no PNG")).to_be_visible()
        page.get_by_label("Remove image 2").click()
        with page.expect_request("**/chat/completions") as sent:
            send(page, "What?")
        assert json.loads(sent.value.post_data)["messages"] == chat(DATA, "What?")
        expect(page.locator("#stop")).to_be_disabled()
        page.reload()
        shown = page.locator("#chat").get_by_alt_text("Image 1")
        expect(shown).to_have_js_property("naturalWidth", 150)
        expect(page.locator("#attached img")).to_have_count(0)
