"""Finds the mistakes in a vLLM model's settings, without importing vLLM."""

import ast
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from beamsplit.errors import quoted
from beamsplit.settings import ModelSettings, suggestion

# The arguments of every supported vLLM, for where none is installed. A test keeps it complete.
KNOWN_NAMES = Path(__file__).with_name("argument_names.txt")
# The ingress and the media tier must agree with the engine on these, so they are set elsewhere.
MODEL_KEYS = {
    "model": "source",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "trust_remote_code": "trust_remote_code",
    "limit_mm_per_prompt": "media.max_images",
}
# Arguments that would break a guarantee: the values that are safe, and what any other does.
GUARDED: dict[str, tuple[tuple[object, ...], str]] = {
    "skip_tokenizer_init": ((False,), "leaves vLLM unable to enforce tool calls and formats"),
    "tokens_only": ((False,), "leaves vLLM unable to enforce tool calls and formats"),
    "logprobs_mode": (("raw_logprobs", "processed_logprobs"), "would pass logits off as logprobs"),
    "video_pruning_rate": ((0,), "drops tokens that usage would still count"),
    "runner": (("auto", "generate"), "stops the model from generating"),
    "mm_encoder_only": ((False,), "stops the model from generating"),
}


def mistakes(model: ModelSettings) -> Iterator[str]:
    args, gpus, shards = model.engine_args, model.gpus, model.shards
    yield from wrong_arguments(args, argument_names())
    if gpus > shards:
        yield (
            f"resources.gpus is {gpus:g}, but vLLM would use {shards}; "
            f"set engine_args.tensor_parallel_size to {gpus:g}, or remove resources.gpus"
        )
    if shards > 1 and not gpus:
        yield f"resources.gpus is 0, but vLLM would need {shards}; remove resources.gpus"
    if 0 < gpus < (memory := args.get("gpu_memory_utilization", 0)):
        yield (
            f"engine_args.gpu_memory_utilization is {memory:g}, but resources.gpus reserves only "
            f"{gpus:g} of the GPU; lower it, or remove it"
        )
    if gpus and args.get("distributed_executor_backend") == "ray":
        yield (
            "engine_args.distributed_executor_backend is 'ray', so vLLM would ask for more GPUs "
            f"beside the {gpus:g} that the replica holds; remove it"
        )


def wrong_arguments(args: Mapping[str, Any], known: list[str]) -> Iterator[str]:
    for key, value in args.items():
        if key in MODEL_KEYS:
            yield f"engine_args.{key} cannot be set; use the model's {MODEL_KEYS[key]}"
        elif key not in known:
            hint = suggestion(key, known, otherwise="see vLLM's list of engine arguments")
            yield f"vLLM has no engine_args.{key}; {hint}"
        elif key in GUARDED and value not in GUARDED[key][0]:
            yield f"engine_args.{key} is {quoted(value)}, which {GUARDED[key][1]}; remove it"


def argument_names() -> list[str]:
    spec = importlib.util.find_spec("vllm")
    if spec and spec.origin:
        return declared_names(Path(spec.origin).parent)
    return KNOWN_NAMES.read_text().split()


def declared_names(package: Path) -> list[str]:
    """The fields of `AsyncEngineArgs`, from its source: importing vLLM takes many seconds."""
    module = ast.parse((package / "engine" / "arg_utils.py").read_bytes())
    return [
        ast.unparse(field.target)
        for node in module.body
        if isinstance(node, ast.ClassDef) and node.name.endswith("EngineArgs")
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    ]
