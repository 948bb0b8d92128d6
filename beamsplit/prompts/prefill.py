"""A prompt that ends inside the assistant's last message, so that the reply is the rest of it."""

from collections.abc import Callable
from dataclasses import replace

from beamsplit.conversation import Conversation, Message
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.prompts.tokens import MARK
from beamsplit.prompts.tools.dialects import Dialect, Thinking

Renderer = Callable[[Conversation], tuple[str, list[MediaPart]]]
TEXT_PLACEHOLDER = f"{MARK}prefill{MARK}"
"""Stands for the message's text while the template renders it. No client can write it."""


def check_prefill(conversation: Conversation) -> Conversation:
    """Refuses a message that cannot be continued, and drops one that holds nothing to continue."""
    *earlier, last = conversation.messages
    if reason := _find_refusal(conversation, last):
        raise InvalidRequest(f"{last.param} cannot be continued: {reason}", last.param)
    if any(last.parts) or last.reasoning or last.reasoning_tags or not earlier:
        return conversation
    return _drop_last(conversation)


def render(
    conversation: Conversation, dialect: Dialect, render_turns: Renderer
) -> tuple[str, list[MediaPart], Thinking | None]:
    """Renders the prompt, and returns it with its media and whether it ends inside reasoning.

    The third value is None if nothing is continued. If the message has text, the reply continues
    that text. If it has only reasoning, the reply continues the reasoning."""
    *earlier, last = conversation.messages
    answer, reasoning = "\n".join(map(str, last.parts)), last.reasoning or ""
    has_answer = _has_answer(last)
    if has_answer or not earlier:
        slotted = (*earlier, replace(last, parts=(TEXT_PLACEHOLDER,)))
        whole, media = render_turns(replace(conversation, messages=slotted))
        start, found, _ = whole.partition(TEXT_PLACEHOLDER)
        if not found:
            raise InvalidRequest(
                f"{last.param} cannot be continued: the model's chat template leaves it out",
                last.param,
            )
        if (answer and reasoning.strip() in start) or not earlier:
            return start + answer, media, "never"

    # Many templates write no reasoning into a history, so it is written as the model would.
    opening, media = render_turns(_drop_last(conversation))
    thinking = dialect.thinking_after(opening)
    if thinking == "never":
        return (start + answer, media, "never") if has_answer else (opening, media, None)
    thought = opening + ("" if thinking == "open" else dialect.thought.open) + reasoning
    if not has_answer:
        return thought, media, "open"
    return thought + dialect.thought.close + dialect.answer.open + answer, media, "never"


def _has_answer(last: Message) -> bool:
    """Whether the answer has begun. It has once the reasoning is closed, even with no text yet."""
    return any(last.parts) or bool(last.reasoning_tags and last.reasoning_tags[1])


def _drop_last(conversation: Conversation) -> Conversation:
    return replace(conversation, messages=conversation.messages[:-1], continues_last_message=False)


def _find_refusal(conversation: Conversation, last: Message) -> str | None:
    if last.role != "assistant":
        return f"it is a {last.role} message, and only an assistant's can be"
    if last.calls:
        return "it holds a tool call; send the call's result after it"
    if not all(isinstance(part, str) for part in last.parts):
        return "it holds more than text"
    # A grammar starts at the start of an answer, so it cannot allow for text that is there.
    if _has_answer(last) and conversation.output:
        return f"{conversation.output.param} applies to a whole answer; send one or the other"
    if _has_answer(last) and conversation.tool_choice == "required":
        return "tool_choice forces a call in place of text; send one or the other"
    return None
