"""From a model's `source` to a folder on this machine."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import disable_progress_bars

from beamsplit.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
# Repositories often hold the same weights again for other runtimes.
OTHER_RUNTIMES = ["onnx/*", "original/*", "runs/*", "consolidated*"]
REFUSALS = (401, 403, 404)


class HubOutage(OSError):
    """The hub did not answer; it may later."""


def is_here(source: str, revision: str | None = None, config: str = "config.json") -> bool:
    """Whether the source is a folder on this machine, or its config is in the model cache."""
    if Path(source).expanduser().is_dir():
        return True
    try:
        return isinstance(try_to_load_from_cache(source, config, revision=revision), str)
    except HFValidationError:
        return False


def small_files(source: str, revision: str | None = None) -> Path:
    with disable_progress_bars():
        return _folder(source, revision, SMALL_FILES)


def all_files(source: str, revision: str | None = None) -> Path:
    folder = _folder(source, revision, [*SMALL_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = _folder(source, revision, ["pytorch_model*.bin"])
    return folder


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error


def optional_json(path: Path) -> Any:
    return read_json(path) if path.exists() else {}


def _folder(source: str, revision: str | None, patterns: list[str]) -> Path:
    if (local := Path(source).expanduser()).is_dir():
        return local.resolve()
    try:
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_RUNTIMES
            )
        )
    except HFValidationError:
        raise ConfigError(
            f"{source!r} is neither a folder on this machine nor a hub id such as 'org/model'"
        ) from None
    except Exception as error:
        raise _explained(error, source) from error


def _explained(error: Exception, source: str) -> Exception:
    if is_offline_mode():
        return ConfigError(
            f"{source} is not in the model cache and HF_HUB_OFFLINE is set; "
            "run `beamsplit download` where the hub can be reached"
        )
    for cause in (error, error.__cause__):
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in REFUSALS:
            return ConfigError(
                f"the hub refused {source} ({cause.response.status_code}); check `source` and "
                "`revision`, and set HF_TOKEN if the model is private or gated"
            )
    return HubOutage(f"could not download {source}: {type(error).__name__}: {error}")
