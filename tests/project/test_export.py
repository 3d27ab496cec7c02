import json

from tests.harness.commands import okazu, refusal
from tests.harness.projects import declare
from tests.harness.reference import peft_answers


def test_exports_load_in_transformers_and_a_merge_can_be_quantized(tmp_path, tiny):
    adapter = f"base: tiny\nsource: {tiny / 'compiled'}"
    project = declare(tmp_path, models_tiny=f"source: {tiny / 'model'}", adapters_a=adapter)
    okazu(project, "merge", "a")
    okazu(project, "add", "a-merged", "--quantize", "q8_0")
    for name in ("a", "a-merged", "a-merged-q8_0"):
        okazu(project, "export", name, f"out/{name}")
    cases = [(tiny / "plain", "Hello there"), (project / "out/a", "Hello there")]
    original, exported = peft_answers(tiny / "model", cases)
    [merged] = peft_answers(project / "out/a-merged", [(None, "Hello there")])
    assert original["text"] == exported["text"] == merged["text"] != ""
    assert [file.name for file in (project / "out/a-merged-q8_0").iterdir()] == ["model.gguf"]

    kinds = {e["name"]: e["kind"] for e in json.loads(okazu(project, "list", "--json").stdout)}
    assert (kinds["a-merged"], kinds["a-merged-q8_0"]) == ("merge", "variant")
    assert "not empty" in refusal(project, "export", "a", "out/a")
    assert "a is merged into a-merged" in refusal(project, "remove", "a")
