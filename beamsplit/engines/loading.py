"""Loads a checkpoint's weights for the transformers engine."""

from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import disable_progress_bar

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.settings import TransformersArgs


def load_model(checkpoint: Checkpoint, args: TransformersArgs) -> Any:
    disable_progress_bar()
    device = _device(args.device)
    loader = AutoModelForImageTextToText if checkpoint.family.images else AutoModelForCausalLM
    return loader.from_pretrained(
        checkpoint.weights_folder(),
        device_map=device,
        # Most CPUs emulate 16-bit arithmetic, slowly.
        dtype="float32" if args.dtype == "auto" and device == "cpu" else args.dtype,
        attn_implementation=args.attn_implementation,
        trust_remote_code=checkpoint.settings.trust_remote_code,
    )


def thread_count(checkpoint: Checkpoint, args: TransformersArgs) -> int:
    """Ray would leave a replica that reserves no CPU with one thread; give it the machine."""
    reserved = int(checkpoint.settings.resources.cpus)
    return args.threads or reserved or psutil.cpu_count(logical=False) or 1


def _device(wanted: str) -> str:
    gpus, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if wanted == "auto":
        # As a device map, "auto" spreads the model over the GPUs that this replica can see.
        return "auto" if gpus else "mps" if mps else "cpu"
    kind, _, index = wanted.partition(":")
    if (kind == "cuda" and int(index or 0) >= gpus) or (kind == "mps" and not mps):
        raise ConfigError(
            f"engine_args.device is {wanted!r}, which this replica cannot see (it has {gpus} "
            "CUDA devices); use 'auto' or 'cpu', or reserve GPUs with resources.gpus"
        )
    return wanted
