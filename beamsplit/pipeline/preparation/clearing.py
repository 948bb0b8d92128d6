"""Edits that clear old tool results or old reasoning from a history, if a request asks for them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from beamsplit.conversation import Conversation, Message, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.history import sort_results
from beamsplit.runtime.offload import offload

CLEARED = "[This result was cleared to save space. Call the tool again if you need it.]"
# About how long it takes to order or edit one message.
EDIT_MESSAGE_S = 1e-5


@dataclass(frozen=True, slots=True)
class ClearReasoning:
    keep_turns: int
    above_tokens: ClassVar[int] = 0
    at_least_tokens: ClassVar[int] = 0

    def apply(self, messages: Sequence[Message]) -> tuple[list[Message], int]:
        """Clears the reasoning of old turns. Returns the messages, and how many were cleared.

        A turn runs from one user's message to the next, so it may be a whole tool loop."""
        starts: list[int] = []
        start = 0
        for at, message in enumerate(messages):
            start = at if message.role == "user" else start
            if message.reasoning and starts[-1:] != [start]:
                starts.append(start)
        end = min(starts[-self.keep_turns :], default=0)
        cleared = [replace(m, reasoning=None) if m.reasoning else m for m in messages[:end]]
        return [*cleared, *messages[end:]], max(0, len(starts) - self.keep_turns)


@dataclass(frozen=True, slots=True)
class ClearToolUses:
    keep_uses: int
    above_uses: int = 0
    above_tokens: int = 0
    at_least_tokens: int = 0
    """Nothing is cleared unless that saves this many."""
    excluded_tools: frozenset[str] = frozenset()
    excluded_calls: frozenset[str] = frozenset()
    clears_arguments: bool | frozenset[str] = False
    """Of every tool, or of the named ones."""

    def apply(self, messages: Sequence[Message]) -> tuple[list[Message], int]:
        edited = sort_results(messages)
        uses = [(at, nth) for at, m in enumerate(edited) for nth in range(len(m.calls))]
        old = uses[: max(0, len(uses) - self.keep_uses)] if len(uses) > self.above_uses else []
        count = 0
        calls: dict[int, list[ToolCall]] = {}
        for at, nth in old:
            call = edited[at].calls[nth]
            if call.name in self.excluded_tools or call.id in self.excluded_calls:
                continue
            count += 1
            edited[at + 1 + nth] = replace(edited[at + 1 + nth], parts=(CLEARED,))
            if self.clears_arguments is True or call.name in (self.clears_arguments or ()):
                if at not in calls:
                    calls[at] = list(edited[at].calls)
                calls[at][nth] = replace(call, arguments="{}")
        for at, shortened in calls.items():
            edited[at] = replace(edited[at], calls=tuple(shortened))
        return edited, count


@dataclass(frozen=True, slots=True)
class Compaction:
    """A wish to have a long history summarised. It is refused only once the history is long."""

    above_tokens: int
    param: str

    def check(self, tokens: int) -> None:
        if tokens > self.above_tokens:
            raise InvalidRequest(
                f"{self.param} asks for a summary above {self.above_tokens:,} tokens, and the "
                f"prompt has {tokens:,}. This server writes none; shorten the history in your "
                "client, or leave this out.",
                self.param,
                "context_length_exceeded",
            )


Edit = ClearReasoning | ClearToolUses


@dataclass(frozen=True, slots=True)
class AppliedEdit:
    edit: Edit
    count: int
    """How many turns or tool uses it cleared."""
    tokens: int


async def apply_edits(
    conversation: Conversation,
    edits: Sequence[Edit],
    context: int,
    count_tokens: Callable[[Conversation], Awaitable[int]],
) -> tuple[Conversation, tuple[AppliedEdit, ...]]:
    """Applies the edits in order. A prompt is counted only if an edit finds something to clear."""
    applied, tokens = [], None
    for edit in edits:
        expected_s = EDIT_MESSAGE_S * len(conversation.messages)
        messages, count = await offload(expected_s, edit.apply, conversation.messages)
        if not count:
            continue
        tokens = tokens or await count_tokens(conversation)
        # A trigger beyond the context would never be reached, so an overflow counts as one.
        is_overflow = tokens >= context
        if tokens <= edit.above_tokens and not is_overflow:
            continue
        edited = replace(conversation, messages=tuple(messages))
        left = await count_tokens(edited)
        if (saved := max(0, tokens - left)) >= edit.at_least_tokens or is_overflow:
            applied.append(AppliedEdit(edit, count, saved))
            conversation, tokens = edited, left
    return conversation, tuple(applied)
