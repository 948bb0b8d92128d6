"""Prints how each model writes tool calls and reasoning, for `beamsplit check`."""

from collections.abc import Iterator

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings import ModelSettings


def describe(model: ModelSettings) -> Iterator[str]:
    """It reads only files that this machine has, so that a check needs no network."""
    if not hub.is_here(model.source, model.revision):
        yield f"{model.name}: run `beamsplit download` to see its tool format here"
        return
    dialect = Prompter(Checkpoint(model)).summary
    origin = "built in" if dialect.origin == "built in" else f"from its {dialect.origin}"
    yield f"{model.name}: tool format {dialect.name}, {origin}"
    rows = {
        "fell back": dialect.problem,
        "a call": dialect.call.replace("\n", "\\n"),
        "reasoning": dialect.reasoning,
        "efforts": ", ".join(dialect.reasoning_efforts),
        "stop tokens": " ".join(dialect.stop_tokens),
    }
    yield from (f"  {label:<13}{text}" for label, text in rows.items() if text)
