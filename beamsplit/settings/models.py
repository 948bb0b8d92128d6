"""The settings of one model."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from beamsplit.capabilities import BUILT_IN_ENGINES, EngineSpec, Task, engine_spec
from beamsplit.settings.sampling import SamplingDefaults
from beamsplit.settings.section import MIB, ModelName, Resources, Section, suggest

# vLLM's spellings of "the longest context that fits", which is also what an unset length means.
AUTO_LENGTHS = ("auto", -1, "-1")
# As on vLLM's command line, these may have a suffix: 128k is 128,000, and 128K is 131,072.
SIZE_ARGS = (
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "max_num_queued_tokens",
    "kv_cache_memory_bytes",
    "safetensors_prefetch_block_size",
)
PARALLEL_SIZES = tuple(
    f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "prefill_context")
)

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


class ModelResources(Resources):
    gpus: float | None = Field(default=None, ge=0)
    accelerator_type: str | None = None
    nodes: PositiveInt = 1
    """How many nodes one replica spans. `gpus` is for all of them, and the rest for each."""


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
    speculative_config: dict[str, Any] | None = None
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)


def _expand_suffix(size: Any) -> Any:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", str(size))):
        return size
    number, suffix = match.groups()
    base = 1000 if suffix.islower() else 1024
    return round(float(number) * base ** ("kmgt".index(suffix.lower()) + 1))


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
    version: str | None = None
    """Any text. Changing it restarts the model, as after its files have changed."""
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default={})
    """The template's variables, where a request does not set them."""
    truncate: bool | None = None
    """Whether to cut an over-long input to embed or rerank, where a request does not say."""
    aliases: tuple[str, ...] = ()
    tool_format: ToolFormat | None = None
    trust_remote_code: bool = False
    hang_timeout_s: float = Field(default=45, ge=1, le=86_400)
    """How long the engine may have work and make no progress, before its replica is replaced."""
    engine_args: dict[str, Any] = Field(default={})
    max_hold_s: float = Field(default=60, ge=0, le=3600)
    """The longest that a turn waits so that other conversations stay cached."""
    resources: ModelResources = ModelResources()
    sampling: SamplingDefaults = SamplingDefaults()
    media: MediaBudget = MediaBudget()

    @field_validator("engine")
    @classmethod
    def _known_engine(cls, engine: str) -> str:
        if engine not in BUILT_IN_ENGINES and not re.fullmatch(r"[\w.]+:\w+", engine):
            hint = suggest(engine, [*BUILT_IN_ENGINES, "module:Class"])
            raise ValueError(f"unknown engine {engine!r}; {hint}")
        return engine

    @field_validator("engine_args")
    @classmethod
    def _typed_engine_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        args = args | {key: _expand_suffix(args[key]) for key in SIZE_ARGS if key in args}
        if args.get("max_model_len") in AUTO_LENGTHS:
            args = args | {"max_model_len": None}
        schema = engine_spec(info.data.get("engine", "")).arguments or EngineArgs
        return schema.model_validate(args).model_dump(exclude_unset=True, exclude_none=True)

    @model_validator(mode="after")
    def _adaptable(self) -> Self:
        if self.adapters and not self.spec.takes_adapters:
            raise ValueError(f"engine {self.engine!r} takes no adapters; use vllm or transformers")
        if self.adapters and self.resources.nodes > 1:
            raise ValueError("a model on several nodes takes no adapters; merge them into it")
        return self

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        for key, value in self.sampling:
            if value and key in self.spec.unsupported:
                raise ValueError(f"engine {self.engine!r} cannot apply sampling.{key}; remove it")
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
        if (nodes := self.resources.nodes) > 1 and not self.spec.spans_nodes:
            raise ValueError(f"engine {self.engine!r} cannot span nodes; remove resources.nodes")
        if self.shards % nodes:
            raise ValueError(
                f"resources.nodes is {nodes}, which does not divide its {self.shards} ranks; set "
                "engine_args.tensor_parallel_size, pipeline_parallel_size or data_parallel_size"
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
    def draft(self) -> tuple[str, str | None] | None:
        """The source and revision of the model that drafts its tokens, if one does."""
        speculation = self.engine_args.get("speculative_config") or {}
        # `model` may also name a method, such as ngram.
        source = speculation.get("model") or ""
        return (source, speculation.get("revision")) if "/" in source else None

    @property
    def starts_with_lora(self) -> bool:
        is_asked = self.adapters or self.engine_args.get("enable_lora")
        return self.spec.fixes_lora_at_start and bool(is_asked)

    @property
    def max_model_len(self) -> int | None:
        length: int | None = self.engine_args.get("max_model_len")
        return length
