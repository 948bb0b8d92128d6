"""What a checkpoint's own files say about its task, and about how it embeds or reranks.

Most of these files are sentence-transformers' format, and they are read as that library reads them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from beamsplit.capabilities import Task
from beamsplit.errors import ConfigError
from beamsplit.families import Family
from beamsplit.hub import optional_json, read_json

Json = Mapping[str, Any]

# Only encoders that are known by name: generators with code of their own also end in "Model".
ENCODER = re.compile(r"(ForMaskedLM|(Bert|Roberta|MPNet)Model)$")
MODULE_ORDER = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
# Older files have a switch for each mode. The vectors of several are joined in this order.
POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These number their positions from 2.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


@dataclass(frozen=True)
class Dense:
    """A linear layer that follows the pooling."""

    weights: str
    """Its file, inside the checkpoint's folder."""
    activation: str
    """The name of a class in `torch.nn`."""
    width: int


@dataclass(frozen=True)
class Pooling:
    """How a model turns the states of its tokens into one vector or one score."""

    modes: tuple[str, ...] = ()
    """Empty for a model that pools by itself, as a cross-encoder and SigLIP do."""
    includes_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    sigmoid: bool = False
    """Whether a score is the sigmoid of the logit, rather than the logit."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    max_tokens: int | None = None
    """The length that it was trained for, where that is not the tokenizer's."""
    default_dimensions: int | None = None


def task_of(folder: Path, config: Json, family: Family) -> Task:
    architectures = config.get("architectures") or ()
    is_cross_encoder = _model_settings(folder).get("model_type") == "CrossEncoder"
    if is_cross_encoder or _classifies(config):
        return "rerank"
    if family.dual_encoder or (folder / "modules.json").exists():
        return "embed"
    return "embed" if any(map(ENCODER.search, architectures)) else "generate"


def read_pooling(folder: Path, config: Json, family: Family, task: Task) -> Pooling:
    if task == "rerank":
        pooling = _cross_encoder(folder, config)
    elif family.dual_encoder:
        pooling = Pooling(normalize=True)
    else:
        pooling = _sentence_encoder(folder, config)
    model, encoder = _model_settings(folder), optional_json(folder / "sentence_bert_config.json")
    if "message" in encoder.get("modality_config", ()):
        raise ConfigError("it reads its inputs through a chat template, and that is not served")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    return replace(
        pooling,
        prompts=prompts,
        default_prompt=prompts.get(model.get("default_prompt_name"), ""),
        lower_case=bool(encoder.get("do_lower_case")),
        max_tokens=encoder.get("max_seq_length"),
        default_dimensions=model.get("truncate_dim"),
    )


def longest_input(
    pooling: Pooling, text_config: Any, tokenizer_limit: int, stated: int | None
) -> int:
    """`stated` is the operator's `max_model_len`, which may exceed the length of training."""
    positions: int = getattr(text_config, "max_position_embeddings", tokenizer_limit)
    if text_config.model_type in OFFSET_POSITIONS:
        positions -= 2
    if stated and stated > positions:
        raise ConfigError(
            f"engine_args.max_model_len is {stated:,}, but the model has only {positions:,} "
            "positions; lower it, or remove it"
        )
    return stated or min(pooling.max_tokens or tokenizer_limit, positions)


def dense_weights(folder: Path, pooling: Pooling) -> list[Path]:
    """Both engines check this, because vLLM would leave a missing layer out in silence."""
    paths = [folder / layer.weights for layer in pooling.dense]
    if missing := [path for path in paths if not path.exists()]:
        raise ConfigError(
            f"{missing[0]} is missing; save the model again with sentence-transformers"
        )
    return paths


def _sentence_encoder(folder: Path, config: Json) -> Pooling:
    if not (modules := _modules(folder)):
        is_causal = any(name.endswith("ForCausalLM") for name in config.get("architectures") or ())
        return Pooling(("lasttoken" if is_causal and config.get("is_causal", True) else "mean",))
    kinds = [kind for kind, _ in modules]
    if not MODULE_ORDER.fullmatch(" ".join(kinds)):
        raise ConfigError(
            f"its modules.json lists {', '.join(kinds)}; an embedding model must be a Transformer "
            "and a Pooling, then any Dense layers and a Normalize"
        )
    options = optional_json(folder / modules[1][1] / "config.json")
    switched_on = [mode for switch, mode in POOLING_SWITCHES.items() if options.get(switch)]
    stated = options.get("pooling_mode") or switched_on or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(POOLING_SWITCHES.values()):
        known = ", ".join(POOLING_SWITCHES.values())
        raise ConfigError(f"its pooling_mode is {min(unknown)!r}; these are served: {known}")
    return Pooling(
        modes,
        includes_prompt=options.get("include_prompt", True),
        dense=tuple(_dense(folder, path) for kind, path in modules if kind == "Dense"),
        normalize=kinds[-1] == "Normalize",
    )


def _dense(folder: Path, path: str) -> Dense:
    options = read_json(folder / path / "config.json")
    activation = options.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or options.get("use_residual"):
        raise ConfigError(f"its layer {path} must be linear, with an activation from torch.nn")
    return Dense(f"{path}/model.safetensors", _class_name(activation), options["out_features"])


def _cross_encoder(folder: Path, config: Json) -> Pooling:
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
    if not _classifies(config) or labels != 1 or len(_modules(folder)) > 1:
        has = f"{labels} labels" if _classifies(config) and labels != 1 else "another kind of head"
        raise ConfigError(
            f"a reranker must be a sequence classifier with one label, and this model has {has}"
        )
    activation = _class_name(
        _model_settings(folder).get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if activation not in ("Sigmoid", "Identity"):
        raise ConfigError(f"its activation_fn is {activation}; Sigmoid and Identity are served")
    return Pooling(sigmoid=activation == "Sigmoid")


def _classifies(config: Json) -> bool:
    names = config.get("architectures") or ()
    return any(name.endswith("ForSequenceClassification") for name in names)


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and folder, in the order that they run."""
    listed = optional_json(folder / "modules.json")
    return [(_class_name(module["type"]), module["path"]) for module in listed]


def _model_settings(folder: Path) -> Any:
    return optional_json(folder / "config_sentence_transformers.json")


def _class_name(path: str) -> str:
    return path.rpartition(".")[2]
