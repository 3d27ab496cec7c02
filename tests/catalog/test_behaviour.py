import pytest

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from okazu.generation import Chat, GenerationRequest, Message, Sampling
from okazu.runner.shaping import shaped
from okazu.store.release import LockedVersion
from tests.harness.projects import declare

MODEL = """
source: org/model
generation: {temperature: 0.5, Max-New-Tokens: 9, stop: '\\n'}
system_prompt: Be {brief}.
prompt_template: '{system_prompt} Q: {{ prompt }}\\nA:'
output: trim
"""


def behaviour(folder, adapter=""):
    declare(folder, models_m=MODEL, adapters_a=f"base: m\nsource: org/a\n{adapter}")
    catalog = Catalog.load(folder)
    ref = {"tag": f"a:{0:020}"}
    locked = LockedVersion(
        id="", weights=ref, served=ref, behaviour=catalog.adapters["a"].behaviour
    )
    stored = LockedVersion.model_validate_json(locked.model_dump_json(exclude_none=True))
    return stored.behaviour.over(catalog.models["m"].behaviour)


def test_a_request_comes_first_then_the_adapter_then_its_model(tmp_path):
    own = behaviour(tmp_path, "generation: {temperature: 0, top_k: 3}\noutput: {cut: X}")
    request = shaped(GenerationRequest("{system}", Sampling(top_k=7), usual_length=16), own, 0)
    assert request.sampling == Sampling(max_tokens=9, temperature=0, top_k=7, stop=("\n",))
    assert request.input == "Be {brief}. Q: {system}\nA:"
    assert [(each.cut, each.trim) for each in own.output] == [("X", None), (None, True)]


def test_a_repeated_filter_keeps_the_models_place_for_it(tmp_path):
    own = behaviour(tmp_path, "output: [trim, {cut: X}]")
    assert [(each.cut, each.trim) for each in own.output] == [("X", None), (None, True)]


def test_the_system_prompt_gives_way_to_a_chats_own_and_to_none(tmp_path):
    def roles_and_texts(adapter, *messages):
        chat = shaped(GenerationRequest(Chat(messages)), behaviour(tmp_path, adapter), 0).input
        return [message.content for message in chat.messages]

    user = Message("user", "Hi")
    assert roles_and_texts("", user) == ["Be {brief}.", "Hi"]
    assert roles_and_texts("", Message("system", "Mine"), user) == ["Mine", "Hi"]
    assert roles_and_texts("system_prompt: None", user) == ["Hi"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt_template: 'Q: {promt}'", "no place for the prompt"),
        ("generation: {temprature: 1}", "Did you mean temperature"),
        ("output: [{cut: '<|im_end|>'}]", "literal: true"),
        ("output: [{cut: '(a'}]", "not a regular expression"),
        ("output: [{redact: 'a*'}]", "matches empty text"),
        ('output: [{redact: "\\bword"}]', "single quotes"),
        ("output: [{cut: a, block: b}]", "one of"),
        ("output: [{cut: a, with: b}]", "does not apply"),
        ("output: [{function: 'none.py:f'}]", "cannot read the filter"),
    ],
)
def test_a_slip_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(OkazuError, match=f"adapters/a.yaml: .*{message}"):
        behaviour(tmp_path, text)
