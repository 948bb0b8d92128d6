"""Reads a model's LoRA adapters, in PEFT's format, and checks that each fits the model."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.adapter_config import (
    CONFIG,
    MERGE,
    find_rank,
    find_scale,
    name_ignored,
    require_plain_lora,
)
from beamsplit.checkpoints.weights import read_weights
from beamsplit.errors import ConfigError, ReplicaLost, Unavailable
from beamsplit.settings import AdapterSettings

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

WEIGHTS, PICKLED = "adapter_model.safetensors", "adapter_model.bin"
MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
MAX_RANK = 512
# The steps of a layer's name that differ between a model's classes, between transformers 4 and 5,
# and under torch's wrappers for training.
WRAPPERS = {
    *("model", "language_model", "text_model"),
    *("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
}


def name_matrix_keys(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


@dataclass(frozen=True)
class Adapter:
    file: Path
    config: Mapping[str, Any]
    layers: Mapping[str, str]
    """The model's name for each layer that it adapts, and the name that it was saved under."""
    ignored: tuple[str, ...] = ()
    """What its files ask for, and do not get."""

    @property
    def rank(self) -> int:
        """The highest of its layers'."""
        return max(find_rank(self.config, saved) for saved in self.layers.values())

    def read_matrices(self) -> dict[str, tuple["Tensor", "Tensor"]]:
        """Reads each layer's two matrices, in float32. The second is already scaled."""
        weights, matrices = read_weights(self.file), {}
        for layer, saved in self.layers.items():
            down, up = (weights[key].float() for key in name_matrix_keys(saved))
            matrices[layer] = down, up * find_scale(self.config, saved)
        return matrices


def describe_fault(name: str, error: BaseException) -> str:
    cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
    return f"Adapter {name!r} cannot be used with its base model: {cause}"


class Adapters:
    """A model's LoRA adapters.

    Construction blocks, and may download. A fault in one adapter does not affect the others."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.usable: dict[str, Adapter] = {}
        self.faults: dict[str, str] = {}
        for settings in checkpoint.settings.adapters:
            try:
                self.usable[settings.name] = self.read(settings)
            except Exception as error:
                self.faults[settings.name] = describe_fault(settings.name, error)

    @property
    def ignored(self) -> list[str]:
        return [note for adapter in self.usable.values() for note in adapter.ignored]

    def read(self, settings: AdapterSettings) -> Adapter:
        folder = hub.fetch_all_files(settings.source, settings.revision)
        if not (folder / WEIGHTS).exists():
            hub.fetch_files(settings.source, settings.revision, [PICKLED])
        files = (folder / WEIGHTS, folder / PICKLED)
        file = next(filter(Path.exists, files), files[0])
        if missing := [path for path in (folder / CONFIG, file) if not path.exists()]:
            raise ConfigError(f"{settings.source} has no {missing[0].name}; save it with PEFT")
        config = hub.read_json(folder / CONFIG)
        require_plain_lora(config)
        shapes = {key: tuple(matrix.shape) for key, matrix in read_weights(file).items()}
        layers: dict[str, str] = {}
        for key in shapes:
            if not (match := MATRIX.fullmatch(key)):
                raise ConfigError(f"it holds {key}, which is no linear layer's LoRA; {MERGE}")
            if layers.setdefault(self._find_layer(match[1]), match[1]) != match[1]:
                raise ConfigError(f"it adapts {match[1]} twice, under two names")
        if not layers:
            raise ConfigError(f"its {file.name} is empty")
        for layer, saved in layers.items():
            self._require_fit(layer, saved, find_rank(config, saved), shapes)
        notes = (f"adapter {settings.name!r}: {n}" for n in self._name_ignored(folder, config))
        return Adapter(file, config, layers, tuple(notes))

    def _find_layer(self, saved: str) -> str:
        """Finds the model's name for a layer, which depends on the class and release that loaded
        it."""
        if saved in self._layers:
            return saved
        if len(found := self._layers_by_core.get(_strip_wrappers(saved), [])) != 1:
            raise ConfigError(
                f"it adapts {saved}, which is not a layer of the model that takes an adapter; "
                f"check that it was trained on this model, or {MERGE}"
            )
        return found[0]

    def _require_fit(
        self, layer: str, saved: str, rank: int, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        if rank > MAX_RANK:
            raise ConfigError(f"its rank is {rank}, and the limit is {MAX_RANK}; {MERGE}")
        outputs, inputs = self._layers[layer]
        needed = (rank, inputs), (outputs, rank)
        found = tuple(map(shapes.get, name_matrix_keys(saved)))
        if found != needed:
            raise ConfigError(
                f"its matrices for {saved} have the shapes {found[0]} and {found[1]}, and the "
                f"model needs {needed[0]} and {needed[1]}; check that it was trained on this model"
            )

    def _name_ignored(self, folder: Path, config: Mapping[str, Any]) -> Iterator[str]:
        base = self._checkpoint
        yield from name_ignored(config, base.settings.source, base.settings.revision)
        # Trainers save these beside an adapter, and may have changed them.
        if (template := folder / "chat_template.jinja").exists():
            own = template.read_text(encoding="utf-8")
        else:
            own = hub.read_optional_json(folder / "tokenizer_config.json").get("chat_template")
        if isinstance(own, str) and own != base.tokenizer.chat_template:
            yield "its chat template is ignored: it uses its base's, or the model's chat_template"
        if (folder / "generation_config.json").exists():
            yield "its generation_config.json is ignored: it uses its base's sampling defaults"

    @cached_property
    def _layers_by_core(self) -> dict[str, list[str]]:
        layers = defaultdict(list)
        for layer in self._layers:
            layers[_strip_wrappers(layer)].append(layer)
        return layers

    @cached_property
    def _layers(self) -> dict[str, tuple[int, ...]]:
        """The outputs and inputs of each layer that can be adapted. No weights are loaded."""
        import torch
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        checkpoint, settings = self._checkpoint, self._checkpoint.settings
        loader: Any = (
            AutoModelForImageTextToText if checkpoint.family.images else AutoModelForCausalLM
        )
        with torch.device("meta"):
            model = loader.from_config(
                checkpoint.model_config, trust_remote_code=settings.trust_remote_code
            )
        is_whole = settings.spec.adapts_vision or not checkpoint.family.images
        parts = set((model if is_whole else model.get_decoder()).modules())
        parts.discard(model.get_output_embeddings())
        return {
            name: tuple(part.weight.shape)
            for name, part in model.named_modules()
            if isinstance(part, torch.nn.Linear) and part in parts
        }


class LoadedAdapters(Generic[Loaded]):
    """The adapters that an engine holds, each in the form that `load` gives.

    One is loaded when the config lists it or a request names it. So while a config is rolled out,
    the old ingress and the new can both be served."""

    def __init__(self, reader: Adapters, load: Callable[[Adapter], Awaitable[Loaded]]) -> None:
        self._reader, self._load = reader, load
        self._loads: dict[AdapterSettings, asyncio.Task[Loaded]] = {}

    async def get(self, settings: AdapterSettings) -> Loaded:
        if settings not in self._loads:
            self._loads[settings] = asyncio.create_task(self._read_and_load(settings))
        try:
            return await asyncio.shield(self._loads[settings])
        except ReplicaLost:
            raise
        except Exception as error:
            raise Unavailable(
                describe_fault(settings.name, error), "model", "model_failed"
            ) from None

    async def keep(self, wanted: Sequence[AdapterSettings]) -> dict[str, str]:
        """Loads these, forgets the others, and returns the cause for each that failed.

        A reply that is running keeps the adapter that it began with."""
        self._loads = {
            settings: load
            for settings, load in self._loads.items()
            if settings in wanted and not (load.done() and load.exception())
        }
        faults = {}
        for settings in wanted:
            try:
                await self.get(settings)
            except Unavailable as fault:
                faults[settings.name] = fault.message
        return faults

    async def _read_and_load(self, settings: AdapterSettings) -> Loaded:
        adapter = await asyncio.to_thread(self._reader.read, settings)
        for note in adapter.ignored:
            logger.warning("%s", note)
        return await self._load(adapter)


def _strip_wrappers(layer: str) -> str:
    # Elsewhere `vision_model` is all that tells a tower's layers from the language model's.
    steps = layer.replace("vision_tower.vision_model.", "vision_tower.").split(".")
    return ".".join(step for step in steps if step not in WRAPPERS)
