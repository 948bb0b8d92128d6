"""How vLLM is started for a model that embeds or reranks. It needs no vLLM."""

from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.pooling import dense_weights

POOLING_TYPES: dict[tuple[str, ...], str] = {
    ("cls",): "CLS",
    ("mean",): "MEAN",
    ("lasttoken",): "LAST",
}


def pooling_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    pooling, source = checkpoint.pooling, checkpoint.settings.source
    arguments: dict[str, Any] = {"runner": "pooling", "max_model_len": checkpoint.max_model_len}
    if checkpoint.family.dual_encoder:
        arguments["limit_mm_per_prompt"] = {"image": 1}
    if not pooling.modes:
        return arguments
    skips_prompt = not pooling.includes_prompt and any(pooling.prompts.values())
    if skips_prompt or pooling.modes not in POOLING_TYPES:
        how = "without its prompt" if skips_prompt else f"by {' and '.join(pooling.modes)}"
        raise ConfigError(f"{source} pools {how}, which vLLM cannot; use `engine: transformers`")
    dense_weights(checkpoint.weights_folder(), pooling)
    # Left alone, vLLM would pool a checkpoint that has no modules.json in another way.
    return arguments | {"pooler_config": {"seq_pooling_type": POOLING_TYPES[pooling.modes]}}
