"""Finds the mistakes in a valid config that would otherwise show only as a replica starts."""

import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from beamsplit import hub
from beamsplit.admission.teams.file import digest_of, read_bytes, read_teams
from beamsplit.admission.teams.operators import KEY_FILE, parse_key_file, read_keys
from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.adapter_config import CONFIG
from beamsplit.checkpoints.buckets import is_bucket
from beamsplit.engines.adapters import Adapters
from beamsplit.errors import ConfigError
from beamsplit.pipeline.resolution.names import Names
from beamsplit.settings import ModelSettings, Settings, suggest
from graphs.app import find_mixed_routes, read_checkpoints

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_mistakes(settings: Settings) -> Iterator[str]:
    for model in settings.models:
        for mistake in (*_find_missing_files(model), *_find_wrong_resources(model)):
            yield f"model {model.name!r}: {mistake}"
    if path := settings.ingress.api_keys_file:
        try:
            parse_key_file(read_bytes(path, KEY_FILE), path)
        except ConfigError as error:
            yield str(error)
    yield from find_team_mistakes(settings)
    if settings.routes:
        yield from find_mixed_routes(settings, read_checkpoints(settings))


def find_team_mistakes(settings: Settings) -> Iterator[str]:
    """Finds the mistakes in the teams file.

    A running server tolerates all but a file that does not parse: see docs/teams.md."""
    if not (path := settings.ingress.teams_file):
        return
    try:
        roster = read_teams(path)
    except ConfigError as error:
        yield str(error)
        return
    names = Names(settings)
    for team in roster.teams.values():
        for model in team.models or ():
            if model not in names:
                hint = suggest(model, [*names.models, *names.adapters, *names.routes])
                yield f"{path}: team {team.name!r} lists {model!r}, which is not served; {hint}"
    with suppress(ConfigError):
        for key in read_keys(settings.ingress):
            if holder := roster.members.get(digest_of(key.encode())):
                yield (
                    f"{path}: a key of team {holder!r} is an operator's key too, and counts as "
                    "the team's; remove one"
                )


def find_unfit_adapters(settings: Settings) -> Iterator[str]:
    """Finds the adapters that do not fit their models, among those that need no download."""
    for model in settings.models:
        here = tuple(
            adapter
            for adapter in model.adapters
            if _is_local(adapter.source) or hub.is_here(adapter.source, adapter.revision, CONFIG)
        )
        if here and hub.is_here(model.source, model.revision):
            checkpoint = Checkpoint(model.model_copy(update={"adapters": here}))
            yield from Adapters(checkpoint).faults.values()


def _find_missing_files(model: ModelSettings) -> Iterator[str]:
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
    """Whether a source is a local path.

    `models/mine` could be a hub id, but is surely a path where a folder `models` exists."""
    if is_bucket(source):
        return False
    return not HUB_ID.fullmatch(source) or ("/" in source and Path(source).parent.is_dir())


def _find_wrong_resources(model: ModelSettings) -> Iterator[str]:
    if model.spec.check:
        yield from pkgutil.resolve_name(model.spec.check)(model)
    if model.resources.accelerator_type and not model.gpus:
        yield "resources.accelerator_type is set, but it reserves no GPU; set resources.gpus"
    if model.gpus and not model.spec.loads_weights:
        yield f"resources.gpus is {model.gpus:g}, but its weights are on another server; remove it"
