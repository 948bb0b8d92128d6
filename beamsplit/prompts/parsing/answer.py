"""Splits a model's answer into content and tool calls, however it is chunked."""

from collections.abc import Callable

import regex

from beamsplit.prompts.grammar.patterns import NOTHING, compile_patterns
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Event
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.parsing.pairs import PairsReader
from beamsplit.prompts.parsing.scanners import ObjectScanner, Trimmer
from beamsplit.prompts.tools.dialects import CODE_TOOL

SPACES = regex.compile(r"\s*")
State = Callable[[], bool]


class AnswerParser:
    """A state machine. Each state reads from `_at` and says whether to go on or wait for more."""

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._patterns = patterns = compile_patterns(expected.dialect)
        self._text, self._at, self._finished = expected.prefix, 0, False
        self._events: list[Event] = []
        self._content, self._body = Trimmer(), Trimmer()
        self._object = ObjectScanner()
        self._pairs: PairsReader | None = None
        self._index, self._form = -1, 0
        self._sink: Callable[[str], None] = self._emit_content
        self._state: State = self._reply
        self._answer_is_open = expected.answer_is_open
        self._headers: list[tuple[regex.Pattern[str], State]] = [
            (patterns.answer_start, self._answer)
        ]
        self._plain_end, self._text_end = patterns.answer_end, patterns.text_end
        """What interrupts text in which no call can open, and text in which one can."""

    @property
    def mid_call(self) -> bool:
        """Whether the text so far ends inside a call's arguments."""
        return self._state in (self._arguments, self._paired_arguments)

    def feed(self, text: str) -> list[Event]:
        self._read(text)
        return self._take_events()

    def finish(self) -> list[Event]:
        self._finished = True
        self._read("")
        if self._index < 0:
            self._say(self._content.release())
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _read(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        while self._at < len(self._text) and self._state():
            pass

    # States

    def _reply(self) -> bool:
        has_header = self._expected.dialect.answer.open and not self._answer_is_open
        self._answer_is_open = False
        return self._go(self._message if has_header else self._answer)

    def _message(self) -> bool:
        """Reads the header that says whether an answer, more reasoning or calls come next."""
        patterns, expected = self._patterns, self._expected
        is_cut = False
        for pattern, state in self._headers:
            if match := pattern.match(self._text, self._at, partial=True):
                if not match.partial:
                    return self._go(state, match.end())
                is_cut = True
        start = _skip_spaces(self._text, self._at)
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
        """Reads text in which no call can open."""
        sink = self._pass_content if self._patterns.answer_end is NOTHING else self._emit_content
        match = self._read_until(self._plain_end, sink)
        if match is None and self._finished:
            sink(self._rest())
        return match is not None and self._go(self._after_text)

    def _after_text(self) -> bool:
        """Reads the marker that interrupts the text. Here it can only be the end of the answer."""
        return self._go(self._after_answer)

    def _after_answer(self) -> bool:
        """Reads what follows the answer, whose ending may start the longer text that leads to
        calls."""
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
        """Reads text, or a call's raw body, up to the next call."""
        match = self._read_until(self._text_end, self._sink)
        if match is None:
            if self._finished and not self._is_cut_call():
                self._sink(self._rest())
            return False
        if match.lastgroup in ("answer_end", "stray"):
            return self._go(self._after_text)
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

    def _raw_body(self, state: State) -> bool:
        self._body = Trimmer()
        self._body.trim_start()
        self._sink = self._pass_arguments
        return self._go(state)

    def _go(self, state: State, at: int | None = None) -> bool:
        self._state = state
        self._at = self._at if at is None else at
        return True

    @property
    def _text_state(self) -> State:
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
        self._at = _skip_spaces(self._text, self._at)
        return self._at < len(self._text)

    def _is_cut_call(self) -> bool:
        """Whether the unread end of a finished reply is a call's markup, which must not show."""
        dialect = self._expected.dialect
        markers = tuple(form.open for form in dialect.forms if not form.open.startswith("{"))
        opened = not dialect.ordinary_marker and self._text.startswith(markers, self._at)
        return opened or self._expected.forced

    # Sinks

    def _emit_content(self, text: str) -> None:
        self._say(self._content.take(text))

    def _pass_content(self, text: str) -> None:
        """Holds no white space back."""
        if text:
            self._say(self._content.release() + text)

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Content(text))

    def _pass_arguments(self, text: str) -> None:
        if ready := self._body.take(text):
            self._events.append(CallArguments(self._index, ready))


def _skip_spaces(text: str, at: int) -> int:
    return spaces.end() if (spaces := SPACES.match(text, at)) else at
