"""What was learnt about a model, as `beamsplit check` and `/status` show it."""

from collections.abc import Iterable
from dataclasses import dataclass

from beamsplit.conversation import ToolCall
from beamsplit.prompts.learning.learner import Learnt, Origin

EXAMPLE = ToolCall(None, "NAME", '{"KEY": "VALUE"}')


@dataclass(frozen=True)
class DialectSummary:
    name: str
    """A `tool_format` value, or `learnt` for a form of calls that has no such name."""
    origin: Origin
    problem: str | None
    """Why the generic format is used in place of the model's own."""
    call: str
    """An example of a call."""
    parallel_calls: bool
    reasoning: str | None
    """An example of reasoning, if the model is known to reason."""
    reasoning_efforts: tuple[str, ...]
    """The levels that the template tells apart. `on` stands for every level but `none`."""
    stop_tokens: tuple[str, ...]


def summarise(learnt: Learnt, stop_tokens: Iterable[str]) -> DialectSummary:
    dialect, effort = learnt.dialect, learnt.effort
    markers = dialect.reasoning
    levels = effort.levels or (("on",) if effort.switches else ())
    return DialectSummary(
        name=dialect.name,
        origin=learnt.origin,
        problem=learnt.problem,
        call=dialect.form.write([EXAMPLE]).strip(),
        parallel_calls=bool(dialect.form.join),
        reasoning=f"{markers.open.strip()}…{markers.close.strip()}" if markers else None,
        reasoning_efforts=tuple(dict.fromkeys(("none", *levels) if effort.switches else levels)),
        stop_tokens=tuple(stop_tokens),
    )
