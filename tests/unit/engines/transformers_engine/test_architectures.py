"""Batched and cached or not, every kind of model replies as transformers' `generate` does."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.direct import (
    assert_as_generate_would,
    clip,
    engine_for,
    picture,
    reply,
    request,
    together,
    words,
)
from tests.support.tiny_vision import RECIPES
from tests.tiny import KINDS, TOKENIZER, tiny_checkpoint

PLAIN_KINDS = {"qwen3.5", "llama4", "lfm2-vl", "mllama"}
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}
MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "layer_types": MIXED["layer_types"] * 2,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 49152,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
# Whether it batches, its model type, and what sets it apart.
ARCHITECTURES = {
    "sliding window": (True, "mistral", {"sliding_window": 12}),
    "soft-capped attention": (True, "gemma2", MIXED),
    "experts and attention sinks": (True, "gpt_oss", MIXED | EXPERTS),
    "shared keys and values": (True, "gemma4_text", SHARED),
    "learned positions": (True, "gpt2", {}),
    "convolutions": (False, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "dynamic RoPE": (False, "llama", {"rope_parameters": DYNAMIC_ROPE}),
    "ALiBi": (False, "bloom", {}),
}


async def assert_same_replies(engine, generations):
    replies = await together(engine, generations)
    for generation, made in zip(generations, replies, strict=True):
        assert_as_generate_would(engine, generation, made)
    return [made.cached_tokens for made in replies]


@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_text_models(name, tmp_path, monkeypatch):
    batches, model_type, fields = ARCHITECTURES[name]
    monkeypatch.setattr("beamsplit.engines.transformers.batching.kv_cache.SPARE_TOKENS", 5)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **SIZES | fields)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    engine = engine_for(tmp_path)
    assert engine.batches == batches

    first = request(engine, words(0, 40), max_tokens=30)
    await assert_same_replies(engine, [first, request(engine, words(1, 5))])
    history = [*first.token_ids, *(await reply(engine, first)).token_ids]
    turns = [request(engine, history, words(2, 20)), request(engine, words(0, 20), words(3, 3))]
    assert await assert_same_replies(engine, turns) == ([64, 16] if batches else [0, 0])


@pytest.fixture(scope="module", params=[kind for kind in (*KINDS, *RECIPES) if kind != "text"])
def seeing(request):
    engine = engine_for(tiny_checkpoint(request.param))
    assert engine.batches == (request.param not in PLAIN_KINDS)
    return engine


async def test_images_beside_text_and_over_several_turns(seeing):
    opening, question, one, other = words(0, 21), words(1, 20), picture(1), picture(2)
    first = request(seeing, opening, one, question)
    await assert_same_replies(seeing, [first, request(seeing, words(2, 9))])
    turns = [
        request(seeing, opening, one, words(3, 4)),
        request(seeing, opening, one, question, words(4, 7), other, words(5, 3)),
        request(seeing, opening, other, question),
        request(seeing, words(6, 3), one, question),
    ]
    same_image, second_image, other_image, moved = await assert_same_replies(seeing, turns)
    assert moved == 0
    if seeing.batches:
        assert 16 <= other_image <= len(opening) < same_image
        geometry = seeing._checkpoint.family.geometry
        assert second_image > same_image or geometry.lone_image_tiles


async def test_a_clip_over_two_turns(seeing):
    if not seeing._checkpoint.family.video:
        pytest.skip("the family takes no video")
    # In Qwen's M-RoPE, a long clip of small frames reaches past the positions of the text after it.
    prompt = [words(7, 5), clip(0, frames=12, fps=0.5), words(8, 3)]
    first = request(seeing, *prompt, max_tokens=16)
    made = await reply(seeing, first)
    assert_as_generate_would(seeing, first, made)
    second = request(seeing, *prompt, list(made.token_ids), words(9, 4))
    (cached,) = await assert_same_replies(seeing, [second])
    assert (cached > 5) == seeing.batches


async def test_an_image_that_attends_both_ways_beyond_a_sliding_window(tmp_path):
    source = shutil.copytree(tiny_checkpoint("gemma4"), tmp_path / "model")
    config = AutoConfig.from_pretrained(source)
    config.text_config.update({"use_bidirectional_attention": "vision", "sliding_window": 12})
    config.save_pretrained(source)
    engine = engine_for(source)
    history = [words(0, 37), picture(1), words(1, 5)]
    await assert_same_replies(engine, [request(engine, *history)])
    turn = request(engine, *history, picture(2), words(2, 3))
    (cached,) = await assert_same_replies(engine, [turn])
    assert cached > 37
