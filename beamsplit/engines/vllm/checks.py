"""Finds the mistakes in a vLLM model's settings, without importing vLLM."""

import ast
import importlib.metadata
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.pooling_arguments import find_pooling_problem
from beamsplit.errors import quote
from beamsplit.settings import ModelSettings, suggest

# The arguments of every supported vLLM, for where none is installed. A test keeps it complete.
KNOWN_NAMES = Path(__file__).with_name("argument_names.txt")
# The ingress and the media tier must agree with the engine on these, so they are set elsewhere.
MODEL_KEYS = {
    "model": "source",
    "revision": "revision",
    "tokenizer": "tokenizer",
    "trust_remote_code": "trust_remote_code",
    "limit_mm_per_prompt": "media.max_images",
    "tokenizer_revision": "tokenizer_revision",
    "hf_config_path": "source",
    "convert": "task",
    "pooler_config": "files, which say how it pools (docs/retrieval.md)",
    **dict.fromkeys(("generation_config", "override_generation_config"), "sampling"),
    # These belong to vLLM's own server.
    **dict.fromkeys(("chat_template", "chat_template_content_format"), "chat_template"),
    **dict.fromkeys(
        ("chat_template_kwargs", "default_chat_template_kwargs"), "chat_template_kwargs"
    ),
    **dict.fromkeys(("tool_call_parser", "enable_auto_tool_choice"), "tool_format"),
    **dict.fromkeys(("lora_modules", "default_mm_loras"), "adapters"),
}
# These tell a rank where the others are.
NODE_KEYS = (
    *("nnodes", "node_rank", "master_addr", "data_parallel_address", "data_parallel_rank"),
    *("data_parallel_start_rank", "data_parallel_external_lb", "data_parallel_hybrid_lb"),
)
# With these, `hf_overrides` makes a reranker of a model that the ingress takes to generate.
RERANKER_OVERRIDES = ("classifier_from_token", "is_original_qwen3_reranker")
# With a reasoning parser, vLLM holds a grammar back until the reasoning ends, or for good if the
# model never reasons. Beamsplit parses reasoning itself, and its grammars allow for it.
REASONING_KEYS = ("reasoning_parser", "reasoning_parser_plugin")
# Arguments that do nothing, because the ingress or the media tier does their work, and why.
OVERRIDDEN = {
    **dict.fromkeys((*REASONING_KEYS, "reasoning_config"), "Beamsplit parses reasoning itself"),
    "served_model_name": "clients use the model's name and aliases",
    "media_io_kwargs": "the model's `media` says how images and clips are read",
    **dict.fromkeys(
        ("allowed_local_media_path", "allowed_media_domains"),
        "args.media.fetch says what is fetched",
    ),
    **dict.fromkeys(
        (
            "interleave_mm_strings",
            "io_processor_plugin",
            "enable_prompt_embeds",
            "enable_mm_embeds",
        ),
        "Beamsplit builds every prompt itself",
    ),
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
# These tables of vLLM's registry list the models that it has dropped.
DROPPED = ("_PREVIOUSLY_SUPPORTED_MODELS", "_OOT_SUPPORTED_MODELS")


def mistakes(model: ModelSettings) -> Iterator[str]:
    args, gpus, shards = model.engine_args, model.gpus, model.shards
    yield from find_wrong_arguments(args, list_argument_names())
    yield from _find_overridden_arguments(args)
    yield from _find_unservable_pooling(model)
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
    for key in ("distributed_executor_backend", "data_parallel_backend"):
        if gpus and args.get(key) == "ray":
            yield (
                f"engine_args.{key} is 'ray', so vLLM would ask for more GPUs "
                f"beside the {gpus:g} that the replica holds; remove it"
            )
    for key in filter(args.__contains__, NODE_KEYS):
        yield f"engine_args.{key} cannot be set, since Ray chooses the nodes; use resources.nodes"


def find_wrong_arguments(args: Mapping[str, Any], known: list[str]) -> Iterator[str]:
    for key, value in args.items():
        if key in MODEL_KEYS:
            yield f"engine_args.{key} cannot be set; use the model's {MODEL_KEYS[key]}"
        elif key == "hf_token" and isinstance(value, str):
            yield "engine_args.hf_token would be logged by Serve; set HF_TOKEN on the nodes instead"
        elif key not in known:
            hint = suggest(key, known, otherwise="see vLLM's list of engine arguments")
            yield f"vLLM has no engine_args.{key}; {hint}"
        elif key in GUARDED and value not in GUARDED[key][0]:
            yield f"engine_args.{key} is {quote(value)}, which {GUARDED[key][1]}; remove it"
        elif key == "hf_overrides" and isinstance(value, dict):
            for name in filter(value.get, RERANKER_OVERRIDES):
                yield f"engine_args.hf_overrides.{name} cannot be set; use `task: rerank`"


def _find_overridden_arguments(args: Mapping[str, Any]) -> Iterator[str]:
    """Finds the arguments that Beamsplit overrides. A replica starts with these all the same."""
    for key in filter(args.get, OVERRIDDEN):
        yield f"engine_args.{key} does nothing, because {OVERRIDDEN[key]}; remove it"
    for key, value in args.get("structured_outputs_config", {}).items():
        if value and (key != "backend" or value not in ("auto", "guidance")):
            yield (
                f"engine_args.structured_outputs_config.{key} does nothing, because Beamsplit "
                "writes every grammar itself, for llguidance; remove it"
            )


def _find_unservable_pooling(model: ModelSettings) -> Iterator[str]:
    """Finds pooling that vLLM cannot serve, if this machine has the files.

    Their other faults are reported elsewhere."""
    with suppress(OSError, ValueError):
        if hub.is_here(model.source, model.revision):
            checkpoint = Checkpoint(model)
            if checkpoint.task != "generate" and (problem := find_pooling_problem(checkpoint)):
                yield problem


def list_argument_names() -> list[str]:
    spec = importlib.util.find_spec("vllm")
    if spec and spec.origin:
        return read_declared_names(Path(spec.origin).parent)
    return KNOWN_NAMES.read_text().split()


def read_declared_names(package: Path) -> list[str]:
    """Reads the fields of `AsyncEngineArgs`, from its source: importing vLLM takes many seconds."""
    module = ast.parse((package / "engine" / "arg_utils.py").read_bytes())
    return [
        ast.unparse(field.target)
        for node in module.body
        if isinstance(node, ast.ClassDef) and node.name.endswith("EngineArgs")
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    ]


def find_unknown_architecture(checkpoint: Checkpoint) -> str | None:
    """Says if vLLM lacks the model. It cannot tell where vLLM is absent, or has plug-ins."""
    names, args = set(checkpoint.architectures), checkpoint.settings.engine_args
    spec = importlib.util.find_spec("vllm")
    # vLLM runs other models through transformers' code, or the checkpoint's own.
    if checkpoint.has_transformers_code or "hf_overrides" in args or not (spec and spec.origin):
        return None
    if names & _read_registry(Path(spec.origin).parent) or _has_plugins():
        return None
    return "neither this vLLM nor this transformers has its architecture; upgrade them"


def _read_registry(package: Path) -> set[object]:
    module = ast.parse((package / "model_executor/models/registry.py").read_bytes())
    return {
        key.value
        for node in module.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) not in DROPPED
        for key in getattr(node.value, "keys", ())
        if isinstance(key, ast.Constant)
    }


def _has_plugins() -> bool:
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    return any(not each.module.startswith(("vllm.", "beamsplit.")) for each in plugins)
