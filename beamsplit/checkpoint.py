"""A model's small files: its config, tokenizer and processor, never its weights."""

import importlib
import pkgutil
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, get_args

from llguidance import LLTokenizer

from beamsplit import hub
from beamsplit.errors import ConfigError
from beamsplit.families import OTHER_VIDEO, OTHER_VISION, Family, family_of
from beamsplit.generation import MediaKind
from beamsplit.pooling import Pooling, longest_input, read_pooling, task_of
from beamsplit.settings import ModelSettings

LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
# Formats that no engine reads. Each class has `recognises(config)`, and makes a `Converter`.
FORMATS = ("beamsplit.legacy.llava:OriginalLlava", "beamsplit.legacy.namo:Namo")
# vLLM installs mistral_common. transformers would then read a tekken.json with another tokenizer
# class, which has no chat template and cannot encode a control token from its text.
STANDARD_TOKENIZER = {"mistral_format": False}
_IMPORTING = threading.Lock()


class Converter(Protocol):
    """Gives a checkpoint's files in transformers' format, without or with the weights."""

    family: Family

    def small_files(self) -> Path: ...
    def all_files(self) -> Path: ...


def conversion_for(
    settings: ModelSettings, source: Path, config: dict[str, Any]
) -> Converter | None:
    formats = map(pkgutil.resolve_name, FORMATS)
    return next((f(settings, source, config) for f in formats if f.recognises(config)), None)


class Checkpoint:
    """Construction may download. transformers is imported only for what is asked for."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._source = hub.small_files(settings.source, settings.revision)
        self._config = config = self._read_config()
        self.conversion = conversion_for(settings, self._source, config)
        self.family = self.conversion.family if self.conversion else family_of(config)
        self.task = settings.task or task_of(self._source, config, self.family)
        if self.task not in settings.spec.tasks:
            raise ConfigError(
                f"the task of {settings.source} is {self.task}, which engine {settings.engine!r} "
                "cannot do; choose vllm or transformers, or set the model's `task`"
            )
        if settings.adapters and self.task != "generate":
            raise ConfigError(
                f"the task of {settings.source} is {self.task}, and only a model that generates "
                "takes `adapters`; merge each one into its base instead"
            )

    @property
    def folder(self) -> Path:
        if self.conversion is None:
            return self._source
        _auto_class("AutoProcessor")  # Conversion imports transformers too, without the lock.
        return self.conversion.small_files()

    def weights_folder(self) -> Path:
        """The folder for an engine to load, downloading the weights first if need be."""
        if self.conversion:
            return self.conversion.all_files()
        return hub.all_files(self.settings.source, self.settings.revision)

    def download(self) -> None:
        """Fetch all that the model's engine will read."""
        _ = self.tokenizer_folder
        if self.settings.spec.loads_weights:
            self.weights_folder()

    @cached_property
    def tokenizer_folder(self) -> Path:
        if self.settings.tokenizer and not self.conversion:
            return hub.small_files(self.settings.tokenizer)
        return self.folder

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", self.tokenizer_folder, **STANDARD_TOKENIZER)
        # SmolVLM2's <video> is no token. The model never sees it, but prompts need an id for it.
        missing = set(self.placeholder_tokens.values()) - tokenizer.get_added_vocab().keys()
        if missing:
            tokenizer.add_tokens(sorted(missing), special_tokens=True)
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        return self._load("AutoProcessor", self.folder, **STANDARD_TOKENIZER)

    @cached_property
    def model_config(self) -> Any:
        """transformers' reading of config.json, which fills in the keys that the file omits."""
        return self._load("AutoConfig", self.folder)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return dict(hub.optional_json(self.folder / "generation_config.json"))

    @cached_property
    def pooling(self) -> Pooling:
        """Only for a model that embeds or reranks."""
        try:
            return read_pooling(self._source, self._config, self.family, self.task)
        except ConfigError as error:
            raise ConfigError(f"{self.settings.source} cannot {self.task}: {error}") from None

    @cached_property
    def max_model_len(self) -> int:
        if self.task != "generate":
            text_config, stated = self.model_config.get_text_config(), self.settings.max_model_len
            return longest_input(self.pooling, text_config, self.tokenizer.model_max_length, stated)
        if self.settings.max_model_len:
            return self.settings.max_model_len
        text_config = self.model_config.get_text_config()
        for key in LENGTH_KEYS:
            if length := getattr(text_config, key, None):
                return int(length)
        raise ConfigError(
            f"{self.settings.source} does not state its context length; "
            "set engine_args.max_model_len"
        )

    @cached_property
    def vocab_size(self) -> int:
        return int(self.model_config.get_text_config().vocab_size)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        stated = self.generation_config.get("eos_token_id")
        ids = [*(stated if isinstance(stated, list) else [stated]), self.tokenizer.eos_token_id]
        return frozenset(token_id for token_id in ids if token_id is not None)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Each token's bytes, as grammars and logprobs need them. It takes about a second."""
        from llguidance.hf import from_tokenizer

        size = max(self.vocab_size, len(self.tokenizer))
        return from_tokenizer(self.tokenizer, n_vocab=size, eos_token=sorted(self.eos_token_ids))

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The tokens that are not plain text. Some vocabularies add runs of white space too."""
        added = self.tokenizer.get_added_vocab()
        ids = [token_id for text, token_id in added.items() if text.replace("▁", " ").strip()]
        ids += map(self.placeholder_id, get_args(MediaKind))
        return frozenset(token_id for token_id in ids if token_id is not None)

    @cached_property
    def placeholder_tokens(self) -> dict[MediaKind, str]:
        """The placeholders that the family's record names or, with no record, the processor."""
        source: object = self.family
        if self.family in (OTHER_VISION, OTHER_VIDEO):
            # The model must still answer text. The media tier reports why it takes no images.
            with suppress(Exception):
                source = self.processor
        tokens = {kind: getattr(source, f"{kind}_token", None) for kind in get_args(MediaKind)}
        return {kind: str(token) for kind, token in tokens.items() if token}

    @cached_property
    def video_wrapper(self) -> list[int]:
        """The two tokens around a clip's placeholder, if any. A processor may replace them too."""
        for name in ("video", "vision"):
            keys = (f"{name}_start_token_id", f"{name}_end_token_id")
            if all(getattr(self.model_config, key, None) for key in keys):
                return [getattr(self.model_config, key) for key in keys]
        return []

    def placeholder_id(self, kind: MediaKind) -> int | None:
        """The token that stands for one image or one clip in a prompt."""
        if token := self.placeholder_tokens.get(kind):
            return int(self.tokenizer.convert_tokens_to_ids(token))
        for key in (f"{kind}_token_id", f"{kind}_token_index"):
            if (token_id := getattr(self.model_config, key, None)) is not None:
                return int(token_id)
        return None

    def _load(self, name: str, folder: Path, **options: Any) -> Any:
        trusted = self.settings.trust_remote_code
        return _auto_class(name).from_pretrained(folder, trust_remote_code=trusted, **options)

    def _read_config(self) -> Any:
        source = self.settings.source
        if (self._source / "config.json").exists():
            return hub.read_json(self._source / "config.json")
        if (self._source / "adapter_config.json").exists():
            raise ConfigError(
                f"{source} holds only a LoRA adapter. List it under its base model's `adapters`, "
                "or merge the two with peft's `merge_and_unload()` and serve the result "
                "(docs/configuration.md has the script)"
            )
        raise ConfigError(f"{source} has no config.json; `source` must be a transformers model")


def _auto_class(name: str) -> Any:
    # transformers replaces its own module while it is imported, which a second thread can miss.
    with _IMPORTING:
        return getattr(importlib.import_module("transformers"), name)
