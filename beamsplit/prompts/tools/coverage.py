"""Finds which parts of a tool's schema a chat template shows, by rendering trial schemas.

A part is shown if two schemas that differ only there give two different prompts.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from beamsplit.conversation import Tool
from beamsplit.prompts.tools.flattening import Node, as_list
from beamsplit.prompts.tools.pairs import TYPES

Path = tuple[str, ...]
"""The way from a tool's parameters to a node. Each step is `properties` or `items`."""
MAX_STEPS = 6
"""Deeper nodes are not tried, and count as not shown."""
KEY = "zq_key_" + "q" * 60
"""It is long, because gpt-oss's template leaves out an array's items if they take much text."""
KNOWN = frozenset(
    {
        *("minimum", "maximum", "minLength", "maxLength", "format", "default", "description"),
        *("type", "properties", "required", "items", "enum", "nullable", "title"),
        *("anyOf", "oneOf", "allOf", "$ref", "$defs", "definitions", "additionalProperties"),
        *("examples", "pattern", "minItems", "maxItems", "name"),
    }
)
"""Words that a template may treat in a way of their own. One trial stands for all the others."""


class Coverage:
    """Finds out which parts of a tool's schema a template shows.

    Thread-safe. A template that shows everything needs only the trial made at construction."""

    def __init__(self, render: Callable[[Tool], str]) -> None:
        """`render` gives a prompt that lists the tool, or nothing if the template fails."""
        self.render = render
        self._differs = lru_cache(maxsize=8192)(self._try_keyword)
        self._names = lru_cache(maxsize=8192)(self._try_name)
        prompt = self._render_prompt((), EVERYTHING)
        self.is_complete = all(f"Zq{number:02}" in prompt for number in range(WORDS))

    def shows(self, path: Path, node: Node, keyword: str) -> bool:
        """Whether that keyword of the node at `path` reaches the prompt."""
        value, stated = node[keyword], node.get("type")
        kind = TYPES[type(as_list(value)[0] if keyword == "enum" and as_list(value) else value)]
        name = stated if stated in TYPES.values() else "list" if type(stated) is list else "any"
        keyword = keyword if keyword in KNOWN else "zq_keyword"
        return len(path) <= MAX_STEPS and self._differs(path, name, "enum" in node, keyword, kind)

    def shows_member(self, path: Path, name: str) -> bool:
        """Whether the template shows a member of this name.

        Some of Gemma 4's templates skip a member that is called `type` or `description`."""
        return name not in KNOWN or self._names(path, name)

    def _try_keyword(self, path: Path, name: str, has_enum: bool, keyword: str, kind: str) -> bool:
        node: Node = {"type": ["string", "integer"] if name == "list" else name}
        node |= {"enum": ["a"]} if has_enum else {}
        node |= {"properties": {KEY: {"type": "string"}}} if name == "object" else {}
        node |= {"items": {"type": "string"}} if name == "array" else {}
        one, other = (
            self._render_prompt(path, node | _make_sample(keyword, kind, n)) for n in (0, 1)
        )
        return "" != one != other != ""

    def _try_name(self, path: Path, name: str) -> bool:
        one, other = (
            self._render_prompt(path, {"type": "object", "properties": {name: {"type": kind}}})
            for kind in ("string", "boolean")
        )
        return "" != one != other != ""

    def _render_prompt(self, path: Path, node: Node) -> str:
        for step in reversed(path):
            if step == "items":
                node = {"type": "array", "items": node}
            else:
                node = {"type": "object", "properties": {KEY: node}}
        return self.render(Tool("zq_tool", "A tool", node))


def _make_sample(keyword: str, kind: str, number: int) -> Node:
    """Returns the first or the second of two values for a keyword, of the kind that a client gave
    it."""
    if keyword == "properties":
        return {keyword: {f"{KEY}{number}": {"type": "string"}}}
    if keyword == "required":
        return {keyword: [KEY] * number}
    if keyword == "items" and kind == "object":
        return {keyword: {"type": ("string", "boolean")[number]}}
    if kind == "null" and keyword != "enum":
        return {keyword: None} if number else {}
    # Only a template that prints a value whole shows what lies this deep in it.
    deep = {"type": "object", "properties": {KEY: {"anyOf": [{"const": number}]}}}
    values = {
        "string": f"{KEY}{number}",
        "integer": number + 1,
        "number": number + 0.5,
        "boolean": bool(number),
    }
    value = values.get(kind, [deep] if kind == "array" else deep)
    return {keyword: [value] if keyword == "enum" else value}


WORDS = 13
EVERYTHING: dict[str, Any] = {
    "type": "object",
    "description": "Zq00",
    "properties": {
        "type": {"type": "object", "properties": {"description": {"const": "Zq01"}}},
        "a": {"type": "integer", "enum": [1, "Zq02"], "default": 1, "format": "Zq03"},
        "b": {"type": ["array", "null"], "items": {"anyOf": [{"pattern": "Zq04"}]}},
        "c": {"$ref": "#/$defs/Zq05", "default": "Zq06", "zq_keyword": "Zq07"},
        "d": {"oneOf": [{"type": "object", "required": ["Zq08"]}]},
        "Zq09": True,
    },
    "required": ["Zq10"],
    "allOf": [{"required": ["Zq11"]}],
    "$defs": {"c": {"const": "Zq12"}},
}
"""A schema with a word of its own in each place where templates are known to lose something."""
