"""Every use of a part of vLLM that is not its engine API, each with its reason.

A test in tests/vllm fails when an upgrade of vLLM removes one.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from vllm.config import VllmConfig
from vllm.logger import DEFAULT_LOGGING_CONFIG
from vllm.sampling_params import SamplingParams

CACHED_GRAMMARS = 16


def grow_encoder_cache(config: VllmConfig, tokens: int) -> None:
    """vLLM refuses a clip that is larger than its encoder cache, and 0.32 has no setting for it."""
    scheduler = config.scheduler_config
    scheduler.encoder_cache_size = max(scheduler.encoder_cache_size or 0, tokens)
    scheduler.max_num_encoder_input_tokens = max(scheduler.max_num_encoder_input_tokens, tokens)


def ban_token_runs(params: SamplingParams, runs: Iterable[Sequence[int]]) -> None:
    """Given words, vLLM misses one whose spelling after a space has another number of tokens."""
    params._bad_words_token_ids = list(map(list, runs))


def keeps_logprobs_apart(config: VllmConfig) -> bool:
    """On the V1 model runner, one request's `logprob_token_ids` replace the alternatives of all
    the others in its batch. 0.35 has only V2, and so no longer says which it uses."""
    return bool(getattr(config, "use_v2_model_runner", True))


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


def cache_grammars() -> None:
    """vLLM compiles a grammar twice for each request, though an agent sends the same every turn.

    This is a vLLM plug-in (see pyproject.toml), so that it runs in the engine's process too."""
    # Imported here, because vLLM loads its plug-ins before it has chosen a platform.
    from vllm.v1.structured_output import backend_guidance
    from vllm.v1.structured_output.request import get_structured_output_key

    def remembered(function: Any, key: Any) -> Any:
        return cached(LRUCache[Any, Any](CACHED_GRAMMARS), key, Lock())(function)

    def grammar_of(params: Any, tokenizer: object = None) -> object:
        outputs = params.structured_outputs
        return outputs and (*get_structured_output_key(outputs), id(tokenizer))

    module: Any = backend_guidance
    module.validate_guidance_grammar = remembered(module.validate_guidance_grammar, grammar_of)
    compiled = remembered(
        module.GuidanceBackend.compile_grammar,
        lambda backend, kind, text, **_: (id(backend), kind, text),
    )

    def compile_grammar(*arguments: Any, **options: Any) -> Any:
        unused = compiled(*arguments, **options)
        return replace(unused, ll_matcher=unused.ll_matcher.deep_copy())

    module.GuidanceBackend.compile_grammar = compile_grammar
