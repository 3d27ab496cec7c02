"""Rewrite the keywords that a grammar would skip as ones that it holds, or refuse them by name."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from referencing.exceptions import Unresolvable

from okazu.engines.schemas import numbers
from okazu.engines.schemas.patterns import none_of, spelt_out
from okazu.engines.schemas.validation import validator_for
from okazu.generation import Chat, GenerationRequest, JsonObject, RequestError

_Node = dict[str, Any]
_ROOT = "okazu-root"
_BY_NAME = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NEVER_HELD = (
    "not", "if", "uniqueItems", "contains", "dependentRequired", "dependentSchemas", "dependencies",
    "multipleOf",
)  # fmt: skip
_ONLY_NATIVE = (
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
)
_NO_LIMIT = {"uniqueItems": False, "minProperties": 0, "propertyNames": {"type": "string"}}
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_WORK = 200_000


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
    _recurses: bool = False
    _work: int = 0

    def whole(self) -> _Node:
        found: _Node = self._node(dict(self.schema))
        if self._recurses:  # llama.cpp takes no $ref to the root.
            root = {key: value for key, value in found.items() if key not in _BY_NAME[1:]}
            found["$defs"] = {**found.get("$defs", {}), _ROOT: root}
        return found

    def _node(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return [self._node(each) for each in given] if isinstance(given, list) else given
        node = {k: v for k, v in given.items() if k not in _NO_LIMIT or v != _NO_LIMIT[k]}
        if isinstance(node.get("type"), list) and node.keys() & {
            "not",
            "pattern",
            *numbers.KEYWORDS,
        }:
            return {"anyOf": [self._node(node | {"type": each}) for each in node["type"]]}
        node = self._without_not(self._as_values(node))
        for key in node.keys() & _BY_NAME:
            if isinstance(node[key], dict):
                node[key] = {name: self._node(each) for name, each in node[key].items()}
        if isinstance(node.get("anyOf"), list):  # Zod writes this for what may be left out.
            node["anyOf"] = [each for each in node["anyOf"] if each != {"not": {}}] or node["anyOf"]
        for key in node.keys() & _NESTED:
            node[key] = self._node(node[key])
        if node.get("$ref") == "#":
            node["$ref"], self._recurses = f"#/$defs/{_ROOT}", True
        node = self._with_plain_pattern(node if self.native else self._for_gbnf(node))
        unheld = {*_NEVER_HELD, *(() if self.native else _ONLY_NATIVE)}
        # xgrammar holds the multiples of an integer that has no bounds.
        if self.native and node.get("type") == "integer" and numbers.is_unbounded(node):
            node = {k: v for k, v in node.items() if k not in numbers.KEYWORDS[:-1]}
            unheld.remove("multipleOf")
        for key in sorted(node.keys() & unheld):
            self._refuse(key)
        return node

    def _as_values(self, node: _Node) -> _Node:
        """Where few values can fit, try each. That holds any keyword."""
        if not node.keys() & {"not", "if", "multipleOf", "enum"} or self._work > _MOST_WORK:
            return node
        kind = node.get("type")
        values = node.get("enum") or ([True, False] if kind == "boolean" else None)
        if values is None and kind in ("integer", "number"):
            values = numbers.values(node)
        if values is None or node.keys() <= {"enum", "type", "title", "description", "default"}:
            return node
        self._work += len(values)
        fits = self._fits({key: value for key, value in node.items() if key != "enum"})
        kept = {key: node[key] for key in ("type", "description") if key in node}
        return kept | {"enum": list(filter(fits, values)) or self._nothing_fits()}

    def _without_not(self, node: _Node) -> _Node:
        banned, rest = node.get("not"), {k: v for k, v in node.items() if k != "not"}
        if not isinstance(banned, dict) or len(banned.keys() - {"type"}) > 1:
            return node
        if banned.keys() == {"type"} and not rest.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            kinds = [banned["type"]] if isinstance(banned["type"], str) else banned["type"]
            kinds = [*kinds, *["integer"] * ("number" in kinds)]
            left = [k for k in ([rest["type"]] if "type" in rest else _TYPES) if k not in kinds]
            if "integer" in kinds and "number" in left:
                return node
            return {"anyOf": [rest | {"type": each} for each in left] or self._nothing_fits()}
        values = [banned["const"]] if "const" in banned else banned.get("enum")
        if values is None or len(str(values)) > 1000:
            return node
        values, kind = list(filter(self._fits(rest), values)), rest.get("type")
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
            return {"anyOf": ways or self._nothing_fits()}
        return node

    def _for_gbnf(self, node: _Node) -> _Node:
        kind = node.get("type")
        if kind in ("integer", "number") and node.keys() & numbers.KEYWORDS:
            self._work += 100
            digits = numbers.digits(node)
            if digits == "":
                self._nothing_fits()
            # The converter holds an integer's bounds itself. x-digits is our patch's.
            elif digits and (kind == "number" or "multipleOf" in node) and self._work < _MOST_WORK:
                return {"type": "number", "x-digits": digits}
        if isinstance(node.get("required"), list) and kind == "object":
            other = node.get("additionalProperties")
            missing = dict.fromkeys(node["required"], other if isinstance(other, dict) else {})
            if missing.keys() - node.get("properties", {}).keys() and "allOf" not in node:
                node = {"additionalProperties": "properties" not in node} | node
                node["properties"] = missing | node.get("properties", {})
        if "prefixItems" in node and not isinstance(node.get("items", {}), list):
            node.pop("items", None)  # It would read that in place of the tuple.
        return node

    def _with_plain_pattern(self, node: _Node) -> _Node:
        if not isinstance(node.get("pattern"), str) or node.get("type", "string") != "string":
            return node
        self._work += len(node["pattern"]) * 20
        lengths = node.get("minLength", 0), node.get("maxLength")
        spelt = spelt_out(node["pattern"], *lengths) if self._work < _MOST_WORK else None
        if not spelt:
            self._refuse("pattern", "Simplify it: it may not look around or refer back")
            return {key: value for key, value in node.items() if key != "pattern"}
        self._work += len(spelt) // 20
        rest = {k: v for k, v in node.items() if k not in ("minLength", "maxLength", "format")}
        return rest | {"pattern": spelt}

    def _fits(self, node: _Node) -> Callable[[object], bool]:
        validator = validator_for(self.schema).evolve(schema=node)
        return lambda value: bool(validator.is_valid(value))

    def _nothing_fits(self) -> Any:
        raise RequestError("No value fits a part of the schema. Correct its bounds, or its `not`.")

    def _refuse(self, keyword: str, fix: str = "Remove it, and check the answer yourself") -> None:
        if self.strict:
            raise RequestError(
                f"The engine cannot hold an answer to the schema's keyword {keyword} here. {fix}.",
                code="unsupported_schema",
            )


async def held_soon(request: GenerationRequest, *, native: bool) -> GenerationRequest:
    """Off the event loop, because a large schema can take a second."""
    if request.schema is None and not (isinstance(request.input, Chat) and request.input.tools):
        return request
    try:
        return await asyncio.to_thread(held, request, native=native)
    except (RecursionError, TimeoutError, Unresolvable):
        raise RequestError("A $ref or a pattern in the schema leads nowhere. Correct it.") from None
