"""A converted LLaVA on real vLLM gives the reply that it gives on transformers."""

from huggingface_hub import constants

from tests.inprocess import serving
from tests.pictures import asking, image_part, scene
from tests.servers import ROOT, VLLM_ON_CPU, beamsplit_serve, write_config
from tests.suites.tools import TOOL, Forecast, named
from tests.suites.vision import greedy_text
from tests.support.tiny_legacy import original_llava

NO_CPU = {"resources": {"cpus": 0}}
ON_CPU = {
    "engine_args": {"enforce_eager": True, "skip_mm_profiling": True, "max_model_len": 4096},
    "resources": {"cpus": 0, "gpus": 0},
}


def test_tools_and_an_image_together(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", cache := str(tmp_path / "assets"))
    model = {"name": "m", "source": str(original_llava(tmp_path / "model", functionary=True))}
    messages = asking("Weather here?", image_part(scene(1, (300, 200))))
    with serving({"models": [model | {"engine": "transformers"}]}) as endpoint:
        expected = greedy_text(endpoint, "m", messages)

    config = write_config(
        tmp_path, {"models": [model | ON_CPU], "ingress": NO_CPU, "media": NO_CPU}
    )
    command = ROOT / ".venv-vllm" / "bin" / "beamsplit"
    flags = ["--config", config, "--dtype", "float32"]
    with beamsplit_serve(*flags, command=command, HF_ASSETS_CACHE=cache, **VLLM_ON_CPU) as endpoint:
        assert greedy_text(endpoint, "m", messages) == expected
        reply = endpoint.client.chat.completions.parse(
            model="m",
            messages=messages,
            tools=[TOOL],
            tool_choice=named("forecast"),
            temperature=0,
            max_tokens=400,
        )
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Forecast)
