"""Refuses a route over different embedding models, whose vectors cannot be compared."""

from collections.abc import Mapping
from pathlib import Path

from beamsplit.capabilities import Task
from beamsplit.settings import ModelSettings, RouteSettings, Settings


def find_mixed_vectors(
    route: RouteSettings, settings: Settings, tasks: Mapping[str, Task | None]
) -> str | None:
    """Says what is wrong with the route, if anything.

    `tasks` has each model's task by its name. A model whose task is unknown may embed too."""
    listed = [model for model in settings.models if {*model.names} & {*route.models}]
    embedders = [model for model in listed if tasks.get(model.name) == "embed"]
    for model in listed if embedders else ():
        if tasks.get(model.name) in ("embed", None) and _identify_weights(
            model
        ) != _identify_weights(embedders[0]):
            return (
                f"route {route.name!r} would mix the vectors of {embedders[0].name!r} and "
                f"{model.name!r}, which cannot be compared. Give its models the same source, "
                "revision, version, tokenizer and template, or have clients name one model"
            )
    return None


def _identify_weights(model: ModelSettings) -> tuple[object, ...]:
    source = Path(model.source).expanduser()
    return (
        source,
        model.revision or "main",
        model.chat_template,
        model.chat_template_kwargs,
        model.version,
        model.tokenizer,
        model.tokenizer_revision,
    )
