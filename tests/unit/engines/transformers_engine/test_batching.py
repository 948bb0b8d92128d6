"""Replies share forward passes, and nothing else."""

import asyncio
import gc
import threading
from contextlib import aclosing

import llguidance
import pytest
import torch

from beamsplit.engines.transformers.runners import CPU_PREFILL_TOKENS_BESIDE_STREAMS
from beamsplit.engines.transformers.sequence import Sequence
from beamsplit.errors import Overloaded
from beamsplit.generation import Grammar, merge_deltas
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

ENDLESS = 10_000


@pytest.fixture(scope="module")
def engine():
    return engine_for(tiny_checkpoint("text"), prefix_cache_bytes=0, max_num_seqs=8)


async def queued_together(engine, generations):
    """Holds the engine's thread until all have arrived, so that they start in the same step."""
    arrived = threading.Event()
    engine._scheduler._thread.submit(arrived.wait)
    tasks = [asyncio.create_task(reply(engine, generation)) for generation in generations]
    await asyncio.sleep(0)
    load = engine.load
    arrived.set()
    return await asyncio.gather(*tasks, return_exceptions=True), load


async def test_eight_replies_take_as_many_passes_as_one(engine):
    generations = [request(engine, words(n, 5 + 7 * n)) for n in range(8)]
    with passes(engine) as seen:
        replies, load = await queued_together(engine, generations)
    prompt_tokens = sum(len(generation.token_ids) for generation in generations)
    assert [len(ids) for ids in seen] == [prompt_tokens, 8, 8, 8, 8, 8]
    assert (load.queued_tokens, engine.load.queued_tokens) == (prompt_tokens, 0)
    for generation, made in zip(generations, replies, strict=True):
        assert_as_generate_would(engine, generation, made)


async def test_replies_past_max_num_seqs_wait_for_a_place(engine):
    generations = [request(engine, words(n, 1), max_tokens=2) for n in range(11)]
    with passes(engine) as seen:
        await queued_together(engine, generations)
    assert [len(ids) for ids in seen] == [8, 8, 3, 3]


async def test_each_reply_keeps_its_own_sampling_and_grammar(engine):
    digits = Grammar(llguidance.LLMatcher.grammar_from_regex("[0-9]{40}"))
    settings = [
        {},
        {"temperature": 1, "seed": 1},
        {"temperature": 1, "seed": 2, "max_tokens": 11},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1, "logprobs": 3},
        {"logit_bias": {77: 100}, "max_tokens": 3, "logprobs": None},
        {"logit_bias": {77: 12}, "frequency_penalty": 2, "repetition_penalty": 1.5},
        {"grammar": digits},
    ]
    generations = [request(engine, words(0, 9), **own) for own in settings]
    alone = [await reply(engine, generation) for generation in generations]
    batched = await together(engine, generations)
    assert [made.token_ids for made in batched] == [made.token_ids for made in alone]
    assert len({made.token_ids for made in batched}) == len(settings)
    assert [len(entry.alternatives) for entry in batched[3].logprobs] == [3] * 6
    assert not batched[4].logprobs
    assert batched[-1].text.isdigit()


async def test_a_long_prompt_joins_a_stream_in_small_chunks_and_a_short_one_overtakes_it(engine):
    long, short = request(engine, words(1, 1500)), request(engine, words(2, 20), max_tokens=1)
    async with aclosing(engine.generate(request(engine, [9], max_tokens=ENDLESS))) as stream:
        await anext(stream)
        with passes(engine) as seen:
            (made, _), _ = await queued_together(engine, [long, short])
    assert max(map(len, seen)) == CPU_PREFILL_TOKENS_BESIDE_STREAMS + 1
    assert set(short.token_ids) <= set(next(ids for ids in seen if len(ids) > 1))
    await reply(engine, short)  # The engine is idle once this has ended.
    assert_as_generate_would(engine, long, made)


async def test_a_reply_that_outgrows_its_buffers_is_unchanged(engine, monkeypatch):
    monkeypatch.setattr("beamsplit.engines.transformers.batching.kv_cache.SPARE_TOKENS", 3)
    generation = request(engine, words(3, 10), max_tokens=20)
    assert_as_generate_would(engine, generation, await reply(engine, generation))


async def test_a_hang_up_frees_its_place_and_its_memory():
    engine = engine_for(tiny_checkpoint("text"), max_num_seqs=1)
    async with aclosing(engine.generate(request(engine, [9], max_tokens=ENDLESS))) as stream:
        await anext(stream)
        waiting = asyncio.create_task(reply(engine, request(engine, [8], max_tokens=ENDLESS)))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
    await reply(engine, request(engine, [7], max_tokens=1))
    with passes(engine) as seen:
        await reply(engine, request(engine, [7]))
    assert [len(ids) for ids in seen] == [1] * 6
    engine._scheduler._thread.submit(gc.collect).result()
    assert not [item for item in gc.get_objects() if type(item) is Sequence]


@pytest.mark.parametrize(
    ("fault", "reported"), [(ValueError, ValueError), (torch.OutOfMemoryError, Overloaded)]
)
async def test_a_pass_that_fails_halfway_fails_only_the_reply_that_caused_it(
    engine, fault, reported
):
    good, bad = request(engine, words(4, 12)), request(engine, [5, 6, 7])

    def fail_on_the_bad_prompt(*_):
        if 6 in seen[-1]:
            raise fault

    last_layer = engine._model.model.layers[-1]
    with passes(engine) as seen, last_layer.register_forward_pre_hook(fail_on_the_bad_prompt):
        (made, error), _ = await queued_together(engine, [good, bad])
    assert len(seen[0]) == 15
    assert type(error) is reported
    assert_as_generate_would(engine, good, made)


async def test_a_fault_in_one_replys_sampling_leaves_the_others_running(engine):
    good, bad = request(engine, words(5, 12)), request(engine, [5], logit_bias={10**7: 1})
    (error, made), _ = await queued_together(engine, [bad, good])
    assert isinstance(error, IndexError)
    assert_as_generate_would(engine, good, made)


async def test_a_reply_that_joins_and_leaves_midway_changes_neither(engine):
    first, second = request(engine, words(6, 30), max_tokens=60), request(engine, words(7, 11))
    stream = engine.generate(first)
    deltas = [await anext(stream)]
    joined = await reply(engine, second)
    deltas += [delta async for delta in stream]
    assert_as_generate_would(engine, first, merge_deltas(deltas))
    assert_as_generate_would(engine, second, joined)
