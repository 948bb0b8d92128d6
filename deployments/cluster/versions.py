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
INGRESS_ONLY: dict[str, Any] = {
    "aliases": (),
    "chat_template": None,
    "chat_template_kwargs": {},
    "truncate": None,
    "tool_format": None,
    "sampling": SamplingDefaults(),
}
# The ingress and the media tier read these too. The other `engine_args` only tune the engine.
SHARED_ENGINE_ARGS = ("max_model_len", "mm_processor_kwargs")


def strip_ingress_settings(model: ModelSettings) -> ModelSettings:
    """Resets the settings that only the ingress reads, so that editing one restarts no model."""
    media = model.media.model_copy(update={"image_history": False})
    return model.model_copy(update={**INGRESS_ONLY, "media": media})


def split_settings(settings: Settings) -> dict[str, dict[str, Any]]:
    """Returns, for each deployment, the settings whose change restarts it."""
    return {
        "ingress": settings.model_dump(mode="json"),
        "media": settings.media.model_dump(mode="json"),
        **{model.name: _dump_fixed_settings(model) for model in settings.models},
    }


def _dump_fixed_settings(model: ModelSettings) -> dict[str, Any]:
    """Lists what a replica reads only as it starts. Adapters come and go while it runs."""
    fixed = strip_ingress_settings(model).model_dump(mode="json")
    return fixed | {"adapters": model.starts_with_lora}


def hash_versions(settings: Settings) -> dict[str, str]:
    """Returns each deployment's version. Serve restarts a deployment when that changes."""
    code = hash_code()
    return {name: f"{code}-{digest(own)}" for name, own in split_settings(settings).items()}


def hash_interface(model: ModelSettings) -> str:
    """Hashes the settings on which an ingress and a replica must agree to share a request."""
    own = ("resources", "hang_timeout_s", "max_hold_s")
    shared = {key: value for key, value in _dump_fixed_settings(model).items() if key not in own}
    shared["engine_args"] = [shared["engine_args"].get(key) for key in SHARED_ENGINE_ARGS]
    return digest(shared)


@cache
def hash_code() -> str:
    """Hashes the source files, since a checkout keeps its version number through many edits."""
    summed = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted(Path(str(files(package))).rglob("*.py")):
            summed.update(path.read_bytes())
    return summed.hexdigest()[:12]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
