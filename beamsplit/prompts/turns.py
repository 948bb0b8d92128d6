"""Reshapes messages into turns that a chat template accepts, and renders them as a prompt."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from beamsplit.conversation import Conversation, Message, Role, ToolCall
from beamsplit.generation import MediaPart
from beamsplit.prompts.history import parsed_arguments
from beamsplit.prompts.template import ChatTemplate, Turn, named_id, reasoning_fields
from beamsplit.prompts.tokens import Tokens, unmarked

Parts = tuple[str | MediaPart, ...]


def fitted(
    messages: Sequence[Message], template: ChatTemplate, has_tools: bool = False
) -> list[Message]:
    """The same conversation in turns that the template neither drops nor refuses."""
    fit = list(messages if template.keeps_system_in_place else _without_late_system(messages))
    fit = _place_system(fit, template, has_tools)
    fit = _with_user_first(fit, template, has_tools)
    fit = list(_keeping_text_with_calls(fit, template))
    if not template.takes_parallel_calls:
        fit = list(_one_call_a_turn(fit))
    return _alternating(fit) if template.needs_alternation else fit


def render(conversation: Conversation, template: ChatTemplate, tokens: Tokens) -> str:
    """The conversation must have been through `Tokens.shield` and `fitted`."""
    numbers = count()
    ids: Iterator[str] = iter(())
    turns = []
    for message in conversation.messages:
        turn: Turn = {"role": message.role, "content": _content(message, template)}
        if message.calls:
            turn["tool_calls"] = [_call(c, next(numbers), template, tokens) for c in message.calls]
            ids = iter([call["id"] for call in turn["tool_calls"]])
        if message.role == "tool":
            turn["tool_call_id"] = next(ids)
        if message.name:
            turn["name"] = message.name
        turns.append(turn | reasoning_fields(message.reasoning))
    tools = [{"type": "function", "function": tool.definition} for tool in conversation.tools]
    opens_reply = conversation.opens_reply and not conversation.continues_last_message
    options = conversation.template_kwargs
    if conversation.documents:
        options = {**options, "documents": list(conversation.documents)}
    return template.render(turns, tools or None, options, opens_reply)


def combined(messages: Sequence[Message], role: Role, gap: str = "\n\n") -> Message:
    """Makes one message out of several, with `gap` between their texts."""
    parts: list[str | MediaPart] = []
    for message in filter(lambda m: any(m.parts), messages):
        parts += [Added(gap), *message.parts] if parts else message.parts
    reasoning = gap.join(message.reasoning for message in messages if message.reasoning)
    return replace(messages[-1], role=role, parts=tuple(parts), reasoning=reasoning or None)


class Added(str):
    """Text that the server adds. It and the texts on either side become a single part."""


def _joined(parts: Parts) -> Parts:
    runs: list[list[str] | MediaPart] = []
    for part in parts:
        last = runs[-1] if runs else None
        if isinstance(part, MediaPart):
            runs.append(part)
        elif isinstance(last, list) and (isinstance(part, Added) or isinstance(last[-1], Added)):
            last.append(part)
        else:
            runs.append([part])
    return tuple("".join(run) if isinstance(run, list) else run for run in runs)


def _without_late_system(messages: Sequence[Message]) -> list[Message]:
    """Once the assistant has spoken, system text joins a neighbouring message.

    Moved to the top, it would change the start of the prompt, and so lose the prefix cache."""
    roles = [message.role for message in messages]
    start = roles.index("assistant") if "assistant" in roles else len(roles)
    fit = list(messages[:start])
    for _, group in groupby(messages[start:], lambda m: m.role in ("system", "user")):
        run = list(group)
        kinds = {message.role for message in run}
        if "system" not in kinds:
            fit += run
        elif "user" not in kinds and fit[-1].role == "tool":
            # A user's message here would end the tool loop, whose reasoning templates then drop.
            fit[-1] = replace(fit[-1], parts=combined([fit[-1], *run], "tool").parts)
        else:
            fit.append(combined(run, "user"))
    return fit


def _place_system(
    messages: list[Message], template: ChatTemplate, has_tools: bool
) -> list[Message]:
    system = [m for m in messages if m.role == "system"]
    if not system:
        return messages
    rest = [m for m in messages if m.role != "system"]
    users = [position for position, message in enumerate(rest) if message.role == "user"]
    has_user = users or not template.needs_user[has_tools]
    can_end = not template.system_needs_user_last or messages[-1].role == "user"
    if template.takes_system and has_user and can_end:
        return messages if template.takes_late_system else [combined(system, "system"), *rest]
    if not users:
        return [combined(system, "user"), *rest]
    position = users[-1] if template.takes_system else users[0]
    rest[position] = combined([*system, rest[position]], "user")
    return rest


def _with_user_first(
    messages: list[Message], template: ChatTemplate, has_tools: bool
) -> list[Message]:
    """Adds an empty user message where the template cannot start, or do, without one."""
    roles = [message.role for message in messages]
    start = next((at for at, role in enumerate(roles) if role != "system"), None)
    if start is None or roles[start] == "user":
        return messages
    needs_user = template.needs_user[has_tools] or not template.takes_lone_reply
    needs_first = template.needs_user_first[has_tools or bool(messages[start].calls)]
    if needs_first or (needs_user and "user" not in roles):
        return [*messages[:start], Message("user", ()), *messages[start:]]
    return messages


def _keeping_text_with_calls(messages: list[Message], template: ChatTemplate) -> Iterator[Message]:
    """Gives the text that comes with calls a turn of its own, where the template would drop it."""
    others = [at for at, m in enumerate(messages) if m.role != "tool" and not m.calls]
    loop_start = max(others, default=0)
    for position, message in enumerate(messages):
        is_old = position < loop_start
        is_kept = template.takes_old_text_with_calls if is_old else template.takes_text_with_calls
        if not (message.calls and any(message.parts)):
            yield message
        elif not is_kept:
            yield replace(message, calls=())
            yield replace(message, parts=(), reasoning=None)
        elif message.reasoning and not template.takes_text_and_reasoning_with_calls:
            # gpt-oss's template writes either one as reasoning, but refuses to take both.
            parts = (message.reasoning, Added("\n\n"), *message.parts)
            yield replace(message, parts=parts, reasoning=None)
        else:
            yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    remaining = iter(messages)
    for message in remaining:
        if not message.calls:
            yield message
        for position, call in enumerate(message.calls):
            first = replace(message, calls=(call,))
            yield replace(first, parts=(), reasoning=None) if position else first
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
        fit.append(combined(list(group), role))
        previous = role
    return fit


def _content(message: Message, template: ChatTemplate) -> str | list[dict[str, str]]:
    parts = _joined(message.parts) or ("",)
    if message.role == "assistant" and not (any(parts) or message.calls):
        parts = ("" if template.takes_empty_reply else " ",)
    has_media = any(isinstance(part, MediaPart) for part in parts)
    # Templates tend to look for media only in a user's turn.
    kinds = {part.kind for part in parts if isinstance(part, MediaPart)}
    places_media = kinds <= template.placed_kinds and message.role == "user"
    takes_many = template.takes_many_parts[message.role]
    if takes_many and (places_media if has_media else template.needs_parts):
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
            for part in parts
        ]
    # A template that reads parts itself puts nothing between them.
    gap = "" if template.takes_media and takes_many else "\n"
    text = gap.join(p if isinstance(p, str) else template.media_text[p.kind] for p in parts)
    return [{"type": "text", "text": text}] if template.needs_parts else text


def _call(call: ToolCall, number: int, template: ChatTemplate, tokens: Tokens) -> dict[str, Any]:
    # Mistral's templates take only ids of nine letters and digits.
    is_valid = re.fullmatch("[A-Za-z0-9]{9}", call.id or "")
    arguments = _arguments(call.arguments, tokens)
    if isinstance(arguments, str) and not template.takes_text_arguments:
        arguments = {"arguments": arguments}
    if template.needs_json_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = call.id if is_valid else f"c{number:08}"
    function = {"name": call.name, "arguments": arguments}
    return {
        "id": named_id(call.name, number) if template.needs_named_ids else call_id,
        "type": "function",
        "function": function,
    }


def _arguments(shielded: str, tokens: Tokens) -> Any:
    """An object, as templates expect; or the text itself, if it is not a valid JSON object."""
    value = parsed_arguments(unmarked(shielded).strip() or "{}")
    try:
        # Parsing undoes escapes, which may have hidden a control token.
        return shielded if value is None else tokens.shield_json(value, "messages")
    except RecursionError:
        return shielded
