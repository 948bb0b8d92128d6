"""Rewrites a client's schema in the keywords that llguidance knows, keeping what it means."""

import json
from collections.abc import Callable
from typing import Any

from beamsplit.prompts.grammar.rewriting.references import (
    Schema,
    gather_definitions,
    list_subschemas,
    resolve,
)

Node = dict[str, Any]

LOOSE_TYPES = {
    **{"dict": "object", "list": "array", "tuple": "array", "str": "string", "none": "null"},
    **{"int": "integer", "long": "integer", "float": "number", "double": "number"},
    "bool": "boolean",
}
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
COMBINATORS = frozenset({"allOf", "anyOf", "oneOf", "$ref"})
CONDITIONS = frozenset({"if", "dependentSchemas", "dependencies"})
# llguidance refuses these keywords even beside a type that they say nothing about.
KEYWORD_TYPES = {
    **dict.fromkeys(["uniqueItems", "contains", "unevaluatedItems"], "array"),
    **dict.fromkeys(["propertyNames", "unevaluatedProperties", "dependencies"], "object"),
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], "object"),
}
# OpenAPI and pydantic use these formats as hints. Any string has them.
HINT_FORMATS = (
    *("", "string", "text", "textarea", "password", "binary", "path", "file-path"),
    *("directory-path", "int32", "int64", "float", "double"),
)
# zod writes these formats beside a pattern that says the same.
PATTERN_FORMATS = (
    *("base64", "base64url", "cidrv4", "cidrv6", "cuid", "cuid2", "e164", "emoji", "nanoid"),
    *("ulid", "starts_with", "ends_with", "includes", "lowercase", "uppercase"),
)
ANNOTATIONS = frozenset({"title", "description", "$comment", "default", "examples"})
UNBOUNDED = 2**31 - 1
"""Java and .NET write their largest integer where a length has no limit."""
LARGEST_BOUND = 9 * 10**18
"""llguidance cannot take the limits of a 64-bit integer or a 32-bit float as bounds."""

# For each keyword, a test of whether its value, in that schema, lets every value through.
CONSTRAINS_NOTHING: dict[str, Callable[[Any, Node], bool]] = {
    "uniqueItems": lambda value, node: value is False or node.get("maxItems") in (0, 1),
    "propertyNames": lambda value, _: _allows_any(value, "string"),
    "format": lambda value, node: (
        value in HINT_FORMATS or ("pattern" in node and value in PATTERN_FORMATS)
    ),
    "not": lambda value, _: value is False,
    "contains": lambda _, node: node.get("minContains") == 0 and "maxContains" not in node,
    **dict.fromkeys(["minContains", "maxContains"], lambda _, node: "contains" not in node),
    **dict.fromkeys(["then", "else"], lambda value, node: "if" not in node or _allows_any(value)),
    "if": lambda _, node: not node.keys() & {"then", "else"},
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], lambda v, _: _allows_any(v)),
    **dict.fromkeys(
        ["dependencies", "dependentRequired", "dependentSchemas"],
        lambda value, _: (
            isinstance(value, dict) and all(v in ([], {}, True) for v in value.values())
        ),
    ),
    **dict.fromkeys(
        ["maxLength", "maxItems", "maxProperties"],
        lambda value, _: isinstance(value, int) and value >= UNBOUNDED,
    ),
    "maximum": lambda value, _: isinstance(value, float) and value >= 1e308,
    "minimum": lambda value, _: isinstance(value, float) and value <= -1e308,
    **dict.fromkeys(
        ["$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"], lambda *_: True
    ),
}


def normalise(schema: Node, strict: bool) -> None:
    """Changes `schema` in place. Without `strict`, it also repairs common mistakes."""
    broken = gather_definitions(schema)
    nodes = list(list_subschemas(schema))
    for node in nodes:
        if not strict:
            _repair(node, broken)
        _drop_idle_keywords(node)
        _use_equivalents(node, schema)
        if strict:
            _narrow_huge_bounds(node)
    _forbid_unlisted_keys(nodes)
    for node in nodes:
        # A tool's arguments are an object, whatever the schema that they were taken from says.
        if node is not schema or node.get("type") != "object":
            _allow_null(node)


def _repair(node: Node, broken_refs: set[str]) -> None:
    """Schemas made from Python signatures keep Python's type names. Gemini's are in capitals."""
    stated = node.get("type")
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    names = [LOOSE_TYPES.get(name, name) for name in names]
    if "any" in names:
        del node["type"]
    elif isinstance(stated, str | list):
        node["type"] = names if isinstance(stated, list) else names[0]
    if str(node.get("$ref")) in broken_refs:
        del node["$ref"]
    if isinstance(listed := node.get("properties"), dict):
        listed |= {key: {} for key, value in listed.items() if not isinstance(value, dict | bool)}


def _drop_idle_keywords(node: Node) -> None:
    # Serialisers of typed languages write null for every keyword that is not set.
    for key in [key for key, value in node.items() if value is None and key != "const"]:
        del node[key]
    for key in node.keys() & COUNTS:
        if isinstance(node[key], float) and node[key].is_integer():
            node[key] = int(node[key])
    for key in node.keys() & KEYWORD_TYPES:
        if isinstance(node.get("type"), str) and node["type"] != KEYWORD_TYPES[key]:
            del node[key]
    for key, is_idle in CONSTRAINS_NOTHING.items():
        if key in node and is_idle(node[key], node):
            del node[key]


def _allows_any(schema: Any, of_type: str | None = None) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return schema.keys() - ANNOTATIONS <= {"type"} and schema.get("type", of_type) == of_type


def _use_equivalents(node: Node, root: Schema) -> None:
    if _allows_any(node.get("not")):  # This is how zod writes `undefined`.
        del node["not"]
        node["enum"] = []
    if "unevaluatedProperties" in node and not node.keys() & (COMBINATORS | CONDITIONS):
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    if "anyOf" not in node and _is_tagged_union(node, root):
        node["anyOf"] = node.pop("oneOf")


def _narrow_huge_bounds(node: Node) -> None:
    """Narrows huge bounds. A number within the narrower bounds still fits the client's schema."""
    for key, narrowed in (("minimum", max), ("maximum", min)):
        if isinstance(node.get(key), int | float):
            node[key] = narrowed(node[key], LARGEST_BOUND if key == "maximum" else -LARGEST_BOUND)


def _is_tagged_union(node: Node, root: Schema) -> bool:
    """Whether a discriminator keeps the choices apart. llguidance cannot tell through a `$ref`."""
    tags: list[str] = []
    try:
        key = node["discriminator"]["propertyName"]
        for choice in node["oneOf"]:
            target: Any = resolve(root, choice["$ref"]) if "$ref" in choice else choice
            if target["type"] != "object" or key not in target["required"]:
                return False
            tag = target["properties"][key]
            tags += map(json.dumps, [tag["const"]] if "const" in tag else tag["enum"])
    except (KeyError, TypeError, AttributeError):
        return False
    return len(tags) == len(set(tags))


def _allow_null(node: Node) -> None:
    """Rewrites OpenAPI's `nullable` and Swagger's `x-nullable`, which JSON Schema lacks."""
    if True not in (node.get("nullable"), node.get("x-nullable")):
        return
    stated = node.get("type")
    if keys := node.keys() & {*COMBINATORS, "enum", "const"}:
        # The keywords that are left say nothing about null.
        moved = {key: node.pop(key) for key in [*node] if key in keys or key == "type"}
        node["anyOf"] = [moved, {"type": "null"}]
    elif isinstance(stated, str | list):
        names = [stated] if isinstance(stated, str) else stated
        node["type"] = names if "null" in names else [*names, "null"]


def _forbid_unlisted_keys(nodes: list[Node]) -> None:
    """Forbids the keys that a schema does not list.

    JSON Schema allows any other key by default, and small models take the chance to ramble."""
    if any(map(_combines_objects, nodes)):
        return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        is_listing = listed and isinstance(listed, dict) and isinstance(required, list)
        if is_listing and all(str(name) in node["properties"] for name in required):
            node.setdefault("additionalProperties", False)


def _combines_objects(node: Schema) -> bool:
    """Whether an object's keys may be listed in several places, none of which knows them all."""
    parts = node.get("allOf")
    keys = node.keys() & {"properties", *COMBINATORS, *CONDITIONS}
    return len(keys) > 1 or "minProperties" in node or (isinstance(parts, list) and len(parts) > 1)
