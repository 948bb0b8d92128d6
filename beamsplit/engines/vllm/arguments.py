"""From a model's settings to how vLLM is started. It needs no vLLM, so it is easy to test."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.checks import REASONING_KEYS, find_wrong_arguments
from beamsplit.engines.vllm.pooling_arguments import build_pooling_arguments
from beamsplit.errors import ConfigError
from beamsplit.processing import build_processor_kwargs, limit_mm_per_prompt

# The rest of a GPU share is left for the CUDA context and for spikes.
USABLE_MEMORY = 0.9
# vLLM's value of max_model_len for the longest context that fits in memory.
FIT_TO_MEMORY = -1
# torch's and DeepGEMM's caches lie inside vLLM's.
COMPILE_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TILELANG_CACHE_DIR": "tilelang",
}


def build_engine_arguments(checkpoint: Checkpoint, known: list[str]) -> dict[str, Any]:
    settings = checkpoint.settings
    if mistakes := list(find_wrong_arguments(settings.engine_args, known)):
        raise ConfigError("; ".join(mistakes))

    arguments: dict[str, Any] = {
        "model": str(checkpoint.weights_folder()),
        "served_model_name": settings.name,
        "tokenizer": str(checkpoint.engine_tokenizer_folder),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": FIT_TO_MEMORY,
    }
    # With a GPU to itself, vLLM measures how much memory it can use.
    if 0 < settings.gpus < 1:
        arguments["gpu_memory_utilization"] = round(USABLE_MEMORY * settings.gpus, 3)
    if settings.shards > 1:
        # The replica owns all its GPUs. Left alone, vLLM would ask Ray for as many again.
        arguments["distributed_executor_backend"] = "mp"
    arguments |= _avoid_mistral_formats(checkpoint, Path(arguments["model"]))
    pooling = {} if checkpoint.task == "generate" else build_pooling_arguments(checkpoint)
    arguments |= pooling | _disable_reasoning(settings.engine_args)
    if overrides := pooling.get("hf_overrides"):
        arguments["hf_overrides"] = arguments["hf_overrides"] | overrides
    arguments["structured_outputs_config"] = {
        **_disable_reasoning(settings.engine_args.get("structured_outputs_config", {})),
        "backend": "guidance",
    }
    if draft := checkpoint.draft_folder():
        arguments["speculative_config"] = arguments["speculative_config"] | {"model": str(draft)}
    if checkpoint.is_text_only:
        arguments["limit_mm_per_prompt"] = {"image": 0, "audio": 0}
    if checkpoint.family.images and checkpoint.task == "generate":
        arguments["limit_mm_per_prompt"] = limit_mm_per_prompt(checkpoint)
        arguments["mm_processor_kwargs"] = build_processor_kwargs(checkpoint)
    return arguments


def _disable_reasoning(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in REASONING_KEYS}


def _avoid_mistral_formats(checkpoint: Checkpoint, weights: Path) -> dict[str, str]:
    """Makes vLLM read transformers' files.

    It prefers Mistral's own where it sees them, but prompts come from transformers'."""
    folders = (weights, checkpoint.tokenizer_folder)
    if not any(any(folder.glob("consolidated*.safetensors")) for folder in folders):
        return {}
    if not any(weights.glob("model*.safetensors")):
        return {"tokenizer_mode": "hf"}
    return {"tokenizer_mode": "hf", "config_format": "hf", "load_format": "hf"}


def share_compile_caches() -> None:
    """Keeps compiled graphs and kernels beside the weights, where other replicas find them."""
    with suppress(OSError):
        (root := Path(constants.HF_HOME, "compiled")).mkdir(parents=True, exist_ok=True)
    # With a model cache that is read-only, each library uses the home folder.
    if os.access(root, os.W_OK):
        for variable, folder in COMPILE_CACHES.items():
            os.environ.setdefault(variable, str(root / folder))


def lock_gpu_start(share: float) -> AbstractContextManager[object]:
    """Lets the models that share a GPU start one at a time.

    vLLM counts as its own all the memory that a GPU loses while it starts."""
    if not 0 < share < 1:
        return nullcontext()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return FileLock(Path(tempfile.gettempdir()) / f"beamsplit-{os.getuid()}-gpu-{gpu}.lock")
