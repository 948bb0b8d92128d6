"""How the transformers engine shares its passes among requests to embed."""

import asyncio

import numpy as np
import pytest

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.engines.transformers.pooling.encoder import Encoder
from beamsplit.errors import ConfigError
from beamsplit.generation import PoolingInput
from beamsplit.settings import ModelSettings
from tests.support.tiny_retrieval import on_transformers, tiny_embedder, tiny_reranker


@pytest.fixture
def engine(tmp_path):
    return load_engine(Checkpoint(ModelSettings(**on_transformers("m", tiny_embedder(tmp_path)))))


@pytest.fixture
def passes(monkeypatch):
    """The lengths of the inputs in each forward pass."""
    seen, run = [], Encoder.run

    def recorded(self, inputs):
        seen.append([item.tokens for item in inputs])
        return run(self, inputs)

    monkeypatch.setattr(Encoder, "run", recorded)
    return seen


def text(tokens, token_id=7):
    return PoolingInput((token_id,) * tokens)


async def test_requests_share_a_pass_unless_padding_would_cost_more(engine, passes):
    lengths = [5, 60, 6, 5, 58, 7]
    together = await asyncio.gather(*(engine.pool([text(length)]) for length in lengths))
    assert passes == [[60, 58], [7, 6, 5, 5]]
    for length, vector in zip(lengths, together, strict=True):
        np.testing.assert_allclose(vector, await engine.pool([text(length)]), atol=1e-5)


async def test_a_query_does_not_wait_for_a_corpus_and_a_hang_up_ends_the_work(engine, passes):
    corpus = asyncio.create_task(engine.pool([text(60)] * 500))
    await asyncio.sleep(0)
    assert engine.load.queued_tokens == 30_000
    await engine.pool([text(5)])
    assert not corpus.done()
    corpus.cancel()
    await engine.pool([text(6)])
    assert sum(map(len, passes)) < 100
    assert engine.load.queued_tokens == 0


async def test_an_input_that_fails_takes_no_other_with_it(engine):
    calls = [engine.pool([text(5, token_id)]) for token_id in (7, 10**6, 8)]
    first, bad, last = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(bad, IndexError)
    assert first.shape == last.shape


def test_a_reranker_whose_head_is_missing_is_refused(tmp_path):
    config = (tiny_reranker(tmp_path / "whole") / "config.json").read_text()
    (tiny_embedder(tmp_path / "headless", modules={}) / "config.json").write_text(config)
    settings = ModelSettings(**on_transformers("m", tmp_path / "headless"))
    with pytest.raises(ConfigError, match=r"lacks 2 of its weights.*classifier"):
        load_engine(Checkpoint(settings))
