"""A reply in progress: every choice's deltas, parsed, as one stream of updates."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from beamsplit.generation import Delta, Logprob, Tier
from beamsplit.pipeline.inputs import Input
from beamsplit.pipeline.models import Model
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Event, Reasoning
from beamsplit.prompts.parsing.parser import ReplyParser
from beamsplit.runtime.packed import PackedList
from beamsplit.runtime.streams import interleave

Finish = Literal["stop", "length", "repetition", "tool_calls"]


@dataclass(slots=True)
class Update:
    choice: int
    events: list[Event]
    logprobs: tuple[Logprob, ...]
    finish: Finish | None
    stop_string: str | None = None
    """The stop string that ended the choice, if one did."""
    token_ids: tuple[int, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()

    def plain_text(self) -> str:
        """Returns the content, if the update holds nothing else."""
        if len(self.events) != 1 or self.logprobs or self.finish:
            return ""
        return event.text if type(event := self.events[0]) is Content else ""


@dataclass
class Call:
    name: str
    arguments: str = ""


@dataclass
class Choice:
    """One choice's updates, folded."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    logprobs: PackedList[Logprob] = field(default_factory=lambda: PackedList(Logprob))
    finish: Finish | None = None
    stop_string: str | None = None
    token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    def add(self, update: Update) -> None:
        for event in update.events:
            match event:
                case Content(text):
                    self.content += text
                case Reasoning(text):
                    self.reasoning += text
                case CallStart(_, name):
                    self.calls.append(Call(name))
                case CallArguments(index, text):
                    self.calls[index].arguments += text
        self.logprobs.extend(update.logprobs)
        self.token_ids += update.token_ids
        self.prompt_logprobs += update.prompt_logprobs
        self.finish, self.stop_string = update.finish, update.stop_string


class Reply:
    def __init__(
        self,
        model: Model,
        choices: Sequence[tuple[AsyncGenerator[Delta], ReplyParser]],
        inputs: Sequence[Input],
        tier: Tier = "default",
    ) -> None:
        self.model, self.inputs, self.tier = model, inputs, tier
        self.choices = len(choices)
        self.prompt_tokens = sum(item.tokens for item in inputs)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._parsers = [parser for _, parser in choices]
        parsed = [self._parse(index, *choice) for index, choice in enumerate(choices)]
        self.updates = parsed[0] if len(parsed) == 1 else interleave(parsed)

    async def begin(self) -> None:
        """Asks the model now, and waits for the first update, which is kept for the reader."""
        self.updates = _prepend(await anext(self.updates), self.updates)

    async def whole(self) -> list[Choice]:
        folded = [Choice() for _ in range(self.choices)]
        async with aclosing(self.updates):
            async for update in self.updates:
                folded[update.choice].add(update)
        return folded

    @property
    def reasoning_tokens(self) -> int:
        return sum(parser.reasoning_tokens for parser in self._parsers)

    def media_edits(self) -> dict[str, Any]:
        """Returns the field that every protocol adds to its reply, if there is anything to
        report."""
        edits = self.inputs[0].edits if self.inputs else None
        return {"media_edits": asdict(edits)} if edits else {}

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }

    async def _parse(
        self, choice: int, deltas: AsyncGenerator[Delta], parser: ReplyParser
    ) -> AsyncGenerator[Update]:
        called = False
        # A prompt is counted once, however many choices it has. So is its cache hit.
        counts_cache = choice % (self.choices // max(len(self.inputs), 1)) == 0
        async with aclosing(deltas):
            async for delta in deltas:
                self.completion_tokens += len(delta.token_ids)
                if counts_cache:
                    self.cached_tokens += delta.cached_tokens
                    counts_cache = False
                events = parser.feed(delta.text, delta.token_ids)
                if delta.finish_reason:
                    is_cut = delta.finish_reason != "stop" or delta.stop_string is not None
                    events = [*events, *parser.finish(is_cut)]
                called = called or any(type(event) is CallStart for event in events)
                finish: Finish | None = delta.finish_reason
                if called and finish == "stop":
                    # A stop string can cut a call, which must not then pass for a whole one.
                    finish = "length" if parser.mid_call else "tool_calls"
                yield Update(
                    choice,
                    events,
                    delta.logprobs,
                    finish,
                    delta.stop_string,
                    delta.token_ids,
                    delta.prompt_logprobs,
                )


async def _prepend(first: Update, rest: AsyncGenerator[Update]) -> AsyncGenerator[Update]:
    async with aclosing(rest):
        yield first
        async for update in rest:
            yield update


def make_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
