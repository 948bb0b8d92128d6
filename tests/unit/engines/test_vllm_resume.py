"""What a resumed reply asks of vLLM. tests/simgpu/test_resume.py runs it on vLLM itself."""

import numpy as np
import pytest
from llguidance import LLMatcher

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.resume import MOST_BIASES, ResumedReply, require_start
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Generation, Progress, Sampling
from beamsplit.settings import parse_settings
from tests.scripted import scripted_model

EOS = 2


@pytest.fixture(scope="module")
def vocabulary():
    return Checkpoint(parse_settings({"models": [scripted_model()]}).models[0]).vocabulary


def mask_of(matcher):
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0


def resumed(made, vocab_size=10, **sampling):
    generation = Generation("id", (1,), Sampling(9999, **sampling), progress=Progress(tuple(made)))
    return ResumedReply(generation, None, vocab_size)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
@pytest.mark.parametrize("first", [0, EOS, 300, 49151])
def test_a_run_starts_with_exactly_the_allowed_tokens_and_is_then_free(vocabulary, share, first):
    allowed = np.random.default_rng(0).random(vocabulary.vocab_size) < share
    allowed[first] = True
    matcher = LLMatcher(vocabulary, require_start(allowed).llguidance)
    assert np.array_equal(mask_of(matcher), allowed)
    assert matcher.consume_token(first)
    for token_id in () if first == EOS else (1, 5000, 200):
        assert mask_of(matcher).all()
        assert matcher.consume_token(token_id)


def test_a_point_where_no_token_is_allowed_is_an_error():
    with pytest.raises(InvalidRequest, match="bad_words"):
        require_start(np.zeros(10, bool))


def test_a_bad_word_that_spans_the_cut_is_not_completed():
    reply = resumed([4, 5], bad_words=((5, 6), (4, 5, 7, 8), (9,)))
    assert reply.plan_next_run().grammar.llguidance == "start: <[0-5,7-9]> <[*]>*"
    assert reply.accept([7, 8, 1]) == 1
    run = reply.plan_next_run()
    assert run.progress.token_ids == (4, 5, 7)
    assert run.grammar.llguidance == "start: <[0-7,9-9]> <[*]>*"


def test_a_plain_reply_is_one_run_with_no_grammar():
    reply = resumed([4, 5])
    assert reply.plan_next_run().grammar is None
    assert (reply.accept([6, 7, 4]), reply.needs_new_run) == (3, False)


def test_a_long_reply_keeps_its_commonest_penalties_and_the_requests_own_bias():
    reply = resumed([7, 7, *range(10, 3000)], frequency_penalty=1, logit_bias={3: 5})
    bias = reply.plan_next_run().sampling.logit_bias
    assert len(bias) == MOST_BIASES
    assert (bias[3], bias[7], bias[2999]) == (5, -2, -1)


def test_no_two_runs_draw_the_same_random_numbers():
    assert len({resumed(range(n), seed=1).plan_next_run().sampling.seed for n in range(1, 9)}) == 8
