"""The transformers engine, beside plain `generate` and beside itself with no prefix cache."""

import time
from collections.abc import Callable
from functools import partial

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import servers, workloads
from benchmarks.load import Json, Reply, closed_loop
from benchmarks.results import Row
from benchmarks.servers import MAIN, Server, run_only, running
from tests.support.downloads import SMOLLM, downloaded

TOKENS = 32
TURNS = 10
TURN_WORDS = 60
TURN_TOKENS = 8


def transformers(row: Row) -> None:
    """SmolLM2-135M on the transformers engine, beside plain `generate`. Both use a GPU if any."""
    row.gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    model = {"name": "text", "source": downloaded(SMOLLM), "engine": "transformers"}
    model["resources"] = {"cpus": 0, "gpus": 0.5 if row.gpu else 0}
    uncached = model | {"name": "uncached", "engine_args": {"prefix_cache_bytes": 0}}
    with running(beamsplit=servers.beamsplit(MAIN, [model, uncached], {})) as up:
        _rates(row, up)
        run_only("beamsplit", up)
        _tenth_turn(row, up["beamsplit"])
    alone = row.ratio("1 client: tokens/s", "generate: tokens/s")
    row.check("transformers, 1 client: tokens/s over plain generate's", alone, "x", "≥ 0.9")
    crowd = row.ratio("8 clients: tokens/s", "1 client: tokens/s")
    row.check("transformers, 8 clients: total rate over 1 client's", crowd, "x", "≥ 3")
    slowest = row.samples["8 clients: slowest stream"]
    row.check("transformers, 8 clients: slowest stream over the fastest", slowest, "x")
    turn = row.ratio("text, tenth turn: first token", "uncached, tenth turn: first token")
    row.check("transformers, tenth turn: first token over no cache's", turn, "x", "≤ 0.25")


def _rates(row: Row, up: dict[str, Server]) -> None:
    tokens = row.size(TOKENS, 4)
    server, generate = up["beamsplit"], _plain_generate("cuda" if row.gpu else "cpu")
    generate(4)
    closed_loop(server.url, workloads.texts("text", 2, 4), 1)
    for order in row.turns(["generate", "1 client", "8 clients"]):
        for name in order:
            run_only(name if name == "generate" else "beamsplit", up)
            if name == "generate":
                row.add("generate: tokens/s", generate(tokens))
                continue
            clients = int(name.split()[0])
            bodies = workloads.texts("text", clients, tokens)
            run = closed_loop(server.url, bodies, clients)
            rates = [reply.tokens / (reply.ended - reply.asked) for reply in run.replies]
            row.add(f"{name}: tokens/s", run.tokens_per_s)
            row.add(f"{name}: slowest stream", min(rates) / max(rates))


def _tenth_turn(row: Row, server: Server) -> None:
    """The cached model holds a new conversation, and both are then sent its tenth turn."""
    question = partial(workloads.question, row.size(TURN_WORDS, 3))

    def ask(model: str, messages: list[Json]) -> Reply:
        return closed_loop(server.url, [workloads.chat(model, messages, TURN_TOKENS)], 1).replies[0]

    ask("uncached", question())
    for order in row.turns(["text", "uncached"]):
        messages = question()
        for _ in range(TURNS - 1):
            answer = {"role": "assistant", "content": ask("text", messages).text}
            messages += [answer, *question()]
        replies = {model: ask(model, messages) for model in order}
        if replies["text"].text != replies["uncached"].text and not row.gpu:
            raise RuntimeError("in float32, the prefix cache changed a greedy reply")
        for model, reply in replies.items():
            name, usage = f"{model}, tenth turn", reply.usage
            row.add(f"{name}: first token", 1000 * (reply.chunks[0] - reply.asked))
            row.add(f"{name}: prompt tokens", usage["prompt_tokens"])
            row.add(f"{name}: cached tokens", usage["prompt_tokens_details"]["cached_tokens"])


def _plain_generate(device: str) -> Callable[[int], float]:
    """Returns a function from a reply's length to tokens/s, with the engine's dtype and threads."""
    torch.set_num_threads(psutil.cpu_count(logical=False))
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    dtype = "float32" if device == "cpu" else "auto"
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype, device_map=device)

    def generate(tokens: int) -> float:
        start = time.perf_counter()
        inputs = tokenizer.apply_chat_template(
            workloads.question(), add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(**inputs, **length, do_sample=False).cpu()
        return tokens / (time.perf_counter() - start)

    return generate
