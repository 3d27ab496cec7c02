"""What a schema is rewritten to lets through no more than the schema itself does."""

import json
import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from okazu.engines.schemas import numbers
from okazu.engines.schemas.patterns import none_of, spelt_out
from okazu.engines.schemas.rewriting import held
from okazu.engines.schemas.validation import compiled, validator_for
from okazu.generation import Chat, GenerationRequest, RequestError, Tool

BOUNDS = st.integers(-2500, 2500) | st.integers(-9999, 9999).map(lambda n: n / 100)
RANGES = st.fixed_dictionaries(
    {"type": st.sampled_from(["integer", "number"])},
    optional=dict.fromkeys(numbers.KEYWORDS[:4], BOUNDS)
    | {"multipleOf": st.sampled_from([1, 2, 5, 25, 1000, 0.1, 0.01])},
)


@settings(max_examples=150)
@given(RANGES, st.lists(BOUNDS, max_size=30))
def test_a_numbers_digits_match_just_what_its_schema_takes(schema, others):
    pattern, fits = re.compile(numbers.digits(schema) or "(?!)"), validator_for(schema).is_valid
    edges = [Fraction(str(each)) for each in schema.values() if not isinstance(each, str)]
    near = [edge + Fraction(step, 100) for edge in edges for step in (-100, -1, 0, 1, 100)]
    for each in [*near, *(Fraction(str(other)) for other in others), Fraction(0)]:
        value = int(each) if each.denominator == 1 else float(each)
        assert bool(pattern.match(str(value))) == fits(value), value


@pytest.mark.parametrize(
    "pattern",
    [r"^\p{L}+$", r"^\d{2}$", r"^\w+$", "ab", "^a.*$", r"^a|b$", r'^[^a]"?\\?$', r"^(?<x>a\s)+?b$"],
)
def test_a_pattern_is_spelt_out_for_the_text_between_the_quotes(pattern):
    spelt, letters = re.compile(spelt_out(pattern)), 'ab1 "\\\n'
    for text in (a + b + c for a in letters for b in ("", *letters) for c in ("", *letters)):
        assert bool(spelt.match(json.dumps(text)[1:-1])) == bool(
            compiled(pattern).search(text)
        ) or (
            text.endswith("\n")  # Python's $ matches before a last line end, and JavaScript's not.
        )
    assert not spelt.match('a"')


def test_a_patterns_length_and_a_list_of_banned_words_are_held():
    spelt = re.compile(spelt_out(r"^x\d+$", 3, 4))
    assert [bool(spelt.match("x" + "1" * n)) for n in (1, 2, 3, 4)] == [False, True, True, False]
    others = re.compile(spelt_out(none_of(["no", "not"])))
    assert [w for w in ("", "n", "no", "not", "note", "yes") if not others.match(w)] == [
        "no",
        "not",
    ]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "multipleOf": 7}, "multipleOf"),
        ({"type": "string", "pattern": "^(?=a)"}, "pattern"),
        ({"type": "object", "not": {"required": ["a"]}}, "not"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name_unless_a_tool_is_not_strict(schema, keyword):
    whole = {"type": "object", "properties": {"a": schema}}

    def with_tool(strict):
        return GenerationRequest(Chat((), (Tool("a", "", whole, strict),)))

    for request in (GenerationRequest("Hi", schema=whole), with_tool(True)):
        with pytest.raises(RequestError, match=f"keyword {keyword} "):
            held(request, native=False)
    assert held(with_tool(False), native=False).input.tools


def test_a_property_may_have_a_keywords_name():
    schema = {"type": "object", "properties": {"not": {"type": "string"}, "pattern": {}}}
    assert held(GenerationRequest("Hi", schema=schema), native=False).schema == schema
