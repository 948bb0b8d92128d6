"""The plug-in that keeps vLLM from compiling a repeated grammar."""

from types import SimpleNamespace
from unittest.mock import Mock

import llguidance
import pytest
from transformers import AutoTokenizer
from vllm.config import StructuredOutputsConfig
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output import backend_guidance
from vllm.v1.structured_output.backend_types import StructuredOutputOptions

from tests.downloads import SMOLLM, downloaded


@pytest.fixture
def compiler(monkeypatch):
    load_general_plugins()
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


def test_a_good_grammar_is_validated_once_and_a_bad_one_always_fails(compiler):
    def validate(regex):
        outputs = StructuredOutputsParams(regex=regex)
        backend_guidance.validate_guidance_grammar(SamplingParams(structured_outputs=outputs))

    validate("a+")
    validate("a+")
    assert compiler.validate_grammar.call_count == 1
    for _ in range(2):
        with pytest.raises(Exception, match="Grammar error"):
            validate("(a")
