"""Converts a checkpoint of a format that no engine reads, once, into a cache.

The small files and the weights are separate steps, because the ingress needs only the first.
"""

import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants

from beamsplit import hub
from beamsplit.errors import ConfigError, quote
from beamsplit.families import Family
from beamsplit.legacy.shards import Shard, read_shards, write_shards
from beamsplit.settings import ModelSettings

# Raise it when a conversion's output changes, so that older ones are not used.
FORMAT = 1


class Conversion(ABC):
    """Converts one checkpoint. Its constructor only checks the config, and downloads nothing."""

    family: Family

    def __init__(self, settings: ModelSettings, source: Path, config: dict[str, Any]) -> None:
        self.settings, self.source, self.config = settings, source, config

    def convert_small_files(self) -> Path:
        return self._build("files", self._write_small_files)

    def convert_all_files(self) -> Path:
        return self._build("weights", self._write_all_files)

    @abstractmethod
    def _write_small_files(self, folder: Path) -> None: ...

    @abstractmethod
    def _convert_shards(self, converted: dict[str, Any]) -> Iterator[Shard]:
        """Yields the weights under their new names. `converted` is the new config.json."""

    def _list_inputs(self) -> list[Path]:
        """Lists every folder that the result depends on."""
        return [self.source, self._tokenizer_folder]

    def _read_source_shards(self, source: str, folder: Path) -> Iterator[Shard]:
        # A snapshot is named after its commit, so these weights match the small files.
        return read_shards(hub.fetch_all_files(source, revision=folder.name))

    def _load_tokenizer(self, text_config: Any) -> Any:
        from transformers import AutoTokenizer

        folder, trusted = self._tokenizer_folder, self.settings.trust_remote_code
        return AutoTokenizer.from_pretrained(
            folder, config=text_config, trust_remote_code=trusted, mistral_format=False
        )

    def _require(self, key: str, value: object, *known: object) -> None:
        if value not in known:
            raise ConfigError(
                f"{self.settings.source} cannot be converted: its {key} is {quote(value)}, "
                f"and only {' or '.join(map(repr, known))} is supported"
            )

    @cached_property
    def _tokenizer_folder(self) -> Path:
        tokenizer, revision = self.settings.tokenizer, self.settings.tokenizer_revision
        return hub.fetch_small_files(tokenizer, revision) if tokenizer else self.source

    @cached_property
    def _home(self) -> Path:
        versions = json.dumps([FORMAT, *map(_read_version, self._list_inputs())])
        key = hashlib.sha256(versions.encode()).hexdigest()[:20]
        return Path(constants.HF_ASSETS_CACHE) / "beamsplit" / key

    def _write_all_files(self, folder: Path) -> None:
        shutil.copytree(self.convert_small_files(), folder, dirs_exist_ok=True)
        write_shards(
            self._convert_shards(json.loads((folder / "config.json").read_bytes())), folder
        )

    def _build(self, name: str, write: Callable[[Path], None]) -> Path:
        """Builds the folder once. It gets its final name only when it is complete."""
        folder, draft = self._home / name, self._home / f"{name}.draft"
        if folder.exists():
            return folder
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            with FileLock(self._home / f"{name}.lock"):
                if not folder.exists():
                    _publish(write, draft, folder)
        except (hub.HubOutage, hub.DiskFullError):
            raise
        except OSError as error:
            kind = hub.DiskFullError if hub.is_disk_full(error) else ConfigError
            raise kind(
                f"{self.settings.source} could not be converted into {self._home}: {error}. "
                "HF_ASSETS_CACHE sets that folder"
            ) from error
        return folder


def _publish(write: Callable[[Path], None], draft: Path, folder: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)  # A killed process may have left one.
    draft.mkdir()
    try:
        write(draft)
        for path in filter(Path.is_file, draft.iterdir()):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Otherwise a power cut could leave empty files.
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _read_version(folder: Path) -> object:
    """Gives a value that changes whenever the folder's content does."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.name
    stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file()}
    return str(folder), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
