"""Decides what a reply must match, and so what its parser is to expect."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from beamsplit.conversation import NO_PARAMETERS, Conversation, OutputFormat, Tool
from beamsplit.errors import InvalidRequest, Unsuitable, quote
from beamsplit.generation import Grammar
from beamsplit.prompts.grammar import schemas
from beamsplit.prompts.grammar.answers import write_answer_grammar
from beamsplit.prompts.grammar.arguments import find_argument_types
from beamsplit.prompts.grammar.custom.arguments import check_grammar
from beamsplit.prompts.grammar.lark import LarkWriter, Shape
from beamsplit.prompts.grammar.repeats import find_repeat_error
from beamsplit.prompts.grammar.rewriting.branches import Branches
from beamsplit.prompts.grammar.rewriting.references import move_refs
from beamsplit.prompts.grammar.rules import pattern
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.parsing.pairs import ArgumentTypes
from beamsplit.prompts.tokens import check_unicode
from beamsplit.prompts.tools.dialects import ARGUMENTS, CODE_TOOL, NAME, Dialect, Thinking
from beamsplit.prompts.tools.forms import Form

MAX_TOOLS = 512
# A request may declare more than its prompt lists, since some load later or are not chosen.
MAX_DECLARED_TOOLS = 10_000
MAX_TOOLS_CHARACTERS = 1024 * 1024
MAX_REGEX_CHARACTERS = 16 * 1024
ONE_OF_SEVERAL = Form('{"call"', f": {NAME}", ARGUMENTS, join="}}, " + NAME, close="}}")
"""A choice between tools as one schema. TGI reads `anyOf` only below a top-level property."""


@dataclass(frozen=True)
class Constraint:
    expected: Expected
    grammar: Grammar | None = None
    suffix: str = ""
    """Text to add to the prompt."""


class Constrainer:
    """For an engine that takes llguidance grammars."""

    def __init__(self, dialect: Dialect, controls: Mapping[str, int], stops: frozenset[int]):
        self._dialect, self._controls, self._stops = dialect, controls, stops

    def constrain(self, conversation: Conversation, thinking: Thinking) -> Constraint:
        """Decides the constraint on a reply.

        `thinking` says whether the model is known to reason at this point of the prompt."""
        dialect, output = self._dialect, conversation.output
        mid_answer = conversation.continues_last_message and thinking == "never"
        if mid_answer and dialect.calls_alone:
            conversation = replace(conversation, tools=())
        has_tools = bool(conversation.tools or conversation.code_interpreter)
        forced = has_tools and conversation.tool_choice == "required"
        prefix = dialect.opened if has_tools and not mid_answer else ""
        # A model may write a think block that its template never shows, if no grammar forbids it.
        may_think = not (prefix or forced or output or mid_answer)
        expected = Expected(
            dialect,
            frozenset(tool.name for tool in conversation.tools),
            conversation.code_interpreter,
            prefix,
            "maybe" if may_think and thinking == "never" else thinking,
            forced,
            calls_alone=dialect.calls_alone or (output is not None and not forced),
            answer_is_open=mid_answer,
            continues=conversation.continues_last_message,
            is_free=not (forced or output),
            parallel=conversation.parallel_calls,
        )
        if not (has_tools or output):
            return Constraint(expected, suffix="" if mid_answer else dialect.text_header)
        answer = _answer(output) if output else None
        shape = Shape(
            tuple((tool.name, _check_arguments_schema(tool)) for tool in conversation.tools),
            conversation.code_interpreter,
            forced,
            conversation.parallel_calls,
            answer,
            thinking,
            frozenset(tool.name for tool in conversation.tools if tool.strict),
            _check_output_schema(output) if output and answer is None else None,
            mid_answer=mid_answer,
            grammars=tuple(
                (t.name, check_grammar(t)) for t in conversation.tools if t.grammar is not None
            ),
        )
        expected = replace(expected, schemas=dict(shape.tools))
        if dialect.form.pairs:
            expected = replace(
                expected, types={n: _find_types(schema) for n, schema in shape.tools}
            )
        return self._enforce(shape, expected, output)

    def _enforce(self, shape: Shape, expected: Expected, output: OutputFormat | None) -> Constraint:
        lark = self._write(shape)
        if shape.tools or shape.code or output is None:
            return Constraint(expected, Grammar(lark))
        grammar = replace(_wrap_single(output), llguidance=lark)
        return Constraint(expected, grammar, self._dialect.text_header)

    def _write(self, shape: Shape) -> str:
        lark = LarkWriter(shape, self._dialect, self._controls, self._stops).grammar()
        failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
        if failed:
            raise InvalidRequest(
                f"the schemas are too complex to enforce together: {schemas.shorten(messages[0])}",
                "tools" if shape.tools else "response_format",
            )
        return lark


Constrain = Callable[[Constrainer, Conversation, Thinking], Constraint]
"""Calls the constrainer's `constrain`, or returns a result that another process has compiled."""


class PrefixConstrainer(Constrainer):
    """For TGI, which takes one schema or one pattern, from the first token on."""

    def _enforce(self, shape: Shape, expected: Expected, output: OutputFormat | None) -> Constraint:
        if shape.grammars:
            raise Unsuitable(
                f"on TGI, the grammar of the tool {quote(shape.grammars[0][0])} cannot be "
                "enforced; give it the format 'text'",
                "tools",
            )
        if output and output.grammar is not None:
            message = f"on TGI, {output.param} cannot be enforced; send a schema or a regex"
            raise Unsuitable(message, output.param)
        if shape.forced:
            constraint = self._force(shape, expected)
        elif output is None:
            return Constraint(expected)
        elif shape.tools or shape.code:
            raise Unsuitable(
                f"on TGI, {output.param} cannot be combined with tool_choice 'auto'; "
                "use 'none' or 'required'",
                output.param,
            )
        else:
            constraint = Constraint(expected, _wrap_single(output), self._dialect.text_header)
        dialect, expected = self._dialect, replace(constraint.expected, thinking="never")
        suffix = dialect.thought.close if shape.thinking == "open" else ""
        if not (expected.prefix and dialect.calls_apart):
            suffix += dialect.answer.open
            expected = replace(expected, answer_is_open=True)
        return Constraint(expected, constraint.grammar, suffix + constraint.suffix)

    def _force(self, shape: Shape, expected: Expected) -> Constraint:
        dialect, form = self._dialect, self._dialect.form
        if len(shape.tools) > 1 or form.pairs:
            wrapped = Dialect(dialect.name, (ONE_OF_SEVERAL,))
            grammar = Grammar("", json.dumps(_one_of(shape.tools)))
            return Constraint(replace(expected, dialect=wrapped, prefix=""), grammar)
        name, schema = shape.tools[0] if shape.tools else (CODE_TOOL, None)
        prefix = (dialect.padding + form.header(name)).rstrip(" ")
        if schema is None:
            prefix = dialect.code_marker or prefix
        arguments = (
            Grammar("", json.dumps({"properties": {}} | _write_plain(schema))) if schema else None
        )
        suffix = prefix.removeprefix(dialect.opened)
        return Constraint(replace(expected, prefix=prefix), arguments, suffix)


def check_tools(conversation: Conversation, dialect: Dialect) -> None:
    if conversation.code_interpreter and not dialect.is_functionary:
        raise InvalidRequest(
            f"code_interpreter needs a Functionary model, and this one uses {dialect.name!r}; "
            "declare a function that takes the code instead",
            "tools",
        )
    if (count := len(conversation.tools)) > MAX_TOOLS:
        raise InvalidRequest(f"there are {count} tools; the limit is {MAX_TOOLS}", "tools")
    reserved = {*dialect.reserved_names, CODE_TOOL if conversation.code_interpreter else None}
    size = 0
    for tool in conversation.tools:
        if tool.name in reserved:
            raise InvalidRequest(
                f"the name {quote(tool.name)} is reserved by this model; rename the tool",
                tool.param,
            )
        size += len(tool.description) + len(
            schemas.check_and_dump(tool.parameters or {}, tool.param)
        )
        if size > MAX_TOOLS_CHARACTERS:
            raise InvalidRequest(
                f"the tools' descriptions and schemas exceed the limit of {MAX_TOOLS_CHARACTERS} "
                f"characters in all, at {tool.param}",
                "tools",
            )


def _check_arguments_schema(tool: Tool) -> str:
    schema = dict(tool.parameters or NO_PARAMETERS)
    if schema.get("type", "object") not in ("object", "dict"):
        raise InvalidRequest(
            f"the parameters of the tool {quote(tool.name)} have the type "
            f"{quote(schema['type'])}; they must be an object",
            tool.param,
        )
    stated = {key for key, value in schema.items() if value}
    if "properties" in schema and stated <= {"type", "title", "description", "$schema"}:
        schema.setdefault("additionalProperties", False)  # it takes no arguments
    text = json.dumps(schema | {"type": "object"})
    return _make_enforceable(text, tool.strict, f"the tool {quote(tool.name)}", tool.param)


@lru_cache(maxsize=512)
def _find_types(schema: str) -> ArgumentTypes:
    return find_argument_types(Branches(json.loads(schema), strict=False))


def _check_output_schema(output: OutputFormat) -> str:
    text = schemas.check_and_dump(output.schema or {}, output.param)
    return _make_enforceable(text, output.strict, output.param, output.param)


def _make_enforceable(text: str, strict: bool, owner: str, param: str) -> str:
    try:
        return schemas.make_enforceable(text, strict)
    except ValueError as error:
        raise schemas.refuse_strict(owner, error, param) from None


def _answer(output: OutputFormat) -> str | None:
    """Writes a Lark expression for a format that is not a schema."""
    if output.grammar is not None:
        return write_answer_grammar(output.grammar, output.param)
    return None if output.regex is None else _check_regex(output.regex, output.param)


def _check_regex(regex: str, param: str) -> str:
    check_unicode(regex, param)
    if len(regex) > MAX_REGEX_CHARACTERS:
        raise InvalidRequest(
            f"{param} has {len(regex)} characters; the limit is {MAX_REGEX_CHARACTERS}",
            param,
        )
    expression = pattern(f"(?:{regex})")
    # Check the bare pattern too, since an unbalanced one could close the group around it.
    for candidate in (pattern(regex or "()"), expression):
        if error := find_repeat_error(regex) or schemas.find_grammar_error(f"start: {candidate}"):
            raise InvalidRequest(f"{param} {quote(regex)} cannot be enforced: {error}", param)
    return expression


def _wrap_single(output: OutputFormat) -> Grammar:
    if output.regex is not None or output.grammar is not None:
        return Grammar("", regex=output.regex)
    return Grammar("", json.dumps(_write_plain(_check_output_schema(output))))


def _write_plain(schema: str) -> dict[str, Any]:
    return {key: value for key, value in json.loads(schema).items() if key != "x-guidance"}


def _one_of(tools: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    definitions, choices = {}, []
    for number, (name, text) in enumerate(tools):
        home = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = schema = _write_plain(text)
        move_refs(schema, home)
        choices.append(_require_object(name={"const": name}, arguments={"$ref": home}))
    return _require_object(call={"anyOf": choices}) | {"$defs": definitions}


def _require_object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
