"""Finds the mistakes in a valid config that would otherwise show only as a replica starts."""

import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

from beamsplit import hub
from beamsplit.api.http.keys import read_key_file, team_mistakes
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.adapters import CONFIG, Adapters
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings, Settings

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def mistakes(settings: Settings) -> Iterator[str]:
    for model in settings.models:
        for mistake in (*_missing_files(model), *_wrong_resources(model)):
            yield f"model {model.name!r}: {mistake}"
    if path := settings.ingress.api_keys_file:
        try:
            if not read_key_file(path):
                yield f"ingress.api_keys_file: {path} holds no API key; put one there"
        except ConfigError as error:
            yield str(error)
    yield from team_mistakes(settings)


def unfit_adapters(settings: Settings) -> Iterator[str]:
    """Only of the models and adapters that need no download."""
    for model in settings.models:
        here = tuple(
            adapter
            for adapter in model.adapters
            if _is_local(adapter.source) or hub.is_here(adapter.source, adapter.revision, CONFIG)
        )
        if here and hub.is_here(model.source, model.revision):
            checkpoint = Checkpoint(model.model_copy(update={"adapters": here}))
            yield from Adapters(checkpoint).faults.values()


def _missing_files(model: ModelSettings) -> Iterator[str]:
    for key, source in {"source": model.source, "tokenizer": model.tokenizer}.items():
        if source and _is_local(source) and not Path(source).expanduser().is_dir():
            yield f"{key} {source!r} is not a folder on this machine; every node needs it"
    template = model.chat_template
    if (
        template
        and not re.search(r"\{[{%]", template)
        and not Path(template).expanduser().is_file()
    ):
        yield f"chat_template {template!r} is not a file on this machine; every node needs it"


def _is_local(source: str) -> bool:
    """`models/mine` could be a hub id, but is surely a path where a folder `models` exists."""
    return not HUB_ID.fullmatch(source) or ("/" in source and Path(source).parent.is_dir())


def _wrong_resources(model: ModelSettings) -> Iterator[str]:
    if model.spec.check:
        yield from pkgutil.resolve_name(model.spec.check)(model)
    if model.resources.accelerator_type and not model.gpus:
        yield "resources.accelerator_type is set, but it reserves no GPU; set resources.gpus"
    if model.gpus and not model.spec.loads_weights:
        yield f"resources.gpus is {model.gpus:g}, but its weights are on another server; remove it"
