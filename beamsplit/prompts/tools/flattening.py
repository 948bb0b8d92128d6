"""Says what a schema says in the few keywords that every chat template knows, where it can.

Templates that write tools in a notation of their own look at `type`, `properties`, `items` and
`enum`. They do not follow a `$ref`, and do not look inside `allOf` or `anyOf`.
"""

from typing import Any

from beamsplit.prompts.grammar.rewriting.branches import KEYWORDS
from beamsplit.prompts.grammar.rewriting.references import resolve
from beamsplit.prompts.tools.pairs import TYPES

Node = dict[str, Any]
UNIONS = ("anyOf", "oneOf")
ANNOTATIONS = ("title", "description", "default", "examples", "$schema")
MAX_GROWTH = 3
"""References can multiply a schema's size. They are written out up to this many times its size."""


class Flattener:
    """Flattens the nodes of one schema, each without its members and items."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._characters_left = MAX_GROWTH * len(repr(root))

    def flatten(self, schema: Any, within: set[str]) -> Node:
        """Flattens a node of a schema.

        `within` has the references that lead to this node, and gains those that it follows."""
        if not isinstance(schema, dict):
            return {"not": {}} if schema is False else {}
        node, parts = dict(schema), []
        if (target := self._follow(node.get("$ref"), within)) is not None:
            del node["$ref"]
            parts.append(target)
        if isinstance(node.get("allOf"), list):
            parts += node.pop("allOf")
        for key in UNIONS:
            if (single := _as_one_schema(node.get(key))) is not None:
                del node[key]
                parts.append(single)
        for part in parts:
            _merge(node, self.flatten(part, within))
        if "const" in node and "enum" not in node:
            node["enum"] = [node.pop("const")]
        return node

    def types_of(self, node: Node) -> list[str]:
        """Returns the types that a flattened node states, or that its other keywords imply."""
        choices = [choice for key in UNIONS for choice in as_list(node.get(key))]
        others = map(self._find_target, [node] if "$ref" in node else choices)
        implied = (name for other in others for name in _list_own_types(other) or ["any"])
        return _list_own_types(node) or list(dict.fromkeys(implied))

    def _find_target(self, schema: Any) -> Node:
        if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
            schema = resolve(self._root, schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _follow(self, ref: Any, within: set[str]) -> Any:
        if not isinstance(ref, str) or ref in within or self._characters_left <= 0:
            return None
        within.add(ref)
        target = resolve(self._root, ref)
        self._characters_left -= len(repr(target))
        return target


def as_list(value: Any) -> list[Any]:
    """Returns a keyword's list, or an empty one if a client gave it something else."""
    return value if isinstance(value, list) else []


def _list_own_types(node: Node) -> list[str]:
    if stated := node.get("type"):
        return [str(name) for name in as_list(stated) or [stated]]
    if values := [node["const"]] if "const" in node else as_list(node.get("enum")):
        return list(dict.fromkeys(TYPES[type(value)] for value in values))
    return [name for name in ("object", "array") if node.keys() & KEYWORDS[name]][:1]


def _as_one_schema(choices: Any) -> Node | None:
    """Turns a union into one schema, if it only makes a value optional or lists types or values."""
    if not (as_list(choices) and all(isinstance(choice, dict) for choice in choices)):
        return None
    others = [choice for choice in choices if choice.get("type") != "null"]
    nullable = {"nullable": True} if len(others) < len(choices) else {}
    if len(others) == 1:
        return {**others[0], **nullable}
    if all(choice.keys() == {"type"} for choice in choices):
        return {"type": list(dict.fromkeys(name for c in choices for name in _list_own_types(c)))}
    values = [[each["const"]] if "const" in each else as_list(each.get("enum")) for each in others]
    if others and all(values) and all(each.keys() <= {"type", "const", "enum"} for each in others):
        return {"enum": [value for some in values for value in some], **nullable}
    return None


def _merge(node: Node, part: Node) -> None:
    """Adds what `part` demands to `node`. A keyword that both set differently goes in `allOf`."""
    for key, value in part.items():
        own = node.setdefault(key, value)
        if own == value:
            continue
        if key == "description":
            node[key] = f"{own} {value}" if own and value else own or value
        elif key == "properties" and isinstance(own, dict) and isinstance(value, dict):
            shared = {name: {"allOf": [own[name], value[name]]} for name in own if name in value}
            node[key] = own | value | shared
        elif key == "required":
            node[key] = [
                *as_list(own),
                *(name for name in as_list(value) if name not in as_list(own)),
            ]
        elif key not in ANNOTATIONS:
            node["allOf"] = [*as_list(node.get("allOf")), {key: value}]
