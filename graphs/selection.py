"""The flags that choose what to serve, and the config that they come to."""

import argparse
import importlib.util
import re
from pathlib import Path
from typing import get_args

from beamsplit.settings import RESERVED_NAMES, ToolFormat
from graphs.config import DEFAULT_CONFIG, Config, Yaml, application_of, parse_config, read_yaml

MODEL_FLAGS = ("engine", "tool_format")


def add_flags(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--config", type=Path, metavar="FILE", help="a Serve config (default: two small models)"
    )
    choice.add_argument("--model", metavar="SOURCE", help="one model: a hub id or a folder")
    parser.add_argument("--engine", help="vllm, transformers, tgi or module:Class")
    parser.add_argument("--tool-format", choices=get_args(ToolFormat), help="default: detected")


def select(flags: argparse.Namespace) -> Config:
    document = read_yaml(flags.config or DEFAULT_CONFIG)
    application = application_of(document)
    if flags.model:
        application["args"]["models"] = [_one_model(flags.model, flags.engine)]
    if chosen := {key: value for key in MODEL_FLAGS if (value := getattr(flags, key))}:
        # Check the file's shape before editing it.
        parse_config(document)
        for model in application["args"]["models"]:
            model |= chosen
    return parse_config(document)


def _one_model(source: str, engine: str | None) -> Yaml:
    import torch

    gpu = torch.cuda.device_count() > 0
    if engine is None:
        vllm = importlib.util.find_spec("vllm") is not None
        engine = "vllm" if vllm and gpu else "transformers"
        why = "no GPU was found" if not gpu else f"vLLM is {'' if vllm else 'not '}installed"
        print(f"Using the {engine} engine: {why}.")
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(source).resolve().name).strip("_.-")
    return {
        "name": name if name not in ("", *RESERVED_NAMES) else "model",
        "source": source,
        "engine": engine,
        "resources": {"cpus": 0, "gpus": int(gpu and engine != "tgi")},
    }
