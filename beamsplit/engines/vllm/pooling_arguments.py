"""How vLLM is started for a model that embeds or reranks. It needs no vLLM."""

from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.modules import Layer
from beamsplit.errors import ConfigError

POOLING_TYPES: dict[tuple[str, ...], str] = {
    ("cls",): "CLS",
    ("mean",): "MEAN",
    ("lasttoken",): "LAST",
}
# Given any other, or none, vLLM goes on without the activation or without the layers.
ACTIVATIONS = {
    "torch.nn.modules.linear.Identity",
    *(
        f"torch.nn.modules.activation.{name}"
        for name in ("Tanh", "GELU", "ReLU", "SiLU", "Sigmoid")
    ),
}
# vLLM scores with two rows of the head, and leaves out what these keys do to the head's logits.
LOGIT_KEYS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


def build_pooling_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    if problem := find_pooling_problem(checkpoint):
        raise ConfigError(problem)
    pooling = checkpoint.pooling
    arguments: dict[str, Any] = {"runner": "pooling", "max_model_len": checkpoint.max_model_len}
    if checkpoint.family.dual_encoder:
        arguments["limit_mm_per_prompt"] = {"image": 1}
    if pooling.answers:
        return arguments | _build_answer_arguments(checkpoint)
    if not pooling.modes:
        return arguments
    for layer in pooling.layers:
        # vLLM would leave a missing layer out in silence.
        layer.find_weights(checkpoint.weights_folder())
    # Left alone, vLLM would pool a checkpoint that has no modules.json in another way.
    return arguments | {"pooler_config": {"seq_pooling_type": POOLING_TYPES[pooling.modes]}}


def find_pooling_problem(checkpoint: Checkpoint) -> str | None:
    """Returns what the checkpoint does that vLLM would do otherwise, if anything."""
    pooling, problem = checkpoint.pooling, None
    if pooling.answers:
        config = checkpoint.model_config.get_text_config()
        if keys := [key for key in LOGIT_KEYS if getattr(config, key, None) not in (None, 1)]:
            problem = f"scores with {keys[0]}"
    elif pooling.modes and checkpoint.task == "rerank":
        problem = "scores with layers after a pooling"
    elif not pooling.includes_prompt and any(pooling.prompts.values()):
        problem = "pools without its prompt"
    elif pooling.modes and pooling.modes not in POOLING_TYPES:
        problem = f"pools by {' and '.join(pooling.modes)}"
    elif unusual := [layer for layer in pooling.layers if not _is_plain(layer)]:
        problem = f"needs the layer {unusual[0].path} run as it was saved"
    source = checkpoint.settings.source
    return problem and f"{source} {problem}, which vLLM cannot; use `engine: transformers`"


def _is_plain(layer: Layer) -> bool:
    return layer.activation in ACTIVATIONS and not layer.has_residual


def _build_answer_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Builds the arguments that make a classifier from the head's rows for no and yes."""
    tokens = checkpoint.tokenizer.convert_ids_to_tokens(checkpoint.answer_ids[::-1])
    method = "from_2_way_softmax" if len(tokens) == 2 else "no_post_processing"
    return {
        "convert": "classify",
        "hf_overrides": {"classifier_from_token": tokens, "method": method},
    }
