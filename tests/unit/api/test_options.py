"""An option is refused only if it would take effect, and a slip in a field's name is named."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from openai.types.beta.response_create_params import ResponseCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.support.field_lists import HARMLESS
from tests.unit.api.sdk_samples import IMAGE

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
}
PICTURE = {"role": "user", "content": [{"type": "image_url", "image_url": IMAGE}]}
INPUT_PICTURE = {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}
SEEN = {"model": "vision", "messages": [PICTURE]}
LONG = "tide " * 100
NONE, AUTO = {"type": "none"}, {"type": "auto"}
# OpenRouter, Ollama, llama.cpp, text-generation-webui, KoboldCpp, TabbyAPI, Mistral and others.
OTHER_SERVERS = """
models route provider transforms plugins usage top_a think options format keep_alive num_ctx
n_predict n_keep n_probs typical_p typ_p tfs tfs_z repeat_penalty repeat_last_n mirostat grammar
cache_prompt samplers id_slot top_n_sigma min_keep mode preset character dry_base xtc_threshold
rep_pen max_length token_healing banned_tokens temperature_last random_seed safe_prompt
prompt_mode do_sample enable_search thinking_budget search_parameters extra_body max_time k p
reasoningEffort promptCacheKey requestId num_beams stop_words
"""


def post(agents, path, **fields):
    return agents.send(path, {"model": "text", "max_tokens": 1} | BODIES[path] | fields)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("temperatuer", "temperature"),
        ("Temperature", "temperature"),
        ("max_token", "max_tokens"),
        ("topP", "top_p"),
        ("top-k", "top_k"),
        ("streem", "stream"),
        ("seeed", "seed"),
    ],
)
def test_a_slip_in_a_name_gets_a_400_that_names_the_near_field(agents, path, typed, meant):
    answer = post(agents, path, **{typed: 0})
    assert answer.status == 400
    assert answer.error["message"].startswith(
        f"{typed}: there is no such field, but there is {meant};"
    )


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"stream_options": {"include_usge": True}}, "stream_options.include_usge"),
        (CHAT, {"tools": [{"function": {"name": "a", "paramters": {}}}]}, "function.paramters"),
        (RESPONSES, {"tools": [{"name": "a", "paramters": {}}]}, "tools[0].paramters"),
        (RESPONSES, {"reasoning": {"efort": "low"}}, "reasoning.efort"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_token": 9}}, "thinking.budget_token"),
    ],
)
def test_a_slip_inside_an_option_is_named_too(agents, path, fields, named):
    assert f"{named}: there is no such field" in post(agents, path, **fields).error["message"]


@pytest.mark.parametrize("path", BODIES)
def test_no_real_field_of_another_api_is_taken_for_a_slip(agents, path):
    sdks = (
        CompletionCreateParamsStreaming,
        ResponseCreateParamsStreaming,
        MessageCreateParamsStreaming,
    )
    names = {*OTHER_SERVERS.split(), *HARMLESS}.union(*(sdk.__annotations__ for sdk in sdks))
    answers = {name: post(agents, path, **{name: 0}).text for name in names}
    assert [name for name, text in answers.items() if "no such field" in text] == []
    assert post(agents, path, maxTokens=1, temprature=None).status == 200


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_enable_thinking_is_honoured_at_the_top_of_a_request(agents, path):
    def thinks(**fields):
        assert post(agents, path, **fields).status == 200
        return not agents.prompt().endswith("</think>\n\n")

    assert (thinks(), thinks(enable_thinking=True)) == (True, True)
    assert not thinks(enable_thinking=False)
    assert thinks(enable_thinking=False, chat_template_kwargs={"enable_thinking": True})


COMPACT = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 200}}


@pytest.mark.parametrize(
    ("path", "option", "in_effect"),
    [
        (CHAT, {"length_penalty": 2, "early_stopping": True}, {"use_beam_search": True}),
        (CHAT, {"audio": {"voice": "alloy"}}, {"modalities": ["text", "audio"]}),
        (CHAT, {"mm_processor_kwargs": {"size": 1}}, SEEN),
        (CHAT, {"max_dynamic_patch": 4}, SEEN),
        (CHAT, {"guided_whitespace_pattern": " "}, {"guided_json": {"type": "object"}}),
        (CHAT, {"tools": [{"type": "custom"}], "tool_choice": "none"}, {"tool_choice": "auto"}),
        (
            RESPONSES,
            {"image": {"context_compression": "enabled"}},
            {"input": [INPUT_PICTURE], "model": "vision"},
        ),
        (
            RESPONSES,
            {"mm_processor_kwargs": {"fps": 1}},
            {"input": [INPUT_PICTURE], "model": "vision"},
        ),
        (
            RESPONSES,
            {"context_management": [{"type": "compaction", "compact_threshold": 200}]},
            {"input": LONG},
        ),
        (
            RESPONSES,
            {"response_format": {"type": "text"}},
            {"response_format": {"type": "json_object"}},
        ),
        (MESSAGES, {"context_management": {"edits": [COMPACT]}}, {"system": LONG}),
        (MESSAGES, {"container": "container_1"}, {"container": {"skills": [{"skill_id": "pdf"}]}}),
        (MESSAGES, {"resumption": {"type": "enabled"}}, {"resumption": {"token": "a"}}),
        (MESSAGES, {"mcp_servers": [{"name": "a"}], "tool_choice": NONE}, {"tool_choice": AUTO}),
        (
            MESSAGES,
            {"tools": [{"type": "bash_20250124"}], "tool_choice": NONE},
            {"tool_choice": AUTO},
        ),
    ],
)
def test_an_option_is_refused_only_where_it_would_take_effect(agents, path, option, in_effect):
    assert post(agents, path, **option).status == 200
    refused = post(agents, path, **option | in_effect)
    assert refused.status == 400
    assert any(name in refused.error["message"] for name in option | in_effect)


def test_an_image_that_may_not_be_resized_is_refused_until_it_has_been_answered(agents):
    source = {"type": "url", "url": IMAGE}
    image = {"type": "image", "source": source, "transformations": {"oversized_image": "error"}}
    asked = [{"role": "user", "content": [image]}]
    assert "oversized_image" in post(agents, MESSAGES, model="vision", messages=asked).text
    later = [*asked, {"role": "assistant", "content": "So."}, *HI]
    assert post(agents, MESSAGES, model="vision", messages=later).status == 200


def test_prewarming_reads_the_prompt_and_writes_nothing(agents):
    warm = {"prompt_cache_options": {"prewarm": True}}
    response = agents.client.responses.create(model="text", input="Warm me.", **warm)
    assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)
    assert "Warm me." in agents.prompt()
