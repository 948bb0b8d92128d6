"""LiteLLM, unmodified, against a real model."""

import json
import sys
from pathlib import Path

import pytest

from tests.slow.clients.programs import output_of


@pytest.mark.parametrize("model", ["openai/text", "hosted_vllm/text"])
def test_litellm_passes_vllms_fields_and_knows_an_overflow(client_environment, harness, model):
    program = Path(__file__).with_name("litellm_client.py")
    # Otherwise it downloads a table of prices as it is imported.
    variables = client_environment | harness | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    seen = json.loads(output_of([sys.executable, program, model], variables))
    assert seen == {"text": "Paris", "overflows": ["ContextWindowExceededError"] * 2}
