"""Resumed replies, with the HTTP application and the engine's front end in this process."""

from unittest.mock import Mock

import llguidance
import pytest
from vllm.v1.structured_output import backend_guidance

from tests.simulator.models import save_text_model
from tests.suites.pauses import PauseContract
from tests.suites.resume import ResumeContract, cutting
from tests.suites.tools import WEATHER
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="class")
def endpoint(request, tmp_path_factory):
    if request.cls.takes_images:
        source = str(tiny_checkpoint("qwen2-vl"))
    else:
        source = save_text_model(tmp_path_factory.mktemp("text"), tokens_without_logits=40)
    engine_args = {"max_model_len": 2048, "disable_log_stats": True, **request.cls.engine_args()}
    with cutting({"source": source, "engine_args": engine_args}) as server:
        yield server
        server.backend.engines.pop("text").shutdown()


class TestQwen2VL(ResumeContract, PauseContract):
    takes_images, keeps_seeds, masks_logprobs = True, False, True
    engine_args = dict

    def test_no_grammar_is_compiled_on_the_replicas_loop(self, endpoint, monkeypatch):
        endpoint.backend.cuts = ()
        monkeypatch.setattr(backend_guidance, "llguidance", spy := Mock(wraps=llguidance))
        answer = endpoint.chat(model="text", messages=WEATHER, regex="(only here){2}")
        assert answer.json["choices"][0]["message"]["content"] == "only hereonly here"
        assert spy.mock_calls == []


class TestSpeculationAndALargeTokenizer(ResumeContract):
    keeps_seeds, masks_logprobs = False, True

    @staticmethod
    def engine_args():
        return {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
