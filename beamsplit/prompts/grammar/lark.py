"""A dialect and its tools as a grammar in llguidance's Lark, the one form that vLLM passes on."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from llguidance import regex_to_lark

from beamsplit.prompts.grammar.patterns import loose
from beamsplit.prompts.parsing.parser import Thinking
from beamsplit.prompts.tools.dialects import (
    CODE_TOOL,
    END_THINK,
    GROUNDING_MARKERS,
    THINK,
    Dialect,
    Form,
    pieces,
)

ANYTHING = "(?s:.*)"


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


def pattern(source: str) -> str:
    return f"/{regex_to_lark(source, 'dw')}/"


class LarkWriter:
    """Writes one grammar. It names added tokens by id, because a regex never matches them."""

    def __init__(
        self, shape: Shape, dialect: Dialect, controls: Mapping[str, int], stops: Iterable[int]
    ) -> None:
        self._shape, self._dialect, self._controls = shape, dialect, controls
        self._stops = sorted(stops)
        self._rules: dict[str, str] = {}

    def grammar(self) -> str:
        # vLLM lets a finished grammar end only with the tokenizer's own EOS.
        stop = _optional(_either(f"<[{token_id}]>" for token_id in self._stops))
        start = f"start: {self._thinking()} {self._reply()} {stop}"
        return "\n".join([start, *(f"{name}: {body}" for name, body in self._rules.items())])

    def _thinking(self) -> str:
        if self._shape.thinking == "never":
            return ""
        self._rules["THOUGHT"] = _without(ANYTHING + END_THINK)
        earlier_text = _any_number(self._stretches("THOUGHT", self._dialect.markers))
        thought = rf"{earlier_text} {self._up_to(END_THINK, 'THOUGHT', 'thought')} /\n{{1,2}}/?"
        if self._shape.thinking == "open":
            return thought
        if THINK in self._controls:
            return _optional(f"<[{self._controls[THINK]}]> {thought}")
        self._rules["think[lazy]"] = json.dumps(THINK)
        return _optional(f"think {thought}")

    def _reply(self) -> str:
        shape, dialect = self._shape, self._dialect
        if not (shape.tools or shape.code):
            return shape.answer or ""
        calls = self._calls()
        if dialect.text_recipient:
            direct = "calls0"
        else:
            direct = _either(f"{self._literal(opener)} {rest}" for opener, rest in calls)
        if shape.forced:
            return self._space_after(dialect.opened) + direct
        if shape.answer is None and not dialect.text_recipient:
            return self._text_then(calls)
        text = f"{self._literal(dialect.text_header)} {shape.answer or self._text_then(calls)}"
        return self._space_after(dialect.opened) + _either([direct, text])

    def _calls(self) -> list[tuple[str, str]]:
        """Each marker that opens calls, with what must follow it."""
        shape, dialect = self._shape, self._dialect
        for number, (_, schema) in enumerate(shape.tools):
            self._rules[f"arguments{number}"] = f"%json {schema}"
        openings = []
        for number, form in enumerate(dialect.forms):
            if body := self._form(form, f"call{number}"):
                self._rules[f"calls{number}"] = body
                openings.append((form.open, f"{self._literal(form.before)} calls{number}"))
        if shape.code and dialect.code_marker:
            openings.append((dialect.code_marker, pattern(ANYTHING)))
        return openings

    def _form(self, form: Form, call: str) -> str:
        """From the first name to the end of the last call. Raw code can only come last."""
        shape = self._shape
        middle, join = self._literal(form.middle), self._literal(form.join)
        endings = []
        if shape.tools:
            self._rules[call] = " | ".join(
                f"{_string(form.spell(name))} {middle} arguments{number}"
                for number, (name, _) in enumerate(shape.tools)
            )
            endings.append(f"{call} {self._literal(form.close)}")
        if shape.code and not self._dialect.code_marker:
            endings.append(f"{_string(CODE_TOOL)} {middle} {self._prose()} TEXT?")
        earlier = f"({call} {join})* " if shape.parallel and shape.tools else ""
        return earlier + _either(endings)

    def _text_then(self, calls: list[tuple[str, str]]) -> str:
        """Free text, in which an opening marker commits the model to a sound call."""
        prose = self._prose()
        ways = [f"{self._opener(marker)} {rest}" for marker, rest in calls]
        if no_calls := self._dialect.no_calls:
            marker = self._dialect.form.open
            rest = self._literal(no_calls.removeprefix(marker))
            ways.append(f"{self._opener(marker)} {rest} TEXT?")
        if self._dialect.calls_alone:
            return _either([f"{prose} TEXT?", *ways])
        return f"{prose} {_either(['TEXT?', *ways])}"

    def _prose(self) -> str:
        """Defines TEXT, which holds no marker. Returns what may come before its last stretch."""
        dialect = self._dialect
        markers = [*(form.open for form in dialect.forms), *filter(None, [dialect.code_marker])]
        any_marker = "|".join(dict.fromkeys(map(loose, markers)))
        banned = (r"\s*" if dialect.calls_alone else ANYTHING) + f"(?:{any_marker})"
        if self._shape.thinking == "maybe":
            banned = f"(?:{banned}|{THINK})"
        self._rules["TEXT"] = _without(banned)
        stretches = self._stretches("TEXT", GROUNDING_MARKERS)
        if dialect.ordinary_marker:
            not_a_name = _either([pattern(r">*[^\w.>-]"), self._literal(dialect.text_header)])
            stretches.append(f"{self._opener(dialect.form.open)} {not_a_name}")
        return _any_number(stretches)

    def _stretches(self, text: str, markers: Iterable[str]) -> list[str]:
        """`text` up to each of the markers that are tokens, and so cannot be part of it."""
        return [f"{text}? <[{self._controls[m]}]>" for m in sorted(markers) if m in self._controls]

    def _opener(self, marker: str) -> str:
        """Any text that may come before a marker, and the marker."""
        name = "opener_" + re.sub(r"[^a-z0-9]", "", marker)
        if not self._dialect.calls_alone:
            return self._up_to(marker, "TEXT", name)
        if marker in self._controls:
            return self._literal(marker)
        self._rules[f"{name}[lazy]"] = pattern(r"\s{0,8}" + loose(marker))
        return name

    def _up_to(self, marker: str, text: str, name: str) -> str:
        if marker in self._controls:
            return f"{text}? {self._literal(marker)}"
        self._rules[f"{name}[lazy]"] = f"{text}? {_string(marker)}"
        return name

    def _literal(self, text: str) -> str:
        return " ".join(map(self._piece, pieces(text)))

    def _piece(self, piece: str) -> str:
        """JSON is cut into the lexemes that %json uses, so that either may follow one `{`."""
        if piece in self._controls:
            return f"<[{self._controls[piece]}]> {self._space_after(piece)}"
        if piece in (": ", ", ", "; "):
            return f"/{piece}?/"
        return (r"/[ \n]/? " if piece in ("{", "]") else "") + _string(piece)

    def _space_after(self, text: str) -> str:
        """A SentencePiece model starts a new word after an added token."""
        return '" "? ' if text and pieces(text)[-1] in self._controls else ""


def _without(start: str) -> str:
    """Any text that does not begin with a match of `start`."""
    return f"/(?s:.+)/ & ~{pattern(start + ANYTHING)}"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(choices: Iterable[str]) -> str:
    body = " | ".join(choices)
    return f"({body})" if body else ""


def _any_number(choices: list[str]) -> str:
    return f"{_either(choices)}*" if choices else ""


def _optional(expression: str) -> str:
    return f"({expression})?" if expression else ""
