"""Messages as they arrive, and the history that they describe."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from beamsplit.api.anthropic.blocks import (
    AssistantBlock,
    CompactionBlock,
    ImageBlock,
    Parts,
    SystemBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
)
from beamsplit.api.anthropic.tools import ToolTracker
from beamsplit.api.http.spelling import SpellChecked
from beamsplit.conversation import Message, find_first_unanswered
from beamsplit.errors import InvalidRequest

Effort = Literal["low", "medium", "high", "xhigh", "max"]
BILLING_HEADER = "x-anthropic-billing-header:"


class EffortConfig(SpellChecked):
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
Blocks = list[tuple[str, Any]]
"""Each block, after its location in the request."""


class _Run(NamedTuple):
    """Neighbouring turns of one role."""

    role: Literal["user", "assistant", "system"]
    param: str
    blocks: Blocks


def read_instructions(system: str | Sequence[TextBlock]) -> list[Message]:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    # Claude Code's first line differs between conversations, which could then share no prefix.
    texts = [t.partition("\n")[2] if t.startswith(BILLING_HEADER) else t for t in texts]
    text = "\n\n".join(filter(None, texts))
    return [Message("system", (text,), param="system")] if text else []


def read_history(turns: Sequence[Turn], toolbox: ToolTracker) -> Iterator[Message]:
    """Reads the turns as messages. Neighbouring turns of one role are one turn, as at Anthropic."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = [
        (at, turn)
        for at, turn in enumerate(turns)
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and at < last_user)
    ]
    runs = [(role, list(group)) for role, group in groupby(shown, lambda pair: pair[1].role)]
    located = _drop_before_summary(
        [_Run(role, f"messages[{run[0][0]}]", _join(run, shown[-1][0])) for role, run in runs]
    )
    for run in located[find_first_unanswered([run.role for run in located]) :]:
        _refuse_kept_sizes(run.blocks)
    for run in located:
        yield from _read_messages(run, toolbox)


def _join(turns: Sequence[tuple[int, Turn]], last: int) -> Blocks:
    blocks: Blocks = []
    for at, turn in turns:
        more = list(_list_blocks(turn, f"messages[{at}]"))
        if turn.role == "assistant":
            more = _join_cited(more)
        # An assistant's last turns run on, because together they are one text to continue.
        if turn.role == "assistant" and turns[-1][0] == last and blocks and more:
            _run_on(blocks, more)
        blocks += more
    return blocks


def _drop_before_summary(runs: list[_Run]) -> list[_Run]:
    """Drops what comes before a compaction block, as Anthropic does. A client may still send it."""
    for position, run in reversed(list(enumerate(runs))):
        for at, (param, block) in reversed(list(enumerate(run.blocks))):
            if isinstance(block, CompactionBlock) and block.content:
                rest = [run._replace(blocks=run.blocks[at + 1 :])] if run.blocks[at + 1 :] else []
                return [_Run("user", param, [(param, block)]), *rest, *runs[position + 1 :]]
    return runs


def _refuse_kept_sizes(blocks: Blocks) -> None:
    for param, block in blocks:
        if isinstance(block, ToolResultBlock) and isinstance(block.content, list):
            _refuse_kept_sizes([(f"{param}.content[{i}]", b) for i, b in enumerate(block.content)])
        options = block.transformations if isinstance(block, ImageBlock) else None
        if options and options.oversized_image == "error":
            field = f"{param}.transformations.oversized_image"
            raise InvalidRequest(f"{field}: every image is resized; send 'downsize'.", field)


def _list_blocks(turn: Turn, param: str) -> Iterator[tuple[str, Any]]:
    if isinstance(turn.content, str):
        yield param, TextBlock(type="text", text=turn.content)
    else:
        yield from ((f"{param}.content[{at}]", block) for at, block in enumerate(turn.content))


def _join_cited(blocks: Blocks) -> Blocks:
    """Joins the texts of a reply with citations, which Anthropic cuts in mid-sentence."""
    if not any(isinstance(block, TextBlock) and block.citations for _, block in blocks):
        return blocks
    joined: Blocks = []
    for is_text, group in groupby(blocks, lambda pair: isinstance(pair[1], TextBlock)):
        run = list(group)
        if is_text:
            run = [(run[0][0], TextBlock(type="text", text="".join(b.text for _, b in run)))]
        joined += run
    return joined


def _run_on(blocks: Blocks, more: Blocks) -> None:
    """Makes one block of the texts where two turns meet, so that no line break parts them."""
    (location, last), (_, first) = blocks[-1], more[0]
    if isinstance(last, TextBlock) and isinstance(first, TextBlock):
        blocks[-1] = location, TextBlock(type="text", text=last.text + first.text)
        del more[0]


def _read_messages(run: _Run, toolbox: ToolTracker) -> list[Message]:
    """Reads one turn's message, after a message for each tool result that the turn holds."""
    role, param, blocks = run
    parts: Parts = []
    results, calls, thoughts = [], [], []
    for location, block in blocks:
        match block:
            case ToolResultBlock():
                results.append(block.message(location, toolbox))
            case ToolUseBlock():
                calls.append(block.call())
            case ThinkingBlock():
                thoughts.append(block.reasoning())
            case _:
                parts += filter(None, block.parts(location, toolbox))
    if not parts and (results or role == "system"):
        return results
    reasoning = "\n\n".join(filter(None, thoughts)) or None
    return [*results, Message(role, tuple(parts), tuple(calls), reasoning=reasoning, param=param)]
