"""Loads a checkpoint's weights for the transformers engine."""

import logging
import pkgutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig
from transformers.utils.logging import disable_progress_bar

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.errors import ConfigError


def load_model(checkpoint: Checkpoint, args: TransformersArgs, loader: Any = None) -> Any:
    """Loads the weights.

    `loader` is the class to load it with, for a model that is no language model."""
    disable_progress_bar()
    device = _choose_device(args.device)
    options = _configure_eight_bit() if args.load_in_8bit else {}
    folder, settings = checkpoint.weights_folder(), checkpoint.settings
    try:
        model, report = (loader or _choose_loader(checkpoint)).from_pretrained(
            folder,
            device_map=device,
            # Most CPUs emulate 16-bit arithmetic, slowly.
            dtype="float32" if args.dtype == "auto" and device == "cpu" else args.dtype,
            attn_implementation=args.attn_implementation,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (ValueError, ImportError) as error:
        raise ConfigError(
            f"{settings.source} cannot be loaded with engine_args {settings.engine_args}: {error}"
        ) from error
    # transformers fills missing weights with random ones, and the model would talk nonsense.
    # BERT's own pooler is often left out, and an embedding does not use it.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise ConfigError(
            f"{settings.source} lacks {len(missing)} of its weights, such as the one "
            f"for {missing[0]}; check that every shard is there"
        )
    return model


def start_model_thread(checkpoint: Checkpoint, args: TransformersArgs) -> ThreadPoolExecutor:
    """Starts the thread that runs the model, and sets how many threads torch uses from it.

    Ray would leave a replica that reserves no CPU with one thread, so it gets the whole machine."""
    reserved = int(checkpoint.settings.resources.cpus)
    threads = args.threads or reserved or psutil.cpu_count(logical=False) or 1
    return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))


def _choose_loader(checkpoint: Checkpoint) -> Any:
    if checkpoint.family.model_class:
        return pkgutil.resolve_name(checkpoint.family.model_class)
    return AutoModelForImageTextToText if checkpoint.family.images else AutoModelForCausalLM


def _configure_eight_bit() -> dict[str, Any]:
    if find_spec("bitsandbytes") is None:
        raise ConfigError(
            "engine_args.load_in_8bit needs `pip install '.[bitsandbytes]'` in Beamsplit's checkout"
        )
    # It would warn of a cast for every layer of every token.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}


def _choose_device(wanted: str) -> str:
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
