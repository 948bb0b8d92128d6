"""`beamsplit serve --model` takes the rest of a `vllm serve` command."""

import os
import shlex
from unittest import mock

import pytest

from graphs import commands
from graphs.cli import main
from graphs.selection import select


def configure(line):
    found = []

    def check(flags):
        """Stands in for the command, which would read the model's files."""
        found.append(select(flags).settings.models[0])

    with mock.patch.object(commands, "check", check):
        main(["check", "--model", "org/Big-70B", *shlex.split(line)])
    return found[0]


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def test_engine_flags_become_engine_args_in_each_of_vllms_spellings():
    model = configure(
        "-tp 4 --pipeline_parallel_size=2 --enable-expert-parallel --no-enable-prefix-caching "
        "--max-model-len 128k --gpu-memory-utilization 0.85 --seed -1 --kv-cache-dtype fp8 -O3 "
        "--cudagraph-capture-sizes 8 --speculative-config.method ngram "
        """--speculative-config.num_speculative_tokens 3 --hf-overrides '{"rope_theta": 1e6}'"""
    )
    assert (model.engine, model.gpus) == ("vllm", 8)
    assert model.engine_args == {
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "enable_expert_parallel": True,
        "enable_prefix_caching": False,
        "max_model_len": 128_000,
        "gpu_memory_utilization": 0.85,
        "seed": -1,
        "kv_cache_dtype": "fp8",
        "optimization_level": 3,
        "cudagraph_capture_sizes": [8],
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
        "hf_overrides": {"rope_theta": 1e6},
    }


def test_server_flags_go_to_the_keys_that_do_their_work(capsys):
    model = configure(
        "--api-key k-secret-1234 --served-model-name big org/other --revision 0123456 "
        """--lora-modules sql=/a=b '{"name": "chat", "path": "org/lora"}' """
        """--limit-mm-per-prompt.image 3 --default-chat-template-kwargs '{"thinking": false}' """
        "--override-generation-config.temperature 0.2 --enable-auto-tool-choice "
        "--tool-call-parser hermes"
    )
    assert (model.name, model.aliases, model.revision) == ("big", ("org/other",), "0123456")
    assert [(a.name, a.source) for a in model.adapters] == [("sql", "/a=b"), ("chat", "org/lora")]
    assert (model.media.max_images, model.sampling.temperature) == (3, 0.2)
    assert (model.chat_template_kwargs, model.engine_args) == ({"thinking": False}, {})
    assert os.environ["BEAMSPLIT_API_KEYS"] == "k-secret-1234"
    said = "".join(capsys.readouterr())
    assert "--tool-call-parser is not needed" in said
    assert "secret" not in said + model.model_dump_json()


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--tensor-paralel-size 2", "did you mean '--tensor-parallel-size'"),
        ("--ssl-certfile a.pem", "http_options"),
        ("--api-key", "--api-key needs a value"),
        ("--lora-modules sql", "--lora-modules has a value"),
        ("--tensor-parallel-size two", "tensor_parallel_size"),
        ("--engine transformers -tp 2", "need --engine vllm"),
        ("stray", "'stray' belongs to no flag"),
    ],
)
def test_a_flag_that_cannot_be_honoured_stops_the_command(line, says):
    with pytest.raises(SystemExit, match=says):
        configure(line)
