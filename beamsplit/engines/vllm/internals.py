"""Every use of a part of vLLM that is not its engine API, each with its reason.

tests/vllm/test_start.py fails when an upgrade of vLLM removes one.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import DEFAULT_LOGGING_CONFIG


def grow_encoder_cache(config: VllmConfig, tokens: int) -> None:
    """vLLM refuses a clip that is larger than its encoder cache, and 0.32 has no setting for it."""
    scheduler = config.scheduler_config
    scheduler.encoder_cache_size = max(scheduler.encoder_cache_size or 0, tokens)
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_encoder_input_tokens, tokens)


def logging_config_with(handler: dict[str, Any]) -> dict[str, Any]:
    """A logging config file replaces vLLM's own, so adding a handler means starting from that."""
    config = deepcopy(DEFAULT_LOGGING_CONFIG)
    config["handlers"]["beamsplit"] = handler
    config["loggers"]["vllm"]["handlers"].append("beamsplit")
    return config


def token_type_arguments(token_types: Sequence[int]) -> dict[str, Any] | None:
    """vLLM takes a pair's token types only as an extra argument, whose form varies by version."""
    if not token_types:
        return None
    # Imported here, because it loads much of vLLM's server, which no other model needs.
    from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

    return {"compressed_token_type_ids": compress_token_type_ids(list(token_types))}
