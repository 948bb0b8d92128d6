"""What a checkpoint's own files say about how it embeds or reranks.

Most of these files are sentence-transformers' format, and they are read as that library reads them.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from beamsplit.capabilities import Task
from beamsplit.checkpoints import modules
from beamsplit.checkpoints.ignored import describe_ignored, name_unread_keys
from beamsplit.checkpoints.modules import Layer, Module, read_class_name
from beamsplit.checkpoints.tasks import GENERATOR, Json, classifies, list_architectures
from beamsplit.errors import ConfigError
from beamsplit.families import Family
from beamsplit.hub import read_optional_json

MODEL_FILE = "config_sentence_transformers.json"
MODEL_KEYS = {
    *("__version__", "requirements", "model_type", "prompts", "default_prompt_name"),
    *("truncate_dim", "activation_fn", "similarity_fn_name"),
}
# The first module's settings have had each of these names.
INPUT_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# The keys of that file which are honoured or cannot change a result. A dot leads into an object.
TOKENIZER_KEYS = ("add_bos_token", "add_eos_token", "truncation_side")
INPUT_KEYS = {
    *("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs"),
    *("transformer_task", "module_output_name", "modality_config.text", "modality_config.message"),
    *(f"processor_kwargs.{key}" for key in (*TOKENIZER_KEYS, "model_max_length", "padding_side")),
    *("processing_kwargs.chat_template", "processing_kwargs.text.max_length"),
    *(f"{group}_kwargs.trust_remote_code" for group in ("model", "config", "processor")),
}
OLD_INPUT_KEYS = {
    "model_args": "model_kwargs",
    "config_args": "config_kwargs",
    "tokenizer_args": "processor_kwargs",
}
# What the chat template's options hold for sentence-transformers, and not for the template.
NOT_VARIABLES = ("restore_suffix", "padding", "truncation", "max_length")
POOLED = r"Transformer Pooling( Dense| LayerNorm)*"
WRONG_HEAD = (
    "a reranker must be a classifier with one label, or a decoder that answers yes or no, "
    "and this model has {}"
)
# These number their positions from 2.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


@dataclass(frozen=True)
class Pooling:
    """How a model reads its inputs, and turns their tokens' states into a vector or a score."""

    modes: tuple[str, ...] = ()
    """Empty for a model that pools by itself, as a classifier and SigLIP do."""
    includes_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    normalize: bool = False
    answers: tuple[int | str, ...] = ()
    """For a language model that reranks, its token for yes and, if it has one, its token for no."""
    sigmoid: bool = False
    """Whether a score is the sigmoid of the logit, rather than the logit."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    max_tokens: int | None = None
    """The length that it was trained for, where that is not the tokenizer's."""
    role_tokens: Mapping[str, int] = field(default_factory=dict)
    """Lower limits, for a query or for a document."""
    default_dimensions: int | None = None
    uses_template: bool | None = None
    """Whether it reads its inputs through its chat template. None if its files do not say."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    tokenizer_options: Mapping[str, Any] = field(default_factory=dict)
    """These win over tokenizer_config.json."""
    ignored: tuple[str, ...] = ()


def read_pooling(folder: Path, config: Json, family: Family, task: Task) -> Pooling:
    listed, model = modules.read_modules(folder), read_optional_json(folder / MODEL_FILE)
    if task == "rerank":
        pooling = replace(_read_reranker(listed, config), sigmoid=_takes_sigmoid(model, config))
    elif family.dual_encoder:
        _require_order(listed, r"((Transformer|CLIPModel)( Normalize)?)?", "the two towers alone")
        pooling = Pooling(normalize=True)
    else:
        pooling = _read_embedder(listed, config)

    file = next((name for name in INPUT_FILES if (folder / name).exists()), INPUT_FILES[0])
    inputs = dict(_flatten(read_optional_json(folder / file)))
    if not family.dual_encoder:
        _require_output(file, inputs, "last_hidden_state" if pooling.modes else "logits")
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    options = inputs.get("processing_kwargs.chat_template") or {}
    lengths = (
        *(options.get("max_length"), inputs.get("processing_kwargs.text.max_length")),
        *(inputs.get("processor_kwargs.model_max_length"), inputs.get("max_seq_length")),
    )
    return replace(
        pooling,
        prompts=prompts,
        default_prompt=prompts.get(model.get("default_prompt_name"), ""),
        lower_case=bool(inputs.get("do_lower_case")),
        max_tokens=next(filter(None, lengths), None),
        role_tokens={r: n for r in ("query", "document") if (n := inputs.get(f"{r}_length"))},
        default_dimensions=model.get("truncate_dim"),
        uses_template="modality_config.message" in inputs if listed else None,
        template_options={key: options[key] for key in options if key not in NOT_VARIABLES},
        tokenizer_options={
            key: inputs[path]
            for key in TOKENIZER_KEYS
            if (path := f"processor_kwargs.{key}") in inputs
        },
        ignored=(
            *modules.name_ignored(listed),
            *_name_ignored(model, prompts, pooling.normalize),
            *name_unread_keys(file, inputs, INPUT_KEYS | _images_of(family)),
        ),
    )


def find_longest_input(
    pooling: Pooling, text_config: Any, tokenizer_limit: int, stated: int | None
) -> int:
    """Finds the longest input that the model takes.

    `stated` is the operator's `max_model_len`, which may exceed the length of training."""
    positions: int = getattr(text_config, "max_position_embeddings", tokenizer_limit)
    if text_config.model_type in OFFSET_POSITIONS:
        positions -= 2
    if stated and stated > positions:
        raise ConfigError(
            f"engine_args.max_model_len is {stated:,}, but the model has only {positions:,} "
            "positions; lower it, or remove it"
        )
    return stated or min(pooling.max_tokens or tokenizer_limit, positions)


def _read_embedder(listed: list[Module], config: Json) -> Pooling:
    if not listed:
        is_causal = any(name.endswith("ForCausalLM") for name in list_architectures(config))
        return Pooling(("lasttoken" if is_causal and config.get("is_causal", True) else "mean",))
    served = "a Transformer and a Pooling, then any Dense and LayerNorm layers and a Normalize"
    _require_order(listed, f"{POOLED}( Normalize)?", served)
    return _read_pooled(listed, "sentence_embedding")


def _read_pooled(listed: list[Module], result: str) -> Pooling:
    return Pooling(
        modules.read_modes(listed[1]),
        includes_prompt=listed[1].options.get("include_prompt", True),
        layers=modules.read_layers(listed[2:], result),
        normalize=listed[-1].kind == "Normalize",
    )


def _read_reranker(listed: list[Module], config: Json) -> Pooling:
    head = listed[-1] if listed else None
    if head and head.kind in ("Dense", "LayerNorm"):
        _require_order(listed, POOLED, "a Transformer and a Pooling, then Dense and LayerNorm")
        pooling = _read_pooled(listed, "scores")
        _require_one_label(pooling.layers[-1].width)
        return pooling
    if head and head.kind == "LogitScore":
        _require_order(listed, "Transformer LogitScore", "a Transformer and a LogitScore")
        answers = (head.options.get(f"{answer}_token_id") for answer in ("true", "false"))
        if head.options.get("true_token_id") is None:
            raise ConfigError(f"{head.path}/config.json is missing, or has no true_token_id")
        return Pooling(answers=tuple(answer for answer in answers if answer is not None))
    writes_text = any(map(GENERATOR.search, list_architectures(config)))
    if len(listed) > 1 or (config.get("is_encoder_decoder") and writes_text):
        raise ConfigError(WRONG_HEAD.format("another kind of head"))
    # vLLM's keys, which list the token for no first.
    if tokens := config.get("classifier_from_token"):
        is_pair = len(tokens) == 2 and config.get("method") != "no_post_processing"
        _require_one_label(1 if is_pair else len(tokens))
        return Pooling(answers=tuple(reversed(tokens)))
    if writes_text:
        return Pooling(answers=("yes", "no"))
    if not classifies(config):
        raise ConfigError(WRONG_HEAD.format("another kind of head"))
    _require_one_label(len(config.get("id2label") or ()) or config.get("num_labels", 2))
    return Pooling()


def _require_one_label(labels: int) -> None:
    if labels != 1:
        raise ConfigError(WRONG_HEAD.format(f"{labels} labels"))


def _takes_sigmoid(model: Json, config: Json) -> bool:
    activation = read_class_name(
        model.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if activation not in ("Sigmoid", "Identity"):
        raise ConfigError(f"its activation_fn is {activation}; Sigmoid and Identity are served")
    return activation == "Sigmoid"


def _require_order(listed: list[Module], pattern: str, served: str) -> None:
    kinds = [module.kind for module in listed]
    if not re.fullmatch(pattern, " ".join(kinds)):
        raise ConfigError(f"its modules.json lists {', '.join(kinds)}; it must be {served}")


def _require_output(file: str, inputs: Json, served: str) -> None:
    """Requires the transformer's usual output.

    Any other output of the transformer, such as an earlier layer's, would be another vector."""
    for modality in ("text", "message"):
        stated = inputs.get(f"modality_config.{modality}") or {}
        method, output = stated.get("method", "forward"), stated.get("method_output_name", served)
        if (method, output) != ("forward", served):
            raise ConfigError(
                f"its {file} takes {output} from {method}, and only {served} from forward is served"
            )


def _flatten(stated: Json, lead: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in stated.items():
        path = lead + OLD_INPUT_KEYS.get(key, key)
        if isinstance(value, dict) and any(known.startswith(f"{path}.") for known in INPUT_KEYS):
            yield from _flatten(value, f"{path}.")
        else:
            yield path, value


def _images_of(family: Family) -> set[str]:
    return {"modality_config.image"} if family.dual_encoder else set()


def _name_ignored(model: Json, prompts: Json, normalizes: bool) -> Iterator[str]:
    yield from name_unread_keys(MODEL_FILE, model, MODEL_KEYS)
    if (name := model.get(key := "default_prompt_name")) and name not in prompts:
        yield describe_ignored(MODEL_FILE, key, name, "it has no such prompt")
    # Of normalised vectors, cosine, dot product and distance all give the same order.
    measure = model.get(key := "similarity_fn_name")
    if measure not in (None, "cosine", *(("dot", "euclidean") if normalizes else ())):
        yield describe_ignored(MODEL_FILE, key, measure, "set your index to that measure")
