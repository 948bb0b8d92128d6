"""Beamsplit's vLLM plug-in."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import llguidance
import pytest
from transformers import AutoTokenizer
from vllm.config import StructuredOutputsConfig
from vllm.plugins import load_plugins_by_group
from vllm.v1.structured_output import backend_guidance
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from beamsplit.engines.vllm import plugin
from tests.support.downloads import SMOLLM, downloaded

OTHER_VLLM = """
from vllm.plugins import load_general_plugins
from vllm.v1.structured_output import backend_guidance as module

before = vars(module) | vars(module.GuidanceBackend)
load_general_plugins()
assert vars(module) | vars(module.GuidanceBackend) == before
"""


@pytest.fixture
def compiler(monkeypatch):
    plugin.enable()
    monkeypatch.setattr(backend_guidance, "llguidance", spy := Mock(wraps=llguidance))
    return spy.LLMatcher


def test_replies_share_a_compiled_grammar_but_not_their_place_in_it(compiler):
    tokenizer = AutoTokenizer.from_pretrained(downloaded(SMOLLM))
    config = SimpleNamespace(structured_outputs_config=StructuredOutputsConfig())
    backend = backend_guidance.GuidanceBackend(config, tokenizer, len(tokenizer))
    first, second, other = (
        backend.compile_grammar(StructuredOutputOptions.REGEX, regex, stop_token_ids=None)
        for regex in ("yes|no", "yes|no", "maybe")
    )
    assert compiler.call_count == 2
    assert first.ll_matcher.consume_tokens(tokenizer.encode("yes"))
    assert second.ll_matcher.consume_tokens(tokenizer.encode("no"))
    assert not other.ll_matcher.consume_tokens(tokenizer.encode("no"))


def test_another_vllm_in_the_same_environment_is_left_alone(monkeypatch):
    monkeypatch.delenv(plugin.SWITCH, raising=False)
    subprocess.run([sys.executable, "-c", OTHER_VLLM], check=True)


def test_an_operators_list_of_plugins_does_not_leave_it_out(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "simgpu")
    plugin.enable()
    assert load_plugins_by_group("vllm.general_plugins") == {"beamsplit": plugin.register}
    assert "simgpu" in os.environ["VLLM_PLUGINS"].split(",")
