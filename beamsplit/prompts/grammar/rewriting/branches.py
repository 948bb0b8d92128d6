"""Rewrites a JSON schema as a choice between schemas that each have one type."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from beamsplit.prompts.grammar.rewriting.references import resolve
from beamsplit.prompts.grammar.schemas import MAX_CHOICES, MAX_DEPTH
from beamsplit.prompts.tools.pairs import TYPES

Branch = dict[str, Any]
KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    ),
}
KEYWORDS["integer"] = KEYWORDS["number"]


class Branches:
    """Reads the subschemas of one tool's parameters, which llguidance is known to compile."""

    def __init__(self, root: Mapping[str, Any], strict: bool) -> None:
        self.root, self._strict = root, strict
        self._targets: dict[str, list[Branch]] = {}

    def give_up(self, what: str) -> None:
        """Raises ValueError for a strict schema. Any other goes without the keyword."""
        if self._strict:
            raise ValueError(f"{what} cannot be written in this model's format for arguments")

    def of(self, schema: Any, depth: int = 0) -> list[Branch]:
        """Splits a schema into branches.

        Each branch has one `type`, that type's keywords, and perhaps an `enum`."""
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return _split_by_type({}) if schema is True else []
        factors = [self.of(part, depth + 1) for part in schema.get("allOf", ())]
        for key in schema.keys() & {"anyOf", "oneOf"}:
            factors.append([b for choice in schema[key] for b in self.of(choice, depth + 1)])
        if "$ref" in schema:
            factors.append(self._follow(schema["$ref"], depth + 1))
        branches = _split_by_type(schema)
        for factor in factors:
            pairs = (self._intersect(*pair) for pair in product(branches, factor))
            branches = list({repr(branch): branch for branch in pairs if branch}.values())
            if len(branches) > MAX_CHOICES:
                self.give_up(f"a choice of more than {MAX_CHOICES} schemas")
                del branches[MAX_CHOICES:]
        return branches

    def _follow(self, ref: str, depth: int) -> list[Branch]:
        if ref not in self._targets:
            self._targets[ref] = []  # A reference that leads straight back adds no branch.
            self._targets[ref] = self.of(resolve(self.root, ref), depth)
        return self._targets[ref]

    def _intersect(self, one: Branch, other: Branch) -> Branch | None:
        """Returns the values that fit both branches, or None if there are none."""
        types = {one["type"], other["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        both = one | other | {"type": min(types)}
        for key in sorted(one.keys() & other.keys() - {"type", "properties"}):
            a, b = one[key], other[key]
            if key == "enum":
                both[key] = [value for value in a if value in b]
            elif key == "required":
                both[key] = list(dict.fromkeys([*a, *b]))
            elif key in ("items", "additionalProperties"):
                both[key] = {"allOf": [a, b]}
            elif key.startswith(("min", "max", "exclusive")):
                both[key] = max(a, b) if "min" in key.lower() else min(a, b)
            elif a != b:
                self.give_up(f"a second {key} for one value")
        if "properties" in both:
            keys = one.get("properties", {}) | other.get("properties", {})
            both["properties"] = {key: _merge_members(one, other, key) for key in keys}
        return None if both.get("enum") == [] else both


def list_members(branch: Branch) -> dict[str, Any]:
    """Returns the schema of each key that an object's branch names, whether as listed or as
    required."""
    keys = [*branch.get("properties", ()), *branch.get("required", ())]
    return {key: _member(branch, key) for key in keys}


def match_exactly(value: Any) -> Branch:
    """Makes a schema for one value that spells out its items and members."""
    if isinstance(value, list):
        items = list(map(match_exactly, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        properties = {key: match_exactly(item) for key, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    return {"type": TYPES[type(value)], "enum": [value]}


def _member(branch: Branch, key: str) -> Any:
    return branch.get("properties", {}).get(key, branch.get("additionalProperties", True))


def _merge_members(one: Branch, other: Branch, key: str) -> Any:
    a, b = _member(one, key), _member(other, key)
    return b if a is True else a if b is True else {"allOf": [a, b]}


def _split_by_type(schema: Mapping[str, Any]) -> list[Branch]:
    stated = schema.get("type", [name for name in TYPES.values() if name != "integer"])
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    branches = []
    for name in [stated] if isinstance(stated, str) else stated:
        branch = {"type": name} | {k: schema[k] for k in KEYWORDS.get(name, ()) if k in schema}
        if values is not None:
            fitting = (name, "integer") if name == "number" else (name,)
            branch["enum"] = [value for value in values if TYPES[type(value)] in fitting]
        if branch.get("enum") != []:
            branches.append(branch)
    return branches
