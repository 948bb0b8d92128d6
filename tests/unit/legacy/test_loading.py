"""Each loading option reaches the model, from its flag onwards."""

import argparse
import json
import shutil

import pytest
import torch

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.loading import load_model
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.errors import ConfigError
from graphs import selection
from tests.tiny import tiny_checkpoint

REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def chosen(*flags, source=None):
    parser = argparse.ArgumentParser()
    selection.add_flags(parser)
    words = ["--model", str(source or tiny_checkpoint("text")), *flags]
    (model,) = selection.select(parser.parse_args(words)).settings.models
    return model


def loaded(*flags, source=None):
    model = chosen("--engine", "transformers", *flags, source=source)
    return load_model(Checkpoint(model), TransformersArgs(**model.engine_args))


def test_device_dtype_and_attention_are_the_ones_asked_for():
    model = loaded("--device", "cpu", "--dtype", "bfloat16", "--attention", "eager")
    assert (model.device.type, model.dtype) == ("cpu", torch.bfloat16)
    assert model.config._attn_implementation == "eager"


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(ConfigError, match="'cuda:99', which this replica cannot see"):
        loaded("--device", "cuda:99")


def test_an_attention_that_cannot_be_had_is_named():
    with pytest.raises(ConfigError, match="attn_implementation"):
        loaded("--attention", "flashy")


@pytest.mark.parametrize(
    ("device", "gpus"), [("cpu", 0), ("mps", 0), ("cuda", 1), ("cuda:2", 4), ("auto", 4)]
)
def test_a_replica_reserves_the_gpus_that_its_device_needs(monkeypatch, device, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    model = chosen("--device", device)
    assert (model.engine, model.gpus) == ("transformers", gpus)


def test_a_flag_picks_its_engine_or_is_refused_by_another():
    assert chosen("--endpoint", "http://127.0.0.1:9").engine == "tgi"
    with pytest.raises(ConfigError, match="--load-in-8bit needs --engine transformers"):
        chosen("--engine", "vllm", "--load-in-8bit")


def test_eight_bit_weights_take_a_byte_each():
    layer = loaded("--device", "cpu", "--load-in-8bit").model.layers[0]
    assert layer.mlp.up_proj.weight.dtype == torch.int8


def test_a_checkpoints_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "code")
    monkeypatch.syspath_prepend(tmp_path / "code")
    source, ran = shutil.copytree(tiny_checkpoint("text"), tmp_path / "model"), tmp_path / "ran"
    (source / "own.py").write_text(f"{REMOTE_CODE}\nopen({str(ran)!r}, 'w').close()")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(ConfigError, match="trust_remote_code"):
        loaded(source=source)
    assert not ran.exists()
    assert type(loaded("--trust-remote-code", source=source)).__name__ == "OwnModel"
