"""Reshapes messages into turns that a chat template accepts, and renders them as a prompt."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from beamsplit.conversation import Conversation, Message, Role, ToolCall
from beamsplit.generation import MediaPart
from beamsplit.prompts.history import parse_arguments
from beamsplit.prompts.learning.reasoning import EarlierReasoning
from beamsplit.prompts.template import ChatTemplate, Turn, make_named_id, make_reasoning_fields
from beamsplit.prompts.tokens import MARK, Tokens, unmark

Parts = tuple[str | MediaPart, ...]


def fit_messages(
    messages: Sequence[Message], template: ChatTemplate, has_tools: bool
) -> list[Message]:
    """Rewrites a conversation into turns that the template neither drops nor refuses."""
    fit = list(messages if template.keeps_system_in_place else _move_late_system(messages))
    fit = _position_system(fit, template, has_tools)
    fit = _put_user_first(fit, template, has_tools)
    fit = list(_keep_text_with_calls(fit, template))
    if not template.takes_parallel_calls:
        fit = list(_split_calls(fit))
    if template.joins_replies:
        fit = list(_start_replies_on_new_lines(fit))
    return _alternate(fit) if template.needs_alternation else fit


def render(
    conversation: Conversation, template: ChatTemplate, tokens: Tokens, earlier: EarlierReasoning
) -> str:
    """Renders a conversation that has been through `Tokens.shield` and `fit_messages`."""
    numbers = count()
    ids: Iterator[str] = iter(())
    turns = []
    for message in conversation.messages:
        turn: Turn = {"role": message.role, **_render_said(message, template, earlier)}
        if message.calls:
            turn["tool_calls"] = [
                _render_call(c, next(numbers), template, tokens) for c in message.calls
            ]
            ids = iter([call["id"] for call in turn["tool_calls"]])
        if message.role == "tool":
            turn["tool_call_id"] = next(ids)
        if message.name:
            turn["name"] = message.name
        turns.append(turn)
    tools = [tool.listing for tool in conversation.tools]
    opens_reply = conversation.opens_reply and not conversation.continues_last_message
    options = conversation.template_kwargs
    if conversation.documents:
        options = {**options, "documents": list(conversation.documents)}
    return template.render(turns, tools or None, options, opens_reply)


def combine(messages: Sequence[Message], role: Role, gap: str = "\n\n") -> Message:
    """Makes one message out of several, with `gap` between their texts."""
    parts: list[str | MediaPart] = []
    for message in filter(lambda m: any(m.parts), messages):
        parts += [Added(gap), *message.parts] if parts else message.parts
    reasoning = gap.join(message.reasoning for message in messages if message.reasoning)
    return replace(messages[-1], role=role, parts=tuple(parts), reasoning=reasoning or None)


class Added(str):
    """Text that the server adds. No line break comes between it and the texts on either side."""


def join_parts(parts: Parts) -> Parts:
    """Makes one part of neighbouring texts, with line breaks: many templates put in nothing."""
    runs: list[list[str] | MediaPart] = []
    for part in parts:
        last = runs[-1] if runs else None
        if isinstance(part, MediaPart):
            runs.append(part)
        elif isinstance(last, list):
            is_added = isinstance(part, Added) or isinstance(last[-1], Added)
            last += [part] if is_added else ["\n", part]
        else:
            runs.append([part])
    return tuple("".join(run) if isinstance(run, list) else run for run in runs)


def _move_late_system(messages: Sequence[Message]) -> list[Message]:
    """Joins system text that follows the assistant's first turn to a neighbouring message.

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
            fit[-1] = replace(fit[-1], parts=combine([fit[-1], *run], "tool").parts)
        else:
            fit.append(combine(run, "user"))
    return fit


def _position_system(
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
        return messages if template.takes_late_system else [combine(system, "system"), *rest]
    if not users:
        return [combine(system, "user"), *rest]
    position = users[-1] if template.takes_system else users[0]
    rest[position] = combine([*system, rest[position]], "user")
    return rest


def _put_user_first(
    messages: list[Message], template: ChatTemplate, has_tools: bool
) -> list[Message]:
    """Adds an empty user message where the template cannot start, or do, without one."""
    roles = [message.role for message in messages]
    start = next((at for at, role in enumerate(roles) if role != "system"), None)
    if start is None or roles[start] == "user":
        return messages
    needs_user = template.needs_user[has_tools] or not template.takes_lone_reply
    needs_first = template.needs_user_first[has_tools or bool(messages[start].calls)]
    runs_on = start > 0 and template.joins_system_to_reply
    if needs_first or runs_on or (needs_user and "user" not in roles):
        return [*messages[:start], Message("user", ()), *messages[start:]]
    return messages


def _keep_text_with_calls(messages: list[Message], template: ChatTemplate) -> Iterator[Message]:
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
            yield _keep_only_calls(message)
        elif message.reasoning and not template.takes_text_and_reasoning_with_calls:
            # gpt-oss's template writes either one as reasoning, but refuses to take both.
            parts = (message.reasoning, Added("\n\n"), *message.parts)
            yield replace(message, parts=parts, reasoning=None, reasoning_tags=None)
        else:
            yield message


def _split_calls(messages: list[Message]) -> Iterator[Message]:
    remaining = iter(messages)
    for message in remaining:
        if not message.calls:
            yield message
        for position, call in enumerate(message.calls):
            first = replace(message, calls=(call,))
            yield _keep_only_calls(first) if position else first
            yield next(remaining)


def _start_replies_on_new_lines(messages: list[Message]) -> Iterator[Message]:
    follows_text = False
    for message in messages:
        has_text = message.role == "assistant" and any(message.parts)
        if follows_text and has_text and not message.calls:
            # The mark keeps the template from trimming the line break.
            yield replace(message, parts=(Added(f"{MARK}\n"), *message.parts))
        else:
            yield message
        follows_text = has_text or (follows_text and message.role == "tool")


def _keep_only_calls(message: Message) -> Message:
    return replace(message, parts=(), reasoning=None, reasoning_tags=None)


def _alternate(messages: list[Message]) -> list[Message]:
    """Merges neighbours of one role, and fills other gaps with empty turns."""
    fit: list[Message] = []
    previous: Role = "assistant"
    for (role, calls), group in groupby(messages, lambda m: (m.role, bool(m.calls))):
        if role in ("system", "tool") or calls:  # templates leave these out of the count
            fit += group
            continue
        if role == previous:
            fit.append(Message("assistant" if role == "user" else "user", ()))
        fit.append(combine(list(group), role))
        previous = role
    return fit


def _render_said(message: Message, template: ChatTemplate, earlier: EarlierReasoning) -> Turn:
    """Renders a message's content, with its reasoning wherever the template looks for that."""
    reasoning = message.reasoning
    if message.reasoning_tags and earlier.in_text[bool(message.calls)]:
        before, after = message.reasoning_tags
        block = (before if before.strip() else earlier.opener + before) + (reasoning or "") + after
        tagged = replace(message, parts=(Added(block), *message.parts))
        return {"content": _render_content(tagged, template)}
    content = _render_content(message, template)
    if reasoning and earlier.as_part:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
    return {"content": content, **make_reasoning_fields(reasoning)}


def _render_content(message: Message, template: ChatTemplate) -> str | list[dict[str, str]]:
    parts = join_parts(message.parts) or ("",)
    if message.role == "assistant" and not (any(parts) or message.calls):
        parts = ("" if template.takes_empty_reply else " ",)
    has_media = any(isinstance(part, MediaPart) for part in parts)
    # Templates tend to look for media only in a user's turn.
    kinds = {part.kind for part in parts if isinstance(part, MediaPart)}
    places_media = kinds <= template.placed_kinds and message.role == "user"
    takes_many = template.takes_many_parts[message.role]
    if takes_many and (places_media if has_media else template.needs_parts):
        if template.joins_texts_around_media:
            later = [at for at, part in enumerate(parts) if isinstance(part, str)][1:]
            parts = tuple(f"\n{part}" if at in later else part for at, part in enumerate(parts))
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
            for part in parts
        ]
    # A template that reads parts itself puts nothing between a text and an image.
    gap = "" if template.placed_kinds and takes_many else "\n"
    text = gap.join(p if isinstance(p, str) else template.media_text[p.kind] for p in parts)
    return [{"type": "text", "text": text}] if template.needs_parts else text


def _render_call(
    call: ToolCall, number: int, template: ChatTemplate, tokens: Tokens
) -> dict[str, Any]:
    # Mistral's templates take only ids of nine letters and digits.
    is_valid = re.fullmatch("[A-Za-z0-9]{9}", call.id or "")
    arguments = _render_arguments(call.arguments, tokens)
    if isinstance(arguments, str) and not template.takes_text_arguments:
        arguments = {"arguments": arguments}
    if template.needs_json_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = call.id if is_valid else f"c{number:08}"
    function = {"name": call.name, "arguments": arguments}
    return {
        "id": make_named_id(call.name, number) if template.needs_named_ids else call_id,
        "type": "function",
        "function": function,
    }


def _render_arguments(shielded: str, tokens: Tokens) -> Any:
    """Returns arguments as an object, as templates expect, or as text if they are not one."""
    value = parse_arguments(unmark(shielded).strip() or "{}")
    try:
        # Parsing undoes escapes, which may have hidden a control token.
        return shielded if value is None else tokens.shield_json(value)
    except RecursionError:
        return shielded
