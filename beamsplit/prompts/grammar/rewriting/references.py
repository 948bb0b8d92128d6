"""Finds the schemas inside a JSON schema, and the ones that its `$ref`s point to."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from referencing import Registry, Resource, exceptions

Schema = Mapping[str, Any]

SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
DATA = ("const", "default", "enum", "example", "examples")


def list_subschemas(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every schema inside one, itself included, but not the data that they quote."""
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            for key, item in node.items():
                if key in SCHEMA_MAPS and isinstance(item, dict):
                    pending += item.values()
                elif key not in DATA:
                    pending.append(item)
            yield node


def resolve(root: Schema, ref: str) -> Schema | bool | None:
    """Returns the schema that a JSON pointer leads to, or None if it leads to none."""
    try:
        node = Registry().resolver_with_root(Resource.opaque(root)).lookup(ref).contents
    except (exceptions.Unresolvable, TypeError, ValueError):  # A pointer may run into a scalar.
        return None
    return node if isinstance(node, Mapping | bool) else None


def move_refs(schema: Schema, home: str) -> None:
    """Rewrites every `$ref` in place, for a root that now lies at `home` inside another schema."""
    for node in list_subschemas(schema):
        if isinstance(ref := node.get("$ref"), str):
            node["$ref"] = home + ref.removeprefix("#")


def gather_definitions(root: dict[str, Any]) -> set[str]:
    """Makes every `$ref` point at the root or at a definition, so that keywords can be rewritten.

    zod points into `properties`, OpenAPI into `components`, and others use anchors.
    Returns the references that lead nowhere.
    """
    nodes = list(list_subschemas(root))
    anchors = {f"#{node['$anchor']}": node for node in nodes if "$anchor" in node}
    holders = [node for node in nodes if isinstance(node.get("$ref"), str)]
    refs = dict.fromkeys(node["$ref"] for node in holders)
    targets = {ref: anchors.get(ref) or resolve(root, ref) for ref in refs}
    strays = [ref for ref in refs if targets[ref] is not None and not _is_definition(ref)]
    if strays and isinstance(definitions := root.setdefault("$defs", {}), dict):
        # The prefix is longer than any name that is taken.
        prefix = "_" * max(map(len, definitions), default=0)
        names = {ref: f"{prefix}{number}" for number, ref in enumerate(strays)}
        for node in holders:
            if name := names.get(node["$ref"]):
                node["$ref"] = f"#/$defs/{name}"
        definitions |= {name: deepcopy(targets[ref]) for ref, name in names.items()}
    return {ref for ref in refs if targets[ref] is None}


def _is_definition(ref: str) -> bool:
    return ref == "#" or ref.split("/")[:-1] in (["#", "$defs"], ["#", "definitions"])
