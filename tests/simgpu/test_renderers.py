"""Checkpoints with a Python tokenizer, or no Jinja, get the prompts of vLLM's renderers."""

import json
from dataclasses import fields

import pytest
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.registry import renderer_from_config

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.arguments import build_engine_arguments
from beamsplit.errors import ConfigError
from beamsplit.prompts.prompter import Prompter
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.scripted import ENGINE
from tests.support.foreign_checkpoints import KINDS, configure, pose_as_llama

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "A forecast", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM, HELLO = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 你好!"}
ASK, REPLY = (
    {"role": "user", "content": "Rain in Oslo?"},
    {"role": "assistant", "content": "Hello."},
)
ARGUMENTS = {"name": "weather", "arguments": '{"city": "Oslo", "days": 2}'}
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "abc123XYZ", "type": "function", "function": ARGUMENTS}],
}
RESULT = {"role": "tool", "tool_call_id": "abc123XYZ", "content": "12 mm"}
THOUGHT = {"reasoning": "I should look."}
CONVERSATIONS = {
    "chat": {"messages": [SYSTEM, HELLO, REPLY, ASK]},
    "tool loop": {"messages": [SYSTEM, ASK, CALL, RESULT], "tools": TOOLS},
    "reasoning": {
        "messages": [HELLO, REPLY | THOUGHT, ASK, CALL | THOUGHT, RESULT],
        "tools": TOOLS,
    },
}


@pytest.fixture(scope="module", params=KINDS)
def served(request, tmp_path_factory):
    model = configure(kind := request.param, tmp_path_factory.mktemp("model"))
    # The renderer needs no more of the architecture than its mode.
    llama = pose_as_llama(kind)
    config = ModelConfig(
        model["source"], tokenizer_mode=KINDS[kind][1], trust_remote_code=True, **llama
    )
    with serving({"models": [model | {"engine": ENGINE}]}) as server:
        yield server, renderer_from_config(VllmConfig(model_config=config)), kind


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_prompt_has_the_token_ids_of_vllms_own_renderer(served, name):
    server, renderer, kind = served
    body = CONVERSATIONS[name] | {"model": "model", "max_tokens": 1}
    if name == "reasoning" and kind != "mistral":
        body |= {"chat_template_kwargs": {"enable_thinking": True}}
    answer = server.send("/v1/chat/completions", body)
    assert answer.status == 200, answer.text

    request = ChatCompletionRequest(**json.loads(json.dumps(body)))
    tools = {"tools": [tool.model_dump() for tool in request.tools]} if request.tools else {}
    params = request.build_chat_params().with_defaults(tools | {"tokenize": kind == "mistral"})
    limits = request.build_tok_params(renderer.model_config)
    _, (prompt,) = renderer.render_chat([request.messages], params, limits)
    ours, theirs = list(server.backend.generations[-1].token_ids), prompt["prompt_token_ids"]
    decode = server.backend.checkpoint("model").tokenizer.decode
    assert decode(ours) == decode(theirs)
    assert ours == theirs


def test_the_models_own_form_of_calls_and_reasoning_is_learnt(served):
    dialect = Prompter(served[0].backend.checkpoint("model")).summary
    assert (dialect.origin, dialect.problem) == ("chat template", None)
    assert "think" in dialect.reasoning.lower()


@pytest.mark.parametrize("kind", ["tiktoken", "mistral"])
def test_vllm_is_given_the_converted_tokenizer(kind, tmp_path):
    checkpoint = Checkpoint(ModelSettings(**configure(kind, tmp_path)))
    checkpoint.download()
    arguments = build_engine_arguments(checkpoint, [each.name for each in fields(AsyncEngineArgs)])
    config = AsyncEngineArgs(**arguments | {"max_model_len": 512}).create_model_config()
    tokenizer = renderer_from_config(VllmConfig(model_config=config)).tokenizer
    assert tokenizer.is_fast
    assert tokenizer.encode("Hi 你好") == checkpoint.tokenizer.encode("Hi 你好")


@pytest.mark.parametrize(
    ("kind", "settings", "config", "says"),
    [
        ("tiktoken", {"trust_remote_code": False}, {}, "set the model's trust_remote_code"),
        ("mistral", {"engine": "transformers"}, None, "use the vllm engine"),
        (
            "deepseek-v4",
            {},
            {"architectures": ["NovelForCausalLM"], "model_type": "novel"},
            "upgrade them",
        ),
        (
            "deepseek-v4",
            {},
            {"architectures": ["InklingForCausalLM"]},
            "set the model's chat_template",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights(
    kind, settings, config, says, tmp_path
):
    model = configure(kind, tmp_path) | settings
    if config:
        path = tmp_path / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    checkpoint = Checkpoint(ModelSettings(**model))
    checkpoint.weights_folder = lambda: pytest.fail("the weights were fetched")
    with pytest.raises(ConfigError, match=says):
        checkpoint.download()
