"""A reply's reasoning, and the calls that a model wrote before it closed that reasoning."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from beamsplit.prompts.grammar.patterns import compile_patterns
from beamsplit.prompts.parsing.answer import AnswerParser
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Event
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.parsing.validation import fits

Call = tuple[str, str]
"""A tool's name, and its arguments as JSON."""


@dataclass
class _Draft:
    """Calls inside reasoning that follow each other, and the text that spells them."""

    parser: AnswerParser
    starts_line: bool
    characters: list[str]
    events: list[Event]


class Thought:
    """Passes reasoning on, but holds a call's text back until it is known whether the call counts.

    A call counts if it ends the reasoning or starts a line, unless the answer then replaces it.
    """

    def __init__(self, expected: Expected, show: Callable[[str], None]) -> None:
        self._expected, self._show = expected, show
        self._opening = compile_patterns(expected.dialect).opening if expected.names else None
        self._shown: list[str] = []
        self._unread = ""
        self._draft: _Draft | None = None
        self._earlier_calls: list[Call] = []
        self._last_calls: list[Call] = []

    @property
    def text(self) -> str:
        """The reasoning that has been passed on since the answer's last text or call."""
        return "".join(self._shown)

    @property
    def tail(self) -> str:
        return "".join(self._shown[-3:])[-3:] if not (self._draft or self._unread) else ""

    def begin_again(self) -> None:
        """Begins another block."""
        self._earlier_calls += self._last_calls
        self._release()
        self._say("\n")

    def add(self, text: str) -> None:
        if self._opening is None:
            self._say(text)
            return
        text, self._unread, at = self._unread + text, "", 0
        while at < len(text):
            if self._draft:
                self._read_call(self._draft, text[at])
                at += 1
                continue
            match = self._opening.search(text, at, partial=True)
            start = match.start() if match else len(text)
            self._say(text[at:start])
            at = start
            if match is None or match.partial:
                self._unread = text[start:]
                break
            if match["name"] in self._expected.names:
                starts_line = not self.tail.strip(" ").rpartition("\n")[2]
                expected = replace(self._expected, forced=False, answer_is_open=False)
                self._draft = _Draft(AnswerParser(expected), starts_line, [], [])
            else:
                self._say(text[at])
                at += 1

    def end(self) -> None:
        """Ends a block. The text of sound calls at its end stays held."""
        self._say(self._unread)
        self._unread = ""
        if self._draft:
            self._draft.events += self._draft.parser.finish()
            self._last_calls = self._list_sound_calls(self._draft)
            if not self._last_calls:
                self._release()

    def give_way(self, to_text: bool) -> None:
        """Handles the start of the answer.

        Text may go with the calls that were drafted in the reasoning, but new calls replace
        them."""
        if self._draft and not (to_text and self._draft.starts_line and self._expected.is_free):
            self._release()
        self._earlier_calls, self._shown = [], []

    def take_calls(self) -> list[Call]:
        """Takes the calls that still count. Their text is then no part of the reasoning."""
        calls = list(dict.fromkeys([*self._earlier_calls, *self._last_calls]))
        self._draft, self._earlier_calls, self._last_calls = None, [], []
        return calls

    def _read_call(self, draft: _Draft, character: str) -> None:
        """Reads a drafted call a character at a time, so that it ends alike in any chunking."""
        draft.characters.append(character)
        draft.events += (events := draft.parser.feed(character))
        if any(type(event) is Content and event.text.strip() for event in events):
            self._earlier_calls += self._list_sound_calls(draft) if draft.starts_line else []
            self._release()

    def _list_sound_calls(self, draft: _Draft) -> list[Call]:
        """Lists the drafted calls that fit their schemas, since no grammar holds inside
        reasoning."""
        calls: list[tuple[str, list[str]]] = []
        for event in draft.events:
            if isinstance(event, CallStart):
                calls.append((event.name, []))
            elif isinstance(event, CallArguments):
                calls[-1][1].append(event.text)
        whole = ((name, "".join(pieces)) for name, pieces in calls)
        schemas = self._expected.schemas
        return [(name, text) for name, text in whole if fits(text, schemas.get(name, "{}"))]

    def _release(self) -> None:
        draft, self._draft, self._last_calls = self._draft, None, []
        if draft:
            self._say("".join(draft.characters))

    def _say(self, text: str) -> None:
        if text:
            self._shown.append(text)
            self._show(text)
