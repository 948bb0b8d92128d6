"""JSON with each object's keys in any order.

llguidance's `%json` wants keys in the order of `properties`. A model that writes a later key first
could then never write an earlier one. So we write the rules for objects, and for lists of them, and
leave the other values to `%json`.
"""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from beamsplit.prompts.grammar.rewriting.branches import Branch, Branches, list_members
from beamsplit.prompts.grammar.rewriting.references import list_subschemas
from beamsplit.prompts.grammar.rules import Rules, either, pattern, string
from beamsplit.prompts.grammar.schemas import MAX_CHOICES, find_grammar_error
from beamsplit.prompts.grammar.values import COLON, COMMA, MAX_UNORDERED_KEYS, ValueWriter
from beamsplit.prompts.tools.pairs import Notation

# Each key has one spelling, so that a listed key cannot pass for an unlisted one.
ANY_KEY = pattern(r'"(?:[^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"')
ONLY_IN_ORDER = frozenset({"enum", "patternProperties", "minProperties", "maxProperties"})


def write_json_value(rules: Rules, schema: str) -> str:
    """Writes Lark for a schema from `make_enforceable`. A strict one keeps its keys' order."""
    root = json.loads(schema)
    if not root["x-guidance"].get("lenient"):
        return f"%json {schema}"
    # `Branches` raises ValueError where it would lose a constraint, which matters more than order.
    branches = Branches(root, strict=True)
    try:
        return _AnyOrderWriter(rules, branches, Notation()).needed(root)
    except ValueError:
        return f"%json {schema}"


class AnyOrderValues(ValueWriter):
    """For arguments in tags, where a value that is an object or a list is written as JSON."""

    def _write_json(self, branch: Branch) -> str:
        if not _holds_keys(branch):
            return super()._write_json(branch)
        schema = json.dumps(self._make_standalone(branch))
        return self._rules.add("value", write_json_value(self._rules, schema))


class _AnyOrderWriter(ValueWriter):
    def needed(self, schema: Any) -> str:
        """Writes an expression for a value that cannot be left out."""
        if value := self.value(self._branches.of(schema)):
            return value
        raise ValueError("nothing fits the schema")

    def value(self, choices: Iterable[Branch]) -> str:
        ours, others = list[Branch](), list[Branch]()
        for branch in choices:
            (ours if _holds_keys(branch) else others).append(branch)
        # The parser follows every key of every choice at once.
        if sum(len(list_members(branch)) for branch in ours) > MAX_CHOICES:
            ours, others = [], ours + others
        return either(
            [*map(self._write_container, ours), *([self._write_leaf(others)] if others else [])]
        )

    def _write_leaf(self, choices: list[Branch]) -> str:
        schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
        if not _compiles(json.dumps(self._make_standalone(schema))):
            raise ValueError("the schema does not compile alone")
        return self._write_json(schema)

    def _write_array(self, branch: Branch) -> str:
        least = branch.get("minItems", 0)
        if least > branch.get("maxItems", least):
            raise ValueError("nothing fits the schema")
        if least:
            self.needed(branch["items"])
        return super()._write_array(branch)

    def _write_object(self, branch: Branch) -> str:
        names = {key: string(json.dumps(key, ensure_ascii=False)) for key in list_members(branch)}

        def member(_: str, key: str | None, schema: Any) -> str:
            if key in branch.get("required", ()):
                value = self.needed(schema)
            elif not (value := self.value(self._branches.of(schema))):
                return ""
            if key is not None:
                return f"{names[key]} {COLON} {value}"
            unlisted = self._rules.add("KEY", " & ~".join([ANY_KEY, *names.values()]))
            return f"{unlisted} {COLON} {value}"

        return f'"{{" {self.members(branch, member, COMMA)} "}}"'


def _holds_keys(branch: Branch) -> bool:
    """Whether it is an object or a list with listed keys inside it, perhaps behind a `$ref`."""
    is_tuple = "prefixItems" in branch or isinstance(branch.get("items"), list)
    if is_tuple or branch.keys() & ONLY_IN_ORDER or len(list_members(branch)) > MAX_UNORDERED_KEYS:
        return False
    return any(node.get("properties") or "$ref" in node for node in list_subschemas(branch))


@lru_cache(maxsize=1024)
def _compiles(schema: str) -> bool:
    return find_grammar_error(LLMatcher.grammar_from_json_schema(schema)) is None
