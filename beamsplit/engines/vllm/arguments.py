"""From a model's settings to how vLLM is started. It needs no vLLM, so it is easy to test."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.checks import wrong_arguments
from beamsplit.engines.vllm.pooling_arguments import pooling_arguments
from beamsplit.errors import ConfigError
from beamsplit.processing import limit_mm_per_prompt, processor_kwargs

# The rest of a GPU share is left for the CUDA context and for spikes.
USABLE_MEMORY = 0.9
# vLLM's value of max_model_len for the longest context that fits in memory.
FIT_TO_MEMORY = -1
# With a reasoning parser, vLLM holds a grammar back until the reasoning ends, or for good if the
# model never reasons. Beamsplit parses reasoning itself, and its grammars allow for it.
REASONING_KEYS = ("reasoning_parser", "reasoning_parser_plugin")


def engine_arguments(checkpoint: Checkpoint, known: list[str]) -> dict[str, Any]:
    settings = checkpoint.settings
    if mistakes := list(wrong_arguments(settings.engine_args, known)):
        raise ConfigError("; ".join(mistakes))

    arguments: dict[str, Any] = {
        "model": str(checkpoint.weights_folder()),
        "served_model_name": settings.name,
        "tokenizer": str(checkpoint.tokenizer_folder),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": FIT_TO_MEMORY,
    }
    if settings.gpus:
        arguments["gpu_memory_utilization"] = round(USABLE_MEMORY * min(settings.gpus, 1), 3)
    if settings.shards > 1:
        # The replica owns all its GPUs. Left alone, vLLM would ask Ray for as many again.
        arguments["distributed_executor_backend"] = "mp"
    arguments |= _without_mistral_formats(checkpoint, Path(arguments["model"]))
    if checkpoint.task != "generate":
        arguments |= pooling_arguments(checkpoint)
    arguments |= _without_reasoning(settings.engine_args)
    arguments["structured_outputs_config"] = {
        **_without_reasoning(settings.engine_args.get("structured_outputs_config", {})),
        "backend": "guidance",
    }
    if checkpoint.family.images and checkpoint.task == "generate":
        arguments["limit_mm_per_prompt"] = limit_mm_per_prompt(checkpoint)
        arguments["mm_processor_kwargs"] = processor_kwargs(checkpoint)
    return arguments


def _without_reasoning(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in REASONING_KEYS}


def _without_mistral_formats(checkpoint: Checkpoint, weights: Path) -> dict[str, str]:
    """vLLM prefers Mistral's own files where it sees them, but prompts come from transformers'."""
    folders = (weights, checkpoint.tokenizer_folder)
    if not any(any(folder.glob("consolidated*.safetensors")) for folder in folders):
        return {}
    if not any(weights.glob("model*.safetensors")):
        return {"tokenizer_mode": "hf"}
    return {"tokenizer_mode": "hf", "config_format": "hf", "load_format": "hf"}


def turn_on_gpu(share: float) -> AbstractContextManager[object]:
    """vLLM counts all the memory that a GPU loses while it starts, so sharers start in turn."""
    if not 0 < share < 1:
        return nullcontext()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return FileLock(Path(tempfile.gettempdir()) / f"beamsplit-{os.getuid()}-gpu-{gpu}.lock")
