"""Original-format LLaVA: converted once, safely, into its Hugging Face twin."""

import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from beamsplit import hub
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.loading import load_model
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.errors import ConfigError
from beamsplit.legacy import conversion
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.pictures import asking, image_part, scene
from tests.suites.tools import TOOL, Forecast, named
from tests.support.fake_tgi import fake_tgi, tgi_model
from tests.support.tiny_legacy import IMAGE, original_llava
from tests.tiny import tiny_checkpoint

DIES_AFTER_ONE_SHARD = """
import os, signal, sys
from beamsplit.checkpoint import Checkpoint
from beamsplit.settings import ModelSettings
from safetensors import torch

save = torch.save_file
torch.save_file = lambda *a, **k: (save(*a, **k), os.kill(os.getpid(), signal.SIGKILL))
Checkpoint(ModelSettings(name="m", source=sys.argv[1])).weights_folder()
"""


@pytest.fixture
def source(tmp_path):
    return original_llava(tmp_path / "model", functionary=True)


def checkpoint(source):
    return Checkpoint(ModelSettings(name="m", source=str(source), engine="transformers"))


def logits(model, processor):
    text = f"{processor.image_token}\nWhat is this?"
    inputs = processor(
        text=text, images=scene(1, (500, 230)), add_special_tokens=False, return_tensors="pt"
    )
    with torch.no_grad():
        return model(**inputs, logits_to_keep=4).logits[..., :49152]


def assert_is_its_twin(source, twin="llava-next"):
    converted, twin = checkpoint(source), tiny_checkpoint(twin)
    ours = logits(load_model(converted, TransformersArgs(device="cpu")), converted.processor)
    model = AutoModelForImageTextToText.from_pretrained(twin)
    assert torch.equal(ours, logits(model, AutoProcessor.from_pretrained(twin)))


@pytest.mark.parametrize("twin", ["llava", "llava-next"])
def test_one_without_its_tower_or_a_placeholder_gives_its_twins_logits(tmp_path, twin):
    source = original_llava(tmp_path / "model", twin)
    assert checkpoint(source).family.name == twin
    assert_is_its_twin(source, twin)


def test_a_killed_conversion_is_not_trusted_and_the_next_gives_the_twins_logits(source, cache):
    _ = checkpoint(source).folder
    killed = subprocess.run([sys.executable, "-c", DIES_AFTER_ONE_SHARD, source])
    assert killed.returncode == -signal.SIGKILL
    assert [path.parent.name for path in cache.rglob("*.safetensors")] == ["weights.draft"]
    assert_is_its_twin(source)
    assert not list(cache.rglob("*.draft"))


def test_racing_replicas_convert_once_and_a_changed_source_again(source, monkeypatch):
    conversions, write = [], conversion.write_shards
    monkeypatch.setattr(conversion, "write_shards", lambda *args: conversions.append(write(*args)))
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(lambda _: checkpoint(source).weights_folder(), range(3)))
    assert len(conversions) == 1
    assert len(list(folder.glob("*.safetensors"))) == 3
    os.utime(next(source.glob("*.safetensors")))
    assert checkpoint(source).weights_folder() != folder


def test_tools_and_images_work_together_and_only_the_engine_converts_weights(source, cache):
    assert checkpoint(source).family.images
    assert not cache.exists()
    body = {"messages": asking("Weather?", image_part(scene(1, (99, 99)))), "tools": [TOOL]}
    model = {"name": "m", "source": str(source), "engine": "transformers"}
    with serving({"models": [model]}) as endpoint:
        assert f"{IMAGE}Weather?<|eot_id|>" in endpoint.send("/tokenize", body).json["prompt"]
        assert not list(cache.rglob("*.safetensors"))
        reply = endpoint.client.chat.completions.parse(
            model="any", **body, tool_choice=named("forecast"), temperature=0, max_tokens=400
        )
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Forecast)


def test_one_with_no_template_gets_vicunas_and_padding_is_kept(tmp_path):
    source = original_llava(tmp_path / "model", "llava", image_aspect_ratio="pad")
    assert checkpoint(source).processor.image_processor.do_pad
    with serving({"models": [{"name": "m", "source": str(source)}]}) as endpoint:
        answer = endpoint.send("/tokenize", {"messages": asking("Hi", image_part(scene(1)))}).json
    assert (answer["prompt"], answer["media_tokens"]) == ("USER: <image>\nHi ASSISTANT:", [576])


def test_tgi_takes_no_images():
    with (
        fake_tgi("3.3.7", source=tiny_checkpoint("text")) as tgi,
        serving({"models": [tgi_model(tgi) | {"source": str(tiny_checkpoint("llava"))}]}) as server,
    ):
        answer = server.chat(messages=asking("Hi", image_part(scene(1))))
    assert (answer.status, answer.error["param"]) == (400, "messages[0].content[0]")


def edit(source, **changes):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("stated", [[[336, 336], [672, 336]], "(1x1),...,(2x1)"])
def test_grids_become_height_then_width(source, stated):
    edit(source, image_grid_pinpoints=stated)
    assert checkpoint(source).model_config.image_grid_pinpoints == [[336, 336], [336, 672]]


def test_a_checkpoint_with_no_head_uses_its_embeddings(source):
    for path in source.glob("*.safetensors"):
        weights = {k: v.clone() for k, v in load_file(path).items() if "lm_head" not in k}
        save_file(weights, path)
    model = load_model(checkpoint(source), TransformersArgs())
    assert torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)


def test_a_damaged_or_missing_shard_is_an_error_and_never_random_weights(source, cache):
    (shard := source / "model-00002-of-00003.safetensors").write_bytes(b"half a download")
    with pytest.raises(ConfigError, match=r"00002-of-00003\.safetensors is damaged"):
        checkpoint(source).weights_folder()
    assert not list(cache.rglob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ConfigError, match=r"lacks \d+ of its weights"):
        load_model(checkpoint(source), TransformersArgs())


@pytest.mark.parametrize(
    "error", [hub.DiskFullError("no room"), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))]
)
def test_a_full_disk_is_no_fault_of_the_config(source, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(hub, "fetch_all_files", fail)
    with pytest.raises(hub.DiskFullError):
        checkpoint(source).weights_folder()


def test_a_variant_with_no_twin_is_refused_by_its_key(source):
    edit(source, mm_projector_type="linear")
    with pytest.raises(ConfigError, match="mm_projector_type is 'linear', and only 'mlp2x_gelu'"):
        checkpoint(source)
