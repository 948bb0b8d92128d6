"""Every use of a part of vLLM that is not its engine API, each with its reason.

A test in tests/simgpu fails when an upgrade of vLLM removes one.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import DEFAULT_LOGGING_CONFIG
from vllm.sampling_params import SamplingParams


def grow_encoder_cache(config: VllmConfig, tokens: int) -> None:
    """Enlarges vLLM's encoder cache.

    vLLM refuses a clip larger than its encoder cache. Its CPU build has no setting for that."""
    scheduler = config.scheduler_config
    scheduler.encoder_cache_size = max(scheduler.encoder_cache_size or 0, tokens)
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_encoder_input_tokens, tokens)


def ban_token_runs(params: SamplingParams, runs: Iterable[Sequence[int]]) -> None:
    """Bans runs of tokens by their ids.

    Given words, vLLM misses one whose spelling after a space has another number of tokens."""
    params._bad_words_token_ids = list(map(list, runs))


def keeps_logprobs_apart(config: VllmConfig) -> bool:
    """Whether vLLM keeps each request's `logprob_token_ids` to that request.

    On the V1 model runner, one request's `logprob_token_ids` replace the alternatives of all the
    others in its batch. Only the CPU build still has that runner, and says which it uses."""
    return bool(getattr(config, "use_v2_model_runner", True))


def extend_logging_config(handler: dict[str, Any]) -> dict[str, Any]:
    """Returns vLLM's logging config with one more handler. A config file replaces vLLM's own."""
    config = deepcopy(DEFAULT_LOGGING_CONFIG)
    config["handlers"]["beamsplit"] = handler
    config["loggers"]["vllm"]["handlers"].append("beamsplit")
    return config


def build_token_type_arguments(token_types: Sequence[int]) -> dict[str, Any] | None:
    """Encodes a pair's token types as vLLM's extra argument, whose form varies by version."""
    if not token_types:
        return None
    # Imported here, because it loads much of vLLM's server, which no other model needs.
    from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

    return {"compressed_token_type_ids": compress_token_type_ids(list(token_types))}
