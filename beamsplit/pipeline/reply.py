"""A reply in progress: every choice's deltas, parsed into updates for one reader."""

import asyncio
import operator
import secrets
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from beamsplit.generation import Delta, Logprob, Sink, Tier
from beamsplit.pipeline.inputs import Input
from beamsplit.pipeline.models import Model
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Event, Reasoning
from beamsplit.prompts.parsing.parser import ReplyParser
from beamsplit.runtime.packed import PackedList
from beamsplit.runtime.streams import run_together

Finish = Literal["stop", "length", "repetition", "tool_calls"]
Piece = Content | Reasoning | CallArguments
WriteChoice = Callable[[Sink], Coroutine[Any, Any, None]]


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

    def get_only_piece(self) -> Piece | None:
        """Returns the piece of text, if that is all that the update holds, as is usual."""
        if len(self.events) != 1 or self.logprobs or self.finish:
            return None
        event = self.events[0]
        return None if isinstance(event, CallStart) or not event.text else event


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
    """Read it once, with `read` or `whole`."""

    def __init__(
        self,
        model: Model,
        choices: Sequence[tuple[WriteChoice, ReplyParser]],
        inputs: Sequence[Input],
        tier: Tier = "default",
    ) -> None:
        self.model, self.inputs, self.tier = model, inputs, tier
        self.choices = len(choices)
        self.prompt_tokens = sum(item.tokens for item in inputs)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._writes = [write for write, _ in choices]
        self._parsers = [parser for _, parser in choices]
        self._sinks: list[Sink] = []
        self._reader: Callable[[Update], object] | None = None
        self._early: list[tuple[int, Delta]] = []
        """The deltas that came between `begin` and `read`."""
        self._has_begun = asyncio.Event()
        self._running: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        """Asks the model now, and waits for its first delta. Call `close` when the request ends."""
        self._running = asyncio.create_task(self._run())
        self._running.add_done_callback(lambda _: self._has_begun.set())
        await self._has_begun.wait()
        if not self._early:
            await self._running

    def close(self) -> None:
        """Aborts a reply that was begun, if it has not ended."""
        if self._running and not self._running.cancel() and not self._running.cancelled():
            self._running.exception()  # Otherwise asyncio logs it, and it may quote the request.

    async def read(self, reader: Callable[[Update], object]) -> None:
        """Calls `reader` with each update as it arrives, and returns after the last.

        If `reader` raises, or this is cancelled, every choice is aborted."""
        self._reader = reader
        try:
            for choice, delta in self._early:
                self._sinks[choice](delta)
            await (self._running or self._run())
        finally:
            # These refer to the reply, so only a garbage collection would free it.
            self._reader, self._sinks, self._early = None, [], []
            self.close()

    async def whole(self) -> list[Choice]:
        folded = [Choice() for _ in range(self.choices)]
        await self.read(lambda update: folded[update.choice].add(update))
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

    async def _run(self) -> None:
        self._sinks = list(map(self._make_sink, range(self.choices)))
        await run_together(map(operator.call, self._writes, self._sinks))

    def _make_sink(self, choice: int) -> Sink:
        parser, called = self._parsers[choice], False
        # A prompt is counted once, however many choices it has. So is its cache hit.
        counts_cache = choice % (self.choices // max(len(self.inputs), 1)) == 0

        def parse(delta: Delta) -> None:
            nonlocal called, counts_cache
            if self._reader is None:
                self._early.append((choice, delta))
                self._has_begun.set()
                return
            self.completion_tokens += len(delta.token_ids)
            if counts_cache:
                self.cached_tokens += delta.cached_tokens
                counts_cache = False
            events = parser.feed(delta.text, delta.token_ids)
            finish: Finish | None = delta.finish_reason
            if finish:
                is_cut = finish != "stop" or delta.stop_string is not None
                events = [*events, *parser.finish(is_cut)]
            called = called or CallStart in map(type, events)
            if called and finish == "stop":
                # A stop string can cut a call, which must not then pass for a whole one.
                finish = "length" if parser.mid_call else "tool_calls"
            self._reader(
                Update(
                    choice,
                    events,
                    delta.logprobs,
                    finish,
                    delta.stop_string,
                    delta.token_ids,
                    delta.prompt_logprobs,
                )
            )

        return parse


def make_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
