"""From a model's settings to how vLLM is started. It needs no vLLM, so it is easy to test."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.processing import limit_mm_per_prompt, processor_kwargs
from beamsplit.settings import suggestion

# The rest of a GPU share is left for the CUDA context and for spikes.
USABLE_MEMORY = 0.9
# The ingress and the media tier must agree with the engine on these, so they are set elsewhere.
MODEL_KEYS = {
    "model": "source",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "trust_remote_code": "trust_remote_code",
    "limit_mm_per_prompt": "media.max_images",
}


def engine_arguments(checkpoint: Checkpoint, known: list[str]) -> dict[str, Any]:
    settings = checkpoint.settings
    for key in settings.engine_args:
        if key in MODEL_KEYS:
            raise ConfigError(f"engine_args.{key} cannot be set; use the model's {MODEL_KEYS[key]}")
        if key not in known:
            raise ConfigError(f"vLLM has no engine_args.{key}; {suggestion(key, known)}")

    arguments: dict[str, Any] = {
        "model": str(checkpoint.weights_folder()),
        "served_model_name": settings.name,
        "tokenizer": str(checkpoint.tokenizer_folder),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": checkpoint.max_model_len,
    }
    if settings.gpus:
        arguments["gpu_memory_utilization"] = round(USABLE_MEMORY * min(settings.gpus, 1), 3)
    if settings.shards > 1:
        # The replica owns all its GPUs. Left alone, vLLM would ask Ray for as many again.
        arguments["distributed_executor_backend"] = "mp"
    arguments |= settings.engine_args
    arguments["structured_outputs_config"] = {
        **settings.engine_args.get("structured_outputs_config", {}),
        "backend": "guidance",
    }
    if checkpoint.family.images:
        arguments["limit_mm_per_prompt"] = limit_mm_per_prompt(checkpoint)
        arguments["mm_processor_kwargs"] = processor_kwargs(checkpoint)
    return arguments


def turn_on_gpu(share: float) -> AbstractContextManager[object]:
    """vLLM counts all the memory that a GPU loses while it starts, so sharers start in turn."""
    if not 0 < share < 1:
        return nullcontext()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return FileLock(Path(tempfile.gettempdir()) / f"beamsplit-{os.getuid()}-gpu-{gpu}.lock")
