import asyncio
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from okazu.engines.labels import labels_of, probabilities
from okazu.errors import OkazuError
from okazu.generation import Chat, Labels, Message, RequestError
from okazu.store.manifest import Classifier
from tests.engines.sizes import model


def logit(begun, token):
    return random.Random(f"{begun} {token}").gauss(0, 3)


@given(
    st.sets(st.lists(st.integers(1, 3), max_size=4).map(tuple), min_size=2, max_size=30),
    st.sampled_from([0.5, 1, 3]),
)
def test_they_are_those_of_an_answer_that_may_be_nothing_else(answers, temperature):
    spelt, asked = [(*tokens, 0) for tokens in sorted(answers)], []

    async def ask(begun, ids):
        asked.append(begun)
        assert len(ids) > 1
        return [logit(begun, id) for id in ids]

    def exact(own):
        for depth, token in enumerate(own):
            ids = {each[depth] for each in spelt if each[:depth] == own[:depth]}
            weights = {id: math.exp(logit(own[:depth], id) / temperature) for id in ids}
            yield weights[token] / sum(weights.values())

    labels = Labels(tuple(map(str, spelt)), temperature)
    found = asyncio.run(probabilities([(t, i) for i, t in enumerate(spelt)], labels, ask))
    assert list(found.values()) == pytest.approx([math.prod(exact(t)) for t in spelt], abs=1e-3)
    assert sum(found.values()) == pytest.approx(1) and len(asked) == len(set(asked))


def test_a_sure_model_is_asked_only_along_its_answer_however_many_labels_there_are():
    spelt, asked = [(a, 7, b, 0) for a in range(30) for b in range(30)], []

    async def ask(begun, ids):
        asked.append(begun)
        return [0 if id == 4 else -20 for id in ids]

    labels = Labels(tuple(map(str, spelt)))
    found = asyncio.run(probabilities([(t, i) for i, t in enumerate(spelt)], labels, ask))
    assert asked == [(), (4, 7)] and found["(4, 7, 4, 0)"] > 0.999


def test_weights_that_give_no_numbers_give_no_label():
    async def ask(_, ids):
        return [0, math.nan]

    with pytest.raises(RequestError, match="NaN"):
        asyncio.run(probabilities([((1,), 0), ((2,), 1)], Labels(("a", "b")), ask))


def test_declared_labels_name_a_heads_outputs_and_never_shuffle_its_own_names():
    head = Classifier(labels=("a", "b"), is_head=True, temperature=2)
    assert labels_of(None, head) == labels_of(("b", "a"), head) == Labels(("a", "b"), 2)
    with pytest.raises(OkazuError, match="such as a, are not the declared"):
        labels_of(("x", "y"), head)
    head = head.model_copy(update={"labels": ("LABEL_0", "LABEL_1")})
    assert labels_of(("x", "y"), head).names == ("x", "y")
    with pytest.raises(OkazuError, match="3 labels, but its head has 2"):
        labels_of(("a", "b", "c"), head)
    assert labels_of((), head.model_copy(update={"is_head": False})) is None


@pytest.mark.parametrize(
    ("answered", "asking", "opening"),
    [
        ("<a>{}</a>", "<a>", ""),
        ("<a><think>\n\n</think>\n\n{}</a>", "<a>", "<think>\n\n</think>\n\n"),
        ("<a>{}</a>", "<a><think>\n", "\n</think>\n\n"),
    ],
)
def test_a_label_follows_what_the_template_writes_before_an_answer(answered, asking, opening):
    turn = answered.replace("{}", "{{ m.content }}")
    template = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
    template += f"{turn}{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}"
    template += f"{asking}{{% endif %}}"
    chat = Chat((Message("user", "Which?"),))
    assert model(template=template).around_answer(None, chat) == (opening, "</a>")
