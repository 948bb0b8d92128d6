"""The cache's ids are always a full tokenisation's, on each way that tokenizers treat spaces."""

import itertools
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from beamsplit.prompts import token_cache
from beamsplit.prompts.tokens import Tokens
from tests.support.downloads import SMOLLM

ADDED = [
    AddedToken("<|plain|>", special=True, normalized=False),
    AddedToken("<|left|>", special=True, normalized=False, lstrip=True),
    AddedToken("<|right|>", special=True, normalized=False, rstrip=True),
    AddedToken("<|normal|>", special=True, normalized=True),
    AddedToken("<|word|>", special=True, normalized=False, single_word=True),
    AddedToken("[short]", special=True, normalized=False),
    AddedToken("[short]\n", normalized=False),
    AddedToken("[stolen]", special=True, normalized=False),
    AddedToken("a[st", normalized=False),
    AddedToken("\n\n", normalized=False),
]
FICKLE = ["<|normal|>", "<|word|>", "[short]", "[short]\n", "[stolen]"]
WORDS = ["a", "ab", " ", "  ", "\n", "é", "🌊", "<", "|>", "river"]
SPACES = {
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first")),
    "always": (None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "prepend": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "strip": (normalizers.Strip(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
}


def tokenizer_of(kind):
    if kind == "smollm":
        backend = AutoTokenizer.from_pretrained(SMOLLM).backend_tokenizer
    else:
        backend = Tokenizer(models.BPE(unk_token="?"))
        backend.normalizer, backend.pre_tokenizer = SPACES[kind]
        corpus = ["".join(words) for words in itertools.product(WORDS, repeat=3)]
        corpus += [token.content for token in ADDED]
        backend.train_from_iterator(
            corpus, trainers.BpeTrainer(vocab_size=120, special_tokens=["?"], show_progress=False)
        )
    backend.add_tokens(ADDED)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", ["smollm", *SPACES])
def test_cached_ids_equal_a_full_tokenisations(kind, monkeypatch):
    monkeypatch.setattr(token_cache, "SHORTEST_CACHED", 0)
    tokenizer = tokenizer_of(kind)
    tokens = Tokens(tokenizer, "")
    piece = st.sampled_from([*WORDS, *(token.content for token in ADDED)])

    @settings(max_examples=300)
    @given(st.lists(st.tuples(piece, st.booleans()), max_size=14))
    def check(pieces):
        text = "".join(piece for piece, _ in pieces)
        assert tokens.encode_shielded(text) == tokenizer.encode(text, add_special_tokens=False)
        # The rest is a template's text, whose tokens must not depend on their neighbours.
        typed = "".join(
            tokens.shield(piece) if is_typed or piece in FICKLE else piece
            for piece, is_typed in pieces
        )
        assert tokens.encode_shielded(typed) == tokens._encode_whole(typed)

    check()


def test_a_later_turn_tokenises_only_what_is_new():
    tokens = Tokens(tokenizer_of("smollm"), "")
    first = f"<|im_start|>system\n{'river ' * 5000}<|im_end|>\n<|im_start|>assistant\n"
    tokens.encode_shielded(first)
    with mock.patch.object(tokens, "encode", wraps=tokens.encode) as encode:
        tokens.encode_shielded(f"{first}Hello<|im_end|>\n<|im_start|>assistant\n")
    assert [call.args[0] for call in encode.call_args_list] == [
        "<|im_start|>assistant\nHello<|im_end|>"
    ]


def test_its_memory_is_bounded_even_by_a_piece_that_is_larger_than_it():
    tokens = Tokens(tokenizer_of("smollm"), "")
    cache = token_cache.TokenCache(tokens.encode, tokens._control, [], max_bytes=10_000)
    for words in (*range(300, 340), 5000):
        assert cache.encode(" river" * words) == tokens.encode(" river" * words)
    assert 0 < cache._pieces.currsize <= 10_000
