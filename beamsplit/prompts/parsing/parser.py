"""Splits a model's text into reasoning, content and tool calls, however it is chunked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import regex

from beamsplit.prompts.grammar.patterns import NOTHING, patterns_of
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Event, Reasoning
from beamsplit.prompts.parsing.pairs import ArgumentTypes, PairsReader
from beamsplit.prompts.parsing.scanners import ObjectScanner, Trimmer
from beamsplit.prompts.parsing.usage import ReasoningCounter
from beamsplit.prompts.tools.dialects import CODE_TOOL, DIALECTS, Dialect, Thinking

__all__ = ["CallArguments", "CallStart", "Content", "Event", "Reasoning", "ReplyParser"]

SPACES = regex.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Expected:
    """What a prompt lets its reply hold."""

    dialect: Dialect = DIALECTS["generic"]
    names: frozenset[str] = frozenset()
    code: bool = False
    """Whether `python` is called with raw source code."""
    prefix: str = ""
    """The start of a call that the prompt already holds."""
    thinking: Thinking = "maybe"
    forced: bool = False
    calls_alone: bool = False
    types: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    """Each tool's keys and their types, for a dialect that writes arguments as pairs."""
    answer_is_open: bool = False
    """Whether the prompt already holds the header of the answer."""
    decode: Callable[[Iterable[int]], str] | None = None
    """The model's decoder, for counting reasoning tokens."""
    continues: bool = False
    """Whether the prompt ends midway through the reasoning or answer, so that spaces count."""


class ReplyParser:
    """A state machine. Each state reads from `_at` and says whether to go on or wait for more."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._patterns = patterns_of(expected.dialect)
        self._text, self._at, self._finished = expected.prefix, 0, False
        self._events: list[Event] = []
        self._content, self._other_text = Trimmer(), Trimmer()
        self._object = ObjectScanner()
        self._pairs: PairsReader | None = None
        self._index, self._form = -1, 0
        self._counter = ReasoningCounter(
            expected.decode or (lambda _: ""), self._patterns.reasoning_end
        )
        self._may_reason, self._has_reasoned = expected.thinking != "never", False
        self._sink: Callable[[str], None] = self._emit_content
        self._passing = False
        starts = {"never": self._reply, "maybe": self._maybe_thinking, "open": self._thinking}
        self._state: Callable[[], bool] = starts[expected.thinking]
        self._answer_is_open = expected.answer_is_open
        if not expected.continues:
            self._other_text.trim_start()

    @property
    def mid_call(self) -> bool:
        """Whether the text so far ends inside a call's arguments."""
        return self._state in (self._arguments, self._paired_arguments)

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens given to `feed` were reasoning, its markers included."""
        return self._counter.count if self._has_reasoned else 0

    def feed(self, text: str, token_ids: Sequence[int] = ()) -> list[Event]:
        if self._passing:
            return [Content(text)] if text else []
        self._text = self._text[self._at :] + text
        self._at = 0
        while self._at < len(self._text) and self._state():
            pass
        if self._may_reason:
            self._may_reason = self._state in (self._maybe_thinking, self._thinking)
            self._counter.add(token_ids, is_last=self._has_reasoned and not self._may_reason)
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        self._finished = True
        events = self.feed("")
        if self._index < 0 and (space := self._content.release()):
            events.append(Content(space))
        return events

    # States

    def _maybe_thinking(self) -> bool:
        match = self._patterns.reasoning_start.match(self._text, self._at, partial=True)
        if match is None or (match.partial and self._finished):
            return self._go(self._reply)
        return not match.partial and self._go(self._thinking, match.end())

    def _thinking(self) -> bool:
        self._has_reasoned = True
        match = self._read_until(self._patterns.reasoning_end, self._emit_reasoning)
        if match is None:
            if self._finished:
                self._emit_reasoning(self._rest())
            return False
        self._content.trim_start()
        return self._go(self._after_thinking, match.end())

    def _after_thinking(self) -> bool:
        return self._skip_spaces() and self._go(self._reply)

    def _reply(self) -> bool:
        has_header = self._expected.dialect.answer.open and not self._answer_is_open
        self._answer_is_open = False
        return self._go(self._message if has_header else self._answer)

    def _message(self) -> bool:
        """Reads the header that says whether an answer, more reasoning or calls come next."""
        patterns, expected = self._patterns, self._expected
        headers = [
            (patterns.answer_start, self._answer),
            (patterns.reasoning_start, self._thinking),
        ]
        is_cut = False
        for pattern, state in headers:
            if match := pattern.match(self._text, self._at, partial=True):
                if not match.partial:
                    return self._go(state, match.end())
                is_cut = True
        start = _after_spaces(self._text, self._at)
        call = patterns.opening.match(self._text, start, partial=True) if expected.names else None
        if call and not call.partial and self._open(call):
            return True
        return not (is_cut or (call and call.partial)) and self._go(self._answer)

    def _answer(self) -> bool:
        expected = self._expected
        if not (expected.names or expected.code) or expected.dialect.calls_apart:
            return self._go(self._plain)
        return self._go(self._first if expected.prefix or expected.calls_alone else self._prose)

    def _plain(self) -> bool:
        """Text in which no call can open."""
        if self._patterns.answer_end is not NOTHING:
            match = self._read_until(self._patterns.answer_end, self._emit_content)
            if match is None and self._finished:
                self._emit_content(self._rest())
            return match is not None and self._go(self._after_answer)
        self._passing = True
        self._events.append(Content(self._content.release() + self._rest()))
        return False

    def _after_answer(self) -> bool:
        """The answer's ending may be the start of the longer text that leads to calls."""
        for pattern in self._patterns.answer_endings:
            match = pattern.match(self._text, self._at, partial=True)
            if match:
                return not match.partial and self._go(self._reply, match.end())
        return self._go(self._reply, self._at + 1)

    def _first(self) -> bool:
        """Looks for a call at the start of the reply, the only place where one may open."""
        start = self._at
        waiting = not self._skip_spaces()
        self._emit_content(self._text[start : self._at])
        if waiting:
            return False
        match = self._patterns.opening.match(self._text, self._at, partial=True)
        if match and match.partial:
            if not self._finished or self._expected.prefix or self._is_cut_call():
                return False
        elif match and self._open(match):
            return True
        return self._go(self._text_state, self._at + len(self._expected.prefix))

    def _prose(self) -> bool:
        """Text, or a call's raw body, up to the next call."""
        match = self._read_until(self._patterns.text_end, self._sink)
        if match is None:
            if self._finished and not self._is_cut_call():
                self._sink(self._rest())
            return False
        if match.groupdict().get("answer_end"):
            # The same marker may also be the start of a call.
            call = self._patterns.opening.match(self._text, self._at, partial=True)
            return not (call and call.partial) and self._go(self._after_answer)
        if not self._open(match):
            self._sink(self._text[self._at])
            self._at += 1
        return True

    def _before_arguments(self) -> bool:
        if not self._skip_spaces():
            return False
        if self._text[self._at] == "{":
            self._object = ObjectScanner()
            return self._go(self._arguments)
        has_close = self._expected.dialect.forms[self._form].close
        return self._raw_body(self._malformed_arguments if has_close else self._prose)

    def _arguments(self) -> bool:
        end = self._object.end_in(self._text, self._at)
        self._events.append(CallArguments(self._index, self._text[self._at : end]))
        if end is None:
            self._at = len(self._text)
            return False
        return self._go(self._after_arguments, end)

    def _paired_arguments(self) -> bool:
        assert self._pairs
        text, self._at, has_ended = self._pairs.read(self._text, self._at)
        if text:
            self._events.append(CallArguments(self._index, text))
        return has_ended and self._go(self._after_arguments)

    def _malformed_arguments(self) -> bool:
        """Passes on arguments that are not an object. Only an unconstrained model writes them."""
        match = self._read_until(self._patterns.closes[self._form], self._sink)
        return match is not None and self._go(self._after_arguments)

    def _after_arguments(self) -> bool:
        self._sink = self._emit_content
        join = self._patterns.joins[self._form].match(self._text, self._at, partial=True)
        if join and join.partial:
            return False
        if join and self._address(join):
            return True
        close = self._patterns.closes[self._form].match(self._text, self._at, partial=True)
        if close and close.partial:
            return False
        return self._go(self._text_state, close.end() if close else None)

    def _code(self) -> bool:
        self._events.append(CallArguments(self._index, self._rest()))
        return False

    # Transitions

    def _open(self, match: regex.Match[str]) -> bool:
        """Starts the call that `match` opens. Returns False if it names no declared tool."""
        groups = match.groupdict()
        if groups.get("nothing"):
            self._content.trim_start()
            return self._go(self._text_state, match.end())
        if groups.get("code"):
            if self._expected.code:
                self._start_call(CODE_TOOL)
            return self._expected.code and self._go(self._code, match.end())
        self._form = next(i for i in range(len(self._patterns.joins)) if groups[f"form{i}"])
        return self._address(match)

    def _address(self, header: regex.Match[str]) -> bool:
        expected, name = self._expected, header["name"]
        if name == expected.dialect.text_recipient:
            self._sink = self._emit_content
            if not expected.dialect.ordinary_marker:  # decoding puts a space after a token
                self._content.trim_start()
            return self._go(self._text_state, header.end())
        if name in expected.names:
            self._start_call(name)
            form = expected.dialect.forms[self._form]
            if form.pairs:
                self._pairs = PairsReader(form, form.pairs, expected.types.get(name, {}))
                return self._go(self._paired_arguments, header.end())
            if header.groupdict().get("bare") is None:
                return self._go(self._before_arguments, header.end())
            self._events.append(CallArguments(self._index, "{}"))
            return self._go(self._after_arguments, header.end())
        if name == CODE_TOOL and expected.code and not expected.dialect.code_marker:
            self._start_call(name)
            self._at = header.end()
            return self._raw_body(self._prose)
        return False

    def _start_call(self, name: str) -> None:
        self._index += 1
        self._content.trim_start()
        self._events.append(CallStart(self._index, name))

    def _raw_body(self, state: Callable[[], bool]) -> bool:
        self._other_text = Trimmer()
        self._other_text.trim_start()
        self._sink = self._pass_arguments
        return self._go(state)

    def _go(self, state: Callable[[], bool], at: int | None = None) -> bool:
        self._state = state
        self._at = self._at if at is None else at
        return True

    @property
    def _text_state(self) -> Callable[[], bool]:
        if self._expected.dialect.calls_apart:
            return self._message
        return self._plain if self._expected.calls_alone and self._index < 0 else self._prose

    # Reading

    def _read_until(
        self, pattern: regex.Pattern[str], sink: Callable[[str], None]
    ) -> regex.Match[str] | None:
        """Gives `sink` all the text that cannot be part of a match, and stops there."""
        match = pattern.search(self._text, self._at, partial=True)
        start = match.start() if match else len(self._text)
        sink(self._text[self._at : start])
        self._at = start
        return None if match is None or match.partial else match

    def _rest(self) -> str:
        rest, self._at = self._text[self._at :], len(self._text)
        return rest

    def _skip_spaces(self) -> bool:
        self._at = _after_spaces(self._text, self._at)
        return self._at < len(self._text)

    def _is_cut_call(self) -> bool:
        """Whether the unread end of a finished reply is a call's markup, which must not show."""
        dialect = self._expected.dialect
        markers = tuple(form.open for form in dialect.forms if not form.open.startswith("{"))
        opened = not dialect.ordinary_marker and self._text.startswith(markers, self._at)
        return opened or self._expected.forced

    # Sinks

    def _emit_content(self, text: str) -> None:
        if ready := self._content.take(text):
            self._events.append(Content(ready))

    def _emit_reasoning(self, text: str) -> None:
        if ready := self._other_text.take(text):
            self._events.append(Reasoning(ready))

    def _pass_arguments(self, text: str) -> None:
        if ready := self._other_text.take(text):
            self._events.append(CallArguments(self._index, ready))


def _after_spaces(text: str, at: int) -> int:
    return spaces.end() if (spaces := SPACES.match(text, at)) else at
