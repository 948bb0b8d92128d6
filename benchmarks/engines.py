"""Real engines behind Beamsplit, beside the same engines behind its peers."""

import signal
import statistics
from functools import partial

from benchmarks import footprint, servers, workloads
from benchmarks.load import Json, closed_loop
from benchmarks.results import Row
from benchmarks.servers import PEERS, SHIPPED, VLLM, Server, run_only, running
from tests.support.downloads import SMOLLM, downloaded

TOKENS = 64
CLIENTS = {"1 client": 1, "16 clients": 16}
PHOTO_CLIENTS = 4
PHOTO_TOKENS = 4
VISION = {"llava": "LLaVA-1.5", "qwen2-vl": "Qwen2-VL"}


def text(row: Row) -> None:
    """SmolLM2-135M on vLLM, beside bare vLLM and Ray Serve LLM."""
    model = servers.vllm_model("text", downloaded(SMOLLM))
    ray = servers.ray_serve_llm(model, servers.DEFAULTS)
    _text_beside(row, model, vllm=servers.bare_vllm(PEERS, model), ray_default=ray)
    _check_text(row, "vllm", "bare vLLM's", ("≥ 0.9", "≥ 0.9"))
    _check_text(row, "ray_default", "Ray Serve LLM's", ("", "≥ 1.3"))
    ceiling = row.ratio("vllm, 16 clients: tokens/s", "ray_default, 16 clients: tokens/s")
    row.check("vLLM, 16 clients: bare vLLM's own tokens/s over Ray Serve LLM's", ceiling, "x")


def direct(row: Row) -> None:
    """The same, beside Ray Serve LLM's direct streaming. Four servers do not fit in 24 GB."""
    model = servers.vllm_model("text", downloaded(SMOLLM))
    _text_beside(row, model, ray_direct=servers.ray_serve_llm(model, servers.DIRECT_STREAMING))
    _check_text(row, "ray_direct", "Ray Serve LLM's direct streaming", ("≥ 1", "≥ 1"))


def photos(row: Row) -> None:
    """Distinct 12 MP photos on tiny vision models, beside bare vLLM."""
    row.versions = servers.versions(VLLM)
    models = {kind: servers.vllm_model(kind, servers.tiny(VLLM, kind)) for kind in VISION}
    bare = {kind: servers.bare_vllm(VLLM, model) for kind, model in models.items()}
    with running(beamsplit=servers.beamsplit(VLLM, [*models.values()], SHIPPED), **bare) as up:
        for kind in VISION:
            run_only("beamsplit", up)
            up[kind].signal(signal.SIGCONT)
            compare_photos(row, {"beamsplit": up["beamsplit"], "vllm": up[kind]}, kind)
        footprint.record(row, up["beamsplit"], "vLLM graph")
    for kind, label in VISION.items():
        ratio = row.ratio(f"beamsplit, {kind}: requests/s", f"vllm, {kind}: requests/s")
        target = "≥ 2.5" if kind == "llava" else "≥ 1.3"
        row.check(f"Photos on tiny {label}: requests/s over bare vLLM's", ratio, "x", target)


def compare_text(row: Row, up: dict[str, Server], model: str) -> None:
    tokens = row.size(TOKENS, 4)
    for server in up.values():
        closed_loop(server.url, workloads.texts(model, 4, 4), 4)
    for order in row.turns(list(up)):
        bodies = {n: workloads.texts(model, max(n, 2), tokens) for n in CLIENTS.values()}
        for contender in order:
            run_only(contender, up)
            for label, clients in CLIENTS.items():
                name, server = f"{contender}, {label}", up[contender]
                load = partial(closed_loop, server.url, bodies[clients], clients)
                run = row.profiled(name, server, load)
                row.add(f"{name}: tokens/s", run.tokens_per_s)
                row.add(f"{name}: first token", run.first_token_ms)


def compare_photos(row: Row, up: dict[str, Server], model: str) -> None:
    first = workloads.photos(model, PHOTO_CLIENTS, PHOTO_TOKENS)
    for server in up.values():
        closed_loop(server.url, first, PHOTO_CLIENTS)
    for order in row.turns(list(up)):
        bodies = workloads.photos(model, PHOTO_CLIENTS * row.size(6, 1), PHOTO_TOKENS)
        for contender in order:
            run_only(contender, up)
            name, server = f"{contender}, {model}", up[contender]
            load = partial(closed_loop, server.url, bodies, PHOTO_CLIENTS)
            run = row.profiled(name, server, load)
            row.add(f"{name}: requests/s", len(bodies) / run.seconds)
            read = statistics.mean(reply.usage["prompt_tokens"] for reply in run.replies)
            row.add(f"{name}: prompt tokens", read)


def _text_beside(row: Row, model: Json, **peers: servers.Starting) -> None:
    row.versions = servers.versions(PEERS)
    with running(beamsplit=servers.beamsplit(PEERS, [model], SHIPPED), **peers) as up:
        compare_text(row, up, "text")


def _check_text(row: Row, peer: str, label: str, targets: tuple[str, str]) -> None:
    for load, target in zip(CLIENTS, targets, strict=True):
        ratio = row.ratio(f"beamsplit, {load}: tokens/s", f"{peer}, {load}: tokens/s")
        row.check(f"vLLM, {load}: tokens/s over {label}", ratio, "x", target)
