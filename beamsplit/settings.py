"""The `args` of a Serve config, typed. docs/configuration.md describes every key."""

import difflib
import ipaddress
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from beamsplit.capabilities import BUILT_IN_ENGINES, EngineSpec, Task, engine_spec
from beamsplit.errors import ConfigError, quoted

MIB = 1024 * 1024
# vLLM's spellings of "the longest context that fits", which is also what an unset length means.
AUTO_LENGTHS = ("auto", -1, "-1")
PARALLEL_SIZES = tuple(
    f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "prefill_context")
)
RESERVED_NAMES = ("ingress", "media", "auto")
REDIS_URL = r"rediss?://([^/?#]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\d*)?(\?.*)?"

ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")]
ToolFormat = Literal[
    "functionary-v2",
    "functionary-v2.5",
    "functionary-v3",
    "functionary-v3.1",
    "hermes",
    "llama3",
    "mistral",
    "generic",
]


def suggestion(word: str, known: list[str], otherwise: str = "") -> str:
    near = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {near[0]!r}?" if near else otherwise or f"use one of: {', '.join(known)}"


class Section(BaseModel):
    """A block of settings that refuses a key it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                hint = suggestion(str(key), list(cls.model_fields))
                raise ValueError(f"unknown key {key!r}; {hint}")
        # YAML reads a key with nothing after it as null.
        return {key: value for key, value in values.items() if value is not None}


class Resources(Section):
    """What one replica reserves from Ray."""

    cpus: float = Field(default=1, ge=0)
    memory_bytes: PositiveInt | None = None
    node_labels: dict[str, str] = {}


class ModelResources(Resources):
    gpus: float | None = Field(default=None, ge=0)
    accelerator_type: str | None = None


class SamplingDefaults(Section):
    """Used where a request is silent. They override the checkpoint's own."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    repetition_penalty: PositiveFloat | None = None
    max_tokens: PositiveInt | None = None


class ImageHistory(Section):
    """How the older images of a long session are shrunk, and then replaced with a note."""

    full: PositiveInt = 4
    """How many of the newest images are always left as they are."""
    small: int = Field(default=16, ge=0)
    """How many before those are kept at low detail."""
    step: PositiveInt = 8
    """How many images are shrunk, and replaced, at once."""

    @property
    def most_images(self) -> int:
        return self.small + self.full + self.step - 1

    def check_within(self, max_images: int) -> None:
        if self.most_images > max_images:
            raise ValueError(
                f"image_history keeps up to {self.most_images} images (full + small + step - 1), "
                f"but the model's max_images is {max_images}; lower one of the three"
            )


class MediaBudget(Section):
    """How much of one model's context images and video may take."""

    max_image_tokens: PositiveInt | None = None
    max_video_tokens: PositiveInt = 8192
    max_images: int = Field(default=64, ge=0)
    max_videos: int = Field(default=4, ge=0)
    max_frames: PositiveInt = 64
    fps: PositiveFloat = 2.0
    cache_bytes: int = Field(default=512 * MIB, ge=0)
    """The pixels that each of the model's replicas keeps, so that they are sent only once."""
    image_history: ImageHistory | bool = False

    @field_validator("image_history", mode="before")
    @classmethod
    def _history_fits(cls, stated: Any, info: ValidationInfo) -> Any:
        if stated is False:
            return stated
        history = ImageHistory.model_validate({} if stated is True else stated)
        history.check_within(info.data.get("max_images", history.most_images))
        return history


class EngineArgs(BaseModel):
    """The `engine_args` that Beamsplit reads too. The rest go to the engine as they are."""

    model_config = ConfigDict(extra="allow")

    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt | None = None
    tensor_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    data_parallel_size: PositiveInt = 1
    prefill_context_parallel_size: PositiveInt = 1
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)


class AdapterSettings(Section):
    """A LoRA adapter. Clients choose it as a model, and its base's replicas serve it."""

    name: ModelName
    source: Annotated[str, Field(min_length=1)]
    revision: str | None = None


class ModelSettings(Section):
    name: ModelName
    source: Annotated[str, Field(min_length=1)]
    engine: str = "vllm"
    task: Task | None = None
    """None leaves it to the checkpoint's files."""
    adapters: tuple[AdapterSettings, ...] = ()
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    aliases: tuple[str, ...] = ()
    tool_format: ToolFormat | None = None
    trust_remote_code: bool = False
    engine_args: dict[str, Any] = {}
    resources: ModelResources = ModelResources()
    sampling: SamplingDefaults = SamplingDefaults()
    media: MediaBudget = MediaBudget()

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, engine: str) -> str:
        if engine not in BUILT_IN_ENGINES and not re.fullmatch(r"[\w.]+:\w+", engine):
            hint = suggestion(engine, [*BUILT_IN_ENGINES, "module:Class"])
            raise ValueError(f"unknown engine {engine!r}; {hint}")
        return engine

    @field_validator("engine_args")
    @classmethod
    def _typed_engine_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if args.get("max_model_len") in AUTO_LENGTHS:
            args = args | {"max_model_len": None}
        schema = engine_spec(info.data.get("engine", "")).arguments or EngineArgs
        return schema.model_validate(args).model_dump(exclude_unset=True, exclude_none=True)

    @model_validator(mode="after")
    def _adaptable(self) -> Self:
        if self.adapters and not self.spec.takes_adapters:
            raise ValueError(f"engine {self.engine!r} takes no adapters; use vllm or transformers")
        return self

    @model_validator(mode="after")
    def _placeable(self) -> Self:
        if self.gpus > 1 and not float(self.gpus).is_integer():
            raise ValueError(f"resources.gpus is {self.gpus:g}; above 1 it must be a whole number")
        if self.shards > 1 and self.gpus not in (0, self.shards):
            sizes = " times ".join(key for key in PARALLEL_SIZES if key in self.engine_args)
            raise ValueError(
                f"resources.gpus is {self.gpus:g} but {sizes} is {self.shards}; "
                "remove resources.gpus"
            )
        return self

    @property
    def names(self) -> tuple[str, ...]:
        """What clients may call it and its adapters."""
        return (self.name, *self.aliases, *(adapter.name for adapter in self.adapters))

    @property
    def spec(self) -> EngineSpec:
        return engine_spec(self.engine)

    @property
    def shards(self) -> int:
        return math.prod(int(self.engine_args.get(key, 1)) for key in PARALLEL_SIZES)

    @property
    def gpus(self) -> float:
        if self.resources.gpus is not None:
            return self.resources.gpus
        return self.shards if self.spec.reserves_gpus else 0

    @property
    def max_model_len(self) -> int | None:
        length: int | None = self.engine_args.get("max_model_len")
        return length


class FetchSettings(Section):
    enabled: bool = True
    allow: tuple[str, ...] = ()
    """Host names and networks that may be fetched although they are not public."""
    timeout_s: PositiveFloat = 15
    max_redirects: int = Field(default=5, ge=0)

    @field_validator("allow")
    @classmethod
    def _hosts_or_networks(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for entry in entries:
            try:
                ipaddress.ip_network(entry, strict=False)
            except ValueError:
                if not re.fullmatch(r"[\w.-]+", entry):
                    raise ValueError(
                        f"{entry!r} is neither a host name nor a network such as 10.0.0.0/8"
                    ) from None
        return entries


class DocumentSettings(Section):
    max_bytes: PositiveInt = 64 * MIB
    max_pages: PositiveInt = 1000
    max_characters: PositiveInt = 4_000_000
    """Of text, in all the files of a request."""
    max_files: int = Field(default=64, ge=0)
    processes: PositiveInt = 2
    """How many PDFs a replica works on at once, each in a process of its own."""
    memory_bytes: int = Field(default=1024 * MIB, ge=128 * MIB)
    timeout_s: PositiveFloat = 60


class MediaSettings(Section):
    resources: Resources = Resources()
    fetch: FetchSettings = FetchSettings()
    documents: DocumentSettings = DocumentSettings()
    allowed_folders: tuple[Path, ...] = ()
    max_image_bytes: PositiveInt = 64 * MIB
    max_video_bytes: PositiveInt = 1024 * MIB
    max_pixels: PositiveInt = 120_000_000
    max_listed_frames: PositiveInt = 768
    max_video_s: PositiveFloat = 3 * 3600
    video_timeout_s: PositiveFloat = 60
    decode_threads: PositiveInt = 4
    decode_memory_bytes: PositiveInt = 1024 * MIB
    cache_bytes: int = Field(default=512 * MIB, ge=0)
    url_cache_s: float = Field(default=60, ge=0)


class GrammarSettings(Section):
    """What compiling the grammar for one request's tools and format may cost."""

    workers: PositiveInt = 2
    cpu_s: float = Field(default=20, gt=0, le=3600)
    memory_bytes: PositiveInt = 512 * MIB


class IngressSettings(Section):
    resources: Resources = Resources()
    max_body_bytes: PositiveInt = 256 * MIB
    max_body_values: PositiveInt = 2_000_000
    max_body_containers: PositiveInt = 200_000
    body_memory_bytes: PositiveInt = 640 * MIB
    body_timeout_s: PositiveFloat = 60
    max_prompt_characters: PositiveInt = 4_000_000
    admission_wait_s: PositiveFloat = 5
    grammar: GrammarSettings = GrammarSettings()
    api_keys_env: str | None = None
    api_keys_file: Path | None = None
    cors_origins: tuple[str, ...] = ()
    replica_wait_s: PositiveFloat = 120
    keep_alive_s: PositiveFloat = 10
    max_failovers: int = Field(default=2, ge=0)


class StoreSettings(Section):
    """Where stored responses live. With either limit at 0, nothing is kept."""

    url: str | None = Field(default=None, repr=False)
    ttl_s: float = Field(default=24 * 3600, ge=0, le=10**9)
    max_bytes: int = Field(default=512 * MIB, ge=0)

    @field_validator("url")
    @classmethod
    def _redis_url(cls, url: str) -> str:
        # The value is not quoted, because it may hold a password.
        if not re.fullmatch(REDIS_URL, url):
            raise ValueError("write it as redis://HOST:PORT/DATABASE, or with rediss:// for TLS")
        return url


class Settings(Section):
    models: Annotated[tuple[ModelSettings, ...], Field(min_length=1)]
    fallback_model: str | None = None
    longest_stream_s: PositiveFloat = 600
    ingress: IngressSettings = IngressSettings()
    media: MediaSettings = MediaSettings()
    store: StoreSettings = StoreSettings()

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        taken = set(RESERVED_NAMES)
        for name in (name for model in self.models for name in model.names):
            if name in taken:
                why = "is reserved" if name in RESERVED_NAMES else "is used twice"
                raise ValueError(f"the model name or alias {name!r} {why}; choose another")
            taken.add(name)
        names = [model.name for model in self.models]
        if self.fallback_model is not None and self.fallback_model not in names:
            hint = suggestion(self.fallback_model, names)
            raise ValueError(f"fallback_model {self.fallback_model!r} is not a model; {hint}")
        return self


def parse_settings(args: object) -> Settings:
    try:
        return Settings.model_validate(args)
    except ValidationError as error:
        raise ConfigError(describe(error, "args")) from None


def describe(error: ValidationError, root: str) -> str:
    """One line for each fault, led by the path of its key."""
    faults = error.errors()
    # A list whose only item is wrong is reported as too short as well.
    faults = [fault for fault in faults if fault["type"] != "too_short"] or faults
    lines = []
    for fault in faults:
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in fault["loc"])
        explained = fault["type"] in ("missing", "value_error")
        got = "" if explained else f"; got {quoted(fault['input'])}"
        message = fault["msg"].removeprefix("Value error, ")
        lines.append(f"{(root + path).lstrip('.')}: {message}{got}")
    return "\n".join(lines)
