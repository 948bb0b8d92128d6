import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from beamsplit.engines.text import Detokenizer, StopStrings
from beamsplit.generation import Generation, Sampling
from tests.tiny import tiny_checkpoint

letters = st.text("abc", min_size=1, max_size=4)


@given(st.lists(letters, max_size=8), letters)
def test_any_chunking_is_cut_just_before_the_stop_string(pieces, stop):
    stops, sent = StopStrings([stop]), ""
    for piece in pieces:
        sent += stops.feed(piece)
        if stops.found:
            break
    assert sent + stops.finish() == "".join(pieces).partition(stop)[0]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_checkpoint("text"))


def reply(tokenizer, text, visible=(), **sampling):
    generation = Generation("id", (1,), Sampling(99, **sampling), visible_token_ids=set(visible))
    return Detokenizer(tokenizer).start(generation).feed(tokenizer.encode(text))


def test_special_tokens_are_hidden_unless_asked_for(tokenizer):
    assert reply(tokenizer, "a<|im_start|>b").text == "ab"
    assert reply(tokenizer, "a<|im_start|>b", visible=[1]).text == "a<|im_start|>b"


def test_tokens_after_the_end_are_not_counted(tokenizer):
    delta = reply(tokenizer, "one two three four", stop=(" two",))
    assert (delta.text, len(delta.token_ids), delta.finish_reason) == ("one", 2, "stop")


def test_the_stop_string_that_ended_the_reply_is_named(tokenizer):
    assert reply(tokenizer, "one two three", stop=("three", "wo", "tw")).stop_string == "tw"
    assert reply(tokenizer, "one<|im_end|>", stop=("two",), stop_token_ids={2}).stop_string is None


def test_stop_strings_wait_for_min_tokens(tokenizer):
    assert reply(tokenizer, "one. two. three.", stop=(".",), min_tokens=3).text == "one. two"


BYTES = [f"<0x{byte:02X}>" for byte in "\né🌊".encode()]
WORDS = ["▁", "▁a", "b", "▁▁", "##c", ".", "d</w>", "Ġe", "Ã", "©", "©f", "ĠÃ"]
FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


@pytest.mark.parametrize(
    ("decoder", "is_looked_up"),
    [
        (decoders.ByteLevel(), True),
        (decoders.Metaspace(), True),
        (decoders.Sequence(FALLBACK), True),
        (decoders.Sequence([*FALLBACK, decoders.Strip(" ", 1)]), True),
        (decoders.WordPiece(), False),
        (decoders.BPEDecoder(), False),
        (None, False),
    ],
)
def test_text_that_is_looked_up_equals_text_that_is_decoded(decoder, is_looked_up):
    tokens = [*WORDS, *BYTES]
    backend = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}))
    backend.decoder = decoder
    warm, cold = (Detokenizer(SimpleNamespace(backend_tokenizer=backend)) for _ in range(2))
    cold.remember = lambda *_: None
    generation, choose = Generation("id", (1,), Sampling(99)), random.Random(0).choices
    for _ in range(1000):
        ids, texts = (
            choose(range(len(tokens)), k=16),
            (warm.start(generation), cold.start(generation)),
        )
        looked_up, decoded = ([text.feed([n]).text for n in ids] for text in texts)
        assert looked_up == decoded, [tokens[n] for n in ids]
    assert bool(warm.pieces) == is_looked_up
