"""Two plain schemas as one. A plain schema has no $ref, allOf, anyOf or oneOf at its top."""

import math
from fractions import Fraction
from typing import Any

Node = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
KEYWORDS_OF = {
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
    },
}
LIMITING = {"type", "enum", "const", "not", "if", "then", "else", *COMBINING}.union(
    *KEYWORDS_OF.values(), {"$dynamicRef", "$recursiveRef"}
)


class Unheld(Exception):
    """A keyword that no grammar holds where it stands."""

    def __init__(self, keyword: str, fix: str = "Remove it, and check the answer yourself") -> None:
        self.keyword, self.fix = keyword, fix


def types_of(node: Node) -> list[str]:
    given = node.get("type", TYPES)
    return [given] if isinstance(given, str) else list(given)


def common_types(a: Node, b: Node) -> list[str]:
    first, second = ([*each, *["integer"] * ("number" in each)] for each in map(types_of, (a, b)))
    common = [kind for kind in dict.fromkeys(first) if kind in second]
    return [kind for kind in common if kind != "integer" or "number" not in common]


def property_of(node: Node, name: str) -> Any:
    """What this schema asks of a property, but for its patternProperties."""
    other = True if "patternProperties" in node else node.get("additionalProperties", True)
    return node.get("properties", {}).get(name, other)


def item_of(node: Node, index: int) -> Any:
    first, rest = tuple_of(node)
    return first[index] if index < len(first) else rest


def tuple_of(node: Node) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and of the others, in any draft's spelling."""
    if isinstance(items := node.get("items", True), list):
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", []), items


def merged(a: Node, b: Node) -> Node | None:
    """What fits both. None if they have no type in common."""
    if not (kinds := common_types(a, b)):
        return None
    node = a | b | _objects(a, b) | _arrays(a, b)
    if "type" in node:
        node["type"] = kinds[0] if len(kinds) == 1 else kinds
    for key in a.keys() & b.keys() & LIMITING - _MERGED_APART:
        node[key] = _stricter(key, a[key], b[key])
    if "if" in a and "if" in b and (a["if"], a.get("then")) != (b["if"], b.get("then")):
        raise Unheld("if")
    return node


_MERGED_APART = {
    *("type", "properties", "required", "additionalProperties"),
    *("items", "prefixItems", "additionalItems"),
}


def _stricter(key: str, a: Any, b: Any) -> Any:
    if key == "enum":
        return [x for x in a if any(_is_same(x, y) for y in b)]
    if _is_same(a, b):
        return a
    if key == "multipleOf":
        x, y = Fraction(str(a)), Fraction(str(b))
        step = Fraction(math.lcm(x.numerator, y.numerator), math.gcd(x.denominator, y.denominator))
        return int(step) if step.denominator == 1 else float(step)
    if key.startswith(("min", "exclusiveMin")):
        return max(a, b)
    if key.startswith(("max", "exclusiveMax")):
        return min(a, b)
    raise Unheld(key, "Give it only once for each value")


def _is_same(a: object, b: object) -> bool:
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def _objects(a: Node, b: Node) -> Node:
    given, found = a.keys() | b.keys(), Node()
    if "patternProperties" in given and all(each.keys() & _NAMING for each in (a, b)):
        raise Unheld("patternProperties")
    if "properties" in given:
        names = a.get("properties", {}) | b.get("properties", {})
        found["properties"] = {n: _both(property_of(a, n), property_of(b, n)) for n in names}
    if "required" in given:
        found["required"] = list(dict.fromkeys([*a.get("required", ()), *b.get("required", ())]))
    if (key := "additionalProperties") in given:
        found[key] = _both(a.get(key, True), b.get(key, True))
    return found


_NAMING = {"properties", "additionalProperties", "patternProperties"}


def _arrays(a: Node, b: Node) -> Node:
    if not all(each.keys() & {"items", "prefixItems"} for each in (a, b)):
        return {}
    (one, rest), (other, more) = tuple_of(a), tuple_of(b)
    first = [_both(item_of(a, n), item_of(b, n)) for n in range(max(len(one), len(other)))]
    if any(isinstance(each.get("items"), list) for each in (a, b)):
        return {"items": first, "additionalItems": _both(rest, more)}
    return {"items": _both(rest, more)} | ({"prefixItems": first} if first else {})


def _both(a: Any, b: Any) -> Any:
    if a is False or b is False:
        return False
    return b if a is True else a if b is True or a is b else {"allOf": [a, b]}
