"""A model's small files: its config, tokenizer and processor, never its weights."""

import importlib
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, get_args

from llguidance import LLTokenizer

from beamsplit import hub
from beamsplit.checkpoints import sampling, tasks, tokenizer_config
from beamsplit.checkpoints.ignored import describe_ignored
from beamsplit.checkpoints.modules import WEIGHT_FILES
from beamsplit.checkpoints.pooling import Pooling, find_longest_input, read_pooling
from beamsplit.checkpoints.renderers import CodedTemplate, find_coded_template
from beamsplit.checkpoints.tokenizer import convert_to_rust, load_tekken, needs_tekken
from beamsplit.errors import ConfigError
from beamsplit.families import OTHER_VIDEO, OTHER_VISION, TEXT, Family, family_of
from beamsplit.generation import MediaKind
from beamsplit.settings import ModelSettings, SamplingDefaults

LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
# Formats that no engine reads. Each class has `recognises(config)`, and makes a `Converter`.
FORMATS = ("beamsplit.legacy.llava:OriginalLlava", "beamsplit.legacy.namo:Namo")
# vLLM installs mistral_common. transformers would then read a tekken.json with another tokenizer
# class, which has no chat template and cannot encode a control token from its text.
STANDARD_TOKENIZER = {"mistral_format": False}
NOT_TRUSTED = "its own code runs only if you set the model's trust_remote_code"
NO_RUST_TOKENIZER = (
    "its tokenizer is written in Python, and could not be converted; set the model's `tokenizer` "
    "to a folder that has its tokenizer.json"
)
PARTS = ("text_config", "vision_config")
# What Mistral's params.json leaves unsaid.
MISTRAL_DEFAULTS = {"architectures": ["MistralForCausalLM"], "max_position_embeddings": 128_000}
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
        self.architectures = tasks.list_architectures(config)
        self.is_text_only = self._lacks_processor_files()
        """Whether it takes images only through Mistral's own library, and so takes none here."""
        if self.is_text_only:
            self.family = TEXT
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
        """Fetches all that the model's engine will read, unless it could not serve the model."""
        _ = self.tokenizer_folder
        if self.settings.spec.loads_weights:
            self.require_runnable()
            self.weights_folder()
            self.draft_folder()

    def draft_folder(self) -> Path | None:
        """Returns the folder of the model that drafts for this one, downloading it if need be."""
        draft = self.settings.draft
        return hub.fetch_all_files(*draft) if draft else None

    def require_runnable(self) -> None:
        """Refuses a generator that a built-in engine would fail on. It reads no weights."""
        settings = self.settings
        if self.task != "generate" or self.conversion or not settings.spec.check_checkpoint:
            return
        try:
            problem = pkgutil.resolve_name(settings.spec.check_checkpoint)(self)
            if not (problem or hasattr(self.tokenizer, "backend_tokenizer")):
                problem = NO_RUST_TOKENIZER
            _ = problem or settings.chat_template or self.coded_template
        except hub.HubOutage:
            raise
        except (ImportError, OSError, ValueError) as error:
            problem = NOT_TRUSTED if "trust_remote_code" in str(error) else str(error)
        if problem:
            raise ConfigError(f"{settings.source} cannot be served: {problem}")

    @cached_property
    def has_transformers_code(self) -> bool:
        """Whether transformers has the model's classes, or may load the checkpoint's own."""
        if self.is_mistral_format:
            return False
        is_own = self.settings.trust_remote_code and "auto_map" in self._config
        return is_own or self._config.get("model_type") in _find_auto_class("CONFIG_MAPPING")

    @property
    def is_mistral_format(self) -> bool:
        return not (self._source / "config.json").exists()

    @cached_property
    def tokenizer_folder(self) -> Path:
        if self.settings.tokenizer and not self.conversion:
            return hub.fetch_small_files(self.settings.tokenizer, self.settings.tokenizer_revision)
        return self.folder

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._stated_tokenizer
        if self.task == "generate" and not hasattr(tokenizer, "backend_tokenizer"):
            tokenizer = convert_to_rust(tokenizer, self.tokenizer_folder) or tokenizer
        # SmolVLM2's <video> is no token. The model never sees it, but prompts need an id for it.
        missing = set(self.placeholder_tokens.values()) - tokenizer.get_added_vocab().keys()
        if missing:
            tokenizer.add_tokens(sorted(missing), special_tokens=True)
        tokenizer_config.apply(tokenizer, self._tokenizer_config, self.task)
        return tokenizer

    @cached_property
    def engine_tokenizer_folder(self) -> Path:
        """Where an engine that loads its own tokenizer finds `tokenizer`, converted if need be."""
        folder = self.tokenizer_folder
        is_converted = self.task == "generate" and self.tokenizer is not self._stated_tokenizer
        if not (is_converted or needs_tekken(folder)):
            return folder
        self._converted = TemporaryDirectory(prefix="beamsplit-tokenizer-")
        self.tokenizer.save_pretrained(self._converted.name)
        return Path(self._converted.name)

    @cached_property
    def coded_template(self) -> CodedTemplate | None:
        return find_coded_template(self.architectures, self._stated_tokenizer)

    @cached_property
    def processor(self) -> Any:
        return self._load("AutoProcessor", self.folder, **STANDARD_TOKENIZER)

    @cached_property
    def model_config(self) -> Any:
        """transformers' reading of config.json, which fills in the keys that the file omits."""
        if self.conversion or self.has_transformers_code:
            return self._load("AutoConfig", self.folder)
        # The engine has its own classes for this model, and the file's keys must do.
        plain = _find_auto_class("PreTrainedConfig")
        parts = {key: plain(**self._config[key]) for key in PARTS if self._config.get(key)}
        return plain(**self._config | parts)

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
        _, stated = sampling.read_generation_config(self.folder)
        ids = [*sampling.list_end_tokens(stated), self.tokenizer.eos_token_id]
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
        if self.is_text_only:
            yield "it takes only text here: for images, use a copy in transformers' format"
        if (self._source / "adapter_config.json").exists():
            yield "its adapter_config.json is ignored: list the adapter under `adapters`"

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        stated = dict(hub.read_optional_json(self.tokenizer_folder / tokenizer_config.FILE))
        return stated if self.task == "generate" else {**stated, **self.pooling.tokenizer_options}

    @cached_property
    def _stated_tokenizer(self) -> Any:
        folder, config = self.tokenizer_folder, {}
        if needs_tekken(folder):
            _find_auto_class("TokenizersBackend")
            return load_tekken(folder)
        if not (self.conversion or self.has_transformers_code):
            config = {"config": self.model_config}
        return self._load("AutoTokenizer", folder, **STANDARD_TOKENIZER, **config)

    def _lacks_processor_files(self) -> bool:
        takes_images = self.family.images or "vision_encoder" in self._config
        has_processor = any(self._source.glob("*processor_config.json"))
        is_ours = needs_tekken(self._source) and not has_processor
        return takes_images and (is_ours or self.is_mistral_format)

    def _load(self, name: str, folder: Path, **options: Any) -> Any:
        trusted = self.settings.trust_remote_code
        return _find_auto_class(name).from_pretrained(folder, trust_remote_code=trusted, **options)

    def _read_config(self) -> Any:
        source = self.settings.source
        if (self._source / "config.json").exists():
            return hub.read_json(self._source / "config.json")
        if (self._source / "params.json").exists() and needs_tekken(self._source):
            return MISTRAL_DEFAULTS | hub.read_json(self._source / "params.json")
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
