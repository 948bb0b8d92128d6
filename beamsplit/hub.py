"""From a model's `source` to a folder on this machine."""

import errno
import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    is_offline_mode,
    resolve_revision,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils._paths import filter_repo_objects
from huggingface_hub.utils.tqdm import disable_progress_bars

from beamsplit.checkpoints import buckets
from beamsplit.errors import ConfigError

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
# Repositories often hold the same weights again for other runtimes.
OTHER_RUNTIMES = ["onnx/*", "original/*", "runs/*", "consolidated*"]
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
REFUSALS = (401, 403, 404)


class HubOutage(OSError):
    """The hub did not answer; it may later."""


class DiskFullError(OSError):
    """The model cache has no room; it may later."""


class LikelyMistake(ConfigError):
    """Probably the operator must act, but it can pass, as when a volume is mounted late."""


def is_folder(source: str) -> bool:
    return Path(source).expanduser().is_dir()


def is_here(source: str, revision: str | None = None, config: str = "config.json") -> bool:
    """Whether the source is a folder on this machine, or its config is in the model cache."""
    if is_folder(source):
        return True
    if buckets.is_bucket(source):
        return buckets.has_file(source, revision, config)
    try:
        return isinstance(try_to_load_from_cache(source, config, revision=revision), str)
    except HFValidationError:
        return False


def fetch_small_files(source: str, revision: str | None = None) -> Path:
    with disable_progress_bars():
        return fetch_files(source, revision, SMALL_FILES)


def fetch_all_files(source: str, revision: str | None = None) -> Path:
    folder = fetch_files(source, revision, [*SMALL_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        folder = fetch_files(source, revision, ["pytorch_model*.bin"])
    if (folder / "params.json").exists() and not any(map(any, map(folder.glob, WEIGHTS))):
        folder = fetch_files(source, revision, ["consolidated*"], ignored=[])
    return folder


def fetch_files(
    source: str, revision: str | None, patterns: list[str], ignored: list[str] = OTHER_RUNTIMES
) -> Path:
    """Adds the source's files that match `patterns` to its folder, and returns that folder."""
    if (local := Path(source).expanduser()).is_dir():
        return local.resolve()
    try:
        if buckets.is_bucket(source):
            choose = partial(filter_repo_objects, allow_patterns=patterns, ignore_patterns=ignored)
            return buckets.fetch(source, revision, choose)
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        )
    except Exception as error:
        raise _explain(error, source) from error


def resolve_commit(source: str, revision: str | None) -> str:
    """Returns the commit that a branch or tag names, or last named if the hub is down."""
    try:
        if buckets.is_bucket(source):
            return revision or buckets.resolve_revision(source)
        return resolve_revision(source, revision=revision).resolved
    except Exception as error:
        raise _explain(error, source) from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error


def read_optional_json(path: Path) -> Any:
    return read_json(path) if path.exists() else {}


def _explain_bucket(error: Exception, source: str) -> Exception:
    if isinstance(error, ConfigError):
        return error
    reason = str(error).partition("\n")[0]
    if isinstance(error, FileNotFoundError) or re.search(r"\b40[0134]\b|NoSuchBucket", reason):
        return LikelyMistake(
            f"{source} cannot be read: {reason[:500]}. Check `source`, and the node's credentials"
        )
    return HubOutage(f"could not download {source}: {reason}")


def _explain(error: Exception, source: str) -> Exception:
    if isinstance(error, HFValidationError):
        return LikelyMistake(
            f"{source!r} is neither a folder on this machine nor a hub id such as 'org/model'"
        )
    if is_disk_full(error):
        return DiskFullError(
            f"the disk that holds {constants.HF_HUB_CACHE} is full, so {source} cannot be "
            "downloaded; free some room, or set HF_HOME to a folder on a larger disk"
        )
    if buckets.is_bucket(source):
        return _explain_bucket(error, source)
    if is_offline_mode():
        return LikelyMistake(
            f"{source} is not in the model cache and HF_HUB_OFFLINE is set; "
            "run `beamsplit download` where the hub can be reached"
        )
    for cause in (error, error.__cause__):
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in REFUSALS:
            return LikelyMistake(
                f"the hub refused {source} ({cause.response.status_code}); check `source` and "
                "`revision`, and set HF_TOKEN if the model is private or gated"
            )
    return HubOutage(f"could not download {source}: {type(error).__name__}: {error}")


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a full disk caused the error.

    It reads the message, since the hub's Rust downloader raises errors that have no number."""
    words = [os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)]
    return error is not None and (
        any(each in str(error) for each in words) or is_disk_full(error.__cause__)
    )
