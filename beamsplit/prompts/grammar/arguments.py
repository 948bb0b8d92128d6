"""A tool's schema as Lark rules for arguments that are written as key and value pairs."""

from collections import defaultdict
from typing import Any

from beamsplit.prompts.grammar.key_order import AnyOrderValues
from beamsplit.prompts.grammar.rewriting.branches import Branch, Branches, list_members
from beamsplit.prompts.grammar.rules import Rules, either, not_starting, pattern, string
from beamsplit.prompts.grammar.strings import write_string_terminal
from beamsplit.prompts.grammar.values import exclude, list_spellings
from beamsplit.prompts.parsing.pairs import ArgumentTypes
from beamsplit.prompts.tools.pairs import Notation, Pairs

INTEGER = r"-?(?:0|[1-9][0-9]*)"
NUMBERS = {"integer": INTEGER, "number": INTEGER + r"(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"}
FIRST_CHARACTERS = {"array": r"\[", "object": r"\{", "integer": "[-0-9]", "number": "[-0-9]"}


def find_argument_types(branches: Branches) -> ArgumentTypes:
    types: defaultdict[str | None, frozenset[str]] = defaultdict(frozenset)
    for branch in branches.of(branches.root):
        unlisted = (None, branch.get("additionalProperties", True))
        for key, schema in [*list_members(branch).items(), unlisted]:
            types[key] |= {choice["type"] for choice in branches.of(schema)}
    return dict(types)


class PairsWriter:
    def __init__(self, rules: Rules, branches: Branches, pairs: Pairs) -> None:
        self._rules, self._branches, self._pairs = rules, branches, pairs
        self._values = AnyOrderValues(rules, branches, pairs.notation)
        self._types = find_argument_types(branches)

    def arguments(self) -> str:
        separator = self._rules.exact(self._pairs.separator)
        objects = self._branches.of(self._branches.root)
        choices = [self._values.members(branch, self._write_pair, separator) for branch in objects]
        # Some templates leave an empty line in a call that has no arguments.
        is_optional = any(not branch.get("required") for branch in objects)
        return " | ".join([*filter(None, choices), *(['"\\n"?'] if is_optional else [])])

    def _write_pair(self, terminal: str, key: str | None, schema: Any) -> str:
        pairs, exact = self._pairs, self._rules.exact
        choices = self._branches.of(schema)
        ways = []
        if text := self._write_raw_text(choices, self._types[key]):
            ways.append(f"{exact(pairs.middle('string'))} {self._rules.up_to(text, pairs.after)}")
        for branch in choices:
            if not (text and self._is_raw(branch)) and (value := self._values.value([branch])):
                middles = [pairs.middle(branch["type"])]
                middles += [pairs.middle("integer")] * (branch["type"] == "number")
                middle = either(filter(None, map(exact, dict.fromkeys(middles))))
                ways.append(f"{middle} {value} {exact(pairs.after)}")
        return f"{exact(pairs.before)} {terminal} {either(ways)}" if ways else ""

    def _write_raw_text(self, choices: list[Branch], types: frozenset[str]) -> str:
        """Writes a terminal for the values that are written as bare text, if any is a string."""
        texts = [branch for branch in choices if branch["type"] == "string"]
        if not (self._pairs.raw_strings and texts):
            return ""
        strings = [
            write_string_terminal(branch, self._branches, self._pairs.after) for branch in texts
        ]
        text = f"{either(strings)} & {exclude(self._pairs.after)}"
        if self._pairs.hides_types:
            # The parser reads text that looks like another allowed type as that type, and the
            # lexer cannot end a short word while a string could still go on.
            for name in sorted(types - {"string"}):
                text += f" & {self._exclude(name, choices)}"
            words = [
                self._write_word(b) for b in choices if self._is_raw(b) and b["type"] != "string"
            ]
            text = " | ".join([f"({text})", *words])
        return self._rules.add("STRING", text)

    def _is_raw(self, branch: Branch) -> bool:
        """Whether a branch's values belong in the terminal that holds the strings."""
        is_plain_number = branch["type"] in NUMBERS and branch.keys() == {"type"}
        is_word = is_plain_number or branch["type"] in ("boolean", "null")
        return branch["type"] == "string" or (is_word and self._pairs.hides_types)

    def _write_word(self, branch: Branch) -> str:
        if branch["type"] in NUMBERS:
            return pattern(NUMBERS[branch["type"]])
        return either(map(string, list_spellings(branch, self._pairs.notation)))

    def _exclude(self, name: str, choices: list[Branch]) -> str:
        """Writes a terminal for the strings that cannot be mistaken for a value of the named
        type."""
        if name in ("boolean", "null"):
            words = list_spellings({"type": name}, Notation(python_words=True))
            return f"~{either(map(string, words))}"
        if name in NUMBERS and all(self._is_raw(b) for b in choices if b["type"] == name):
            return f"~{pattern(NUMBERS[name])}"
        return not_starting(FIRST_CHARACTERS[name])
