"""Decides which settings restart which deployment, and which the ingress and a model must share."""

import hashlib
import json
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from beamsplit.settings import ModelSettings, SamplingDefaults, Settings

PACKAGES = ("beamsplit", "deployments", "graphs")
# Only the ingress reads these.
INGRESS_ONLY = {
    "aliases": (),
    "chat_template": None,
    "tool_format": None,
    "sampling": SamplingDefaults(),
}
# The ingress and the media tier read these too. The other `engine_args` only tune the engine.
SHARED_ENGINE_ARGS = ("max_model_len", "mm_processor_kwargs")


def for_replica(model: ModelSettings) -> ModelSettings:
    """A replica is not given what it need not restart for, so it cannot come to depend on it."""
    media = model.media.model_copy(update={"image_history": False})
    return model.model_copy(update={**INGRESS_ONLY, "media": media})


def replica_settings(settings: Settings) -> dict[str, dict[str, Any]]:
    """For each deployment, the settings whose change restarts it."""
    return {
        "ingress": settings.model_dump(mode="json"),
        "media": settings.media.model_dump(mode="json"),
        **{model.name: for_replica(model).model_dump(mode="json") for model in settings.models},
    }


def versions(settings: Settings) -> dict[str, str]:
    """Serve restarts a deployment when its version changes, or its resources or `runtime_env`."""
    code = code_version()
    return {name: f"{code}-{digest(own)}" for name, own in replica_settings(settings).items()}


def interface_of(model: ModelSettings) -> str:
    """Equal for two settings if a request that was prepared under one is right under the other."""
    shared = for_replica(model).model_dump(mode="json", exclude={"resources"})
    shared["engine_args"] = [shared["engine_args"].get(key) for key in SHARED_ENGINE_ARGS]
    return digest(shared)


@cache
def code_version() -> str:
    """From the files themselves, because a checkout's version number outlives many edits."""
    summed = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted(Path(str(files(package))).rglob("*.py")):
            summed.update(path.read_bytes())
    return summed.hexdigest()[:12]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
