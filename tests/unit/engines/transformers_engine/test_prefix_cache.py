"""The prefix cache saves work, stays within its bytes, and never changes a reply."""

from dataclasses import replace

import pytest

from beamsplit.errors import ConfigError
from beamsplit.generation import Progress
from tests.inprocess import serving
from tests.support.direct import (
    assert_as_generate_would,
    engine_for,
    passes,
    reply,
    request,
    together,
    words,
)
from tests.tiny import tiny_checkpoint

# Two layers of keys and values, each one head of 64 floats.
TOKEN_BYTES = 2 * 2 * 64 * 4


@pytest.fixture(scope="module")
def engine():
    return engine_for(tiny_checkpoint("text"))


async def cached(engine, ids):
    return (await reply(engine, request(engine, ids, max_tokens=1))).cached_tokens


async def test_the_next_turn_reuses_the_last_prompt_and_its_reply(engine):
    first = await reply(engine, request(engine, words(0, 40), max_tokens=12))
    turn = request(engine, words(0, 40), list(first.token_ids), words(1, 9))
    with passes(engine) as seen:
        second = await reply(engine, turn)
    assert (first.cached_tokens, second.cached_tokens) == (0, 48)
    assert seen[0] == list(turn.token_ids[48:])
    assert_as_generate_would(engine, turn, second)


async def test_a_prompt_that_is_all_cached_still_computes_its_last_block(engine):
    generation = request(engine, words(2, 32))
    await reply(engine, generation)
    again = await reply(engine, generation)
    assert again.cached_tokens == 16
    assert_as_generate_would(engine, generation, again)


async def test_a_block_is_reused_only_after_the_same_beginning(engine):
    one, other, shared = words(3, 16), words(4, 16), words(5, 17)
    await cached(engine, one + shared)
    await cached(engine, other + words(6, 17))
    assert await cached(engine, other + shared) == 16


async def test_choices_of_one_prompt_compute_it_once(engine):
    generation = request(engine, words(7, 600), max_tokens=1)
    with passes(engine) as seen:
        replies = await together(engine, [generation] * 3)
    assert [made.cached_tokens for made in replies] == [0, 592, 592]
    assert sum(map(len, seen)) == 600 + 8 + 8
    assert_as_generate_would(engine, generation, replies[-1])


async def test_a_resumed_reply_counts_only_its_prompt_as_cached(engine):
    generation = request(engine, words(8, 20), max_tokens=30)
    whole = await reply(engine, generation)
    rest = await reply(engine, replace(generation, progress=Progress(whole.token_ids[:20])))
    assert (rest.token_ids, rest.cached_tokens) == (whole.token_ids[20:], 20)


async def test_a_full_cache_drops_the_end_of_the_prompt_least_recently_used():
    engine = engine_for(tiny_checkpoint("text"), prefix_cache_bytes=96 * TOKEN_BYTES)
    old, used, new, huge = words(0, 49), words(1, 49), words(2, 17), words(3, 700)
    assert [await cached(engine, ids) for ids in (used, old, used, new)] == [0, 0, 48, 0]
    assert [await cached(engine, ids) for ids in (used, old)] == [48, 32]
    assert [await cached(engine, huge) for _ in range(2)] == [0, 96]
    assert engine.prefixes._blocks.currsize == 96 * TOKEN_BYTES
    held = [t for entry in engine.prefixes._blocks.values() for pair in entry for t in pair]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) == 96 * TOKEN_BYTES


async def test_zero_bytes_turns_it_off():
    engine = engine_for(tiny_checkpoint("text"), prefix_cache_bytes=0)
    assert [await cached(engine, words(0, 50)) for _ in range(2)] == [0, 0]


def test_a_negative_size_is_refused():
    with pytest.raises(ConfigError, match="prefix_cache_bytes"):
        engine_for(tiny_checkpoint("text"), prefix_cache_bytes=-1)


def test_usage_reports_the_cached_tokens():
    model = {"name": "m", "source": str(tiny_checkpoint("text")), "engine": "transformers"}
    with serving({"models": [model]}) as endpoint:
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        first, second = (endpoint.client.chat.completions.create(**body).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == (first.prompt_tokens - 1) // 16 * 16 > 0
