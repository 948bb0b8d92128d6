"""Lower precision, on a real model and on converted ones."""

import pytest
from huggingface_hub import constants

from tests.inprocess import serving
from tests.pictures import asking, image_part, scene
from tests.suites.engine import CAPITAL
from tests.support.downloads import downloaded
from tests.support.tiny_legacy import namo, original_llava


def test_eight_bit_weights_take_less_memory_and_still_answer():
    source, sizes = downloaded("HuggingFaceTB/SmolLM2-360M-Instruct"), {}
    for name, engine_args in {
        "float32": {"dtype": "float32"},
        "bfloat16": {"dtype": "bfloat16"},
        "8-bit": {"load_in_8bit": True},
        "8-bit and bfloat16": {"load_in_8bit": True, "dtype": "bfloat16"},
    }.items():
        model = {"name": "m", "source": source, "engine": "transformers"}
        with serving({"models": [model | {"engine_args": engine_args}]}) as endpoint:
            reply = endpoint.chat(messages=CAPITAL, temperature=0, max_tokens=10).json
            sizes[name] = endpoint.backend.engines["m"]._model.get_memory_footprint() / 2**20
        assert "Paris" in reply["choices"][0]["message"]["content"]
        print(f"{name}: {sizes[name]:.0f} MiB")
    assert sizes["8-bit"] < 0.4 * sizes["float32"]
    assert sizes["8-bit and bfloat16"] < 0.6 * sizes["bfloat16"]


@pytest.mark.parametrize("build", [original_llava, namo])
@pytest.mark.parametrize("option", [{"load_in_8bit": True}, {"dtype": "bfloat16"}], ids=str)
def test_converted_models_see_images_in_lower_precision(tmp_path, monkeypatch, build, option):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    model = {"name": "m", "source": str(build(tmp_path / "m")), "engine": "transformers"}
    with serving({"models": [model | {"engine_args": option}]}) as endpoint:
        answer = endpoint.chat(messages=asking("Hi", image_part(scene(1, (60, 60)))), max_tokens=2)
    assert answer.status == 200, answer.text
