"""Checkpoints that transformers cannot prompt, on the official vLLM. It runs in .venv-simgpu."""

import json

import pytest

pytest.importorskip("vllm", reason="`make test-slow` runs this file in .venv-simgpu")

import tests.simgpu.conftest  # noqa: F401
from tests.simgpu.test_renderers import ASK
from tests.suites.resume import cutting
from tests.support.foreign_checkpoints import KINDS, configure, pose_as_llama

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}]


@pytest.mark.parametrize("kind", KINDS)
def test_a_forced_call_is_valid_and_a_cut_reply_resumes(kind, tmp_path):
    model = configure(kind, tmp_path) | {"name": "text"}
    args = {"max_model_len": 2048, "disable_log_stats": True} | pose_as_llama(kind)
    with cutting(model | {"engine_args": args}) as server:

        def ask(cuts):
            server.backend.cuts = cuts
            with server.client.chat.completions.stream(
                model="text",
                messages=[ASK],
                tools=TOOLS,
                tool_choice="required",
                parallel_tool_calls=False,
                temperature=0,
                reasoning_effort="none",
            ) as stream:
                (call,) = stream.get_final_completion().choices[0].message.tool_calls
            return call.function.name, json.loads(call.function.arguments)

        try:
            name, arguments = ask(())
            assert (name, arguments["city"] in ("Oslo", "Rome")) == ("weather", True)
            assert ask((5,)) == (name, arguments)
            assert server.backend.generations[-1].progress.token_ids
        finally:
            server.backend.engines.pop("text").shutdown()
