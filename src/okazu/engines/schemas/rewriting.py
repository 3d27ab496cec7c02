"""Rewrite the keywords that a grammar would skip as ones that it holds, or refuse them by name."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from referencing.exceptions import Unresolvable

from okazu.engines.schemas import numbers
from okazu.engines.schemas.combining import Combiner, is_combined
from okazu.engines.schemas.merging import (
    COMBINING,
    KEYWORDS_OF,
    LIMITING,
    TYPES,
    Node,
    Unheld,
    item_of,
    property_of,
    tuple_of,
)
from okazu.engines.schemas.patterns import none_of, spelt_out
from okazu.generation import Chat, GenerationRequest, JsonObject, RequestError

_DEFINITIONS = ("$defs", "definitions")
_DEFINED = re.compile(r"#/(\$defs|definitions)/[^/%~]+")
_NEVER_HELD = (
    "not", "if", "uniqueItems", "contains", "dependentRequired", "dependentSchemas", "dependencies",
    "multipleOf", "$dynamicRef", "$recursiveRef",
)  # fmt: skip
_ONLY_NATIVE = (
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
)
_NO_LIMIT = {"uniqueItems": False, "minProperties": 0, "propertyNames": {"type": "string"}}
_FORMAT_LENGTHS = {"date": (10, 10), "time": (9, 24), "date-time": (20, 35), "uuid": (36, 36)}
_MOST_WORK, _LONGEST_TUPLE = 200_000, 1000
_TOO_LARGE = "The schema is too large, so simplify it"


class _NothingFits(Exception):
    pass


def held(request: GenerationRequest, *, native: bool) -> GenerationRequest:
    """A `native` grammar, which is xgrammar, holds a number's range by itself.

    A tool that is not strict keeps whatever cannot be held, and is never refused for it.
    """
    if request.schema is not None:
        request = replace(request, schema=_Rewriter(request.schema, native, True).whole())
    if isinstance(chat := request.input, Chat) and chat.tools:
        tools = tuple(
            replace(tool, parameters=_Rewriter(tool.parameters, native, tool.strict).whole())
            if tool.strict or not native
            else tool
            for tool in chat.tools
        )
        if tools != chat.tools:  # The prompt must show the client's own.
            shown = [replace(tool, strict=False).as_json() for tool in chat.tools]
            variables = {**(chat.template_variables or {}), "tools": shown}
            chat = replace(chat, tools=tools, template_variables=variables)
            request = replace(request, input=chat)
    return request


@dataclass
class _Rewriter:
    schema: JsonObject
    native: bool
    strict: bool
    _work: int = 0
    _names: dict[str, str] = field(default_factory=dict)
    """Of each part that is combined, or that a $ref leads to, by its JSON."""
    _referred: set[str] = field(default_factory=set)
    _made: dict[str, Node] = field(default_factory=dict)
    """Those parts, once they are rewritten."""

    def whole(self) -> Node:
        try:
            found: Node = self._node(dict(self.schema))
            for key in self.schema.keys() & _DEFINITIONS:
                found[key] = {name: self._node(each) for name, each in self.schema[key].items()}
            if self._referred - self._made.keys():
                raise _NothingFits
        except _NothingFits:
            if not self.strict:
                return dict(self.schema)
            raise RequestError(
                "No value fits a part of the schema. Correct its bounds, its `not`, or the parts "
                "that contradict each other."
            ) from None
        except (AttributeError, TypeError):  # A draft checks only the keywords that it knows.
            if not self.strict:
                return dict(self.schema)
            raise RequestError(
                "A definition, or the target of a $ref, is not a valid schema. Correct it."
            ) from None
        except Unheld as error:
            raise RequestError(
                f"The engine cannot hold an answer to the schema's keyword {error.keyword} here. "
                f"{error.fix}.",
                code="unsupported_schema",
            ) from None
        if not self.strict and "anyOf" in found:  # A tool's parser looks for its properties.
            found = {k: self.schema[k] for k in ("type", "properties") if k in self.schema} | found
        if own := {name: self._made[name] for name in sorted(self._referred)}:
            found["$defs"] = found.get("$defs", {}) | own
        return found

    @cached_property
    def _combiner(self) -> Combiner:
        return Combiner(self.schema)

    def _node(self, given: Any) -> Node:
        if given is False:
            raise _NothingFits
        node = {} if given is True else {k: v for k, v in given.items() if k not in _DEFINITIONS}
        node = {k: v for k, v in node.items() if k not in _NO_LIMIT or v != _NO_LIMIT[k]}
        self._work += 1
        try:
            if is_combined(node) or node.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
                return self._once(node)
            if "$ref" in node and not _DEFINED.fullmatch(node["$ref"]):
                # llama.cpp takes no $ref to the root, and another part may be rewritten away.
                target = self._combiner.target(node["$ref"])
                return self._once(target if isinstance(target, dict) else {"allOf": [target]})
            if "anyOf" in node:
                return node | self._any_of(node["anyOf"])
            return self._plain(node)
        except Unheld as error:
            self._refuse(error)
            return node

    def _once(self, node: Node) -> Node:
        """A part that comes again, as within itself, becomes a definition."""
        if (key := json.dumps(node, sort_keys=True)) in self._names:
            self._referred.add(self._names[key])
            return {"$ref": f"#/$defs/{self._names[key]}"}
        name = self._names[key] = f"okazu-{self._work}"
        try:
            self._spend(10 + len(key) // 100, min(node.keys() & COMBINING, default="$ref"))
            made = self._any_of(self._combiner.ways(node))
        except (Unheld, _NothingFits):
            del self._names[key]
            raise
        self._made[name] = made["anyOf"][0] if len(made["anyOf"]) == 1 else made
        return dict(self._made[name])

    def _any_of(self, branches: list[Any]) -> Node:
        found = []
        for branch in branches:
            with suppress(_NothingFits):
                found.append(self._node(branch))
        if not found:
            raise _NothingFits
        return {"anyOf": found}

    def _plain(self, node: Node) -> Node:
        if node.get("not") in ({}, True):  # Zod writes this for what may be left out.
            raise _NothingFits
        if (listed := self._as_values(node)) is not None:
            return listed
        if "type" not in node and (kinds := [k for k, v in KEYWORDS_OF.items() if node.keys() & v]):
            node["type"] = kinds[0] if len(kinds) == 1 else kinds
        if isinstance(node.get("type"), list) and node.keys() & LIMITING - {"type"}:
            return self._any_of([node | {"type": each} for each in node["type"]])
        kind = {"integer": "number"}.get(str(node.get("type")), node.get("type"))
        others = [keywords for each, keywords in KEYWORDS_OF.items() if each != kind]
        node = {k: v for k, v in node.items() if not any(k in each for each in others)}
        if "not" in node and (allowed := self._without_not(node)) is not node:
            return self._node(allowed)
        if kind == "object":
            node = self._object(node)
        elif kind == "array":
            node = self._array(node)
        elif kind == "number":
            node = self._number(node)
        elif kind == "string":
            node = self._string(node)
        unheld = {*_NEVER_HELD, *(() if self.native else _ONLY_NATIVE)}
        # xgrammar holds the multiples of an integer that has no bounds.
        if self.native and node.get("type") == "integer" and numbers.is_unbounded(node):
            node = {k: v for k, v in node.items() if k not in numbers.KEYWORDS[:-1]}
            unheld.remove("multipleOf")
        for key in sorted(node.keys() & unheld):
            self._refuse(Unheld(key))
        return node

    def _as_values(self, node: Node) -> Node | None:
        """Where few values can fit, try each. That holds any keyword."""
        if not node.keys() & {"not", "if", "multipleOf", "enum", "const"}:
            return None
        if (values := self._combiner.values(node)) is None:
            return None
        if not values:
            raise _NothingFits
        kept = {k: v for k, v in node.items() if k == "type" or k not in LIMITING}
        return kept | ({"const": values[0]} if "const" in node else {"enum": values})

    def _without_not(self, node: Node) -> Node:
        banned, rest = node.get("not"), {k: v for k, v in node.items() if k != "not"}
        if not isinstance(banned, dict) or len(banned.keys() - {"type"}) > 1:
            return node
        if banned.keys() == {"type"}:
            kinds = [banned["type"]] if isinstance(banned["type"], str) else banned["type"]
            kinds = [*kinds, *["integer"] * ("number" in kinds)]
            left = [k for k in ([rest["type"]] if "type" in rest else TYPES) if k not in kinds]
            if "integer" in kinds and "number" in left:
                return node
            return {"anyOf": [rest | {"type": each} for each in left]}
        values = [banned["const"]] if "const" in banned else banned.get("enum")
        if values is None or len(str(values)) > 1000:
            return node
        values, kind = list(filter(self._combiner.fits(rest), values)), rest.get("type")
        if not values:
            return rest
        if kind == "string" and not rest.keys() & {"pattern", "format", "minLength", "maxLength"}:
            return rest | {"pattern": none_of(values)} if max(map(len, values)) < 80 else node
        if kind in ("integer", "number") and rest.keys().isdisjoint(numbers.KEYWORDS[1::2]):
            edges, ways = [None, *sorted(values), None], []
            for low, high in pairwise(edges):
                way = dict(rest)
                if low is not None:
                    way = {k: v for k, v in way.items() if k != "minimum"} | {
                        "exclusiveMinimum": low
                    }
                if high is not None:
                    way = {k: v for k, v in way.items() if k != "maximum"} | {
                        "exclusiveMaximum": high
                    }
                ways += [way] * (numbers.digits(way) != "")
            return {"anyOf": ways}
        return node

    def _object(self, node: Node) -> Node:
        """The grammars write only the properties that are named, even of the required ones."""
        required, named = node.get("required", ()), node.get("properties", {})
        if missing := {name: property_of(node, name) for name in required if name not in named}:
            if "patternProperties" in node:
                self._refuse(Unheld("required", "Name each of them in properties"))
            node = {"additionalProperties": "properties" not in node} | node
        if named or missing:
            node["properties"] = {}
        for name, each in (named | missing).items():
            try:
                node["properties"][name] = self._node(each)
            except _NothingFits:
                if not self.strict and each is not False:
                    node["properties"][name] = each
                elif name in required:
                    raise
                else:
                    node["additionalProperties"] = False
        if isinstance(other := node.get("additionalProperties"), dict):
            node["additionalProperties"] = False
            with suppress(_NothingFits):
                node["additionalProperties"] = self._node(other)
        if patterns := node.get("patternProperties"):
            node["patternProperties"] = {key: self._node(each) for key, each in patterns.items()}
        return node

    def _array(self, node: Node) -> Node:
        """The grammars write all of a tuple's items and no more, whatever its bounds."""
        (first, rest), least = tuple_of(node), node.get("minItems", 0)
        most: Any = node.get("maxItems", max(least, len(first)))
        if least > most:
            raise _NothingFits
        if not first and rest is not False:
            node = {k: v for k, v in node.items() if k not in ("items", "prefixItems")}
            return node | {"items": self._node(rest)}  # Without it, xgrammar writes only [].
        if least > _LONGEST_TUPLE:
            raise Unheld("minItems", _TOO_LARGE)
        items = [item_of(node, n) for n in range(int(max(least, min(most, len(first)))))]
        while len(items) > least and any(each is False for each in items):
            items.pop()
        node = {k: v for k, v in node.items() if k not in ("items", "additionalItems")}
        node |= {"minItems": len(items), "maxItems": len(items)}
        if not items:
            return {key: value for key, value in node.items() if key != "prefixItems"}
        return node | {"prefixItems": [self._node(each) for each in items]}

    def _number(self, node: Node) -> Node:
        if not node.keys() & numbers.KEYWORDS:
            return node
        if numbers.are_apart(node, node, node["type"]):
            raise _NothingFits
        node = numbers.without_flags(node)
        if node["type"] == "integer" and node.keys() & {"exclusiveMinimum", "exclusiveMaximum"}:
            bounds = numbers.whole_bounds(node)
            node = {k: v for k, v in node.items() if k not in numbers.KEYWORDS[:-1]} | bounds
        # llama.cpp's converter holds an integer's bounds itself. x-digits is our patch's.
        if self.native or (node["type"] == "integer" and "multipleOf" not in node):
            return node
        self._spend(100, min(node.keys() & numbers.KEYWORDS))
        if (digits := numbers.digits(node)) == "":
            raise _NothingFits
        kept = {k: v for k, v in node.items() if k not in numbers.KEYWORDS}
        return kept | {"type": "number", "x-digits": digits} if digits else node

    def _string(self, node: Node) -> Node:
        """Of a pattern, a format and a length, the grammars hold only one."""
        least, most = node.get("minLength", 0), node.get("maxLength")
        if most is not None and least > most:
            raise _NothingFits
        rest = {k: v for k, v in node.items() if k not in ("minLength", "maxLength", "pattern")}
        if "pattern" not in node:
            if "format" not in node or (not least and most is None):
                return node
            shortest, longest = _FORMAT_LENGTHS.get(node["format"], (0, None))
            if longest and least <= shortest and (most is None or longest <= most):
                return rest
            return {key: value for key, value in node.items() if key != "format"}
        self._work += len(node["pattern"]) * 20
        is_affordable = self._work < _MOST_WORK
        if not (spelt := is_affordable and spelt_out(node["pattern"], least, most)):
            if not (spelt := is_affordable and spelt_out(node["pattern"])):
                self._refuse(Unheld("pattern", "Simplify it: it may not look around or refer back"))
                return {key: value for key, value in node.items() if key != "pattern"}
            keyword = "minLength" if most is None else "maxLength"
            self._refuse(Unheld(keyword, "Remove it, and bound the pattern's own counts"))
        self._work += len(spelt) // 20
        return {k: v for k, v in rest.items() if k != "format"} | {"pattern": spelt}

    def _spend(self, work: int, keyword: str) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise Unheld(keyword, _TOO_LARGE)

    def _refuse(self, error: Unheld) -> None:
        if self.strict:
            raise error


async def held_soon(request: GenerationRequest, *, native: bool) -> GenerationRequest:
    """Off the event loop, because a large schema can take a second."""
    if request.schema is None and not (isinstance(request.input, Chat) and request.input.tools):
        return request
    try:
        return await asyncio.to_thread(held, request, native=native)
    except (RecursionError, TimeoutError, Unresolvable):
        raise RequestError("A $ref or a pattern in the schema leads nowhere. Correct it.") from None
