"""Rewrites a tool for a template that would drop part of its schema, or fail on it.

The schema is flattened into keywords that the template shows. Whatever is left is written, as
JSON, into the nearest description that it shows. The grammar still follows the client's schema.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from cachetools import LRUCache, cached

from beamsplit.conversation import NO_PARAMETERS, Tool
from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.grammar.rewriting.references import gather_definitions, list_subschemas
from beamsplit.prompts.tools.coverage import Coverage, Path
from beamsplit.prompts.tools.flattening import Flattener, Node, as_list
from beamsplit.settings import MIB

DEFINITIONS = ("$defs", "definitions")
LABELS = ("title", "$schema", "$id", "$anchor", "$comment")
"""These say nothing about a call, so a template may drop them."""
CACHED_CHARACTERS = 4 * MIB


class Declarations:
    """Rewrites tools so that the template shows all of their schemas. Thread-safe."""

    def __init__(self, render: Callable[[Tool], str]) -> None:
        """`render` gives a prompt that lists the tool, or nothing if the template fails."""
        self._coverage = Coverage(render)
        cache: LRUCache[Any, Any] = LRUCache(CACHED_CHARACTERS, lambda value: len(repr(value)))
        self._rewritten = cached(cache, lock=threading.Lock())(self._rewrite)

    def declare(self, tool: Tool) -> Tool:
        """Returns the tool as the template should be given it."""
        if self._coverage.is_complete or not tool.parameters:
            return tool
        if (rewritten := self._rewritten(json.dumps(tool.parameters))) is None:
            message = f"the model's chat template cannot write the tool {quote(tool.name)}"
            raise InvalidRequest(message, tool.param)
        parameters, rest = rewritten
        return replace(tool, description=_add_notes(tool.description, rest), parameters=parameters)

    def _rewrite(self, text: str) -> tuple[Node, Node] | None:
        """Returns the parameters for the template, and the part of them for the tool's
        description."""
        try:
            rewritten = _Rewriter(json.loads(text), self._coverage).rewrite()
        except RecursionError:  # a long chain of references
            rewritten = None
        for choice in (rewritten, (dict(NO_PARAMETERS), json.loads(text))):
            if choice and self._coverage.render(Tool("tool", "A tool", choice[0])):
                return choice
        return None


class _Rewriter:
    def __init__(self, root: Node, coverage: Coverage) -> None:
        gather_definitions(root)
        self._root, self._coverage, self._flattener = root, coverage, Flattener(root)
        self._refs: list[str] = []
        """The references that the prompt still holds."""

    def rewrite(self) -> tuple[Node, Node]:
        schema = {key: value for key, value in self._root.items() if key not in DEFINITIONS}
        node, rest = self._split(schema | {"type": "object"}, (), {"#"})
        for ref in self._refs:  # The list grows with each definition's own references.
            group, _, name = unquote(ref).removeprefix("#/").partition("/")
            name = name.replace("~1", "/").replace("~0", "~")
            known = self._root.get(group)
            if isinstance(known, dict) and name in known and name not in rest.get(group, ()):
                rest.setdefault(group, {})[name] = self._keep_verbatim(known[name])
        return node, rest

    def _split(self, schema: Any, path: Path, within: set[str]) -> tuple[Node, Node]:
        """Splits a node into what the template shows, and what a node above it must describe."""
        within = set(within)
        node = self._add_type(self._flattener.flatten(schema, within), path)
        shown: Node = {}
        rest: Node = {}
        for key, value in node.items():
            if key != "type" and not self._coverage.shows(path, node, key):
                if not _says_nothing(key, value):
                    rest |= self._keep_verbatim({key: value})
            elif key == "properties" and isinstance(value, dict):
                shown[key], rest[key] = self._rewrite_members(node, path, within)
            elif key == "items" and isinstance(value, dict):
                shown[key], rest[key] = self._split(value, (*path, key), within)
            else:
                shown |= self._keep_verbatim({key: value})
        rest = {k: v for k, v in rest.items() if v or k not in ("properties", "items")}
        if path and rest and self._coverage.shows(path, node | {"description": ""}, "description"):
            return shown | {"description": _add_notes(shown.get("description"), rest)}, {}
        return shown, rest

    def _rewrite_members(self, node: Node, path: Path, within: set[str]) -> tuple[Node, Node]:
        shown, rest = {}, {}
        for name, schema in node["properties"].items():
            if not self._coverage.shows_member(path, name):
                rest[name] = self._keep_verbatim(schema)
                continue
            shown[name], left = self._split(schema, (*path, "properties"), within)
            if "description" in left and left["description"] == node.get("description"):
                del left["description"]
            if left:
                rest[name] = left
        return shown, rest

    def _add_type(self, node: Node, path: Path) -> Node:
        """Gives a node one type where it can, since templates choose what to write by the type."""
        types = self._flattener.types_of(node) or ["any"]
        solid = [name for name in types if name != "null"]
        if len(solid) == 1 < len(types):
            nullable = node | {"type": solid[0], "nullable": True}
            has_detail = node.keys() & {"enum", "properties", "items"}
            if has_detail or self._coverage.shows(path, nullable, "nullable"):
                node, types = nullable, solid
        node = node | {"type": types[0] if len(types) == 1 else types}
        if node.get("nullable") and None in as_list(node.get("enum")):
            # Among strings, a template would write it as the string "None".
            node["enum"] = [value for value in node["enum"] if value is not None]
        members = node.get("properties") or {}
        if types == ["object"] and isinstance(members, dict):
            # Some templates name only the keys that are listed.
            unlisted = [
                str(key) for key in as_list(node.get("required")) if str(key) not in members
            ]
            if unlisted:
                node["properties"] = members | dict.fromkeys(unlisted, True)
        return node

    def _keep_verbatim(self, value: Any) -> Any:
        """Notes the references in a value that goes into the prompt as it is."""
        refs = (node.get("$ref") for node in list_subschemas(value))
        self._refs += [ref for ref in refs if isinstance(ref, str)]
        return value


def _says_nothing(key: str, value: Any) -> bool:
    is_flag = key == "additionalProperties" and isinstance(value, bool)
    is_empty = key in ("required", "properties", "description", "nullable") and not value
    return key in LABELS or value is None or is_flag or is_empty


def _add_notes(description: Any, rest: Node) -> str:
    note = f"(JSON Schema: {json.dumps(rest, ensure_ascii=False)})" if rest else ""
    return " ".join(str(text) for text in (description, note) if text)
