"""Prints what `beamsplit check` learns of each model: its tool format, or how it pools."""

from collections.abc import Iterator, Mapping

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.adapter_config import CONFIG
from beamsplit.engines.adapters import Adapters
from beamsplit.pipeline.models import Model, PoolingModel
from beamsplit.prompts.passage_template import PassageTemplate
from beamsplit.settings import ModelSettings


def describe(model: ModelSettings) -> Iterator[str]:
    """Describes how each model is prompted.

    It reads only files that this machine has, so that a check needs no network."""
    if not hub.is_here(model.source, model.revision):
        yield f"{model.name}: run `beamsplit download` to see its tool format here"
        return
    here = tuple(each for each in model.adapters if hub.is_here(each.source, each.revision, CONFIG))
    checkpoint = Checkpoint(model.model_copy(update={"adapters": here}))
    checkpoint.require_runnable()
    loaded: Model | PoolingModel
    if checkpoint.task == "generate":
        yield from _describe_dialect(loaded := Model.load(model, checkpoint))
    else:
        yield from _describe_pooling(loaded := PoolingModel.load(checkpoint))
    for note in (*loaded.name_ignored(), *Adapters(checkpoint).ignored):
        yield from _write_rows({"note": note})


def _describe_pooling(model: PoolingModel) -> Iterator[str]:
    checkpoint, pooling = model.checkpoint, model.checkpoint.pooling
    template = "through its chat template" if isinstance(model.tokenizer, PassageTemplate) else ""
    yield f"{model.name}: task {checkpoint.task}, up to {checkpoint.max_model_len:,} tokens"
    if checkpoint.task == "rerank":
        yield from _write_rows(
            {"scores": "from 0 to 1" if pooling.sigmoid else "logits", "inputs": template}
        )
        return
    rows = {
        "vectors": f"{model.width:,} wide, {'' if pooling.normalize else 'not '}normalised",
        "pooling": ", ".join(pooling.modes),
        "inputs": "text or images"
        if checkpoint.family.dual_encoder
        else f"text {template}".strip(),
        "prompts": ", ".join(name for name, text in pooling.prompts.items() if text),
    }
    yield from _write_rows(rows)


def _describe_dialect(model: Model) -> Iterator[str]:
    dialect = model.prompter.summary
    origin = "built in" if dialect.origin == "built in" else f"from its {dialect.origin}"
    yield f"{model.name}: tool format {dialect.name}, {origin}"
    rows = {
        "fell back": dialect.problem,
        "a call": dialect.call.replace("\n", "\\n"),
        "reasoning": dialect.reasoning,
        "efforts": ", ".join(dialect.reasoning_efforts),
        "stop tokens": " ".join(dialect.stop_tokens),
    }
    yield from _write_rows(rows)


def _write_rows(rows: Mapping[str, str | None]) -> Iterator[str]:
    return (f"  {label:<13}{text}" for label, text in rows.items() if text)
