"""Reads PEFT's adapter_config.json. Each key is honoured, refused, or named as ignored."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from beamsplit.checkpoints.ignored import describe_ignored, name_unread_keys
from beamsplit.errors import ConfigError

Json = Mapping[str, Any]

CONFIG = "adapter_config.json"
MERGE = "merge it into its base instead (docs/configuration.md has the script)"
# With any of these, an adapter is more than two matrices beside each of some linear layers.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "arrow_config", "modules_to_save"),
    *("alora_invocation_tokens", "layer_replication", "target_parameters", "kasa_config"),
    *("trainable_token_indices", "monteclora_config"),
)
# The other ways to initialise an adapter, such as PiSSA, change its base's weights too.
KEEPS_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
HONOURED = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"),
    # The file of weights shows which layers these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# These describe the adapter, or matter only while it is trained.
NO_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "init_lora_weights", "runtime_config"),
    *("megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "velora_config",
)


def require_plain_lora(config: Json) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ConfigError(f"its peft_type is {kind}, not LORA; {MERGE}")
    used = [key for key in VARIANTS if config.get(key)]
    if config.get("bias", "none") != "none":
        used.append("bias")
    if str(config.get("init_lora_weights", True)).lower() not in KEEPS_BASE:
        used.append("init_lora_weights")
    if used:
        raise ConfigError(f"it sets {used[0]} to {config[used[0]]}; {MERGE}")


def name_ignored(config: Json, base: str, revision: str | None) -> Iterator[str]:
    """Names what the adapter's config asks for and does not get.

    `base` and `revision` are those of the model that it is served on."""
    yield from name_unread_keys(CONFIG, config, {*HONOURED, *NO_EFFECT})
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        yield describe_ignored(CONFIG, "task_type", config["task_type"], "it is used to generate")
    trained_on = config.get(key := "base_model_name_or_path")
    if trained_on and Path(trained_on).name.lower() != Path(base).name.lower():
        yield describe_ignored(CONFIG, key, trained_on, f"it is applied to {base}")
    elif config.get("revision") not in (None, revision or "main"):
        reason = f"it is applied to revision {revision or 'main'}"
        yield describe_ignored(CONFIG, "revision", config["revision"], reason)


def find_rank(config: Json, layer: str) -> int:
    return int(_get_for_layer(config, "rank_pattern", layer, config["r"]))


def find_scale(config: Json, layer: str) -> float:
    """Finds what the product of a layer's two matrices is multiplied by."""
    rank = find_rank(config, layer)
    alpha: float = _get_for_layer(config, "alpha_pattern", layer, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _get_for_layer(config: Json, key: str, layer: str, default: Any) -> Any:
    """Returns one layer's value.

    PEFT takes the first pattern that matches the end of the layer's name."""
    for pattern, value in (config.get(key) or {}).items():
        if re.search(rf"(^|\.)({pattern})$", layer):
            return value
    return default
