"""Raw completions, and logprobs on the routes beside chat, from tiny real models."""

import pytest

from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.tiny import tiny_checkpoint

GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def server():
    tiny = {"name": "tiny", "source": str(tiny_checkpoint("qwen2-vl")), "engine": "transformers"}
    with serving({"models": [scripted_model(), {**tiny, "engine_args": {"threads": 1}}]}) as ours:
        yield ours


def complete(server, prompt, **fields):
    return server.send("/v1/completions", {"prompt": prompt, **fields})


def texts(answer):
    return [choice["text"] for choice in answer.json["choices"]]


def ids_of(server, text):
    return server.backend.checkpoint("tiny").tokenizer.encode(text)


def test_the_model_reads_the_prompt_with_no_template(server):
    prompt = "<|im_start|>Once upon"
    complete(server, prompt, **GREEDY)
    generation = server.backend.generations[-1]
    assert list(generation.token_ids) == ids_of(server, prompt)
    assert generation.continues_prompt


def test_nothing_is_parsed_out_of_the_reply_or_trimmed_from_it(server):
    said = ' <think>a</think><tool_call>{"name": "f"}</tool_call> '
    (choice,) = complete(server, f"SAY({said})END", max_tokens=99).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (said, "stop")


def test_a_reply_has_sixteen_tokens_unless_more_are_asked_for(server):
    answer = complete(server, "Count").json
    assert answer["usage"]["completion_tokens"] == 16
    assert answer["choices"][0]["finish_reason"] == "length"


def test_every_form_of_a_prompt_means_the_same(server):
    ids = ids_of(server, "Once upon")
    forms = ["Once upon", ["Once upon"], ids, [ids]]
    (text,) = {texts(complete(server, form, echo=True, **GREEDY))[0] for form in forms}
    assert text == "Once upon" + texts(complete(server, ids, **GREEDY))[0]


def test_choices_are_numbered_by_prompt_and_each_prompt_is_counted_once(server):
    prompts = ["SAY(a)END", "SAY(b)END"]
    answer = complete(server, prompts, n=2)
    assert texts(answer) == ["a", "a", "b", "b"]
    assert answer.json["usage"]["prompt_tokens"] == sum(len(ids_of(server, p)) for p in prompts)


def test_a_stream_adds_up_to_the_whole_reply(server):
    fields = {"prompt": ["SAY(世界 🌍)END", "Count"], "n": 2, "echo": True, "stop": " 3"}
    whole = complete(server, **fields)
    usage = {"include_usage": True}
    *chunks, last, done = complete(server, **fields, stream=True, stream_options=usage).events
    joined, finishes = [""] * 4, []
    for chunk in chunks:
        (choice,) = chunk["choices"]
        joined[choice["index"]] += choice["text"]
        finishes += filter(None, [choice["finish_reason"]])
    assert joined == texts(whole) == ["SAY(世界 🌍)END世界 🌍"] * 2 + ["Count 0 1 2"] * 2
    assert (finishes, last["usage"], done) == (["stop"] * 4, whole.json["usage"], "[DONE]")


def test_logprobs_place_each_token_in_the_text(server):
    answer = complete(server, "Oncé upon", logprobs=2, **GREEDY)
    (choice,) = answer.json["choices"]
    logprobs, text = choice["logprobs"], "Oncé upon" + choice["text"]
    assert len(logprobs["tokens"]) == 4
    columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    for token, logprob, top, offset in zip(*map(logprobs.get, columns), strict=True):
        assert text.startswith(token, offset)
        assert (len(top), top[token], max(top.values())) == (2, logprob, logprob)
    *chunks, _ = complete(server, "Oncé upon", logprobs=2, stream=True, **GREEDY).events
    streamed = [at for chunk in chunks for at in chunk["choices"][0]["logprobs"]["text_offset"]]
    assert streamed == logprobs["text_offset"]


def test_a_response_has_the_logprobs_that_chat_gives(server):
    hello, fields = [{"role": "user", "content": "Hello"}], {**GREEDY, "top_logprobs": 2}
    (choice,) = server.chat(messages=hello, logprobs=True, **fields).json["choices"]
    events = server.send("/v1/responses", {"input": hello, "stream": True, **fields}).events
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    (part,) = events[-1]["response"]["output"][0]["content"]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == part["logprobs"]
    assert part["logprobs"] == choice["logprobs"]["content"]


def test_replies_with_logprobs_fit_openais_description(server, conforms):
    conforms(complete(server, "Once", logprobs=0, **GREEDY).json, "CreateCompletionResponse")
    scored = {"input": "Hello", "include": ["message.output_text.logprobs"], **GREEDY}
    response = server.send("/v1/responses", scored).json
    assert len(response["output"][0]["content"][0]["logprobs"]) == 4
    conforms(response, "Response")


def test_vision_markers_with_no_image_are_only_tokens(server):
    for prompt in ("<|vision_start|>", "<|vision_start|>a<|vision_end|>"):
        assert complete(server, prompt, **GREEDY).json["usage"]["completion_tokens"] == 4


def test_a_placeholder_is_refused_as_text_and_as_an_id(server):
    for prompt in ("<|image_pad|>", "<|video_pad|>", ids_of(server, "<|image_pad|>")):
        answer = complete(server, prompt, model="tiny")
        assert (answer.status, answer.error["param"]) == (400, "prompt")
        assert "placeholder" in answer.error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": ""}, "prompt", "at least one token"),
        ({"prompt": []}, "prompt", "at least one token"),
        ({"prompt": ["a", []]}, "prompt", "at least one token"),
        ({"prompt": [1, 999_999]}, "prompt", "999999"),
        ({"prompt": [1, -1]}, "prompt[1]", "-1"),
        ({"prompt": [1] * 9000}, "prompt", "context length is 8192"),
        ({"prompt": ["a"] * 11, "n": 3}, "prompt", "33 choices; the limit is 32"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "cannot be inserted"),
        ({"prompt": "a", "echo": True, "logprobs": 0}, "echo", "not supported"),
        ({"prompt": "a", "best_of": 2}, "best_of", "not supported"),
    ],
)
def test_a_bad_request_is_refused_before_any_engine_sees_it(server, fields, param, words):
    before = len(server.backend.generations)
    answer = server.send("/v1/completions", fields)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert words in answer.error["message"]
    assert len(server.backend.generations) == before
