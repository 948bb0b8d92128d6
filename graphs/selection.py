"""The flags that choose what to serve, and the config that they come to."""

import argparse
import importlib.util
import pkgutil
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from beamsplit.capabilities import BUILT_IN_ENGINES, Task, engine_spec
from beamsplit.errors import ConfigError
from beamsplit.settings import RESERVED_NAMES, ToolFormat
from beamsplit.settings.models import PARALLEL_SIZES
from graphs.config import DEFAULT_CONFIG, Config, Yaml, find_application, parse_config, read_yaml
from graphs.vllm_flags import apply_vllm_flags, set_key


@dataclass(frozen=True)
class Flag:
    name: str
    key: str
    """What it sets, under `args`. A key under `models` is set for every model."""
    help: str
    options: dict[str, Any] = field(default_factory=dict)
    engines: tuple[str, ...] = ()
    """The built-in engines that take it, if not all do."""


def _make_engine_flag(name: str, key: str, engines: str, help: str, **options: Any) -> Flag:
    help = f"{engines}: {help}"
    return Flag(name, f"models.engine_args.{key}", help, options, tuple(engines.split(", ")))


VLLM_ARGUMENTS = "beamsplit.engines.vllm.checks:list_argument_names"
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
COUNT, NUMBER = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}
FLAGS = (
    Flag("--engine", "models.engine", "vllm, transformers, tgi or module:Class"),
    Flag("--task", "models.task", "default: detected", {"choices": get_args(Task)}),
    Flag(
        "--tool-format",
        "models.tool_format",
        "default: detected",
        {"choices": get_args(ToolFormat)},
    ),
    Flag("--trust-remote-code", "models.trust_remote_code", "run a checkpoint's own code", SWITCH),
    Flag(
        "--max-model-len",
        "models.engine_args.max_model_len",
        "prompt plus reply, or auto",
        {"metavar": "N"},
    ),
    Flag("--max-image-tokens", "models.media.max_image_tokens", "for one image", COUNT),
    Flag("--temperature", "models.sampling.temperature", "where a request has none", NUMBER),
    Flag("--top-p", "models.sampling.top_p", "where a request has none", NUMBER),
    Flag("--max-tokens", "models.sampling.max_tokens", "where a request has none", COUNT),
    Flag("--allow-anonymous", "ingress.allow_anonymous", "with no keys, admit everyone", SWITCH),
    Flag(
        "--allow-folder",
        "media.allowed_folders",
        "let clients name files in it; may be repeated",
        {"action": "append", "type": lambda text: str(Path(text).expanduser().resolve())},
    ),
    Flag(
        "--allow-host",
        "media.fetch.allow",
        "fetch images from this private host or network; may be repeated",
        {"action": "append"},
    ),
    _make_engine_flag(
        "--dtype", "dtype", "transformers, vllm", "auto, float32, float16 or bfloat16"
    ),
    _make_engine_flag("--device", "device", "transformers", "auto, cpu, cuda, cuda:N or mps"),
    _make_engine_flag(
        "--attention", "attn_implementation", "transformers", "such as sdpa or eager"
    ),
    _make_engine_flag("--load-in-8bit", "load_in_8bit", "transformers", "8-bit weights", **SWITCH),
    _make_engine_flag("--endpoint", "endpoint", "tgi", "default: http://127.0.0.1:8080"),
    _make_engine_flag("--launch", "launch", "tgi", "start it in Docker unless it is up", **SWITCH),
    _make_engine_flag("--model-cache", "model_cache", "tgi", "its downloads (default: ~/data)"),
    _make_engine_flag("--startup-timeout", "startup_timeout_s", "tgi", "default: 600 s", **NUMBER),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--config", type=Path, metavar="FILE", help="a Serve config (default: two small models)"
    )
    choice.add_argument(
        "--model", metavar="SOURCE", help="one model: a hub id, a folder or a bucket"
    )
    parser.epilog = "With --model, it also takes the flags of `vllm serve`, such as -tp 4."
    for flag in FLAGS:
        parser.add_argument(flag.name, help=flag.help, **flag.options)


def select(flags: argparse.Namespace) -> Config:
    document = read_yaml(flags.config or DEFAULT_CONFIG)
    application = find_application(document)
    if flags.model:
        application["args"]["models"] = [_configure_one_model(flags)]
    if given := _list_given(flags):
        # Check the file's shape before editing it.
        parse_config(document)
        for flag, value in given:
            _apply(flag, value, application["args"])
    return parse_config(document)


def _list_given(flags: argparse.Namespace) -> list[tuple[Flag, object]]:
    values = [getattr(flags, flag.name[2:].replace("-", "_")) for flag in FLAGS]
    return [(flag, value) for flag, value in zip(FLAGS, values, strict=True) if value is not None]


def _apply(flag: Flag, value: object, args: Yaml) -> None:
    if not flag.key.startswith("models."):
        set_key(args, flag.key, value)
        return
    for model in args["models"]:
        engine = model.get("engine") or "vllm"
        if flag.engines and engine in BUILT_IN_ENGINES and engine not in flag.engines:
            raise ConfigError(
                f"{flag.name} needs --engine {' or '.join(flag.engines)}, "
                f"and model {model['name']!r} runs on {engine}"
            )
        set_key(model, flag.key.removeprefix("models."), value)


def _configure_one_model(flags: argparse.Namespace) -> Yaml:
    import torch

    gpus = torch.cuda.device_count()
    engine = flags.engine or _choose_engine(flags, gpus)
    if not engine_spec(engine).loads_weights or flags.device in ("cpu", "mps"):
        gpus = 0
    elif flags.device in (None, "cuda"):
        # Otherwise it takes them all: `auto` spreads over them, and `cuda:N` counts among them.
        gpus = min(gpus, 1)
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(flags.model).resolve().name).strip("_.-")
    model: Yaml = {
        "name": name if name not in ("", *RESERVED_NAMES) else "model",
        "source": flags.model,
        "engine": engine,
        "resources": {"cpus": 0, "gpus": gpus},
    }
    if words := getattr(flags, "vllm_flags", None):
        if engine != "vllm":
            flag = words[0].partition("=")[0]
            raise ConfigError(f"{flag} is not a flag of Beamsplit's, and vLLM's need --engine vllm")
        apply_vllm_flags(words, model, pkgutil.resolve_name(VLLM_ARGUMENTS)())
        if any(model.get("engine_args", {}).get(key, 1) != 1 for key in PARALLEL_SIZES):
            del model["resources"]["gpus"]
    return model


def _choose_engine(flags: argparse.Namespace, gpus: int) -> str:
    vllm = importlib.util.find_spec("vllm") is not None
    engine = "vllm" if vllm and gpus else "transformers"
    why = "no GPU was found" if not gpus else f"vLLM is {'' if vllm else 'not '}installed"
    if words := getattr(flags, "vllm_flags", None):
        engine, why = "vllm", f"{words[0].partition('=')[0]} is taken for one of its flags"
    for flag, _ in _list_given(flags):
        if len(flag.engines) == 1:
            engine, why = flag.engines[0], f"{flag.name} needs it"
    print(f"Using the {engine} engine: {why}.")
    return engine
