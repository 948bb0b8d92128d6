"""Splits a model's text into reasoning, content and tool calls, however it is chunked.

Models leave reasoning markers out, write them late and repeat them. No call is lost for that, no
reply is empty, and no marker is content unless the text only mentions it.
"""

from collections.abc import Sequence

from beamsplit.prompts.grammar.patterns import NOTHING
from beamsplit.prompts.parsing.answer import AnswerParser
from beamsplit.prompts.parsing.events import CallArguments, Content, Event, Reasoning
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.parsing.markers import compile_markers
from beamsplit.prompts.parsing.mentions import LOOKAHEAD, Mentions, opens_quote
from beamsplit.prompts.parsing.scanners import Trimmer
from beamsplit.prompts.parsing.thought import Thought
from beamsplit.prompts.parsing.usage import ReasoningCounter


class ReplyParser(AnswerParser):
    """Adds the states for reasoning to those for an answer."""

    def __init__(self, expected: Expected, stops: Sequence[str] = ()) -> None:
        """An engine applies `stops`, except to reasoning that turns out to be the answer."""
        super().__init__(expected)
        self._stops = stops
        self._markers = markers = compile_markers(expected.dialect)
        self._thought = Thought(expected, self._emit_reasoning)
        # A grammar leaves reasoning only at its closing marker, and the parser must keep in step.
        has_grammar = expected.names or not expected.is_free
        self._thought_end = markers.end if has_grammar else markers.free_end
        self._reasoning, self._mentions = Trimmer(), Mentions()
        self._counter = ReasoningCounter(expected.decode or (lambda _: ""), self._thought_end)
        self._is_counting = expected.thinking != "never"
        self._has_reasoned = self._is_reasoning = self._is_passing = False
        self._leads: frozenset[str] = frozenset()
        """The characters that a marker in the answer can start with."""
        self._headers.append((markers.start, self._begin_thinking))
        if expected.dialect.reasoning:
            self._watch_for_markers()
        if not expected.continues:
            self._reasoning.trim_start()
        if expected.thinking == "open":
            self._begin_thinking()
        elif expected.thinking == "maybe":
            self._go(self._maybe_thinking)

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens given to `feed` were reasoning, its markers included."""
        return self._counter.count if self._has_reasoned else 0

    def feed(self, text: str, token_ids: Sequence[int] = ()) -> list[Event]:
        if self._is_passing and self._leads.isdisjoint(text):
            self._mentions.add(text)
            return [Content(text)] if text else []
        self._is_passing = False
        self._read(text)
        if self._is_counting:
            self._is_counting = self._is_reasoning or self._state == self._maybe_thinking
            if self._is_counting or self._has_reasoned:
                self._counter.add(token_ids, is_last=not self._is_counting)
            else:
                self._counter.count = 0
        elif self._is_reasoning:
            self._counter.count += len(token_ids)
        return self._take_events()

    def finish(self, is_cut: bool = False) -> list[Event]:
        """Ends the reply.

        `is_cut` says that a limit or a stop string ended the reply, and not the model."""
        self._finished = True
        self._read("")
        if self._is_reasoning:
            self._thought.end()
        if is_cut:
            self._thought.give_way(to_text=False)
        elif calls := self._thought.take_calls():
            for name, arguments in calls if self._expected.parallel else calls[: self._index < 0]:
                self._start_call(name)
                self._events.append(CallArguments(self._index, arguments))
        elif self._is_reasoning or (self._index < 0 and self._mentions.is_blank):
            self._pass_content(self._as_answer(self._thought.text))
        return super().finish()

    # States

    def _maybe_thinking(self) -> bool:
        """Reads the start of the reply, where a closing marker may also come with no reasoning."""
        markers = self._markers
        start = markers.start.match(self._text, self._at, partial=True)
        if start and not start.partial:
            return self._begin_thinking(start.end())
        lone_end = markers.lone_end if self._expected.is_free else NOTHING
        end = lone_end.match(self._text, self._at, partial=True)
        if end and not end.partial:
            return self._go(self._after_thinking, end.end())
        return (self._finished or not (start or end)) and self._go(self._reply)

    def _begin_thinking(self, at: int | None = None) -> bool:
        if self._has_reasoned:
            self._thought.begin_again()
        self._has_reasoned = self._is_reasoning = True
        self._watch_for_markers()
        return self._go(self._opened, at)

    def _opened(self) -> bool:
        """Reads the start of the reasoning.

        A model may open the reasoning again, most often when the prompt has opened it."""
        match = self._markers.start.match(self._text, self._at, partial=True)
        if match is None or (match.partial and self._finished):
            return self._go(self._thinking)
        return not match.partial and self._go(self._opened, match.end())

    def _thinking(self) -> bool:
        match = self._read_until(self._thought_end, self._thought.add)
        if match is None:
            if self._finished:
                self._thought.add(self._rest())
            return False
        if self._expected.is_free and opens_quote(self._thought.tail):
            self._thought.add(match[0])
            return self._go(self._thinking, match.end())
        self._is_reasoning = False
        self._thought.end()
        return self._go(self._after_thinking, None if match.lastgroup == "header" else match.end())

    def _after_thinking(self) -> bool:
        if self._mentions.is_blank:
            self._content.trim_start()
            if not self._skip_spaces():
                return False
        return self._go(self._reply)

    def _plain(self) -> bool:
        goes_on = super()._plain()
        is_settled = self._at == len(self._text) and not self._mentions.is_blank
        self._is_passing = is_settled and self._patterns.answer_end is NOTHING
        return goes_on

    def _after_text(self) -> bool:
        """Reads the marker that interrupts the text.

        It may end the answer, open a call or be a stray."""
        text, at, patterns = self._text, self._at, self._patterns
        calls = [patterns.opening] if self._expected.names else []
        for pattern in (*calls, patterns.answer_end, self._markers.start, *self._markers.strays):
            match = pattern.match(text, at, partial=True)
            if match is None or (match.partial and self._finished):
                continue
            if match.partial:
                return False
            if pattern is patterns.answer_end:
                return self._go(self._after_answer)
            if pattern is not patterns.opening:
                return self._pass_marker(match.end(), is_opener=pattern is self._markers.start)
            if self._open(match):
                return True
        return self._go(self._after_answer)

    # Transitions

    def _pass_marker(self, end: int, is_opener: bool) -> bool:
        after = self._text[end : end + LOOKAHEAD]
        if len(after) < LOOKAHEAD and not self._finished:
            return False
        if self._mentions.is_mention(after, is_opener, self._content.held):
            self._emit_content(self._text[self._at : end])
            return self._go(self._answer, end)
        return self._begin_thinking(end) if is_opener else self._go(self._after_thinking, end)

    def _watch_for_markers(self) -> None:
        """Chooses the markers to look for in the answer.

        A format's text is the grammar's to decide, so nothing is taken out of it."""
        if self._expected.is_free:
            markers = self._markers
            self._plain_end, self._text_end = markers.plain_end, markers.text_end
            self._leads = markers.leads

    def _start_call(self, name: str) -> None:
        self._thought.give_way(to_text=False)
        super()._start_call(name)

    def _as_answer(self, reasoning: str) -> str:
        """Returns the text of a block that held the answer, since nothing followed it."""
        if header := self._expected.dialect.answer.open.strip():
            reasoning = reasoning.rpartition(header)[2]
        mentions, at, kept = Mentions(), 0, []
        for marker in self._markers.anywhere.finditer(reasoning):
            kept.append(reasoning[at : marker.start()])
            mentions.add(kept[-1])
            at = marker.end()
            if mentions.is_mention(reasoning[at : at + LOOKAHEAD], marker.lastgroup == "opener"):
                kept.append(marker[0])
                mentions.add(marker[0])
        answer = "".join([*kept, reasoning[at:]]).strip()
        return answer[: min((answer.find(s) for s in self._stops if s in answer), default=None)]

    # Sinks

    def _say(self, text: str) -> None:
        if text:
            if self._has_reasoned and not text.isspace():
                self._thought.give_way(to_text=True)
            self._mentions.add(text)
            self._events.append(Content(text))

    def _emit_reasoning(self, text: str) -> None:
        if ready := self._reasoning.take(text):
            self._events.append(Reasoning(ready))
