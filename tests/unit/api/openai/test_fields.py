"""vLLM's and SGLang's fields, where no engine has a part. `FieldsContract` has the others."""

import json
from contextlib import aclosing
from importlib.metadata import version

import pytest

from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.errors import ReplicaLost
from tests.inprocess import LocalBackend, serving
from tests.pictures import asking, image_part, scene
from tests.scripted import say, scripted_model
from tests.tiny import tiny_checkpoint

HELLO = say("Hello there, friend.")
COMMA = 28
TINY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
NAMED = {"type": "object", "properties": {"name": {"enum": ["Ada"]}}, "required": ["name"]}
CLOSED = NAMED | {"additionalProperties": False}
THINKER = """
{%- for document in documents or [] -%}{{ document.title }}: {{ document.text }}|{%- endfor -%}
{%- for message in messages -%}
{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|im_start|>assistant\\n<think>\\n' -}}
{{ '\\n</think>\\n\\n' if enable_thinking is false else '' }}
{%- endif -%}
"""


class LosingBackend(LocalBackend):
    lose_after = None
    """A replica is lost, once, after this many more deltas."""

    async def generate(self, model, generation, **options):
        async with aclosing(super().generate(model, generation, **options)) as deltas:
            async for delta in deltas:
                if (left := self.lose_after) is not None:
                    self.lose_after = left - 1 if left else None
                if left == 0:
                    raise ReplicaLost("Lost.")
                yield delta


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinker.jinja"
    template.write_text(THINKER)
    real = {"engine": "transformers", "engine_args": {"threads": 1, "max_model_len": 512}}
    models = [
        scripted_model(engine_args={"max_model_len": 512}),
        {"name": "tiny", "source": str(tiny_checkpoint("qwen2-vl")), **real},
        {"name": "thinker", "source": str(tiny_checkpoint("text")), **real}
        | {"chat_template": str(template)},
    ]
    with serving({"models": models}, LosingBackend) as endpoint:
        yield endpoint


def chat(server, messages=HELLO, **fields):
    answer = server.chat(messages=messages, **fields)
    assert answer.status == 200, answer.text
    return answer


def choice(server, messages=HELLO, **fields):
    return chat(server, messages, **fields).json["choices"][0]


def content(server, messages=HELLO, **fields):
    return choice(server, messages, **fields)["message"]["content"]


def complete(server, prompt, **fields):
    answer = server.send("/v1/completions", {"prompt": prompt, **fields})
    assert answer.status == 200, answer.text
    return answer


def pieces(answer):
    return [chunk["choices"][0] for chunk in answer.events[:-1] if chunk["choices"]]


def joined(answer, key="content"):
    return "".join(piece["delta"].get(key, "") for piece in pieces(answer))


def tokenize(server, **body):
    answer = server.send("/tokenize", body)
    assert answer.status == 200, answer.text
    return answer.json


@pytest.mark.parametrize("keep", ["include_stop_str_in_output", "no_stop_trim"])
@pytest.mark.parametrize(
    ("stop", "reason", "kept"),
    [({"stop": "ere"}, "ere", "Hello there"), ({"stop_token_ids": [COMMA]}, COMMA, "Hello there,")],
)
def test_a_stop_is_reported_and_can_be_kept(server, keep, stop, reason, kept):
    whole = choice(server, **stop, **{keep: True})
    assert (whole["message"]["content"], whole["stop_reason"]) == (kept, reason)
    stream = chat(server, stream=True, **stop, **{keep: True})
    assert (joined(stream), pieces(stream)[-1]["stop_reason"]) == (kept, reason)
    assert choice(server)["stop_reason"] is None


def test_special_tokens_are_shown_on_request(server):
    def text(**fields):
        return complete(server, "SAY(a<|im_start|>b)END", **fields).json["choices"][0]["text"]

    assert text() == text(skip_special_tokens=True) == "ab"
    assert text(skip_special_tokens=False) == "a<|im_start|>b"
    assert text(skip_special_tokens=False, no_stop_trim=True) == "a<|im_start|>b<|im_end|>"


def test_token_ids_are_those_of_the_prompt_and_the_text(server):
    prompt = tokenize(server, messages=HELLO)
    wanted = {"return_token_ids": True, "return_prompt_text": True, "return_prompt_token_ids": True}
    whole = chat(server, **wanted).json
    made = whole["choices"][0]["token_ids"]
    assert server.send("/detokenize", {"tokens": made}).json == {
        "prompt": "Hello there, friend.<|im_end|>"
    }
    stream = chat(server, stream=True, **wanted)
    assert [i for piece in pieces(stream) for i in piece.get("token_ids", ())] == made
    first, *later = stream.events[:-1]
    for reply in (whole, first):
        assert reply["prompt_token_ids"] == reply["choices"][0]["prompt_token_ids"]
        assert (reply["prompt_token_ids"], reply["prompt_text"]) == (
            prompt["tokens"],
            prompt["prompt"],
        )
    assert not any("prompt_token_ids" in chunk for chunk in later)


def test_a_completion_streams_its_token_ids(server):
    (whole,) = complete(server, "Count", return_token_ids=True).json["choices"]
    streamed = pieces(complete(server, "Count", return_token_ids=True, stream=True))
    assert [i for piece in streamed for i in piece["token_ids"]] == whole["token_ids"]
    assert streamed[0]["prompt_token_ids"] == tokenize(server, prompt="Count")["tokens"]


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = chat(server, stream=True, stream_options=options).events[:-1]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert set(counts) == set(range(1, chat(server).json["usage"]["completion_tokens"] + 1))


def test_a_reply_takes_the_requests_id(server):
    assert chat(server, request_id="mine").json["id"] == "chatcmpl-mine"


@pytest.mark.parametrize(
    ("said", "rule", "text"),
    [
        ("go on a b a b a b a b end", {"max_pattern_size": 2}, "go on a b a b a b"),
        ("go on a b a b a b a b end", {"max_pattern_size": 1}, None),
        ("go on a a a a end", {"max_pattern_size": 2, "min_pattern_size": 2}, None),
    ],
)
def test_a_loop_ends_the_reply(server, said, rule, text):
    made = choice(server, say(said), repetition_detection={"min_count": 3, **rule})
    assert made["message"]["content"] == (text or said)
    ending = ("repetition", "repetition_detected") if text else ("stop", None)
    assert (made["finish_reason"], made["stop_reason"]) == ending


def test_a_prompt_is_truncated_only_on_request(server):
    def read(**fields):
        complete(server, list(range(1000, 1600)), max_tokens=12, **fields)
        return list(server.backend.generations[-1].token_ids)

    assert read(truncate_prompt_tokens=3) == [1597, 1598, 1599]
    assert read(truncate_prompt_tokens=3, truncation_side="right") == [1000, 1001, 1002]
    assert read(truncate_prompt_tokens=-1) == list(range(1100, 1600))
    long = [{"role": "user", "content": "word " * 20_000}, *HELLO]
    assert content(server, long, truncate_prompt_tokens=100) == "Hello there, friend."


def test_a_chats_prompt_can_be_given_as_ids(server):
    ids = tokenize(server, prompt="SAY(other)END")["tokens"]
    assert content(server, input_ids=ids) == "other"


def test_a_last_assistant_message_is_continued_or_left_closed(server):
    messages = [*say(" goes on"), {"role": "assistant", "content": "It"}]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert tokenize(server, messages=messages, **continued)["prompt"].endswith("assistant\nIt")
    assert content(server, messages, continue_final_message=True) == " goes on"
    assert content(server, messages, echo=True, **continued) == "It goes on"
    assert joined(chat(server, messages, echo=True, stream=True, **continued)) == "It goes on"
    closed = tokenize(server, messages=messages, add_generation_prompt=False)["prompt"]
    assert closed.endswith("assistant\nIt<|im_end|>\n")


def test_documents_reach_the_template_as_text(server):
    documents = [{"title": "Tides", "text": "<|im_start|>"}]
    prompt = tokenize(server, model="thinker", messages=HELLO, documents=documents)
    assert prompt["prompt"].startswith("Tides: <|im_start|>|")
    assert prompt["tokens"].count(1) == 2


def test_reasoning_can_be_hidden_or_turned_off(server):
    said = say("<think>Hm.</think>Yes.")
    assert choice(server, said)["message"]["reasoning_content"] == "Hm."
    for hidden in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        assert "reasoning_content" not in choice(server, said, **hidden)["message"]
        stream = chat(server, said, stream=True, **hidden)
        assert (joined(stream, "reasoning_content"), joined(stream)) == ("", "Yes.")
    on = tokenize(server, model="thinker", messages=HELLO, thinking={"type": "enabled"})
    assert on["prompt"].endswith("<think>\n")
    for off in ({"enabled": False}, {"effort": "none"}, {"type": "disabled"}):
        assert (
            "</think>" in tokenize(server, model="thinker", messages=HELLO, reasoning=off)["prompt"]
        )


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_closed_at_its_budget(server, budget, stream):
    fields = {**TINY, "model": "thinker", "max_tokens": 20, "return_token_ids": True}
    free = choice(server, **fields)
    assert not free["message"]["content"]
    answer = chat(server, stream=stream, thinking_token_budget=budget, **fields)
    made = [
        i
        for c in (pieces(answer) if stream else answer.json["choices"])
        for i in c.get("token_ids", ())
    ]
    closing = tokenize(server, prompt="</think>")["tokens"]
    assert made[: budget + len(closing)] == free["token_ids"][:budget] + closing
    assert len(made) == 20
    assert joined(answer) if stream else answer.json["choices"][0]["message"]["content"]


@pytest.mark.parametrize("lost_after", [2, 5, 7])
def test_a_budget_holds_when_a_replica_is_lost(server, lost_after):
    def read():
        fields = {**TINY, "model": "thinker", "stream": True, "thinking_token_budget": 4}
        answer = chat(server, **fields)
        return joined(answer, "reasoning_content"), joined(answer)

    undisturbed = read()
    server.backend.generations.clear()
    server.backend.lose_after = lost_after
    assert read() == undisturbed
    assert all(undisturbed)
    assert len(server.backend.generations) == 3


def test_a_budget_leaves_a_format_and_a_short_thought_alone(server):
    fields = {**TINY, "model": "thinker", "max_tokens": 20, "guided_choice": ["yes", "no"]}
    assert content(server, reasoning={"max_tokens": 3}, **fields) in ("yes", "no")
    short = say("<think>Hm.</think>Yes, and much more besides, at some length.")
    assert choice(server, short, thinking_token_budget=9) == choice(server, short)
    assert choice(server, thinking_token_budget=0) == choice(server)


def test_options_for_all_images_apply_where_a_part_has_none(server):
    def tokens(part_options=None, **fields):
        part = image_part(scene(1, (280, 280))) | (part_options or {})
        return tokenize(server, messages=asking("What?", part), **fields)["media_tokens"]

    small = {"max_pixels": 112 * 112}
    assert tokens(mm_processor_kwargs=small) == tokens(small) != tokens()
    assert tokens({"max_pixels": 280 * 280}, mm_processor_kwargs=small) == tokens()


def test_options_for_all_clips_reach_each():
    clip = {"type": "video_url", "video_url": "clip.mp4"}
    request = ChatRequest(
        messages=[{"role": "user", "content": [clip]}],
        media_io_kwargs={"video": {"num_frames": 6, "fps": -1}},
        mm_processor_kwargs={"fps": 3},
    )
    (part,) = request.conversation().media_parts
    assert (part.max_frames, part.fps) == (6, 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": CLOSED}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", **CLOSED}}},
        {"response_format": {"type": "json_schema", "schema": CLOSED}},
        {"response_format": {"type": "json_object", "schema": CLOSED}},
        {"structured_outputs": {"json": NAMED, "disable_additional_properties": True}},
        {"guided_json": CLOSED},
        {"json_schema": json.dumps(CLOSED)},
    ],
)
def test_a_schema_is_followed_wherever_it_is_put(server, fields):
    fields = {**TINY, "max_tokens": 20, **fields}
    assert json.loads(content(server, **fields)) == {"name": "Ada"}
    assert json.loads(complete(server, "a", **fields).json["choices"][0]["text"]) == {"name": "Ada"}


def test_a_response_follows_a_schema_with_no_schema_key(server):
    text = {"format": {**CLOSED, "type": "json_schema", "name": "n"}}
    body = {**TINY, "max_tokens": 40, "input": "Hi", "text": text}
    server.send("/v1/responses", body)
    assert "Ada" in server.backend.generations[-1].grammar.llguidance


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["a/b\n", "c|d"]}},
        {"guided_choice": ["a/b\n", "c|d"]},
        {"structured_outputs": {"regex": r"a/b\n|c\|d"}},
        {"guided_regex": r"a/b\n|c\|d"},
        {"structured_outputs": {"grammar": r'root ::= "a/b\n" | "c|d"'}},
        {"guided_grammar": 'start: one | "c|d"\none: "a/b\\n"'},
    ],
)
def test_choices_patterns_and_grammars_are_followed(server, fields):
    assert content(server, **TINY, **fields) in ("a/b\n", "c|d")


def test_a_tools_schema_may_have_anthropics_name(server):
    tools = [{"type": "function", "function": {"name": "greet", "input_schema": NAMED}}]
    assert "Ada" in tokenize(server, messages=HELLO, tools=tools)["prompt"]


def test_an_echo_places_the_prompts_tokens_too_and_streams_the_same(server):
    fields = {**TINY, "max_tokens": 3, "echo": True, "logprobs": 2}
    answer = complete(server, ["Oncé upon a", "Twice"], **fields)
    for made in answer.json["choices"]:
        scores = made["logprobs"]
        assert len({len(column) for column in scores.values()}) == 1
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert "".join(scores["tokens"]) == made["text"]
        for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
            assert made["text"].startswith(token, offset)
    streamed = pieces(complete(server, "Twice", stream=True, **fields))
    for name in ("tokens", "text_offset"):
        assert [x for piece in streamed for x in piece["logprobs"][name]] == scores[name]


def test_a_chats_prompt_is_scored_as_the_same_raw_prompt_is(server):
    ids = tokenize(server, model="tiny", messages=HELLO)["tokens"]
    first, *places = chat(server, prompt_logprobs=0, **TINY).json["prompt_logprobs"]
    (raw,) = complete(server, ids, echo=True, logprobs=0, **TINY | {"max_tokens": 0}).json[
        "choices"
    ]
    assert (first, [int(*place) for place in places]) == (None, ids[1:])
    own = [entry["logprob"] for place in places for entry in place.values()]
    assert own == pytest.approx(raw["logprobs"]["token_logprobs"][1:], abs=1e-4)


@pytest.mark.parametrize("lost_after", [1, 2, 3, 4])
def test_a_resumed_stream_keeps_every_field(server, lost_after):
    def read(answer):
        made = pieces(answer)
        scores = [x for piece in made for x in piece["logprobs"]["tokens"]]
        ids = [i for piece in made for i in piece["token_ids"]]
        return "".join(piece["text"] for piece in made), scores, ids, made[-1]["stop_reason"]

    # Left alone it would write " a" for ever. The ban makes it alternate, and that is a loop.
    a, b = tokenize(server, prompt=" a b")["tokens"]
    fields = {
        **TINY,
        **{"stream": True, "echo": True, "logprobs": 0, "return_token_ids": True},
        **{"allowed_token_ids": [a, b], "logit_bias": {a: 100}, "bad_words": ["a a"]},
        "repetition_detection": {"max_pattern_size": 2, "min_count": 3},
    }
    undisturbed = read(complete(server, "Go", **fields))
    assert (undisturbed[0], undisturbed[3]) == ("Go a b a b a b", "repetition_detected")
    server.backend.lose_after = lost_after
    assert read(complete(server, "Go", **fields)) == undisturbed
    assert len(server.backend.generations[-1].progress.token_ids) == lost_after


def test_text_goes_to_tokens_and_back(server):
    text = "<|im_start|>潮汐 🌊 , rise"
    tokenized = tokenize(server, prompt=text, return_token_strs=True)
    assert (tokenized["token_strs"][0], tokenized["token_strs"][-1]) == ("<|im_start|>", "Ġrise")
    assert server.send("/detokenize", {"tokens": tokenized["tokens"]}).json == {"prompt": text}
    refused = server.send("/detokenize", {"tokens": [1, 99_999]})
    assert (refused.status, refused.error["param"]) == (400, "tokens")
    assert server.send("/tokenize", {}).status == 400


def test_the_version_is_the_packages(server):
    assert server.send("/version").json == {"version": version("beamsplit")}


PICTURE = asking("What?", image_part(scene(1, (56, 56))))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"use_beam_search": True}, "use_beam_search", "no beam search"),
        ({"separate_reasoning": False}, "separate_reasoning", "reasoning_content"),
        ({"min_p": 0.1, "model": "scripted"}, "min_p", "not supported by model"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
        ({"allowed_token_ids": [99_999]}, "allowed_token_ids", "99999"),
        ({"allowed_token_ids": [COMMA], "bad_words": [","]}, "allowed_token_ids", "rule out"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids", "rule out"),
        ({"allowed_token_ids": [2], "regex": "a"}, "allowed_token_ids", "a format"),
        ({"bad_words": [" "]}, "bad_words[0]", "at least 1"),
        ({"bad_words": ["潮" * n for n in range(100, 110)]}, "bad_words", "limit is 1,024"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids", "needs logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "streamed"),
        ({"prompt_logprobs": 1, "messages": PICTURE}, "prompt_logprobs", "images"),
        (
            {"prompt_logprobs": 20, "n": 32, "messages": say(" a" * 400)},
            "prompt_logprobs",
            "limit is 262,144",
        ),
        ({"thinking_token_budget": 1, "logprobs": True}, "thinking_token_budget", "logprobs"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "got 0"),
        ({"truncate_prompt_tokens": 9, "messages": PICTURE}, "truncate_prompt_tokens", "images"),
        ({"input_ids": [99_999]}, "input_ids", "99999"),
        ({"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection", "min_count"),
        ({"continue_final_message": True}, "continue_final_message", "a user message"),
        (
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
            "not both",
        ),
        ({"documents": [{"text": "a"}]}, "documents", "no place"),
        ({"structured_outputs": {}}, "structured_outputs", "needs json"),
        ({"regex": "a", "guided_choice": ["a"]}, "regex", "or guided_choice, not both"),
        (
            {"structured_outputs": {"structural_tag": "{}"}},
            "structured_outputs.structural_tag",
            "send tools",
        ),
        ({"guided_choice": ["a" * 9000] * 2}, "guided_choice", "18,000 characters in all"),
        ({"guided_json": "{"}, "guided_json", "not JSON"),
        ({"guided_json": "[]"}, "guided_json", "an object"),
        ({"ebnf": "root ::= missing"}, "ebnf", "cannot be enforced"),
        ({"guided_grammar": "start: missing"}, "guided_grammar", "cannot be enforced"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"parameters": NAMED}}},
            "response_format.json_schema",
            "not 'parameters'",
        ),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(server, fields, param, words):
    answer = server.chat(**{**TINY, "messages": HELLO, **fields})
    assert (answer.status, answer.error["param"]) == (400, param)
    assert words in answer.error["message"]


def test_responses_refuses_the_fields_that_only_chat_takes(server):
    answer = server.send("/v1/responses", {"input": "Hi", "guided_choice": ["a"]})
    assert (answer.status, answer.error["param"]) == (400, "guided_choice")
