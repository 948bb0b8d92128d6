"""Pairs tool results with their calls. Few prompts carry ids, so order must say which is whose."""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from beamsplit.conversation import Message
from beamsplit.errors import InvalidRequest, quoted
from beamsplit.prompts.tools.dialects import CODE_TOOL


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Each turn's results sorted as its calls are, and named after them."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            groups.append((message, []))
        elif groups and groups[-1][0].calls:
            groups[-1][1].append(message)
        else:
            raise InvalidRequest(
                f"{message.param} is a tool result, but does not follow an assistant message "
                "with tool calls",
                message.param,
            )
    return [m for turn, results in groups for m in _answered(turn, results)]


def parsed_arguments(arguments: str) -> dict[str, Any] | None:
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _answered(turn: Message, results: list[Message]) -> list[Message]:
    if not turn.calls:
        return [turn]
    answers = _match(turn, results)
    ordered = [turn]
    for position, call in enumerate(turn.calls):
        # A call that max_tokens cut short could not be run, so it need not have a result.
        was_cut = call.name != CODE_TOOL and parsed_arguments(call.arguments) is None
        if position not in answers and not was_cut:
            raise InvalidRequest(
                f"the call {quoted(call.id or call.name)} in {turn.param} has no result; "
                "follow that message with one tool message for each call",
                turn.param,
            )
        result = answers.get(position) or Message("tool", ("",), param=turn.param)
        ordered.append(replace(result, name=call.name))
    return ordered


def _match(turn: Message, results: list[Message]) -> dict[int, Message]:
    """Results by their calls' positions: by id where both sides have one, or else in order."""
    waiting: defaultdict[str, deque[int]] = defaultdict(deque)
    for position, call in enumerate(turn.calls):
        if call.id:
            waiting[call.id].append(position)
    answers: dict[int, Message] = {}
    unlabelled = []
    for result in results:
        if not (result.call_id and waiting):
            unlabelled.append(result)
        elif waiting[result.call_id]:
            answers[waiting[result.call_id].popleft()] = result
        else:
            raise InvalidRequest(
                f"{result.param} answers {quoted(result.call_id)}, but no call in {turn.param} "
                "with that id is waiting for a result",
                f"{result.param}.tool_call_id",
            )
    free = [position for position in range(len(turn.calls)) if position not in answers]
    if len(unlabelled) > len(free):
        extra = unlabelled[len(free)]
        raise InvalidRequest(
            f"{extra.param} is one result too many: {turn.param} has {len(turn.calls)} call(s)",
            extra.param,
        )
    return answers | dict(zip(free, unlabelled, strict=False))
