"""Reads a model's LoRA adapters, in PEFT's format, and checks that each fits the model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError, Unavailable
from beamsplit.settings import AdapterSettings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
MAX_RANK = 512
# With any of these, an adapter is more than two matrices beside each of some linear layers.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "arrow_config", "modules_to_save"),
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
    "trainable_token_indices",
)
# These ways to initialise an adapter change its base's weights too.
CHANGES_BASE = ("pissa", "olora", "corda", "loftq")
MERGE = "merge it into its base instead (docs/configuration.md has the script)"


def matrix_keys(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


@dataclass(frozen=True)
class Adapter:
    folder: Path
    rank: int
    """The highest of its layers'."""
    scales: Mapping[str, float]
    """For each layer that it adapts, what the product of its two matrices is multiplied by."""


class Adapters:
    """Construction blocks, and may download. An adapter's fault is that adapter's alone."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.usable: dict[str, Adapter] = {}
        self.faults: dict[str, str] = {}
        for settings in checkpoint.settings.adapters:
            try:
                self.usable[settings.name] = self._read(settings)
            except Exception as error:
                self.faults[settings.name] = self.fault(settings.name, error)

    def require(self, name: str) -> None:
        if name not in self.usable:
            # While an edited config is rolled out, a replica may not know the adapter yet.
            fault = self.faults.get(name)
            if fault is None:
                raise Unavailable(f"Adapter {name!r} is not loaded yet.", "model")
            raise Unavailable(fault, "model", "model_failed")

    def fault(self, name: str, error: Exception) -> str:
        cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        base = self._checkpoint.settings.name
        return f"Adapter {name!r} cannot be used with model {base!r}: {cause}"

    def _read(self, settings: AdapterSettings) -> Adapter:
        folder = hub.all_files(settings.source, settings.revision)
        if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).exists()]:
            raise ConfigError(f"{settings.source} has no {missing[0]}; save it with PEFT")
        config = hub.read_json(folder / CONFIG)
        _require_plain_lora(config)
        with safe_open(folder / WEIGHTS, "np") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
        ranks = {}
        for key in shapes:
            if not (match := MATRIX.fullmatch(key)):
                raise ConfigError(f"it holds {key}, which is no linear layer's LoRA; {MERGE}")
            ranks[match[1]] = _for_layer(config, "rank_pattern", match[1], config["r"])
        if not ranks:
            raise ConfigError(f"its {WEIGHTS} is empty")
        for layer, rank in ranks.items():
            self._require_fit(layer, rank, shapes)
        scales = {layer: _scale(config, layer, rank) for layer, rank in ranks.items()}
        return Adapter(folder, max(ranks.values()), scales)

    def _require_fit(self, layer: str, rank: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if layer not in self._layers:
            raise ConfigError(
                f"it adapts {layer}, which is not a layer of the model that takes an adapter; "
                f"check that it was trained on this model, or {MERGE}"
            )
        if rank > MAX_RANK:
            raise ConfigError(f"its rank is {rank}, and the limit is {MAX_RANK}; {MERGE}")
        outputs, inputs = self._layers[layer]
        needed = (rank, inputs), (outputs, rank)
        found = tuple(map(shapes.get, matrix_keys(layer)))
        if found != needed:
            raise ConfigError(
                f"its matrices for {layer} have the shapes {found[0]} and {found[1]}, and the "
                f"model needs {needed[0]} and {needed[1]}; check that it was trained on this model"
            )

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


def _require_plain_lora(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ConfigError(f"its peft_type is {kind}, not LORA; {MERGE}")
    used = [key for key in VARIANTS if config.get(key)]
    if config.get("bias", "none") != "none":
        used.append("bias")
    if str(config.get("init_lora_weights")).lower().startswith(CHANGES_BASE):
        used.append("init_lora_weights")
    if used:
        raise ConfigError(f"it sets {used[0]} to {config[used[0]]}; {MERGE}")


def _scale(config: Mapping[str, Any], layer: str, rank: int) -> float:
    alpha: float = _for_layer(config, "alpha_pattern", layer, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_layer(config: Mapping[str, Any], key: str, layer: str, default: Any) -> Any:
    """PEFT takes the first pattern that matches the end of the layer's name."""
    for pattern, value in (config.get(key) or {}).items():
        if re.search(rf"(^|\.)({pattern})$", layer):
            return value
    return default
