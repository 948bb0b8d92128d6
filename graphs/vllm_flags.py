"""Reads the flags of a `vllm serve` command, so that the same line works for `beamsplit serve`."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from beamsplit.admission.teams.operators import DEFAULT_VARIABLE
from beamsplit.errors import ConfigError
from beamsplit.settings import suggest
from graphs.config import Yaml

FLAG = re.compile(r"--?[A-Za-z].*")
SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "cc": "compilation_config",
    "sc": "speculative_config",
}
# Flags whose value goes to one of the model's own keys.
MODEL_FLAGS = {
    **{name: name for name in ("revision", "tokenizer", "tokenizer_revision", "chat_template")},
    "default_chat_template_kwargs": "chat_template_kwargs",
    "override_generation_config": "sampling",
}
# Engine arguments that are a list even with one value.
LISTS = ("cudagraph_capture_sizes", "ignore_patterns", "logits_processors", "lora_target_modules")
FROM_TEMPLATE = "that is learnt from the chat template"
NOT_NEEDED = {
    **dict.fromkeys(("tool_call_parser", "tool_parser_plugin"), FROM_TEMPLATE),
    **dict.fromkeys(("reasoning_parser", "reasoning_parser_plugin"), FROM_TEMPLATE),
    "chat_template_content_format": FROM_TEMPLATE,
    "enable_auto_tool_choice": "tools are always on",
    "enable_prompt_tokens_details": "usage always has cached tokens",
    "enable_request_id_headers": "every reply has X-Request-Id",
    "api_server_count": "the ingress scales by itself",
    "distributed_executor_backend": "Beamsplit chooses it",
    "guided_decoding_backend": "grammars always use llguidance",
    **dict.fromkeys(
        ("uvicorn_log_level", "disable_uvicorn_access_log", "disable_log_requests", "max_log_len"),
        "the log has one line for each request, and no prompts",
    ),
}
# Flags that must not be dropped, and what does their work here.
ELSEWHERE = {
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile"), "set it under http_options in a config"),
    "allowed_origins": "set ingress.cors_origins in a config",
    "root_path": "set route_prefix in a config",
    "allowed_local_media_path": "use --allow-folder",
    "allowed_media_domains": "use --allow-host for private hosts; public ones are allowed",
    "generation_config": "use --override-generation-config, or `sampling` in a config",
    **dict.fromkeys(("nnodes", "node_rank", "headless"), "set resources.nodes in a config"),
}


def apply_vllm_flags(words: list[str], model: Yaml, known: list[str]) -> None:
    """Puts each flag in a model's settings. `known` are the names of vLLM's engine arguments."""
    for flag, values in _group(words):
        name, _, path = flag.lstrip("-").partition(".")
        name = SHORT_NAMES.get(name, name.replace("-", "_"))
        if re.fullmatch(r"O\d?", name):
            name, values = "optimization_level", values or [name[1:]]
        if name.startswith("no_") and name not in known:
            name, values = name.removeprefix("no_"), ["false"]
        if name in NOT_NEEDED:
            print(f"{flag} is not needed: {NOT_NEEDED[name]}.", file=sys.stderr)
        elif name in ELSEWHERE:
            raise ConfigError(f"{flag} is not a flag here; {ELSEWHERE[name]}")
        elif name in (*CONVERSIONS, *MODEL_FLAGS) and not values:
            raise ConfigError(f"{flag} needs a value")
        elif name in CONVERSIONS:
            try:
                CONVERSIONS[name](
                    model, [json.dumps({path: _parse(values[0])})] if path else values
                )
            except (ValueError, KeyError, TypeError, AttributeError):
                raise ConfigError(f"{flag} has a value that vLLM would not take") from None
        elif name in MODEL_FLAGS:
            is_json = name.endswith(("kwargs", "config"))
            set_key(
                model, f"{MODEL_FLAGS[name]}.{path}", _parse(values[0]) if is_json else values[0]
            )
        elif name in known:
            parsed = list(map(_parse, values)) or [True]
            is_list = len(parsed) > 1 or name in LISTS
            set_key(model, f"engine_args.{name}.{path}", parsed if is_list else parsed[0])
        else:
            flags = ["--" + each.replace("_", "-") for each in (*known, *CONVERSIONS, *MODEL_FLAGS)]
            hint = suggest(flag, flags, otherwise="see `beamsplit serve --help`")
            raise ConfigError(f"neither Beamsplit nor vLLM's engine has the flag {flag}; {hint}")


def _group(words: list[str]) -> Iterator[tuple[str, list[str]]]:
    starts = [at for at, word in enumerate(words) if FLAG.fullmatch(word)]
    if starts[:1] != [0]:
        raise ConfigError(f"{words[0]!r} belongs to no flag; name the model with --model")
    for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
        flag, has_value, value = words[start].partition("=")
        yield flag, [value] * bool(has_value) + words[start + 1 : end]


def _parse(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return None if text == "None" else text


def set_key(block: Yaml, path: str, value: object) -> None:
    """Sets the key at a dotted path, and adds any blocks that are missing above it."""
    *parents, last = filter(None, path.split("."))
    for key in parents:
        block[key] = block.get(key) or {}
        block = block[key]
    block[last] = value


def _set_names(model: Yaml, names: list[str]) -> None:
    """A name such as org/model can only be an alias."""
    if re.fullmatch(r"[A-Za-z0-9][\w.-]*", names[0]):
        model["name"] = names[0]
    model["aliases"] = [name for name in names if name not in (model["name"], model["source"])]


def _set_keys(_: Yaml, keys: list[str]) -> None:
    # Serve logs its settings, so keys go to the replicas in a variable.
    os.environ[DEFAULT_VARIABLE] = ",".join(keys)


def _set_adapters(model: Yaml, modules: list[str]) -> None:
    for text in modules:
        if text.startswith("{"):
            name, source = map(json.loads(text).__getitem__, ("name", "path"))
        else:
            name, source = text.split("=", 1)
        model.setdefault("adapters", []).append({"name": name, "source": source})


def _set_media_limits(model: Yaml, values: list[str]) -> None:
    for kind, limit in json.loads(values[0]).items():
        if kind in ("image", "video"):
            set_key(
                model, f"media.max_{kind}s", limit["count"] if isinstance(limit, dict) else limit
            )


CONVERSIONS: dict[str, Callable[[Yaml, list[str]], None]] = {
    "served_model_name": _set_names,
    "api_key": _set_keys,
    "lora_modules": _set_adapters,
    "limit_mm_per_prompt": _set_media_limits,
}
