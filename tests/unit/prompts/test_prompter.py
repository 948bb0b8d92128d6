from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest

from beamsplit.conversation import Conversation, Tool, ToolCall
from beamsplit.errors import ConfigError, InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.prompts import prompter as prompter_module
from beamsplit.prompts.tools.dialects import dialect_for
from beamsplit.prompts.tools.generic import ANSWER_NOW, ANSWER_OR_CALL
from tests.tiny import KINDS, TOKENIZER, tiny_checkpoint
from tests.unit.prompts.models import (
    DIALECTS,
    HERMES,
    LLAMA,
    MISTRAL,
    PING,
    SEP,
    TIDE,
    Model,
    assistant,
    model,
    result,
    system,
    user,
)

CALLS = [ToolCall("call_a", "tide", '{"port": "Oban"}'), ToolCall("call_b", "ping", "{}")]
A, B, CLIP = MediaPart("image", "a"), MediaPart("image", "b"), MediaPart("video", "c")
VISION = [kind for kind in KINDS if kind != "text"]
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


@cache
def vision(kind):
    return Model(str(tiny_checkpoint(kind)))


def templated(template):
    return model("generic", chat_template=template)


def in_order(text, *words):
    positions = [text.rindex(word) for word in words]
    return positions == sorted(positions)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{# version=v3-llama3.1 #}>>>all", "functionary-v3.1"),
        ("{# version=v3.llava_llama #}", "functionary-v3"),
        ("{# version=qwen2.5-text-only #}<tool_call>", "hermes"),
        (">>>all", "functionary-v3"),
        (SEP, "functionary-v2.5"),
        ("<function= <|python_tag|>", "functionary-v3.1"),
        (HERMES, "hermes"),
        ("<tool_call><function=", "generic"),
        (MISTRAL, "mistral"),
        (LLAMA, "llama3"),
        ("named SmolLM", "generic"),
    ],
)
def test_the_template_tells_the_dialect(template, name):
    assert dialect_for(None, template, {SEP, "<|eom_id|>"}).name == name


def test_the_vocabulary_tells_functionary_v2_and_a_setting_overrules_both():
    assert dialect_for(None, "", {"<|from|>"}).name == "functionary-v2"
    assert dialect_for("generic", HERMES, {"<|from|>"}).name == "generic"
    assert dialect_for(None, MISTRAL + "[ARGS]", ()).form.middle == "[ARGS]"


@pytest.mark.parametrize("kind", VISION)
def test_a_vision_prompt_is_the_processors_own(kind):
    llm = vision(kind)
    turns = [system("Be brief."), user("What?", A), assistant("A cat."), user(B, "And this?")]
    chat = [
        {
            "role": turn.role,
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in turn.parts
            ],
        }
        for turn in turns
    ]
    text = llm.checkpoint.processor.apply_chat_template(chat, add_generation_prompt=True)
    prompt = llm.build(*turns)
    assert prompt.text == text
    assert list(prompt.token_ids) == llm.tokenizer.encode(text)
    assert prompt.media_parts == (A, B)


@pytest.mark.parametrize("kind", VISION)
def test_images_in_any_role_keep_their_places_and_typed_placeholders_are_text(kind):
    llm, third = vision(kind), MediaPart("image", "c")
    prompt = llm.build(
        system("Match this: ", third),
        user("<image><|image_pad|>"),
        assistant(calls=CALLS),
        result("second", B, call_id="call_b"),
        result("first", A, call_id="call_a"),
        tools=(TIDE, PING),
    )
    assert prompt.token_ids.count(llm.checkpoint.placeholder_id("image")) == 3
    assert prompt.media_parts == (third, A, B)
    assert in_order(prompt.text, "Tide times", "Oban", "first", "second")


def test_llava_keeps_a_turn_that_is_only_text():
    assert vision("llava").build(user("Hi")).text == "USER: Hi ASSISTANT:"


@pytest.mark.parametrize("kind", ["qwen2-vl", "llava-onevision"])
def test_media_parts_follow_the_placeholders_when_a_template_regroups_them(kind):
    llm = vision(kind)
    prompt = llm.build(user(CLIP, A, "Compare."))
    ids = [llm.checkpoint.placeholder_id(part.kind) for part in prompt.media_parts]
    assert len(ids) == 2
    assert [i for i in prompt.token_ids if i in ids] == ids


def test_a_template_that_knows_only_strings_still_gets_the_images():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"
    llm = Model(str(tiny_checkpoint("llava")), chat_template=template)
    assert llm.build(user(A, "What?")).text == "user: <image>\nWhat?"


def test_an_image_is_never_lost_in_silence():
    llm = Model(str(tiny_checkpoint("llava")), chat_template="{{ messages[-1].content + '' }}")
    with pytest.raises(InvalidRequest, match="placed 1 of the 2"):
        llm.build(user(A), assistant("A cat."), user(B))
    with pytest.raises(InvalidRequest, match="takes no image"):
        model("generic").build(user(A))


@every_dialect
@pytest.mark.parametrize("tools", [(TIDE, PING), ()], ids=["with tools", "without"])
@pytest.mark.parametrize("ids", [("call_b", "call_a"), (None, "call_a"), None])
def test_results_are_matched_by_id_or_else_by_order(dialect, tools, ids):
    results = [result("high water"), result("pong")]
    if ids:
        results = [result("pong", call_id=ids[0]), result("high water", call_id=ids[1])]
    text = model(dialect).build(user("Hi"), assistant(calls=CALLS), *results, tools=tools).text
    assert in_order(text, '{"port": "Oban"}', "high water", "pong")


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([result("a", call_id="call_a")], "'call_b' in messages has no result"),
        ([result("a", call_id="call_z")], "answers 'call_z'"),
        ([result("a", call_id="call_a")] * 2, "answers 'call_a'"),
        ([result("a")] * 3, "one result too many"),
    ],
)
def test_results_that_do_not_match_the_calls_are_refused(later, message):
    with pytest.raises(InvalidRequest, match=message):
        model("generic").build(user("Hi"), assistant(calls=CALLS), *later)


@every_dialect
@pytest.mark.parametrize("arguments", ['{"port": "Ob', "", '{"a": "\\ud800"}', "[" * 5000], ids=len)
def test_a_broken_call_can_be_sent_back(dialect, arguments):
    call = assistant("", calls=[ToolCall("a", "tide", arguments)])
    prompt = model(dialect).build(
        user("Hi"), call, result("Bad JSON"), user("Again"), tools=(TIDE,)
    )
    assert in_order(prompt.text, "Bad JSON", "Again")


def test_a_call_that_was_cut_short_needs_no_result():
    call = assistant(calls=[ToolCall("a", "tide", '{"po')])
    assert in_order(model("generic").build(user("Hi"), call, user("Again")).text, '{"po', "Again")


def test_tools_reach_a_model_whose_template_ignores_them():
    turns = [system("Be brief."), user("Hi"), assistant(calls=CALLS), result("4 m"), result("pong")]
    text = model("generic").build(*turns, tools=(PING,)).text
    assert text.startswith("<|im_start|>system\nBe brief.\n\n")
    assert '<tools>[{"type": "function", "function": {"name": "ping", "description": ' in text
    assert text.endswith(
        '<|im_start|>assistant\n<tool_call>[{"name": "tide", "arguments": {"port": "Oban"}}, '
        '{"name": "ping", "arguments": {}}]</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\n4 m\n</tool_response>\n"
        "<tool_response>\npong\n</tool_response>\n"
        f"{ANSWER_NOW}<|im_end|>\n<|im_start|>assistant\n"
    )


def test_such_a_model_is_invited_to_call_again_only_while_a_tool_is_unused():
    turns = [user("Hi"), assistant(calls=CALLS[:1]), result("4 m")]
    assert ANSWER_OR_CALL in model("generic").build(*turns, tools=(TIDE, PING)).text
    assert ANSWER_NOW in model("generic").build(*turns, tools=(TIDE,)).text


def test_a_dialect_set_on_such_a_model_is_the_one_that_it_is_shown():
    text = Model(TOKENIZER, tool_format="hermes").build(tools=(PING,)).text
    assert "Check the line" in text
    assert '<tool_call>\n{"name": ' in text


def test_a_template_that_takes_tools_renders_them_itself():
    llm = model("hermes")
    tools = [{"type": "function", "function": TIDE.definition}]
    call = {"function": {"name": "tide", "arguments": {"port": "Oban"}}}
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "4 m"},
    ]
    expected = llm.tokenizer.apply_chat_template(chat, tools=tools, chat_template=HERMES)
    prompt = llm.build(user("Hi"), assistant(calls=CALLS[:1]), result("4 m"), tools=(TIDE,))
    assert list(prompt.token_ids) == expected["input_ids"]


def test_mistral_gets_short_ids_alternating_turns_and_its_system_text():
    turns = [user("One"), user("Two"), assistant(calls=CALLS[1:]), result("pong", call_id="call_b")]
    assert model("mistral").build(system("Be brief."), *turns).text == (
        "<s>[INST]One\n\nBe brief.\n\nTwo[/INST][TOOL_CALLS]c00000000{}<|im_end|>(c00000000=pong)"
    )
    text = model("mistral").build(system("A"), assistant("Hello"), system("B"), user("Hi")).text
    assert text == "<s>[INST][/INST]Hello<|im_end|>[INST]A\n\nB\n\nHi[/INST]"


@pytest.mark.parametrize(
    "on_system", ["", "{{ raise_exception('no system') }}"], ids=["ignored", "refused"]
)
def test_system_text_moves_to_the_user_where_the_role_is_unknown(on_system):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}"
        "{{ m.role }}={{ m.content }};{% endif %}{% endfor %}"
    )
    prompt = templated(template).build(system("A", "B"), system("C"), user("Hi"))
    assert prompt.text == "user=A\nB\n\nC\n\nHi;"


def test_the_stop_tokens_are_the_checkpoints_the_dialects_and_the_templates():
    def stops(llm):
        return set(llm.tokenizer.convert_ids_to_tokens(list(llm.build().stop_token_ids)))

    assert stops(model("functionary-v2")) == {"<|im_end|>", "<|stop|>"}
    assert stops(Model(tool_format="generic", chat_template=LLAMA)) == {"<|im_end|>", "<|eot_id|>"}


def test_only_markers_that_the_parser_or_the_client_needs_are_visible():
    llm = model("mistral")
    always = set(llm.ids("<think></think><|box_start|>"))
    assert llm.build().visible_token_ids == always
    with_tools = always | set(llm.ids("[TOOL_CALLS][ARGS][CALL_ID]"))
    assert llm.build(tools=(PING,)).visible_token_ids == with_tools


def test_template_options_reach_the_template():
    llm = templated("{{ mood }} {{ messages[0].content }}")
    assert llm.build(template_kwargs={"mood": "calm <"}).text == "calm < Hi"


@pytest.mark.parametrize(
    "options",
    [{"messages": []}, {"tools": []}, {"eos_token": "a"}, {"a": [{"b": "<|im_end|>"}]}],
)
def test_template_options_cannot_replace_the_request_or_add_control_tokens(options):
    with pytest.raises(InvalidRequest) as refusal:
        model("generic").build(template_kwargs=options)
    assert refusal.value.param == "chat_template_kwargs"


def test_a_templates_refusal_is_passed_on():
    llm = templated("{{ raise_exception('too rude') if rude }}{{ messages[0].content }}")
    with pytest.raises(InvalidRequest, match="too rude"):
        llm.build(template_kwargs={"rude": True})


def test_a_model_without_a_template_still_completes_text():
    llm = Model(tool_format="generic")
    assert list(llm.prompter.encode("Hi")) == llm.ids("Hi")
    with pytest.raises(InvalidRequest, match="set its `chat_template`"):
        llm.build()


def test_a_configured_template_may_be_a_file_but_must_be_sound(tmp_path):
    (tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }}")
    assert templated(str(tmp_path / "chat.jinja")).build().text == "Q: Hi"
    with pytest.raises(ConfigError, match="readable file"):
        templated(str(tmp_path / "missing.jinja"))
    with pytest.raises(ConfigError, match="not valid Jinja"):
        templated("{% for %}")


def test_threads_do_not_disturb_each_other():
    llm, texts = model("generic"), [f"{n}<|im_end|>" if n % 2 else "a " * 3000 for n in range(40)]
    expected = [llm.build(user(text)).token_ids for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert [
            p.token_ids for p in pool.map(lambda text: llm.build(user(text)), texts)
        ] == expected


def test_repeated_tools_are_checked_once_and_never_taken_for_equal_looking_ones():
    def build(default):
        schema = {"type": "object", "properties": {"repeat_me": {"default": default}}}
        conversation = Conversation((user("Hi"),), tools=(Tool("again", "", schema),))
        return model("generic").prompter.build(conversation).text

    check = mock.Mock(wraps=prompter_module.check_tools)
    with mock.patch.object(prompter_module, "check_tools", check):
        texts = [build(default) for default in (1, True, 1, True)]
    assert check.call_count == 2
    assert texts[:2] == texts[2:]
    assert '"default": 1' in texts[0]
    assert '"default": true' in texts[1]
