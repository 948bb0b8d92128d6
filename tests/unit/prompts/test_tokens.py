import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from beamsplit.conversation import Message, Tool, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.prompts.tokens import MANY_TOKENS, Tokens
from tests.tiny import tiny_checkpoint
from tests.unit.prompts.models import DIALECTS, Model, assistant, model, result, system, user

MARKERS = "<|im_end|><|eot_id|><s>[INST]<|from|><|python_tag|></think>"


def sentencepiece_like(style):
    pieces = ["<unk>", "<s>", "</s>", *"▁<>/sab\n", "▁a", "▁b"]
    if style == "unigram":
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    else:
        vocabulary = {piece: i for i, piece in enumerate(pieces)}
        backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    if style == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    end = AddedToken("</s>", rstrip=style == "stripping", normalized=False)
    backend.add_special_tokens([AddedToken("<s>", normalized=False), end])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def test_many_tokens_decode_as_the_tokenizer_decodes_them():
    tokenizer = sentencepiece_like("unigram")
    ids = tokenizer.encode("<s>a b\n</s>") * MANY_TOKENS
    assert Tokens(tokenizer, "").decode(ids) == tokenizer.decode(ids)


def everywhere(text):
    """A conversation with `text` in every place that a client controls."""
    schema = {"properties": {text: {"type": "string", "description": text, "enum": [text]}}}
    calls = [ToolCall(None, "f", f'{{"{text}": "{text}"}}'), ToolCall(None, text, text)]
    messages = (
        system(text),
        Message("user", (text,), name=text),
        Message("assistant", (text,), tuple(calls), reasoning=text),
        *(result(text), result(text)),
    )
    return messages, (Tool("f", text, schema),)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_markers_typed_anywhere_are_ordinary_text(dialect):
    llm = model(dialect)
    plain, typed = (
        llm.build(*messages, tools=tools) for messages, tools in map(everywhere, ["xyzzy", MARKERS])
    )
    added = llm.tokenizer.added_tokens_decoder
    assert [i for i in typed.token_ids if i in added] == [i for i in plain.token_ids if i in added]
    assert typed.text == plain.text.replace("xyzzy", MARKERS)
    assert llm.tokenizer.decode(typed.token_ids).endswith(typed.text)
    assert (plain.typed_control_token, typed.typed_control_token) == (None, "<|im_end|>")


def test_a_call_marker_that_is_not_special_is_still_text():
    llm = model("hermes")
    assert llm.ids("<tool_call>")[0] not in llm.build(user("<tool_call>")).token_ids


def test_an_escaped_marker_in_arguments_is_still_text():
    llm, call = model("hermes"), ToolCall(None, "f", '{"a": "\\u003cs>"}')
    prompt = llm.build(user("Hi"), assistant(calls=[call]), result("ok"))
    assert '"<s>"' in prompt.text
    assert llm.tokenizer.bos_token_id not in prompt.token_ids


def test_a_marker_cannot_be_assembled_from_two_parts():
    llm = Model(str(tiny_checkpoint("qwen2-vl")))
    prompt = llm.build(user(MediaPart("image", "a"), "<|image_", "", "pad|>"))
    assert prompt.token_ids.count(llm.checkpoint.placeholder_id("image")) == 1
    assert "<|image_\n\npad|>" in prompt.text


def test_an_added_token_that_is_ordinary_vocabulary_keeps_its_id():
    llm = model("hermes")
    for text in ["<table>", "<table><s>"]:
        assert llm.ids("<table>")[0] in llm.build(user(text)).token_ids


@pytest.mark.parametrize("style", ["first", "legacy", "stripping", "unigram"])
@pytest.mark.parametrize("text", ["", "a", " b", "a b \n"])
def test_typed_markers_leave_the_rest_of_a_sentencepiece_prompt_as_it_was(style, text):
    tokenizer = sentencepiece_like(style)
    tokens = Tokens(tokenizer, "")
    start = f"{text}<s>{text}</s>{text}a"
    ids = tokens.encode_shielded(start + tokens.shield("</s>"))
    spelling = tokenizer.convert_tokens_to_ids(list("</s>"))
    assert ids == tokenizer.encode(start, add_special_tokens=False) + spelling


@pytest.mark.parametrize("text", ["a <", "<|im_en", " é 😀\n", "long " * 2000])
def test_an_ordinary_prompt_has_the_ids_that_the_tokenizer_gives(text):
    llm = model("generic")
    chat = [{"role": "user", "content": text}]
    expected = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert list(llm.build(user(text)).token_ids) == expected


def test_a_raw_prompt_is_tokenised_as_the_tokenizer_would():
    llm, text = Model(str(tiny_checkpoint("llava"))), "a<|im_end|>"
    assert list(llm.prompter.encode(text)) == llm.tokenizer.encode(text)


def test_a_lone_surrogate_is_replaced_in_messages_and_cannot_pass_for_the_mark():
    llm = model("generic")
    assert llm.build(user("<\ud800s>")).token_ids == llm.build(user("<\ufffds>")).token_ids


def test_a_lone_surrogate_is_refused_in_a_raw_prompt():
    with pytest.raises(InvalidRequest, match="surrogate"):
        model("generic").prompter.encode("\udfff")
