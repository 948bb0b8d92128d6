"""A schema as Lark rules for a value in JSON's notation, Python's, or a model's own."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from beamsplit.prompts.grammar.rewriting.branches import (
    Branch,
    Branches,
    list_members,
    match_exactly,
)
from beamsplit.prompts.grammar.rewriting.references import move_refs
from beamsplit.prompts.grammar.rules import (
    ANYTHING,
    Rules,
    either,
    head,
    not_starting,
    optional,
    pattern,
    string,
)
from beamsplit.prompts.grammar.strings import write_string_terminal
from beamsplit.prompts.tools.pairs import TYPES, Notation

MAX_UNORDERED_KEYS = 64
"""A parametric rule remembers the keys that it has seen in the bits of one word."""
COMMA, COLON = "/, ?/", "/: ?/"
FREE_KEY = r"[^\s\x00-\x1f:=<>\"'\\{}\[\](),]{1,64}"
PYTHON_STRING = r"""'(?:[^'\\]|\\['"\\nrt]|\\u00[0-9a-f]{2})*'"""

Member = Callable[[str, str | None, Any], str]
"""Writes one member from its key's terminal, its key if that is listed, and its schema."""


class ValueWriter:
    def __init__(self, rules: Rules, branches: Branches, notation: Notation) -> None:
        self._rules, self._branches, self._notation = rules, branches, notation
        self._written: dict[str, str] = {}

    def value(self, choices: Iterable[Branch]) -> str:
        """Writes an expression for a value that fits any of the branches. Empty if there are
        none."""
        return either(filter(None, map(self._write_branch, choices)))

    def members(self, branch: Branch, member: Member, separator: str) -> str:
        """Writes an object's members in any order, each at most once, with every required one."""
        for keyword in branch.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            self._branches.give_up(keyword)
        listed, required = list_members(branch), branch.get("required", ())
        written = {key: member(string(key), key, schema) for key, schema in listed.items()}
        keys = sorted(filter(written.get, written), key=lambda key: key not in required)
        items = [self._rules.add("member", written[key]) for key in keys]
        unlisted = "".join(f" & ~{string(key)}" for key in listed)
        free_key = self._rules.add("KEY", f"/{FREE_KEY}/{unlisted}")
        extra = member(free_key, None, branch.get("additionalProperties", True))
        count = sum(key in required for key in keys)
        if len(items) > MAX_UNORDERED_KEYS:
            return self._write_in_order([written[key] for key in keys], count, separator)
        body = self._write_unordered(
            items, extra and self._rules.add("member", extra), count, separator
        )
        return body if count else optional(body)

    def _write_unordered(self, items: list[str], extra: str, required: int, separator: str) -> str:
        """Writes rules for items in any order.

        The parameter of both rules has one bit for each item that has been written."""
        if not items:
            return extra and f"{extra} ({separator} {extra})*"
        name = self._rules.add("separator", separator or '""')
        one, rest = (self._rules.new_name(stem, "::_") for stem in ("members", "rest"))
        choices = [f"{x} {rest}::set_bit({n}) %if bit_clear({n})" for n, x in enumerate(items)]
        self._rules[f"{one}::_"] = " | ".join([*choices, *([f"{extra} {rest}::_"] * bool(extra))])
        is_complete = f" %if is_ones([0:{required}])" if required else ""
        has_more = "" if extra else f" %if not(is_ones([0:{len(items)}]))"
        self._rules[f"{rest}::_"] = f'""{is_complete} | {name} {one}::_{has_more}'
        return f"{one}::0"

    def _write_in_order(self, items: list[str], required: int, separator: str) -> str:
        """Writes items in a fixed order. The required items come first."""
        later = " ".join(f"({separator} {item})?" for item in items[required:])
        if required:
            return f" {separator} ".join(items[:required]) + f" {later}"
        start = following = ""
        for item in reversed(items):
            start = self._rules.add("members", f"{item} {following}" + (start and f" | {start}"))
            following = optional(f"{separator} {start}")
        return optional(start)

    def _write_branch(self, branch: Branch) -> str:
        kind, notation = branch["type"], self._notation
        if kind in ("boolean", "null"):
            return either(map(string, list_spellings(branch, notation)))
        is_json = notation.quote == '"' and (kind == "string" or not notation.bare_keys)
        if is_json or kind in ("integer", "number"):
            return self._write_json(branch)
        if kind == "string":
            return self._write_string(branch)
        if "enum" in branch:
            return self.value(map(match_exactly, branch["enum"]))
        return self._write_container(branch)

    def _write_container(self, branch: Branch) -> str:
        # The name exists before the body does, so that a schema can refer to itself.
        if (key := repr(branch)) not in self._written:
            self._written[key] = name = self._rules.new_name(branch["type"])
            write = self._write_array if branch["type"] == "array" else self._write_object
            self._rules[name] = write(branch)
        return self._written[key]

    def _write_json(self, branch: Branch) -> str:
        return self._rules.add("json", f"%json {json.dumps(self._make_standalone(branch))}")

    def _make_standalone(self, branch: Branch) -> Branch:
        root = self._branches.root
        schema = branch | {"x-guidance": root["x-guidance"]}
        if '"$ref"' in json.dumps(branch):
            inner = {key: value for key, value in root.items() if key != "x-guidance"}
            schema = json.loads(json.dumps(schema | {"$defs": {"root": inner}}))
            move_refs(schema, "#/$defs/root")
        return schema

    def _write_string(self, branch: Branch) -> str:
        quote = self._notation.quote
        text = write_string_terminal(
            branch, self._branches, None if self._notation.escapes else quote
        )
        if not self._notation.escapes:
            inside = self._rules.add("STRING", f"{text} & {exclude(quote)}")
            return f"{self._rules.exact(quote)} {self._rules.up_to(inside, quote)}"
        plain = pattern(r"[^'\\]*")
        is_free = branch.keys() == {"type"}
        python = pattern(PYTHON_STRING) if is_free else f'"\'" ({text} & {plain}) "\'"'
        return either([self._write_json(branch), self._rules.add("STRING", python)])

    def _write_array(self, branch: Branch) -> str:
        first, other = branch.get("prefixItems", []), branch.get("items", True)
        if isinstance(other, list):
            first, other = other, branch.get("additionalItems", True)
        least, most = int(branch.get("minItems", 0)), branch.get("maxItems")
        *items, more = (self.value(self._branches.of(schema)) for schema in [*first, other])
        items, body = (items or [more])[:most], ""
        if more and most != len(items):
            limit = "" if most is None else int(most) - len(items)
            body = f"({COMMA} {more}){{{max(0, least - len(items))},{limit}}}"
        for position, item in reversed(list(enumerate(items))):
            body = item and f"{COMMA if position else ''} {item} {body}"
            body = body and self._rules.add("items", body if position < least else optional(body))
        return f'"[" {body} "]"'

    def _write_object(self, branch: Branch) -> str:
        def member(terminal: str, key: str | None, schema: Any) -> str:
            value = self.value(self._branches.of(schema))
            return value and f"{self._write_key(terminal, key)} {COLON} {value}"

        return f'"{{" {self.members(branch, member, COMMA)} "}}"'

    def _write_key(self, terminal: str, key: str | None) -> str:
        if self._notation.bare_keys:
            return terminal
        if key is not None:
            return self._write_string(match_exactly(key))
        quotes = {self._notation.quote, '"'} if self._notation.escapes else {self._notation.quote}
        exact = self._rules.exact
        return either(f"{exact(quote)} {terminal} {exact(quote)}" for quote in sorted(quotes))


def list_spellings(branch: Branch, notation: Notation) -> list[str]:
    """Lists the words for the booleans, or the null, that fit a branch."""
    words = notation.words.items()
    fitting = (word for word, value in words if TYPES[type(value)] == branch["type"])
    return [
        word for word in fitting if "enum" not in branch or notation.words[word] in branch["enum"]
    ]


def exclude(marker: str) -> str:
    """Writes a terminal to intersect with: any text in which `marker` does not begin."""
    return not_starting(ANYTHING + re.escape(head(marker)))
