"""A model's small files: its config, tokenizer and processor, never its weights."""

import importlib
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, get_args

from llguidance import LLTokenizer

from beamsplit import hub
from beamsplit.checkpoints import sampling, tasks, tokenizer_config
from beamsplit.checkpoints.ignored import describe_ignored
from beamsplit.checkpoints.modules import WEIGHT_FILES
from beamsplit.checkpoints.pooling import Pooling, find_longest_input, read_pooling
from beamsplit.errors import ConfigError
from beamsplit.families import OTHER_VIDEO, OTHER_VISION, Family, family_of
from beamsplit.generation import MediaKind
from beamsplit.settings import ModelSettings, SamplingDefaults

LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
# Formats that no engine reads. Each class has `recognises(config)`, and makes a `Converter`.
FORMATS = ("beamsplit.legacy.llava:OriginalLlava", "beamsplit.legacy.namo:Namo")
# vLLM installs mistral_common. transformers would then read a tekken.json with another tokenizer
# class, which has no chat template and cannot encode a control token from its text.
STANDARD_TOKENIZER = {"mistral_format": False}
NOT_TRUSTED = "its own code runs only if you set the model's trust_remote_code"
_IMPORTING = threading.Lock()


class Converter(Protocol):
    """Gives a checkpoint's files in transformers' format, without or with the weights."""

    family: Family

    def convert_small_files(self) -> Path: ...
    def convert_all_files(self) -> Path: ...


def conversion_for(
    settings: ModelSettings, source: Path, config: dict[str, Any]
) -> Converter | None:
    formats = map(pkgutil.resolve_name, FORMATS)
    return next((f(settings, source, config) for f in formats if f.recognises(config)), None)


class Checkpoint:
    """A model's files, and what is read from them.

    Construction may download. transformers is imported only for what is asked for."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self._source = hub.fetch_small_files(settings.source, settings.revision)
        self._config = config = self._read_config()
        self.conversion = conversion_for(settings, self._source, config)
        self.family = self.conversion.family if self.conversion else family_of(config)
        self.task = settings.task or tasks.detect_task(
            settings.source, self._source, config, self.family
        )
        if not self.conversion:
            tasks.require_servable(settings, config, self.task, _is_in_transformers)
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
        if settings.truncate and self.task == "generate":
            raise ConfigError(
                f"{settings.source} generates, and `truncate` is for a model that embeds or "
                "reranks; remove it, and send truncate_prompt_tokens in a request"
            )

    @property
    def folder(self) -> Path:
        if self.conversion is None:
            return self._source
        _find_auto_class("AutoProcessor")  # Conversion imports transformers too, without the lock.
        return self.conversion.convert_small_files()

    def weights_folder(self) -> Path:
        """Returns the folder for an engine to load, downloading the weights first if need be."""
        if self.conversion:
            return self.conversion.convert_all_files()
        source, revision = self.settings.source, self.settings.revision
        folder = hub.fetch_all_files(source, revision)
        safe, pickled = WEIGHT_FILES
        for layer in () if self.task == "generate" else self.pooling.layers:
            if not (folder / layer.path / safe).exists():
                hub.fetch_files(source, revision, [f"{layer.path}/{pickled}"])
        return folder

    def download(self) -> None:
        """Fetches all that the model's engine will read."""
        _ = self.tokenizer_folder
        if self.settings.spec.loads_weights:
            self.weights_folder()

    @cached_property
    def tokenizer_folder(self) -> Path:
        if self.settings.tokenizer and not self.conversion:
            return hub.fetch_small_files(self.settings.tokenizer, self.settings.tokenizer_revision)
        return self.folder

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load("AutoTokenizer", self.tokenizer_folder, **STANDARD_TOKENIZER)
        # SmolVLM2's <video> is no token. The model never sees it, but prompts need an id for it.
        missing = set(self.placeholder_tokens.values()) - tokenizer.get_added_vocab().keys()
        if missing:
            tokenizer.add_tokens(sorted(missing), special_tokens=True)
        tokenizer_config.apply(tokenizer, self._tokenizer_config, self.task)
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
        return sampling.read_generation_config(self.folder)[1]

    @cached_property
    def defaults(self) -> sampling.Defaults:
        """The sampling defaults. Only for a model that generates."""
        return sampling.read_defaults(self.folder, self.settings, self.family, self.vocab_size)

    @cached_property
    def pooling(self) -> Pooling:
        """How outputs are pooled. Only for a model that embeds or reranks."""
        try:
            return read_pooling(self._source, self._config, self.family, self.task)
        except ConfigError as error:
            raise ConfigError(f"{self.settings.source} cannot {self.task}: {error}") from None

    @cached_property
    def max_model_len(self) -> int:
        if self.task != "generate":
            text_config, stated = self.model_config.get_text_config(), self.settings.max_model_len
            return find_longest_input(
                self.pooling, text_config, self.tokenizer.model_max_length, stated
            )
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
        ids = [*sampling.list_end_tokens(self.generation_config), self.tokenizer.eos_token_id]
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
        """Returns the token that stands for one image or one clip in a prompt."""
        if token := self.placeholder_tokens.get(kind):
            return int(self.tokenizer.convert_tokens_to_ids(token))
        for key in (f"{kind}_token_id", f"{kind}_token_index"):
            if (token_id := getattr(self.model_config, key, None)) is not None:
                return int(token_id)
        return None

    @cached_property
    def answer_ids(self) -> tuple[int, ...]:
        """The tokens of `Pooling.answers`."""
        answers, vocabulary = self.pooling.answers, self.tokenizer.get_vocab()
        ids = tuple(vocabulary.get(a, -1) if isinstance(a, str) else a for a in answers)
        if not all(0 <= token_id < self.vocab_size for token_id in ids):
            raise ConfigError(
                f"{self.settings.source} cannot rerank: it answers with the tokens "
                f"{' and '.join(map(repr, answers))}, which its vocabulary lacks"
            )
        return ids

    @property
    def is_qwen3_reranker(self) -> bool:
        return tasks.is_qwen3_reranker(self.settings.source, self._config)

    def name_ignored(self) -> Iterator[str]:
        """Gives a sentence for each thing that the model's files or settings ask for and do not
        get."""
        settings, stated = self.settings, self._tokenizer_config
        if self.task == "generate":
            yield from self.defaults.ignored
        else:
            yield from self.pooling.ignored
            if settings.sampling != SamplingDefaults():
                yield f"`sampling` is ignored: the model's task is {self.task}"
        # An operator who states the context has chosen it.
        context = 0 if settings.max_model_len else self.max_model_len
        yield from tokenizer_config.name_ignored(self.tokenizer, stated, self.task, context)
        if self.conversion:
            return
        for file, keys in (("config.json", self._config), (tokenizer_config.FILE, stated)):
            if keys.get("auto_map") and not settings.trust_remote_code:
                yield describe_ignored(file, "auto_map", keys["auto_map"], NOT_TRUSTED)
        if (self._source / "adapter_config.json").exists():
            yield "its adapter_config.json is ignored: list the adapter under `adapters`"

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        stated = dict(hub.read_optional_json(self.tokenizer_folder / tokenizer_config.FILE))
        return stated if self.task == "generate" else {**stated, **self.pooling.tokenizer_options}

    def _load(self, name: str, folder: Path, **options: Any) -> Any:
        trusted = self.settings.trust_remote_code
        return _find_auto_class(name).from_pretrained(folder, trust_remote_code=trusted, **options)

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


def _is_in_transformers(name: str) -> bool:
    with _IMPORTING:
        return name in dir(importlib.import_module("transformers"))


def _find_auto_class(name: str) -> Any:
    # transformers replaces its own module while it is imported, which a second thread can miss.
    with _IMPORTING:
        return getattr(importlib.import_module("transformers"), name)
