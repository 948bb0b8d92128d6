"""From a model's `source` to a folder on this machine."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import disable_progress_bars

from beamsplit.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
# Repositories often hold the same weights again for other runtimes.
OTHER_RUNTIMES = ["onnx/*", "original/*", "runs/*", "consolidated*"]


def small_files(source: str, revision: str | None = None) -> Path:
    with disable_progress_bars():
        return _folder(source, revision, SMALL_FILES)


def all_files(source: str, revision: str | None = None) -> Path:
    folder = _folder(source, revision, [*SMALL_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = _folder(source, revision, ["pytorch_model*.bin"])
    return folder


def _folder(source: str, revision: str | None, patterns: list[str]) -> Path:
    if (local := Path(source).expanduser()).is_dir():
        return local.resolve()
    try:
        folder = snapshot_download(
            source, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_RUNTIMES
        )
    except HFValidationError:
        raise ConfigError(
            f"{source!r} is neither a folder on this machine nor a hub id such as 'org/model'"
        ) from None
    return Path(folder)
