"""`context_management`: the edits that a request asks for, and the report of those applied."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from beamsplit.api.http.spelling import SpellChecked
from beamsplit.api.http.sse import Json
from beamsplit.pipeline.preparation.clearing import (
    AppliedEdit,
    ClearReasoning,
    ClearToolUses,
    Compaction,
    Edit,
)

REPORTED_AS = {
    ClearReasoning: ("clear_thinking_20251015", "cleared_thinking_turns"),
    ClearToolUses: ("clear_tool_uses_20250919", "cleared_tool_uses"),
}
# Anthropic's defaults.
CLEAR_ABOVE_TOKENS, KEEP_USES, COMPACT_ABOVE_TOKENS = 100_000, 3, 150_000


class ThinkingTurns(SpellChecked):
    type: Literal["thinking_turns", "all"]
    value: int = Field(default=1, ge=1)


class InputTokens(SpellChecked):
    type: Literal["input_tokens"]
    value: int = Field(ge=0)


class ToolUses(SpellChecked):
    type: Literal["tool_uses"]
    value: int = Field(ge=0)


class ClearThinkingEdit(SpellChecked):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | ThinkingTurns | None = None

    def edit(self) -> ClearReasoning | None:
        if self.keep is None:
            return ClearReasoning(1)
        if self.keep == "all" or self.keep.type == "all":
            return None
        return ClearReasoning(self.keep.value)


class ClearToolUsesEdit(SpellChecked):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Annotated[InputTokens | ToolUses, Field(discriminator="type")] | None = None
    keep: ToolUses | None = None
    clear_at_least: InputTokens | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None

    def edit(self, excluded_calls: frozenset[str]) -> ClearToolUses:
        trigger = self.trigger or InputTokens(type="input_tokens", value=CLEAR_ABOVE_TOKENS)
        inputs = self.clear_tool_inputs
        return ClearToolUses(
            keep_uses=self.keep.value if self.keep else KEEP_USES,
            above_uses=trigger.value if trigger.type == "tool_uses" else 0,
            above_tokens=trigger.value if trigger.type == "input_tokens" else 0,
            at_least_tokens=self.clear_at_least.value if self.clear_at_least else 0,
            excluded_tools=frozenset(self.exclude_tools or ()),
            excluded_calls=excluded_calls,
            clears_arguments=frozenset(inputs) if isinstance(inputs, list) else bool(inputs),
        )


class CompactEdit(SpellChecked):
    type: Literal["compact_20260112"]
    trigger: InputTokens | None = None


AnyEdit = Annotated[
    ClearThinkingEdit | ClearToolUsesEdit | CompactEdit, Field(discriminator="type")
]


class ContextManagement(SpellChecked):
    # Each edit goes through the whole history.
    edits: list[AnyEdit] = Field(default=[], max_length=8)

    def clearing(self, excluded_calls: frozenset[str]) -> list[Edit]:
        edits = (
            each.edit(excluded_calls) if isinstance(each, ClearToolUsesEdit) else each.edit()
            for each in self.edits
            if not isinstance(each, CompactEdit)
        )
        return [edit for edit in edits if edit]

    def compaction(self) -> Compaction | None:
        for at, each in enumerate(self.edits):
            if isinstance(each, CompactEdit):
                tokens = each.trigger.value if each.trigger else COMPACT_ABOVE_TOKENS
                return Compaction(tokens, f"context_management.edits[{at}]")
        return None


def report(applied: Sequence[AppliedEdit]) -> Json:
    edits = []
    for each in applied:
        kind, counted = REPORTED_AS[type(each.edit)]
        edits.append({"type": kind, counted: each.count, "cleared_input_tokens": each.tokens})
    return {"applied_edits": edits}
