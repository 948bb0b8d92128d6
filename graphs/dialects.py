"""Prints what `beamsplit check` learns of each model: its tool format, or how it pools."""

from collections.abc import Iterator, Mapping

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.pipeline.models import PoolingModel
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings import ModelSettings


def describe(model: ModelSettings) -> Iterator[str]:
    """It reads only files that this machine has, so that a check needs no network."""
    if not hub.is_here(model.source, model.revision):
        yield f"{model.name}: run `beamsplit download` to see its tool format here"
        return
    checkpoint = Checkpoint(model)
    yield from (_dialect if checkpoint.task == "generate" else _pooling)(checkpoint)


def _pooling(checkpoint: Checkpoint) -> Iterator[str]:
    model, pooling = PoolingModel.load(checkpoint), checkpoint.pooling
    yield f"{model.name}: task {checkpoint.task}, up to {checkpoint.max_model_len:,} tokens"
    if checkpoint.task == "rerank":
        yield from _rows({"scores": "from 0 to 1" if pooling.sigmoid else "logits"})
        return
    rows = {
        "vectors": f"{model.width:,} wide, {'' if pooling.normalize else 'not '}normalised",
        "pooling": ", ".join(pooling.modes),
        "inputs": "text or images" if checkpoint.family.dual_encoder else "text",
        "prompts": ", ".join(name for name, text in pooling.prompts.items() if text),
    }
    yield from _rows(rows)


def _dialect(checkpoint: Checkpoint) -> Iterator[str]:
    model, dialect = checkpoint.settings, Prompter(checkpoint).summary
    origin = "built in" if dialect.origin == "built in" else f"from its {dialect.origin}"
    yield f"{model.name}: tool format {dialect.name}, {origin}"
    rows = {
        "fell back": dialect.problem,
        "a call": dialect.call.replace("\n", "\\n"),
        "reasoning": dialect.reasoning,
        "efforts": ", ".join(dialect.reasoning_efforts),
        "stop tokens": " ".join(dialect.stop_tokens),
    }
    yield from _rows(rows)


def _rows(rows: Mapping[str, str | None]) -> Iterator[str]:
    return (f"  {label:<13}{text}" for label, text in rows.items() if text)
