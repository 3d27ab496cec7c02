"""$ref, allOf, oneOf and their neighbours, as a choice among plain schemas.

The grammars read oneOf as anyOf, hold allOf for little but objects with distinct properties, and
skip every keyword that stands beside one of these.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from okazu.engines.schemas import numbers
from okazu.engines.schemas.merging import (
    COMBINING,
    LIMITING,
    Node,
    Unheld,
    common_types,
    item_of,
    merged,
    property_of,
    tuple_of,
    types_of,
)
from okazu.engines.schemas.validation import validator_for
from okazu.generation import JsonObject

_MOST_WAYS, _MOST_WORK, _DEEPEST = 1000, 200_000, 4
_DEFINITIONS = ("$defs", "definitions", "$schema", "$id", "$anchor")


def is_combined(node: Node) -> bool:
    """Whether a grammar would hold it only in part."""
    keys = node.keys() & LIMITING
    return bool(keys & {"allOf", "oneOf"} or (keys & {"$ref", "anyOf"} and len(keys) > 1))


@dataclass
class Combiner:
    schema: JsonObject
    _work: int = 0

    def target(self, reference: str) -> Any:
        return self._resolver.lookup(reference).contents

    def fits(self, node: Any) -> Callable[[object], bool]:
        validator = self._validator.evolve(schema=node)
        return lambda value: bool(validator.is_valid(value))

    def values(self, node: Node) -> list[Any] | None:
        """All that fit a plain schema, if they are few."""
        found = _listed(node)
        if found is None and node.get("type") in ("integer", "number"):
            found = numbers.values(node)
        if found is None:
            return None
        self._spend(len(found), "enum")
        return list(filter(self.fits({k: v for k, v in node.items() if k != "enum"}), found))

    def ways(self, node: Any, *, loose: bool = False) -> list[Node]:
        """What fits one of these fits `node`. If `loose`, it is the other way round."""
        if not isinstance(node, dict):
            return [{}] if node else []
        ways = [{k: v for k, v in node.items() if k not in (*COMBINING, *_DEFINITIONS)}]
        for key in (key for key in COMBINING if key in node):
            for choices in self._choices(key, node, loose):
                self._spend(10 + len(ways) * len(choices), key, len(ways) * len(choices))
                pairs = product(ways, choices)
                found = [_merged(a, b, loose) for a, b in pairs]
                ways = [way for way in found if way is not None]
            if key == "oneOf" and not loose:
                ways = self._exactly_one(node, ways)
        return [_evaluated(way, loose) for way in ways]

    def _choices(self, key: str, node: Node, loose: bool) -> list[list[Node]]:
        if key == "$ref":
            return [self.ways(self.target(node[key]), loose=loose)]
        if key == "oneOf" and not loose:
            return []
        each = [self.ways(branch, loose=loose) for branch in node[key]]
        return each if key == "allOf" else [[way for branch in each for way in branch]]

    def _exactly_one(self, node: Node, beside: list[Node]) -> list[Node]:
        """Each branch's ways, made so that they fit no other branch."""
        branches, found = node["oneOf"], []
        rivals = [self.ways(branch, loose=True) for branch in branches]
        tag = isinstance(named := node.get("discriminator"), dict) and named.get("propertyName")
        for index, branch in enumerate(branches):
            others = [way for n, ways in enumerate(rivals) if n != index for way in ways]
            for pair in product(beside, self.ways(branch)):
                if (way := _merged(*pair, loose=False)) is None:
                    continue
                if isinstance(tag, str) and tag in way.get("properties", {}):
                    way = _requiring(way, tag)  # Pydantic leaves out a tag that has a default.
                found += self._apart_from(way, others)
                self._spend(1, "oneOf", len(found))
        return found

    def _apart_from(self, way: Node, others: list[Node]) -> list[Node]:
        overlapping = [other for other in others if not self._are_apart(way, other)]
        if overlapping and (values := self.values(way)) is not None:
            self._spend(len(values) * len(overlapping), "oneOf")
            taken = self.fits({"anyOf": overlapping})
            left = [value for value in values if not taken(value)]
            return [{"enum": left}] * bool(left)
        for other in overlapping:
            tries = (each for each in self._narrower(way, other) if self._are_apart(each, other))
            if (narrower := next(tries, None)) is None:
                raise Unheld("oneOf", "A value may fit two of its branches, so use anyOf")
            way = narrower
        return [way]

    def _narrower(self, way: Node, other: Node) -> list[Node]:
        """An object with no properties but those that it names, as the grammars write it anyway."""
        if "properties" not in way or "object" not in types_of(way) or "patternProperties" in way:
            return []
        required, named = way.get("required", ()), way["properties"]
        named = {name: property_of(way, name) for name in (*named, *required)}
        closed = way | {"type": "object", "properties": named, "additionalProperties": False}
        tagged = [
            _requiring(closed, name)
            for name, own in named.items()
            if isinstance(own, dict) and own.keys() & {"const", "enum", "$ref"}
            if name in other.get("properties", {})
        ]
        without = [
            closed | {"properties": {key: own for key, own in named.items() if key != name}}
            for name in other.get("required", ())
            if name not in required
        ]
        return [closed, *tagged, *without]

    def _are_apart(self, a: Node, b: Node, depth: int = 0) -> bool:
        """True only if it is sure that no value fits both."""
        self._spend(1, "oneOf")
        if not (kinds := common_types(a, b)):
            return True
        listed = _listed(a), _listed(b)
        if listed[0] is not None and listed[1] is not None:
            self._spend(len(listed[0]) * len(listed[1]) // 100, "oneOf")
            return not any(value in listed[1] for value in listed[0])
        for values, other in zip(listed, (b, a), strict=True):
            if values is not None:
                self._spend(len(values), "oneOf")
                return not any(map(self.fits(other), values))
        return all(self._are_apart_as(kind, a, b, depth) for kind in kinds)

    def _are_apart_as(self, kind: str, a: Node, b: Node, depth: int) -> bool:
        if kind in ("integer", "number"):
            return numbers.are_apart(a, b, kind)
        size = {"string": "Length", "array": "Items", "object": "Properties"}.get(kind)
        least = max(a.get(f"min{size}", 0), b.get(f"min{size}", 0))
        if any(least > each.get(f"max{size}", least) for each in (a, b)):
            return True
        parts = []
        if kind == "object":
            names = dict.fromkeys([*a.get("required", ()), *b.get("required", ())])
            parts = [(property_of(a, name), property_of(b, name)) for name in names]
        elif kind == "array":
            count = min(least, max(len(tuple_of(a)[0]), len(tuple_of(b)[0])) + 1)
            parts = [(item_of(a, index), item_of(b, index)) for index in range(count)]
        parts.sort(key=lambda pair: not (isinstance(pair[0], dict) and _listed(pair[0])))
        return depth < _DEEPEST and any(
            all(
                self._are_apart(x, y, depth + 1)
                for x, y in product(self.ways(own, loose=True), self.ways(other, loose=True))
            )
            for own, other in parts
        )

    def _spend(self, work: int, keyword: str, ways: int = 0) -> None:
        self._work += work
        if self._work > _MOST_WORK or ways > _MOST_WAYS:
            raise Unheld(keyword, "It allows too many combinations, so simplify it")

    @cached_property
    def _validator(self) -> Any:
        return validator_for(self.schema)

    @cached_property
    def _resolver(self) -> Any:
        return Registry().resolver_with_root(DRAFT202012.create_resource(self.schema))


def _listed(node: Node) -> list[Any] | None:
    if "const" in node:
        return [value for value in [node["const"]] if value in node.get("enum", [value])]
    of_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    found: list[Any] | None = node.get("enum", of_type.get(str(node.get("type"))))
    return found


def _merged(a: Node, b: Node, loose: bool) -> Node | None:
    if "const" in a and "const" in b:
        b = {k: v for k, v in b.items() if k != "const"} | {"enum": _listed(b)}
    try:
        return merged(numbers.without_flags(a), numbers.without_flags(b))
    except Unheld:
        if loose:
            return a
        raise


def _requiring(way: Node, name: str) -> Node:
    return way | {"required": list(dict.fromkeys([*way.get("required", ()), name]))}


def _evaluated(way: Node, loose: bool) -> Node:
    """Once its parts are merged, all that is not named is unevaluated."""
    rest = {k: v for k, v in way.items() if k not in ("unevaluatedProperties", "unevaluatedItems")}
    if not loose and "unevaluatedProperties" in way:
        rest.setdefault("additionalProperties", way["unevaluatedProperties"])
    if not loose and "unevaluatedItems" in way:
        key = "additionalItems" if isinstance(way.get("items"), list) else "items"
        rest.setdefault(key, way["unevaluatedItems"])
    return rest
