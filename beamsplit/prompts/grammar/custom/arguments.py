"""A custom tool's grammar as rules for the one argument of a call, in the model's own notation."""

import json
from functools import lru_cache

from beamsplit.conversation import CUSTOM_INPUT, Tool
from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.grammar.custom.definitions import Token, is_terminal, read_definitions
from beamsplit.prompts.grammar.custom.escaping import escape_as_lexemes, escape_for_json
from beamsplit.prompts.grammar.rules import Rules, any_number, string
from beamsplit.prompts.grammar.schemas import find_grammar_error
from beamsplit.prompts.grammar.values import COLON, exclude
from beamsplit.prompts.tools.pairs import Pairs

QUOTE = string('"')


def check_grammar(tool: Tool) -> str:
    grammar, param = tool.grammar or "", f"{tool.param}.format.definition"
    if error := _find_error(grammar):
        message = f"the grammar of the tool {quote(tool.name)} cannot be enforced: {error}"
        raise InvalidRequest(message, param)
    return grammar


@lru_cache(maxsize=64)
def _find_error(grammar: str) -> str | None:
    rules = Rules({})
    try:
        start = f"start: {_InputWriter(rules, grammar).text()}"
    except ValueError as error:
        return str(error)
    return find_grammar_error("\n".join([start, *rules.lines()]))


def write_custom_arguments(rules: Rules, pairs: Pairs | None, grammar: str) -> str:
    """Writes the rule for a custom tool's arguments.

    The grammar must have been through `check_grammar`."""
    if pairs is None:
        key = string(json.dumps(CUSTOM_INPUT))
        return f'"{{" {key} {COLON} {_InputWriter(rules, grammar).text()} "}}"'
    exact, quote = rules.exact, pairs.notation.quote
    if pairs.raw_strings:
        value = _InputWriter(rules, grammar, pairs.after).text()
    elif pairs.notation.escapes:
        value = f"{_InputWriter(rules, grammar).text()} {exact(pairs.after)}"
    else:
        value = f"{exact(quote)} {_InputWriter(rules, grammar, quote).text()} {exact(pairs.after)}"
    return f"{exact(pairs.before)} {string(CUSTOM_INPUT)} {exact(pairs.middle('string'))} {value}"


class _InputWriter:
    """Copies the grammar under new names. Where it can, it makes every rule a terminal: one
    lexeme is matched exactly, and much faster than rules are."""

    def __init__(self, rules: Rules, grammar: str, closer: str | None = None) -> None:
        """The text is written as it is, up to `closer`. With none, it is a JSON string."""
        self._rules, self._closer = rules, closer
        self._grammar = read_definitions(grammar)
        rule = "INPUT" if self._grammar.is_regular else "input"
        self._names = {
            name: rules.new_name("INPUT" if is_terminal(name) else rule)
            for name in self._grammar.bodies
        }

    def text(self) -> str:
        rules, start, closer = self._rules, self._names["start"], self._closer
        for name, body in self._grammar.bodies.items():
            write = self._write_in_terminal if is_terminal(name) else self._write_in_rule
            rules[self._names[name]] = " ".join(map(write, body)) or '""'
        if closer is None:
            value = f"{QUOTE} {start} {QUOTE}"
            return rules.add("STRING", value) if self._grammar.is_regular else value
        if self._grammar.is_regular:
            return rules.up_to(rules.add("STRING", f"{start} & {exclude(closer)}"), closer)
        return f"{start} {rules.exact(closer)}"

    def _write_in_rule(self, token: Token) -> str:
        if token.kind == "syntax" or (token.kind == "name" and not is_terminal(token.text)):
            return self._write_in_terminal(token)
        ignored = [self._write_lexeme(Token("name", name)) for name in self._grammar.ignored]
        return f"({any_number(ignored)} {self._write_lexeme(token)})"

    def _write_lexeme(self, token: Token) -> str:
        if self._grammar.is_regular:
            return self._write_in_terminal(token)
        if closer := self._closer:
            return self._rules.add(
                "STRING", f"{self._write_in_terminal(token)} & {exclude(closer)}"
            )
        while token.kind == "name" and len(body := self._grammar.bodies[token.text]) == 1:
            (token,) = body
        if token.kind == "regex":
            return self._rules.add("input", escape_as_lexemes(token.text))
        return self._write_in_terminal(token)

    def _write_in_terminal(self, token: Token) -> str:
        is_json = self._closer is None
        match token.kind:
            case "name":
                return self._names[token.text]
            case "string":
                text = string(token.text)[1:-1] if is_json else token.text
                # Lark's strings cannot hold this one character as it is.
                return string(text).replace("\x7f", r"\u007f")
            case "regex":
                return f"/{escape_for_json(token.text) if is_json else token.text}/"
        return token.text
