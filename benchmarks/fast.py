"""A model so small that real vLLM runs it at a GPU's pace, which shows what the serving costs."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks import servers, workloads
from benchmarks.load import closed_loop
from benchmarks.results import Row
from benchmarks.servers import PEERS, SHIPPED, Server, run_only, running
from tests.support.downloads import SMOLLM, downloaded
from tests.support.templates import real_templates

CLIENTS = 64
TOKENS = 128
CONTEXT = 32768
AGENT_PREFIX = 27_000
AGENT_TURNS = 8
TOOL_PARSER = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes"}


def fast(row: Row) -> None:
    """A one-layer model on vLLM, beside bare vLLM and Ray Serve LLM: chats and an agent."""
    row.versions = servers.versions(PEERS)
    with one_layer_model() as source:
        model = servers.vllm_model("text", source, max_model_len=CONTEXT, max_num_seqs=CLIENTS)
        with running(
            beamsplit=servers.beamsplit(PEERS, [model], SHIPPED),
            vllm=servers.bare_vllm(PEERS, model, **TOOL_PARSER),
            ray=servers.ray_serve_llm(model, servers.DEFAULTS),
        ) as up:
            compare(row, up)

    def check(label: str, figure: str, peer: str, target: str = "") -> None:
        ratio = row.ratio(f"beamsplit, {figure}", f"{peer}, {figure}")
        whose = {"vllm": "bare vLLM's", "ray": "Ray Serve LLM's"}[peer]
        row.check(f"Fast engine, {label} over {whose}", ratio, "x", target)

    check("64 clients: tokens/s", "64 clients: tokens/s", "vllm", "≥ 0.85")
    check("64 clients: tokens/s", "64 clients: tokens/s", "ray", "≥ 1.5")
    check("64 clients: median gap", "64 clients: median gap", "vllm", "≤ 1.5")
    check("1 client: tokens/s", "1 client: tokens/s", "vllm")
    check("an agent's turn after 27,000 tokens: first token", "agent: first token", "vllm", "≤ 0.6")


def compare(row: Row, up: dict[str, Server]) -> None:
    for name, server in up.items():
        run_only(name, up)
        closed_loop(server.url, workloads.texts("text", 2 * CLIENTS, TOKENS // 4), CLIENTS)
    for order in row.turns(list(up)):
        crowd = workloads.texts("text", CLIENTS * row.size(4, 1), TOKENS)
        alone = workloads.texts("text", row.size(6, 1), TOKENS)
        session = workloads.agent_turns("text", row.size(AGENT_PREFIX, 2000), 1 + AGENT_TURNS)
        for name in order:
            run_only(name, up)
            url = up[name].url
            run = row.profiled(
                f"{name}, 64 clients", up[name], partial(closed_loop, url, crowd, CLIENTS)
            )
            row.add(f"{name}, 64 clients: tokens/s", run.tokens_per_s)
            row.add(f"{name}, 64 clients: median gap", run.gap_ms(50))
            row.add(f"{name}, 1 client: tokens/s", closed_loop(url, alone, 1).tokens_per_s)
            # Ray Serve LLM is left out of the agent's turns, which have no target against it.
            if name != "ray":
                closed_loop(url, session[:1], 1)
                run = row.profiled(
                    f"{name}, agent", up[name], partial(closed_loop, url, session[1:], 1)
                )
                row.add(f"{name}, agent: first token", run.first_token_ms)
                read = [reply.usage["prompt_tokens"] for reply in run.replies]
                row.add(f"{name}, agent: prompt tokens", float(np.median(read)))


@contextmanager
def one_layer_model() -> Iterator[str]:
    """A Llama of width 64, with SmolLM2's tokenizer and Qwen2.5's template, which takes tools."""
    tokenizer = AutoTokenizer.from_pretrained(downloaded(SMOLLM), model_max_length=CONTEXT)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = real_templates()["qwen2_5"]
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=CONTEXT,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        yield folder
