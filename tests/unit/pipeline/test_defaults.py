"""A request wins over the config's defaults, which win over the checkpoint's."""

import pytest

from beamsplit.api.openai.choices import ChoicesRequest
from beamsplit.errors import ConfigError
from beamsplit.generation import Delta, Repetition
from beamsplit.settings import SamplingDefaults, parse_settings
from tests.inprocess import LocalBackend, serving
from tests.support.templates import real_templates, save_byte_model
from tests.support.tiny_retrieval import write_json

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 50},
}
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
NUMBERS = {
    **{"temperature": 0.5, "top_k": 7, "min_p": 0.1, "seed": 3, "min_tokens": 5},
    **{"presence_penalty": 1.5, "frequency_penalty": 0.5},
}
OTHERS = {
    **{"max_tokens": 50, "stop": ["END"], "stop_token_ids": [9], "logit_bias": {5: 2}},
    **{"bad_words": ["x"], "ignore_eos": True, "allowed_token_ids": [1, 2]},
    "thinking_token_budget": 20,
    "repetition_detection": {"max_pattern_size": 4, "min_count": 3},
}
CHECKPOINT = {
    **{"do_sample": False, "temperature": 0.7, "min_p": 0.05, "presence_penalty": 1.0},
    **{"max_new_tokens": 70, "min_new_tokens": 2, "stop_strings": ["STOP"], "eos_token_id": 8},
    **{"suppress_tokens": [3], "bad_words_ids": [[4, 5], [8]], "sequence_bias": [[[6], -1.5]]},
}
NO_THOUGHT = "<think>\n\n</think>\n\n"


class SilentBackend(LocalBackend):
    async def generate(self, model, generation, **options):
        self.generations.append(generation)
        yield Delta(finish_reason="stop")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    qwen, tuned, gpt_oss = (
        save_byte_model(folder / name, real_templates()[template])
        for name, template in (("a", "qwen3"), ("tuned", "qwen3"), ("b", "gptoss"))
    )
    write_json(folder / "tuned" / "generation_config.json", CHECKPOINT)
    models = {
        "plain": {"source": qwen},
        "configured": {"source": qwen, "sampling": NUMBERS | OTHERS},
        "tuned": {"source": tuned},
        "both": {"source": tuned, "sampling": {"temperature": 0.3, "presence_penalty": 0}},
        "quiet": {"source": qwen, "chat_template_kwargs": {"enable_thinking": False}},
        "thoughtful": {"source": qwen, "chat_template_kwargs": {"enable_thinking": True}},
        "diligent": {"source": gpt_oss, "chat_template_kwargs": {"reasoning_effort": "high"}},
    }
    listed = [{"name": name, "engine": "transformers", **keys} for name, keys in models.items()]
    with serving({"models": listed}, SilentBackend) as endpoint:
        yield endpoint


def ask(server, model, path=CHAT, **fields):
    answer = server.send(path, {"model": model, **BODIES[path], **fields})
    assert answer.status == 200, answer.text
    return server.backend.generations[-1]


def prompt(server, model, path=CHAT, **fields):
    tokens = list(ask(server, model, path, **fields).token_ids)
    return server.backend.checkpoint(model).tokenizer.decode(tokens)


def test_the_config_has_every_sampling_field_of_a_request():
    assert SamplingDefaults.model_fields.keys() <= ChoicesRequest.model_fields.keys()
    assert {*NUMBERS, *OTHERS} <= SamplingDefaults.model_fields.keys()


@pytest.mark.parametrize("path", BODIES)
def test_a_silent_request_gets_the_configs_defaults(server, path):
    assert (
        ask(server, "configured", path).sampling
        == ask(server, "plain", **NUMBERS, **OTHERS).sampling
    )
    assert server.backend.generations[-1].sampling.repetition == Repetition(1, 4, 3)


def test_a_request_overrides_each_even_with_nothing(server):
    empty = {
        "stop": [],
        "stop_token_ids": [],
        "logit_bias": {},
        "bad_words": [],
        "ignore_eos": False,
    }
    fields = dict.fromkeys(NUMBERS, 0) | empty | {"max_tokens": 9, "allowed_token_ids": [3]}
    fields["repetition_detection"] = {}
    assert ask(server, "configured", **fields).sampling == ask(server, "plain", **fields).sampling
    sampling = ask(server, "configured", MESSAGES, stop_sequences=[], min_tokens=0).sampling
    assert (sampling.stop, sampling.min_tokens) == ((), 0)


def test_null_overrides_nothing(server):
    assert ask(server, "configured", presence_penalty=None).sampling.presence_penalty == 1.5
    assert ask(server, "configured", MESSAGES, stop_sequences=None).sampling.stop == ("END",)


def test_a_default_gives_way_to_what_it_cannot_be_used_with(server):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    for fields in ({"tools": tools}, {"response_format": {"type": "json_object"}}):
        sampling = ask(server, "configured", **fields, logprobs=True).sampling
        assert (sampling.min_tokens, sampling.ignore_eos, sampling.allowed_token_ids) == (0, 0, ())
        assert sampling.presence_penalty == 1.5
    assert ask(server, "configured", max_tokens=2).sampling.min_tokens == 2


def test_the_checkpoints_generation_config_is_honoured(server):
    sampling = ask(server, "tuned").sampling
    assert (sampling.temperature, sampling.min_p, sampling.presence_penalty) == (0, 0.05, 1)
    assert (sampling.max_tokens, sampling.min_tokens, sampling.stop) == (70, 2, ("STOP",))
    assert (sampling.bad_words, sampling.logit_bias) == (((3,), (4, 5)), {6: -1.5})
    assert ask(server, "tuned", bad_words=[]).sampling.bad_words == ()
    assert ask(server, "tuned", "/v1/completions").sampling.max_tokens == 16
    sampling = ask(server, "both").sampling
    assert (sampling.temperature, sampling.min_p, sampling.presence_penalty) == (0.3, 0.05, 0)


@pytest.mark.parametrize(
    ("path", "turn_on"),
    [
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}),
        (CHAT, {"reasoning_effort": "low"}),
        ("/v1/responses", {"reasoning": {"effort": "high"}}),
        (MESSAGES, {"thinking": {"type": "adaptive"}}),
    ],
)
def test_reasoning_can_be_off_until_a_request_asks_for_it(server, path, turn_on):
    assert prompt(server, "quiet", path).endswith(NO_THOUGHT)
    assert prompt(server, "quiet", path, **turn_on).endswith("assistant\n")


def test_the_config_wins_over_the_silence_of_a_messages_request(server):
    assert prompt(server, "plain", MESSAGES).endswith(NO_THOUGHT)
    assert prompt(server, "thoughtful", MESSAGES).endswith("assistant\n")
    assert prompt(server, "thoughtful", MESSAGES, thinking={"type": "disabled"}).endswith(
        NO_THOUGHT
    )


def test_a_default_effort_stays_beside_a_requests_other_options(server):
    assert "Reasoning: high" in prompt(server, "diligent", chat_template_kwargs={"other": 1})
    assert "Reasoning: low" in prompt(server, "diligent", reasoning_effort="low")


def test_tokenize_counts_the_prompt_with_its_defaults(server):
    counted = server.send("/tokenize", {"model": "quiet", "messages": HELLO}).json["tokens"]
    assert counted == list(ask(server, "quiet").token_ids)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"sampling": {"presence_penalty": 3}}, "sampling.presence_penalty.*2"),
        ({"sampling": {"presense_penalty": 1}}, "did you mean 'presence_penalty'"),
        ({"sampling": {"min_p": 0.1}, "engine": "tgi"}, "cannot apply sampling.min_p"),
    ],
)
def test_a_wrong_default_is_refused(settings, says):
    with pytest.raises(ConfigError, match=says):
        parse_settings({"models": [{"name": "m", "source": "a/b", **settings}]})
