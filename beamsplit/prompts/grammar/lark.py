"""A dialect and its tools as a grammar in llguidance's Lark, the one form that vLLM passes on."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from beamsplit.errors import quote
from beamsplit.prompts.grammar.arguments import PairsWriter
from beamsplit.prompts.grammar.custom.arguments import write_custom_arguments
from beamsplit.prompts.grammar.key_order import write_json_value
from beamsplit.prompts.grammar.patterns import SPACE, loosen
from beamsplit.prompts.grammar.rewriting.branches import Branches
from beamsplit.prompts.grammar.rules import (
    ANYTHING,
    Rules,
    any_number,
    either,
    head,
    not_starting,
    optional,
    pattern,
    string,
)
from beamsplit.prompts.grammar.schemas import refuse_strict
from beamsplit.prompts.tools.dialects import CODE_TOOL, GROUNDING_MARKERS, Dialect, Thinking
from beamsplit.prompts.tools.forms import NAME_PLACEHOLDER, Form

SOME_TEXT = "/(?s:.+)/"
MAYBE_TEXT = "TEXT?"


@dataclass(frozen=True)
class Shape:
    """What a reply may be."""

    tools: tuple[tuple[str, str], ...] = ()
    """Names, each with a schema that compiles."""
    code: bool = False
    forced: bool = False
    parallel: bool = True
    answer: str | None = None
    """A Lark expression for a reply that is not a call. None allows any text."""
    thinking: Thinking = "never"
    strict: frozenset[str] = frozenset()
    """The tools whose schemas must be enforced in full."""
    schema: str | None = None
    """A schema that compiles, which takes the place of `answer`."""
    mid_answer: bool = False
    """The prompt already holds the start of an answer in free text."""
    grammars: tuple[tuple[str, str], ...] = ()
    """The names of custom tools, each with the grammar that takes the place of its schema."""


class LarkWriter:
    """Writes one grammar: optional reasoning, then an answer, calls, or both."""

    def __init__(
        self, shape: Shape, dialect: Dialect, controls: Mapping[str, int], stops: Iterable[int]
    ) -> None:
        self._shape, self._dialect, self._controls = shape, dialect, controls
        self._stops = sorted(stops)
        self._rules = Rules(controls)

    def grammar(self) -> str:
        # vLLM lets a finished grammar end only with the tokenizer's own EOS.
        stop = optional(either(f"<[{token_id}]>" for token_id in self._stops))
        closed, unclosed = self._write_thinking()
        replies = either(filter(None, [f"{closed} {self._write_reply()}", unclosed]))
        start = f"start: {replies} {stop}"
        return "\n".join([start, *self._rules.lines()])

    def _write_thinking(self) -> tuple[str, str]:
        """Writes rules for reasoning before a reply, and for reasoning that ends the model's
        turn."""
        shape, rules, markers = self._shape, self._rules, self._dialect.thought
        if shape.thinking == "never":
            return "", ""
        close = markers.close.strip()
        rules["THOUGHT"] = (
            f"{SOME_TEXT} & {not_starting(ANYTHING + _allow_any_spacing(head(close)))}"
        )
        mentioned = {*rules.tokens_in(" ".join([*self._dialect.markers, markers.open]))}
        stretches = self._write_stretches("THOUGHT", mentioned - set(rules.tokens_in(close)))
        start = "" if shape.thinking == "open" else self._write_thinking_start()
        earlier_text = f"{start} {any_number(stretches)}"
        closed = rf"{earlier_text} {rules.up_to('THOUGHT?', close)} /\n{{1,2}}/?"
        # The parser finds the answer or the call in such a block. A format cannot be met there.
        is_free = not (shape.forced or shape.schema or shape.answer)
        unclosed = f"{earlier_text} {either(['THOUGHT', *stretches])}" if is_free else ""
        return optional(closed) if start else closed, unclosed

    def _write_thinking_start(self) -> str:
        rules, markers = self._rules, self._dialect.thought
        opener = markers.open.strip()
        padding = optional(rules.exact(markers.open[: markers.open.index(opener)]))
        # An opener in plain text must end its lexeme at once, or it would be read as an answer.
        is_exact = self._dialect.answer.open or rules.tokens_in(head(opener))
        return f"{padding} {rules.exact(opener)}" if is_exact else rules.up_to(padding, opener)

    def _write_reply(self) -> str:
        shape, dialect, rules = self._shape, self._dialect, self._rules
        open_answer = rules.exact(dialect.answer.open)
        answer = write_json_value(rules, shape.schema) if shape.schema else shape.answer
        formatted = answer and f"{answer} {optional(rules.exact(dialect.answer.close))}"
        if not (shape.tools or shape.code):
            return f"{open_answer} {formatted or ''}"
        calls = self._write_calls()
        if shape.mid_answer and not dialect.calls_apart:
            return self._write_text_then(calls)
        if dialect.text_recipient:
            text = (
                f"{rules.lenient(dialect.text_header)} {formatted or self._write_text_then(calls)}"
            )
            choices = ["calls0"] if shape.forced else ["calls0", text]
            return rules.space_after(dialect.opened) + either(choices)
        openings = either(f"{rules.lenient(opener)} {rest}" for opener, rest in calls)
        direct = rules.add("calls", f"{optional(rules.exact(dialect.padding))} {openings}")
        if dialect.calls_apart:
            if shape.forced:
                return direct
            if shape.mid_answer:
                return self._write_answer_then(direct)
            return either([direct, f"{open_answer} {formatted or self._write_answer_then(direct)}"])
        if shape.forced:
            return f"{open_answer} {direct}"
        rest = either([direct, formatted]) if formatted else self._write_text_then(calls)
        return f"{open_answer} {rest}"

    def _write_calls(self) -> list[tuple[str, str]]:
        """Writes each marker that opens calls, with what must follow it."""
        shape, dialect = self._shape, self._dialect
        for number, (name, schema) in enumerate(shape.tools):
            self._rules[f"arguments{number}"] = self._write_arguments(name, schema)
        openings = []
        for number, form in enumerate(dialect.forms):
            if body := self._write_form(form, f"call{number}"):
                self._rules[f"calls{number}"] = body
                openings.append((form.open, f"{self._rules.lenient(form.before)} calls{number}"))
        if shape.code and dialect.code_marker:
            openings.append((dialect.code_marker, pattern(ANYTHING)))
        return openings

    def _write_arguments(self, name: str, schema: str) -> str:
        pairs = self._dialect.form.pairs
        if grammar := dict(self._shape.grammars).get(name):
            return write_custom_arguments(self._rules, pairs, grammar)
        if pairs is None:
            return write_json_value(self._rules, schema)
        branches = Branches(json.loads(schema), strict=name in self._shape.strict)
        try:
            return PairsWriter(self._rules, branches, pairs).arguments()
        except ValueError as error:
            raise refuse_strict(f"the tool {quote(name)}", error, "tools") from None

    def _write_form(self, form: Form, call: str) -> str:
        """Writes the calls, from the first name to the end of the last. Raw code can only come
        last."""
        shape, literal = self._shape, self._rules.lenient
        endings = []
        if shape.tools:
            self._rules[call] = " | ".join(
                f"{string(form.spell(name))} "
                f"{literal(form.middle.replace(NAME_PLACEHOLDER, name))} "
                f"arguments{number}"
                for number, (name, _) in enumerate(shape.tools)
            )
            close = form.close.rstrip()
            endings.append(f"{call} {literal(close)} {optional(literal(form.close[len(close) :]))}")
        if shape.code and not self._dialect.code_marker:
            endings.append(
                f"{string(CODE_TOOL)} {literal(form.middle)} {self._write_prose()} TEXT?"
            )
        is_parallel = shape.parallel and shape.tools and form.join
        return (f"({call} {literal(form.join)})* " if is_parallel else "") + either(endings)

    def _write_answer_then(self, calls: str) -> str:
        """Writes free text in a message of its own, which calls may follow in theirs."""
        dialect, prose = self._dialect, self._write_prose()
        ways = self._write_text_endings()
        if dialect.answer_to_calls:
            ways.append(f"{self._rules.up_to(MAYBE_TEXT, dialect.answer_to_calls)} {calls}")
        return f"{prose} {either(ways)}"

    def _write_text_then(self, calls: list[tuple[str, str]]) -> str:
        """Writes free text, in which an opening marker commits the model to a sound call."""
        prose, endings = self._write_prose(), self._write_text_endings()
        ways = [f"{self._write_opener(marker)} {rest}" for marker, rest in calls]
        if no_calls := self._dialect.no_calls:
            marker = self._dialect.form.open
            rest = self._rules.lenient(no_calls.removeprefix(marker))
            ways.append(f"{self._write_opener(marker)} {rest} TEXT?")
        if self._dialect.calls_alone:
            return either([f"{prose} {either(endings)}", *ways])
        return f"{prose} {either([*endings, *ways])}"

    def _write_text_endings(self) -> list[str]:
        close = self._dialect.answer.close
        return [MAYBE_TEXT, self._rules.up_to(MAYBE_TEXT, close)] if close else [MAYBE_TEXT]

    def _write_prose(self) -> str:
        """Defines TEXT, which holds no marker. Returns what may come before its last stretch."""
        dialect = self._dialect
        openers = [*(form.open for form in dialect.forms), *filter(None, [dialect.code_marker])]
        endings = filter(None, [dialect.answer.close, dialect.answer_to_calls])
        before_opener = r"\s*" if dialect.calls_alone else ANYTHING
        banned = [ANYTHING + _allow_any_spacing(head(ending)) for ending in endings]
        if not dialect.calls_apart:
            banned += [before_opener + _allow_any_spacing(opener) for opener in openers]
        if self._shape.thinking == "maybe" and not dialect.answer.open:
            banned.append(r"\s*" + _allow_any_spacing(dialect.thought.open))
        unless = f" & {not_starting('(?:' + '|'.join(dict.fromkeys(banned)) + ')')}"
        self._rules["TEXT"] = SOME_TEXT + (unless if banned else "")
        # The parser drops a closing marker that has no opening one, or comes a second time.
        strays = [dialect.thought.close.strip()] if dialect.reasoning else []
        stretches = self._write_stretches("TEXT", [*GROUNDING_MARKERS, *strays])
        if dialect.ordinary_marker:
            header = self._rules.lenient(dialect.text_header)
            not_a_name = either([pattern(r">*[^\w.>-]"), header])
            stretches.append(f"{self._write_opener(dialect.form.open)} {not_a_name}")
        return any_number(stretches)

    def _write_stretches(self, text: str, markers: Iterable[str]) -> list[str]:
        """Writes `text` up to each of the markers that are tokens, and so cannot be part of it."""
        return [f"{text}? {self._rules.token(m)}" for m in sorted(markers) if m in self._controls]

    def _write_opener(self, marker: str) -> str:
        """Writes a rule for any text that may come before a marker, and the marker."""
        rules = self._rules
        if not self._dialect.calls_alone:
            return f"{rules.up_to(MAYBE_TEXT, marker, whole=True)} {rules.space_after(marker)}"
        if marker in self._controls:
            return rules.lenient(marker)
        return rules.add("opener", pattern(r"\s{0,8}" + loosen(marker)), "[lazy]")


def _allow_any_spacing(marker: str) -> str:
    """Makes a pattern, to keep out of free text, that allows any spacing.

    Negating counted white space would overflow the lexer."""
    return loosen(marker).replace(SPACE, r"\s*")
