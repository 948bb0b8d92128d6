"""Pairs tool results with their calls. Most templates print no ids, so the order must match."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from beamsplit.conversation import Message, ToolCall
from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.tools.dialects import CODE_TOOL

NO_RESULT = "[This call has no result. It may have been interrupted.]"


@dataclass
class _Turn:
    """A message that is not a result, and the results that belong to it."""

    message: Message
    answers: dict[int, Message] = field(default_factory=dict)
    """Results by the positions of the calls whose ids they give."""
    unlabelled: list[Message] = field(default_factory=list)
    """Results that only their order ties to a call."""
    unknown: Message | None = None
    """A result that followed the calls, with an id that none of them was waiting for."""


def sort_results(messages: Sequence[Message]) -> list[Message]:
    """Moves each result to follow its call's turn, in the order of the calls and named after them.

    A result whose call is not in the history becomes a user message. Calls and results that do
    not match are refused only at the end of the history, where the client can still correct them.
    """
    turns: list[_Turn] = []
    latest = _Turn(Message("assistant", ()))
    waiting: dict[str | None, deque[tuple[_Turn, int]]] = {}
    for message in messages:
        if message.role != "tool":
            turns.append(turn := _Turn(message))
            latest = turn if message.role == "assistant" else latest
            # Some clients use the same ids in every turn, so the newest calls replace older ones.
            waiting |= {call.id: deque() for call in message.calls if call.id}
            for position, call in enumerate(message.calls):
                if call.id:
                    waiting[call.id].append((turn, position))
        elif waiting.get(message.call_id):
            turn, position = waiting[message.call_id].popleft()
            turn.answers[position] = message
        elif _is_next_in_order(message, latest):
            latest.unlabelled.append(message)
        else:
            latest.unknown = latest.unknown or message
            turns.append(_Turn(_as_user_message(message)))
    newest = next((m for m in reversed(messages) if m.role in ("user", "assistant")), None)
    return [message for turn in turns for message in _attach_results(turn, turn.message is newest)]


def parse_arguments(arguments: str) -> dict[str, Any] | None:
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _is_next_in_order(result: Message, turn: _Turn) -> bool:
    """Whether a result is matched to its call by order.

    Order decides unless both the result and the calls have ids."""
    calls = turn.message.calls
    return bool(calls) and not (result.call_id and calls[0].id)


def _as_user_message(result: Message) -> Message:
    source = f"the tool {result.name}" if result.name else "a tool"
    label = f"This is the result of an earlier call to {source}:\n"
    match result.parts:
        case (str(text), *rest):
            return Message("user", (label + text, *rest), param=result.param)
    return Message("user", (label, *result.parts), param=result.param)


def _attach_results(turn: _Turn, is_newest: bool) -> Iterator[Message]:
    message = turn.message
    free = [position for position in range(len(message.calls)) if position not in turn.answers]
    if (extra := turn.unlabelled[len(free) :]) and is_newest:
        raise InvalidRequest(
            f"{extra[0].param} is one result too many: {message.param} has "
            f"{len(message.calls)} call(s)",
            extra[0].param,
        )
    answers = turn.answers | dict(zip(free, turn.unlabelled, strict=False))
    yield message
    for position, call in enumerate(message.calls):
        # A call that max_tokens cut short could not be run, so it need not have a result.
        was_cut = call.name != CODE_TOOL and parse_arguments(call.arguments) is None
        if position not in answers and not was_cut and is_newest:
            raise _explain_missing_result(turn, call)
        missing = ("" if was_cut else NO_RESULT,)
        result = answers.get(position) or Message("tool", missing, param=message.param)
        yield replace(result, name=call.name)
    yield from map(_as_user_message, extra)


def _explain_missing_result(turn: _Turn, call: ToolCall) -> InvalidRequest:
    param = turn.message.param
    if result := turn.unknown:
        # An unknown id beside an unanswered call is a wrong id, not a trimmed history.
        return InvalidRequest(
            f"{result.param} answers {quote(result.call_id)}, but no call in {param} "
            "with that id is waiting for a result",
            f"{result.param}.tool_call_id",
        )
    return InvalidRequest(
        f"the call {quote(call.id or call.name)} in {param} has no result; "
        "follow that message with one tool message for each call",
        param,
    )
