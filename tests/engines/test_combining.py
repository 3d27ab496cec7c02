"""Whatever a grammar writes for the rewritten schema fits the client's own."""

import json
import random
import re
from itertools import product
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, HttpUrl, TypeAdapter

from okazu.engines.schemas.patterns import spelt_out
from okazu.engines.schemas.rewriting import held
from okazu.engines.schemas.validation import validator_for
from okazu.generation import Chat, GenerationRequest, RequestError, Tool

NUMBERS = [n / 2 if n % 2 else n // 2 for n in range(-8, 25)]
TEXTS = ["".join(each) for size in range(6) for each in product("ab", repeat=size)]
ANYTHING = [None, True, -3, 0.5, 7, "", "abab", [], [1], {}, {"a": 1}]


def rewritten(schema, native=False):
    return held(GenerationRequest("Hi", schema=schema), native=native).schema


def written(node, root, draw):
    """A value, by just the keywords that llama.cpp's common/json-schema.cpp reads."""
    assert "allOf" not in node
    if "$ref" in node:
        _, where, name = node["$ref"].split("/")
        return written(root[where][name], root, draw)
    if choices := node.get("oneOf", node.get("anyOf")):
        return written(draw.choice(choices), root, draw)
    kind, get = node.get("type"), node.get
    kind = draw.choice(kind) if isinstance(kind, list) else kind
    if "const" in node or "enum" in node:
        return node["const"] if "const" in node else draw.choice(node["enum"])
    if kind == "object":
        named = get("properties", {})
        found = {k: v for k, v in named.items() if k in get("required", ()) or draw.random() < 0.5}
        if (other := get("additionalProperties", "properties" not in node)) is not False:
            found |= {
                k: {} if other is True else other for k in draw.sample("abc", 1) if k not in named
            }
        return {name: written(each, root, draw) for name, each in found.items()}
    if kind == "array":
        items = get("items", get("prefixItems", {}))
        if not isinstance(items, list):
            items = [items] * draw.randint(get("minItems", 0), get("maxItems", get("minItems", 1)))
        return [written(each, root, draw) for each in items]
    if kind == "integer":
        low = get("minimum", get("exclusiveMinimum", -21) + 1)
        return draw.randint(low, get("maximum", get("exclusiveMaximum", 21) - 1))
    if kind == "number":
        return draw.choice([n for n in NUMBERS if re.match(get("x-digits", ""), str(n))])
    if kind == "string":
        lengths = f"^.{{{get('minLength', 0)},{get('maxLength', '')}}}$"
        return draw.choice([text for text in TEXTS if re.match(get("pattern", lengths), text)])
    return draw.choice({"boolean": [True, False], "null": [None]}.get(kind, ANYTHING))


def drawn(draw, depth=2):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if draw.random() < 0.55}

    def inner():
        return (
            drawn(draw, depth - 1) if depth else draw.choice([{}, {"type": "null"}, {"const": 1}])
        )

    low, high = draw.randint(0, 3), draw.randint(3, 4)
    kinds = [
        lambda: some(
            type=draw.choice(["integer", "number"]),
            minimum=low,
            exclusiveMinimum=1,
            maximum=high + 4,
        ),
        lambda: some(type="string", minLength=low, maxLength=high, pattern="^a+b*$"),
        lambda: some(type=["integer", "string"]) | {"enum": draw.sample([1, 2, "a", True, 6], 3)},
        lambda: some(
            type="object",
            properties={name: inner() for name in draw.sample("abc", 2)},
            required=draw.sample("abc", 1),
            **{draw.choice(["additional", "unevaluated"]) + "Properties": draw.random() < 0.3},
        ),
        lambda: some(type="array", prefixItems=[inner()], items=inner(), minItems=low, maxItems=3),
    ]
    kind = draw.choice(kinds)
    if not depth or draw.random() < 0.3:
        return kind()
    branches = [kind() if draw.random() < 0.6 else inner() for _ in range(2)]
    beside = draw.choice([dict, dict, kind, lambda: {"$ref": "#/$defs/small"}])()
    return beside | {draw.choice(["allOf", "anyOf", "oneOf"]): branches}


def assert_held(schema, draw, times=12):
    grammar, fits = rewritten(schema), validator_for(schema).is_valid
    values = [written(grammar, grammar, draw) for _ in range(times)]
    assert not [value for value in values if not fits(value)], (schema, grammar)
    return values


def test_a_drawn_schema_is_held_or_refused():
    accepted = 0
    for seed in range(400):
        draw = random.Random(seed)
        schema = drawn(draw) | {"$defs": {"small": {"maximum": 6}}}
        try:
            assert_held(schema, draw)
        except RequestError as error:
            assert error.status == 400
        else:
            accepted += 1
    assert accepted > 220


def integers(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"allOf": [integers(0, 5), integers(3, 9)]}, {3, 4, 5}),
        ({"oneOf": [integers(0, 5), integers(2, 6)]}, {0, 1, 6}),
        ({"$ref": "#/$defs/a", "maximum": 1, "$defs": {"a": integers(0, 9)}}, {0, 1}),
        ({"anyOf": [integers(0, 9), {"type": "null"}], "minimum": 8}, {8, 9, None}),
        ({"type": "string", "enum": ["a", 1]}, {"a"}),
        ({"type": ["string", "null"], "enum": ["a", "b"], "pattern": "a"}, {"a"}),
    ],
)
def test_every_value_that_fits_can_still_be_written(schema, values):
    assert set(assert_held(schema, random.Random(0), 60)) == values


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "keyword oneOf .* use anyOf"),
        ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "keyword pattern "),
        ({"allOf": [integers(0, 1), integers(2, 3)]}, "No value fits"),
        ({"type": "string", "pattern": "^(a+-)*$", "maxLength": 9}, "keyword maxLength "),
        ({"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]}] * 9}, "too many combinations"),
    ],
)
def test_the_rest_is_refused_beforehand_unless_a_tool_is_not_strict(schema, message, native):
    with pytest.raises(RequestError, match=message):
        rewritten(schema, native)
    tool = Tool("a", "", {"type": "object", "properties": {"a": schema}})
    [kept] = held(GenerationRequest(Chat((), (tool,))), native=native).input.tools
    assert kept.parameters["properties"].keys() == {"a"}


def test_a_definition_that_is_no_schema_is_refused():
    with pytest.raises(RequestError, match="not a valid schema"):
        rewritten({"$ref": "#/$defs/a", "$defs": {"a": {"properties": 3}}})


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: int = 0


class Bud(BaseModel):
    kind: Literal["bud", "flower"] = "bud"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    next: "Tree"


Tree = Annotated[Leaf | Bud | Branch, Field(discriminator="kind")]


def test_pydantics_discriminated_union_is_held_with_its_tag_at_any_depth():
    tree = TypeAdapter(Tree)
    values = assert_held(tree.json_schema(), random.Random(0), 60)
    assert {type(tree.validate_python(value)) for value in values} == {Leaf, Bud, Branch}
    assert any(json.dumps(value).count("branch") > 1 for value in values)
    assert rewritten(TypeAdapter(HttpUrl).json_schema()).keys() == {
        "type",
        "minLength",
        "maxLength",
    }


def holding(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


@pytest.mark.parametrize(
    ("schema", "shapes"),
    [
        ({"oneOf": [holding(kind={"const": n}, a=integers(0, 1)) for n in range(60)]}, ["a kind"]),
        ({"allOf": [holding(a=integers(0, 5)), holding(a=integers(5, 9), b={})]}, ["a b"]),
        ({"oneOf": [holding(a={}), holding(b={})]}, ["a", "b"]),
        (
            {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": [name]} for name in "ab"]},
            ["a", "b"],
        ),
        (holding(a={"allOf": [integers(0, 1)]}, b={"$ref": "#/properties/a/allOf/0"}), ["a b"]),
    ],
)
def test_unions_and_intersections_as_zod_and_people_write_them_are_held(schema, shapes):
    values = assert_held(schema, random.Random(0))
    assert sorted({" ".join(sorted(value)) for value in values}) == shapes


@pytest.mark.parametrize(
    "pattern", ["^a+b+$", "b", "^(ab)+a?$", "^(a|bb)b*$", "^a(b+a)?$", "^(a|b){2,}$", "^a{6}$|^b+$"]
)
@pytest.mark.parametrize(("least", "most"), [(0, 3), (3, None), (2, 4), (3, 3)])
def test_a_pattern_with_a_length_matches_just_the_texts_that_fit_both(pattern, least, most):
    spelt = re.compile(spelt_out(pattern, least, most))
    fitting = [t for t in TEXTS if re.search(pattern, t) and least <= len(t) <= (most or 9)]
    assert list(filter(spelt.match, TEXTS)) == fitting
