"""A prompt is scored in the passes that prefill it, whichever way the model is run."""

import pytest
import torch

from beamsplit.engines.transformers import engine as engine_module
from beamsplit.engines.transformers.sequence import PREFILL_TOKENS
from tests.support.direct import assert_as_generate_would, engine_for, request, together, words
from tests.tiny import tiny_checkpoint


@pytest.mark.parametrize("obstacle", [None, "it is told so"], ids=["batched", "plain"])
async def test_prompts_are_scored_across_chunks_and_beside_other_replies(monkeypatch, obstacle):
    monkeypatch.setattr(engine_module, "find_obstacle", lambda _: obstacle)
    engine = engine_for(tiny_checkpoint("text"))
    long, short = words(1, PREFILL_TOKENS + 1), words(2, 9)
    generations = [
        request(engine, long, max_tokens=2),
        *(request(engine, ids, max_tokens=2, prompt_logprobs=2) for ids in (long, short, [5])),
    ]
    unscored, *scored = await together(engine, generations)
    assert unscored.prompt_logprobs == ()
    for generation, made in zip(generations[1:], scored, strict=True):
        assert_as_generate_would(engine, generation, made)
        _, *ids = generation.token_ids
        with torch.inference_mode():
            rows = engine._model(torch.tensor([generation.token_ids])).logits[0, :-1]
        rows, scores = rows.log_softmax(-1), made.prompt_logprobs
        assert [score.token_id for score in scores] == ids
        own = rows[range(len(ids)), ids].tolist()
        assert [score.logprob for score in scores] == pytest.approx(own, abs=1e-3)
        best = [score.alternatives[0][1] for score in scores]
        assert best == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)
