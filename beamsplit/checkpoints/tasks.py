"""Detects a checkpoint's task, and refuses a checkpoint that cannot do the one that it is given."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from beamsplit.capabilities import BUILT_IN_ENGINES, Task
from beamsplit.errors import ConfigError
from beamsplit.families import Family
from beamsplit.hub import read_optional_json
from beamsplit.settings import ModelSettings

Json = Mapping[str, Any]

GENERATOR = re.compile(
    r"(For(CausalLM|ConditionalGeneration|VisionText2Text)|(?<!With)LMHeadModel)$"
)
# Only encoders that are known by name: generators with code of their own also end in "Model".
ENCODER = re.compile(
    r"(ForMaskedLM|(Bert|Roberta|Deberta(V2)?|MPNet|Electra)(Model|ForPreTraining)|T5EncoderModel)$",
    re.IGNORECASE,
)
ENCODER_TYPE = re.compile(r"bert|mpnet|electra")
# A config with one of these at its top describes a model that reads no text.
OTHER_INPUTS = {
    **dict.fromkeys(("num_mel_bins", "conv_dim"), "sound"),
    **dict.fromkeys(("num_channels", "pretrained_cfg"), "images"),
}
# The prompt of this reranker is known, though the files of its first release do not hold it.
QWEN3_RERANKER = re.compile(r"qwen3-reranker", re.IGNORECASE)
SAVED_TASKS: dict[str, Task] = {"CrossEncoder": "rerank", "SentenceTransformer": "embed"}
SERVED = "Beamsplit serves decoders that write text, embedding models and rerankers"


def detect_task(source: str, folder: Path, config: Json, family: Family) -> Task:
    names = list_architectures(config)
    model_type = read_optional_json(folder / "config_sentence_transformers.json").get("model_type")
    if model_type in SAVED_TASKS:
        return SAVED_TASKS[model_type]
    if classifies(config) or "classifier_from_token" in config or is_qwen3_reranker(source, config):
        return "rerank"
    if family.dual_encoder or (folder / "modules.json").exists():
        return "embed"
    return "embed" if _is_encoder(names, config) else "generate"


def list_architectures(config: Json) -> list[str]:
    return config.get("architectures") or []


def classifies(config: Json) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in list_architectures(config))


def is_qwen3_reranker(source: str, config: Json) -> bool:
    names = f"{Path(source).name} {config.get('_name_or_path')}"
    is_named = config.get("is_original_qwen3_reranker") or QWEN3_RERANKER.search(names)
    return config.get("model_type") == "qwen3" and bool(is_named)


def require_servable(
    settings: ModelSettings, config: Json, task: Task, in_transformers: Callable[[str], bool]
) -> None:
    """Refuses a checkpoint that cannot be served.

    `in_transformers` says whether transformers has a class. It is slow, and seldom asked."""
    if problem := _find_problem(settings, config, task, in_transformers):
        kind = next(iter(list_architectures(config)), config.get("model_type"))
        subject = f"{settings.source} ({kind})" if kind else settings.source
        raise ConfigError(f"{subject} cannot be served: {problem}")


def _find_problem(
    settings: ModelSettings, config: Json, task: Task, in_transformers: Callable[[str], bool]
) -> str | None:
    names = list_architectures(config)
    if not (names or config.get("model_type") or config.get("auto_map")):
        return "its config.json has no model_type; `source` must be a transformers model"
    is_seq2seq = config.get("is_encoder_decoder")
    generates = any(map(GENERATOR.search, names))
    has_decoder = (generates and not is_seq2seq) or "auto_map" in config or "text_config" in config
    for key, kind in OTHER_INPUTS.items():
        if key in config and not has_decoder:
            return f"it reads {kind} and no text. {SERVED}"
    if task != "generate":
        return None
    if is_seq2seq:
        # TGI runs these, and an operator's own engine may.
        is_ours = settings.engine in BUILT_IN_ENGINES and settings.spec.loads_weights
        return f"it is an encoder-decoder model. {SERVED}" if is_ours else None
    if generates:
        return None
    if _is_encoder(names, config):
        return "it is an encoder, which cannot generate; remove `task`, and it makes embeddings"
    if "auto_map" in config or not any(map(in_transformers, names)):
        return None
    if not re.search(r"(?<!Head)Model$", names[0]) or "vision_config" in config:
        return f"it has no head that writes text. {SERVED}"
    if settings.task is None:
        return (
            "it was saved with no head; set the model's `task` to embed, or to generate if it is "
            "a decoder whose head shares the weights of its embeddings"
        )
    return None


def _is_encoder(names: list[str], config: Json) -> bool:
    if names:
        return any(map(ENCODER.search, names))
    return bool(ENCODER_TYPE.search(config.get("model_type", ""))) and not config.get("is_decoder")
