import importlib.util
import json
import sys
from pathlib import Path

import filelock
import pytest

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.engines.vllm.arguments import build_engine_arguments, lock_gpu_start
from beamsplit.engines.vllm.checks import KNOWN_NAMES, read_declared_names
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings
from tests.tiny import POSITIONS, tiny_checkpoint

KNOWN = ["tensor_parallel_size", "gpu_memory_utilization", "quantization", "model"]


def checkpoint(kind="text", **settings):
    return Checkpoint(ModelSettings(name="m", source=str(tiny_checkpoint(kind)), **settings))


def arguments(kind="text", **settings):
    return build_engine_arguments(checkpoint(kind, **settings), KNOWN)


def test_engine_args_pass_through_to_vllm():
    assert arguments(engine_args={"quantization": "awq"})["quantization"] == "awq"


def test_a_share_of_a_gpu_bounds_vllms_memory_unless_that_is_set():
    assert "gpu_memory_utilization" not in arguments()
    assert arguments(resources={"gpus": 0.3})["gpu_memory_utilization"] == 0.27
    stated = arguments(resources={"gpus": 0.3}, engine_args={"gpu_memory_utilization": "0.2"})
    assert stated["gpu_memory_utilization"] == 0.2


def test_engines_that_share_a_gpu_start_in_turn():
    with lock_gpu_start(0.3), lock_gpu_start(1), pytest.raises(filelock.Timeout):
        lock_gpu_start(0.4).acquire(blocking=False)


def test_tensor_parallelism_stays_inside_the_replica():
    assert "distributed_executor_backend" not in arguments()
    sharded = arguments(engine_args={"tensor_parallel_size": 2})
    assert sharded["distributed_executor_backend"] == "mp"


def test_media_budgets_reach_vllm():
    vision = arguments("qwen2-vl", media={"max_images": 3, "max_image_tokens": 500})
    assert vision["limit_mm_per_prompt"]["image"] == 3
    assert vision["mm_processor_kwargs"]["size"]["longest_edge"] == 500 * 28 * 28


@pytest.mark.parametrize(
    ("key", "words"), [("quantisation", "did you mean 'quantization'"), ("model", "source")]
)
def test_a_wrong_engine_arg_is_named_with_its_fix(key, words):
    with pytest.raises(ConfigError, match=words):
        arguments(engine_args={key: "x"})


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_choosing_vllm_without_it_gives_the_install_command():
    with pytest.raises(ConfigError, match=r"pip install '\.\[vllm\]'"):
        load_engine(checkpoint(engine="vllm"))


def test_an_engine_that_cannot_be_imported_is_named():
    with pytest.raises(ConfigError, match="'nowhere:Engine' cannot be imported"):
        load_engine(checkpoint(engine="nowhere:Engine"))


def test_a_device_that_is_absent_is_named():
    with pytest.raises(ConfigError, match=r"engine_args\.device is 'cuda:99'"):
        load_engine(checkpoint(engine="transformers", engine_args={"device": "cuda:99"}))


def test_an_adapter_only_folder_is_refused_with_how_to_merge_it(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(ConfigError, match="merge_and_unload"):
        Checkpoint(ModelSettings(name="m", source=str(tmp_path)))


@pytest.mark.parametrize("stated", [{}, {"max_model_len": "auto"}, {"max_model_len": -1}])
def test_with_no_stated_context_vllm_fits_one_to_its_memory(stated):
    assert arguments(engine_args=stated)["max_model_len"] == -1
    assert checkpoint(engine_args=stated).max_model_len == POSITIONS


def test_no_reasoning_parser_reaches_vllm_to_hold_grammars_back():
    stated = {"reasoning_parser": "qwen3", "structured_outputs_config": {"reasoning_parser": "x"}}
    given = build_engine_arguments(checkpoint(engine_args=stated), list(stated))
    assert "reasoning_parser" not in given
    assert given["structured_outputs_config"] == {"backend": "guidance"}


def test_the_shipped_argument_names_cover_the_newest_vllm():
    source = Path(sys.prefix) / "vllm-source" / "vllm"
    if not source.exists():
        pytest.skip("`make lint` installs vLLM's source")
    assert (
        {"tensor_parallel_size"}
        < set(read_declared_names(source))
        <= set(KNOWN_NAMES.read_text().split())
    )


def test_a_token_among_the_arguments_is_refused_without_being_quoted():
    with pytest.raises(ConfigError, match="set HF_TOKEN") as refusal:
        arguments(engine_args={"hf_token": "hf_secret"})
    assert "hf_secret" not in str(refusal.value)


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize(("stated", "length"), [("128k", 128_000), ("128K", 131_072)])
def test_a_context_may_be_written_with_a_suffix(engine, stated, length):
    assert checkpoint(engine=engine, engine_args={"max_model_len": stated}).max_model_len == length
