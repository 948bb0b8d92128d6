"""Puts together the one record that says how a model writes its replies."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from beamsplit.prompts.learning import endings
from beamsplit.prompts.learning.calls import (
    CallWriter,
    add_opener,
    is_plain_text,
    learn_form,
)
from beamsplit.prompts.learning.check import check
from beamsplit.prompts.learning.effort import EffortControls, learn_effort
from beamsplit.prompts.learning.probe import (
    ANSWER,
    ARGUMENTS,
    CALL_STYLES,
    FIRST_KEY,
    FIRST_TOOL,
    Arguments,
    CallStyle,
    Probe,
    UnreadableTemplate,
    find_between,
)
from beamsplit.prompts.learning.reasoning import (
    EarlierReasoning,
    find_mentioned_reasoning,
    learn_earlier_reasoning,
    learn_reasoning,
    render_reply_after_reasoning,
)
from beamsplit.prompts.learning.response_template import read_stated_calls, read_stated_reasoning
from beamsplit.prompts.template import Turn
from beamsplit.prompts.tools.dialects import DIALECTS, Dialect, Markers
from beamsplit.prompts.tools.variants import add_variants

Origin = Literal["chat template", "response_template", "tool_format", "built in"]


@dataclass(frozen=True)
class Learnt:
    dialect: Dialect
    origin: Origin = "built in"
    """Where the form of calls comes from."""
    effort: EffortControls = field(default_factory=EffortControls)
    earlier_reasoning: EarlierReasoning = field(default_factory=EarlierReasoning)
    problem: str | None = None
    """Why the model's own form of calls is not used, if it has one."""


class Learner:
    def __init__(
        self, probe: Probe, eos: Container[str], response_fields: Mapping[str, Any]
    ) -> None:
        """`response_fields` are those of the checkpoint's `response_template`, if it has one."""
        self._probe, self._eos, self._fields = probe, eos, response_fields
        self._effort = learn_effort(probe)
        self._reasoning = (
            learn_reasoning(probe, self._effort.thinking_on)
            or read_stated_reasoning(response_fields)
            or find_mentioned_reasoning(probe.source)
        )
        lead, found, _ = self._render_reply(probe.turn("assistant", ANSWER)).partition(ANSWER)
        self._answer_open = lead if found and lead.strip() else ""
        self._call_style = self._find_call_style()
        self._earlier = EarlierReasoning()
        if self._reasoning and not self._answer_open:
            call, thinking_on = self._make_call_turn([ARGUMENTS], ANSWER), self._effort.thinking_on
            self._earlier = learn_earlier_reasoning(probe, self._reasoning, call, thinking_on)

    def learn(self, default: Dialect) -> Learnt:
        """Learns the model's dialect.

        `default` is for a model whose files do not show how it writes calls."""
        origin: Origin
        write: CallWriter
        if self._call_style:
            origin, write = "chat template", self._write_calls
        elif "tool_calls" in self._fields:
            origin, write = "response_template", read_stated_calls(self._fields["tool_calls"])
        else:
            return self.around(default, "built in")
        try:
            dialect = self._build_dialect(write)
            check(dialect, write)
        except UnreadableTemplate as error:
            return replace(self.around(DIALECTS["generic"], "built in"), problem=str(error))
        return Learnt(add_variants(dialect), origin, self._effort, self._earlier)

    def around(self, dialect: Dialect, origin: Origin) -> Learnt:
        """Combines a hand-written form of calls with the model's own reasoning and end of turn."""
        dialect = replace(dialect, reasoning=self._reasoning, answer=Markers(self._answer_open))
        dialect = endings.learn_answer_ending(dialect, self._probe, self._eos)
        return Learnt(dialect, origin, self._effort, self._earlier)

    def _build_dialect(self, write: CallWriter) -> Dialect:
        probe = self._probe
        form = learn_form(write, probe)
        padding = form.before.removesuffix(form.before.lstrip())
        is_apart = bool(self._answer_open) and not self._is_inside_answer()
        to_calls = self._answer_to_calls(form.before) if is_apart else ""
        # Only calls that are messages of their own can start with no marker.
        form = form if is_apart and not form.before.strip() else add_opener(form)
        if self._ends_turn(form.join):
            form = replace(form, join="")
        dialect = Dialect(
            "learnt",
            (form,),
            calls_alone=not is_apart and is_plain_text(form.open),
            reasoning=self._reasoning,
            answer=Markers(self._answer_open),
            calls_apart=is_apart,
            answer_to_calls="" if self._ends_turn(to_calls) else to_calls,
            padding=padding,
        )
        dialect = endings.learn_answer_ending(dialect, probe, self._eos)
        return endings.learn_call_ending(
            dialect, probe, self._eos, self._make_call_turn([ARGUMENTS])
        )

    def _find_call_style(self) -> CallStyle | None:
        """Finds how to hand the template a call so that it writes one. None if it never does."""
        for style in CALL_STYLES:
            text = self._render_reply(style.turn(self._probe, [ARGUMENTS]))
            # A template that was given the wrong type prints it as Python does.
            is_misprinted = "None" in text or str(ARGUMENTS) in text
            if FIRST_KEY in text and FIRST_TOOL in text and not is_misprinted:
                return style
        return None

    def _make_call_turn(self, calls: Sequence[Arguments], text: str = "") -> Turn:
        return (self._call_style or CallStyle()).turn(self._probe, calls, text)

    def _write_calls(self, calls: Sequence[Arguments]) -> str:
        return self._render_reply(self._make_call_turn(calls)).removeprefix(self._answer_open)

    def _is_inside_answer(self) -> bool:
        if self._call_style is None:
            return False
        return self._render_reply(self._make_call_turn([ARGUMENTS])).startswith(self._answer_open)

    def _answer_to_calls(self, lead: str) -> str:
        gap = (
            find_between(
                self._render_reply(self._make_call_turn([ARGUMENTS], ANSWER)), ANSWER, FIRST_TOOL
            )
            or ""
        )
        return gap.removesuffix('"').removesuffix(lead.removesuffix('"')).strip()

    def _ends_turn(self, text: str) -> bool:
        return any(token in self._eos for token in self._probe.tokens_in(text))

    def _render_reply(self, turn: Turn) -> str:
        return render_reply_after_reasoning(self._probe, turn, self._reasoning)
