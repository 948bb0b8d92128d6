"""Messages as they arrive, and the history that they describe."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from beamsplit.api.anthropic.blocks import (
    AssistantBlock,
    Parts,
    SystemBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
)
from beamsplit.api.anthropic.tools import Toolbox
from beamsplit.conversation import Message

Effort = Literal["low", "medium", "high", "xhigh", "max"]
BILLING_HEADER = "x-anthropic-billing-header:"


class EffortConfig(BaseModel):
    effort: Effort | None = None


class UserTurn(BaseModel):
    role: Literal["user"]
    content: str | list[UserBlock]


class AssistantTurn(BaseModel):
    role: Literal["assistant"]
    content: str | list[AssistantBlock]


class SystemTurn(BaseModel):
    role: Literal["system"]
    content: str | list[SystemBlock] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: EffortConfig | None = None


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def instructions(system: str | Sequence[TextBlock]) -> list[Message]:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    # Claude Code's first line differs between conversations, which could then share no prefix.
    texts = [t.partition("\n")[2] if t.startswith(BILLING_HEADER) else t for t in texts]
    text = "\n\n".join(filter(None, texts))
    return [Message("system", (text,), param="system")] if text else []


def history(turns: Sequence[Turn], toolbox: Toolbox) -> Iterator[Message]:
    """Neighbouring turns of one role are one turn, as at Anthropic."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = [
        (at, turn)
        for at, turn in enumerate(turns)
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and at < last_user)
    ]
    for role, group in groupby(shown, lambda pair: pair[1].role):
        run = list(group)
        blocks: list[tuple[str, Any]] = []
        for at, turn in run:
            more = list(_blocks(turn, f"messages[{at}]"))
            # An assistant's turns run on, because together they may be one text to continue.
            if role != "assistant" and blocks and more:
                _start_line(blocks[-1][1], more)
            blocks += more
        yield from _messages(role, blocks, f"messages[{run[0][0]}]", toolbox)


def _blocks(turn: Turn, param: str) -> Iterator[tuple[str, Any]]:
    if isinstance(turn.content, str):
        yield param, TextBlock(type="text", text=turn.content)
    else:
        yield from ((f"{param}.content[{at}]", block) for at, block in enumerate(turn.content))


def _start_line(before: Any, blocks: list[tuple[str, Any]]) -> None:
    """Many templates put nothing between two texts, which would run two turns' words together."""
    place, first = blocks[0]
    if all(isinstance(block, TextBlock) and block.text for block in (before, first)):
        blocks[0] = place, TextBlock(type="text", text=f"\n{first.text}")


def _messages(
    role: Literal["user", "assistant", "system"],
    blocks: list[tuple[str, Any]],
    param: str,
    toolbox: Toolbox,
) -> list[Message]:
    """One turn's message, after a message for each tool result that the turn holds."""
    parts: Parts = []
    results, calls, thoughts = [], [], []
    for place, block in blocks:
        match block:
            case ToolResultBlock():
                results.append(block.message(place, toolbox))
            case ToolUseBlock():
                calls.append(block.call())
            case ThinkingBlock():
                thoughts.append(block.reasoning(place))
            case _:
                parts += filter(None, block.parts(place, toolbox))
    if not parts and (results or role == "system"):
        return results
    reasoning = "\n\n".join(filter(None, thoughts)) or None
    return [*results, Message(role, tuple(parts), tuple(calls), reasoning=reasoning, param=param)]
