"""Starts each contender on simulated GPUs, with the same models and engine arguments."""

import json
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.load import Json
from benchmarks.servers import NO_CPUS, SHIPPED, Server, Starting
from tests.servers import BIN, ROOT, free_port, started
from tests.simulator.models import save_text_model
from tests.support.downloads import SMOLLM, downloaded
from tests.tiny import tiny_checkpoint

BEAMSPLIT, RUST, PYTHON, RAY = NAMES = ("beamsplit", "vllm-rust", "vllm-python", "ray-serve-llm")
# An 8B model in 16 bits on a GPU that reads 2 TB a second. tests/simulator explains the numbers.
GPU = {"SIMGPU": "8,0.03,20000,15e6", "SIMGPU_KV_TOKENS": "160000", "SIMGPU_REPLY_TOKENS": "128"}
# Ray counts these only to place replicas.
RAY_NODE = {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 6, "GPU": 4})}
ENGINE = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TOOL_PARSER = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}
CATCH_UP_S = 0.5


@dataclass
class Contender:
    name: str
    servers: dict[str, list[Server]] = field(default_factory=dict)
    """For each model. vLLM needs a server for each model and replica, and Beamsplit has one."""
    started_in_s: float = 0
    text_model: str = "text"

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(BEAMSPLIT)

    def url(self, model: str = "text", client: int = 0) -> str:
        """A client always gets the same replica, which is the best case for its cache."""
        return self.servers[model][client % len(self.servers[model])].url

    def distinct_servers(self) -> list[Server]:
        return list({id(s): s for replicas in self.servers.values() for s in replicas}.values())

    def processes(self) -> list[tuple[str, psutil.Process]]:
        return [pair for server in self.distinct_servers() for pair in server.processes()]

    def cpu_s(self) -> Counter[str]:
        return sum((server.cpu_s() for server in self.distinct_servers()), Counter())

    def signal(self, number: int) -> None:
        for server in self.distinct_servers():
            server.signal(number)


@contextmanager
def alone(contender: Contender, everyone: Sequence[Contender]) -> Iterator[None]:
    """Pauses the others, because an idle Ray cluster takes a tenth of a core."""
    others = [other for other in everyone if other is not contender]
    for other in others:
        other.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for other in others:
            other.signal(signal.SIGCONT)
        time.sleep(CATCH_UP_S)


@contextmanager
def running(
    names: Sequence[str], models: Sequence[str], replicas: int, logs: Path, *, in_turn: bool
) -> Iterator[list[Contender]]:
    """Starts the contenders together, or `in_turn` so that each start can be timed."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = [_describe_model(model, folder) for model in models]
        contenders = [Contender(name) for name in names]
        for batch in [[one] for one in contenders] if in_turn else [contenders]:
            began = time.monotonic()
            for contender in batch:
                _start(contender, settings, replicas, stack)
                stack.callback(_keep_logs, contender, logs)
                stack.callback(contender.signal, signal.SIGCONT)
            for contender in batch:
                for server in contender.distinct_servers():
                    server.process.wait_until(server.is_ready)
                contender.started_in_s = time.monotonic() - began
                print(f"{contender.name} is up after {contender.started_in_s:.0f} s", flush=True)
        yield contenders


def _describe_model(name: str, folder: str) -> Json:
    if name == "text":
        downloaded(SMOLLM, weights=False)
        source = save_text_model(folder)
    else:
        source = downloaded(EMBEDDER) if name == "embed" else str(tiny_checkpoint(name))
    return {"name": name, "source": source, "engine_args": ENGINE, **NO_CPUS}


def _start(contender: Contender, models: list[Json], replicas: int, stack: ExitStack) -> None:
    if contender.is_ours:
        root = Path(contender.name.partition("@")[2] or ROOT).resolve()
        server = stack.enter_context(_start_beamsplit(models, replicas, root))
        contender.servers = {model["name"]: [server] for model in models}
        return
    for model in models:
        start = _start_ray_serve_llm if contender.name == RAY else _start_vllm
        starting = (start(model, contender.name) for _ in range(replicas))
        contender.servers[model["name"]] = [stack.enter_context(one) for one in starting]


def _start_beamsplit(models: list[Json], replicas: int, root: Path) -> Starting:
    scaled = ["ingress", *(model["name"] for model in models)] if replicas > 1 else []
    fixed = {"min_replicas": replicas, "max_replicas": replicas, "target_ongoing_requests": 128}
    deployments = [{"name": name, "autoscaling_config": fixed} for name in scaled]
    mode = SHIPPED | GPU | RAY_NODE
    return servers.beamsplit(BIN / "python", models, mode, root, deployments)


@contextmanager
def _start_vllm(model: Json, name: str) -> Iterator[Server]:
    arguments, port = servers.engine_arguments(model), free_port()
    arguments |= {"host": "127.0.0.1", "port": port, "disable_uvicorn_access_log": True}
    if model["name"] == "text":
        arguments |= TOOL_PARSER | {"enable_prompt_tokens_details": True}
        arguments["scheduling_policy"] = "priority"
    command = [BIN / "vllm", "serve", arguments.pop("model"), *servers.format_flags(arguments)]
    with started(command, **GPU, VLLM_USE_RUST_FRONTEND=str(int(name == RUST))) as process:
        yield Server(f"http://127.0.0.1:{port}", process, ready_line=None)


def _start_ray_serve_llm(model: Json, _: str) -> Starting:
    """With the image's variables, which make it faster than Ray's defaults do."""
    arguments, port = servers.engine_arguments(model) | TOOL_PARSER, free_port()
    loading = {
        "model_id": arguments.pop("served_model_name"),
        "model_source": arguments.pop("model"),
    }
    config = {
        "model_loading_config": loading,
        "accelerator_config": {"kind": "cpu"},
        "engine_kwargs": arguments,
    }
    command = [BIN / "python", "-m", "benchmarks.gpu.ray_serve_llm", port, json.dumps(config)]
    # The Makefile installs what only Ray Serve LLM needs apart from the environment.
    path = {"PYTHONPATH": f"{ROOT}:{BIN.parent / 'ray-llm'}"}
    return servers.ray_server(command, port, SHIPPED | GPU | RAY_NODE | path)


def _keep_logs(contender: Contender, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = "-".join([contender.name.replace("/", "-"), *contender.servers])
    outputs = (server.process.output for server in contender.distinct_servers())
    (folder / f"{name}.log").write_text("\n".join(outputs))
