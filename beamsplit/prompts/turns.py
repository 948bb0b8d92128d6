"""Shielded messages to a prompt, through a chat template and whatever shape it insists on."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from beamsplit.conversation import Conversation, Message, Role, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.prompts.history import parsed_arguments
from beamsplit.prompts.template import ChatTemplate, Turn
from beamsplit.prompts.tokens import Tokens, unmarked

Parts = tuple[str | MediaPart, ...]


def fitted(messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
    """The same conversation in turns that the template neither drops nor refuses."""
    fit = _place_system(list(messages), template)
    if not template.takes_parallel_calls:
        fit = list(_one_call_a_turn(fit))
    return _alternating(fit) if template.needs_alternation else fit


def render(conversation: Conversation, template: ChatTemplate, tokens: Tokens) -> str:
    """`conversation` is shielded and fitted."""
    numbers = count()
    ids: Iterator[str] = iter(())
    turns = []
    for message in conversation.messages:
        turn: Turn = {"role": message.role, "content": _content(message, template)}
        if message.calls:
            turn["tool_calls"] = [_call(c, next(numbers), tokens) for c in message.calls]
            ids = iter([call["id"] for call in turn["tool_calls"]])
        if message.role == "tool":
            turn["tool_call_id"] = next(ids)
        if message.name:
            turn["name"] = message.name
        if message.reasoning:
            turn["reasoning_content"] = message.reasoning
        turns.append(turn)
    tools = [{"type": "function", "function": tool.definition} for tool in conversation.tools]
    return template.render(turns, tools or None, conversation.template_kwargs)


def merged(messages: Sequence[Message], role: Role, gap: str = "\n\n") -> Message:
    """One message of several, with `gap` between their texts."""
    parts: list[str | MediaPart] = []
    for message in filter(lambda m: any(m.parts), messages):
        parts += [Glue(gap), *message.parts] if parts else message.parts
    return replace(messages[-1], role=role, parts=tuple(parts))


class Glue(str):
    """Text of ours, which joins its neighbours into one part with nothing more between them."""


def _glued(parts: Parts) -> Parts:
    runs: list[list[str] | MediaPart] = []
    for part in parts:
        last = runs[-1] if runs else None
        if isinstance(part, MediaPart):
            runs.append(part)
        elif isinstance(last, list) and (isinstance(part, Glue) or isinstance(last[-1], Glue)):
            last.append(part)
        else:
            runs.append([part])
    return tuple("".join(run) if isinstance(run, list) else run for run in runs)


def _place_system(messages: list[Message], template: ChatTemplate) -> list[Message]:
    system = [m for m in messages if m.role == "system"]
    ends_well = not template.system_needs_user_last or messages[-1].role == "user"
    if not system or (template.takes_system and template.takes_late_system and ends_well):
        return messages
    rest = [m for m in messages if m.role != "system"]
    if template.takes_system and ends_well:
        return [merged(system, "system"), *rest]
    users = [position for position, message in enumerate(rest) if message.role == "user"]
    if not users:
        return [merged(system, "user"), *rest]
    position = users[-1] if template.takes_system else users[0]
    rest[position] = merged([*system, rest[position]], "user")
    return rest


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    remaining = iter(messages)
    for message in remaining:
        if not message.calls:
            yield message
        for position, call in enumerate(message.calls):
            yield replace(message, calls=(call,), parts=() if position else message.parts)
            yield next(remaining)


def _alternating(messages: list[Message]) -> list[Message]:
    """Merges neighbours of one role, and fills other gaps with empty turns."""
    fit: list[Message] = []
    previous: Role = "assistant"
    for (role, calls), group in groupby(messages, lambda m: (m.role, bool(m.calls))):
        if role in ("system", "tool") or calls:  # templates leave these out of the count
            fit += group
            continue
        if role == previous:
            fit.append(Message("assistant" if role == "user" else "user", ()))
        fit.append(merged(list(group), role))
        previous = role
    return fit


def _content(message: Message, template: ChatTemplate) -> str | list[dict[str, str]]:
    parts = _glued(message.parts) or ("",)
    has_media = any(isinstance(part, MediaPart) for part in parts)
    if has_media and not (template.takes_media and message.role == "user"):
        # Templates tend to look for media only in a user's turn.
        gap = "" if template.takes_media else "\n"
        parts = (gap.join(p if isinstance(p, str) else template.media_text[p.kind] for p in parts),)
        has_media = False
    if has_media or template.needs_parts:
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
            for part in parts
        ]
    return ("" if template.takes_media else "\n").join(map(str, parts))


def _call(call: ToolCall, number: int, tokens: Tokens) -> dict[str, Any]:
    # Mistral's templates take only ids of nine letters and digits.
    is_fit = re.fullmatch("[A-Za-z0-9]{9}", call.id or "")
    function = {"name": call.name, "arguments": _arguments(call.arguments, tokens)}
    return {
        "id": call.id if is_fit else f"c{number:08}",
        "type": "function",
        "function": function,
    }


def _arguments(shielded: str, tokens: Tokens) -> Any:
    """An object, as templates expect; or the text itself, where it does not hold a sound one."""
    value = parsed_arguments(unmarked(shielded).strip() or "{}")
    try:
        # Parsing undoes escapes, which may have hidden a control token.
        return shielded if value is None else tokens.shield_json(value, "messages")
    except (InvalidRequest, RecursionError):
        return shielded
