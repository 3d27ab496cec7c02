from dataclasses import replace
from types import SimpleNamespace

import pytest

from okazu.prepare import convert
from okazu.store.manifest import Description, ModelFacts


@pytest.mark.parametrize("lasting", [False, True])
def test_a_converters_failure_gives_its_cause_and_is_tried_again_unless_it_will_last(
    context, monkeypatch, lasting
):
    sizes = dict.fromkeys(["hidden_size", "layers", "kv_width", "context_length", "vocab_size"], 1)
    facts = ModelFacts(format="transformers", architecture="A", weight_type="float16", **sizes)
    recipe, tries = {"lasting": str(lasting)}, []
    model = context.store.ensure("failing", "model", recipe, lambda _: Description(model=facts))

    def run(*_, **__):
        tries.append(1)
        return {"text": "the cause", "lasting": lasting}

    monkeypatch.setattr(convert, "llama_converters", lambda _: None)
    context = replace(context, jobs=SimpleNamespace(run=run))
    for _ in range(2):
        with pytest.raises(convert.Unconvertible, match="the cause"):
            convert.model_form("failing", model, "auto", context)
    assert len(tries) == 2 - lasting
