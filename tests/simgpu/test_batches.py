"""Tokens that are taken straight from vLLM's batch, beside those that go through its processor."""

import asyncio

import pytest
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.generation import Generation, Sampling, merge_deltas
from beamsplit.settings import ModelSettings
from tests.tiny import tiny_checkpoint

TOKENS = 40


@pytest.fixture(scope="module")
def running():
    """The engine, and the one event loop that it may be used on."""
    model = ModelSettings(
        name="m", source=str(tiny_checkpoint("text")), engine_args={"max_model_len": 2048}
    )
    with asyncio.Runner() as runner:
        yield (engine := load_engine(Checkpoint(model))), runner.run
        engine.shutdown()


def make_generation(prompt, tokens=TOKENS, **fields):
    return Generation(
        "r", (prompt,) * 8, Sampling(tokens, temperature=0, ignore_eos=True, **fields)
    )


async def collect(engine, generation):
    deltas = []
    await engine.write_reply(generation, deltas.append)
    return merge_deltas(deltas)


def test_a_mixed_batch_gives_each_reply_its_own_tokens_and_vllm_its_statistics(
    running, monkeypatch
):
    (engine, run), steps, built = running, [], []
    monkeypatch.setattr(
        RayPrometheusStatLogger,
        "record",
        lambda _, __, step, *___, **____: step and steps.append(step),
    )

    build = RequestState.make_request_output
    monkeypatch.setattr(
        RequestState, "make_request_output", lambda *a, **k: built.append(1) or build(*a, **k)
    )

    async def ask_all():
        asked = [make_generation(n, logprobs=top) for n in (100, 101) for top in (None, 2)]
        return await asyncio.gather(*(collect(engine, generation) for generation in asked))

    first, first_scored, second, second_scored = run(ask_all())
    assert first.token_ids != second.token_ids
    for plain, scored in ((first, first_scored), (second, second_scored)):
        assert (plain.text, plain.token_ids) == (scored.text, scored.token_ids)
        assert tuple(each.token_id for each in scored.logprobs) == plain.token_ids
    assert len(built) == 2 * TOKENS + 2 * 2
    assert sum(step.num_generation_tokens for step in steps) == 4 * TOKENS
    finished = [each for step in steps for each in step.finished_requests]
    assert [each.num_generation_tokens for each in finished] == [TOKENS] * 4
    gaps = [step.inter_token_latencies_iter for step in steps]
    assert max(map(len, gaps)) == 1
    assert sum(map(len, gaps)) >= TOKENS - 1


@pytest.mark.parametrize("ending", ["cancel", "raise"])
def test_a_reply_that_is_ended_midway_gets_no_more_and_leaves_the_others_alone(running, ending):
    (engine, run), taken = running, []

    def take(delta):
        taken.append(delta)
        if len(taken) == 5 and not (ending == "cancel" and tasks[0].cancel()):
            raise KeyError

    async def ask_both():
        tasks.append(asyncio.create_task(engine.write_reply(make_generation(100, 2000), take)))
        other = collect(engine, make_generation(101))
        return await asyncio.gather(tasks[0], other, return_exceptions=True)

    tasks = []
    error, other = run(ask_both())
    assert type(error) is (KeyError if ending == "raise" else asyncio.CancelledError)
    assert (len(taken), len(other.token_ids)) == (5, TOKENS)
    assert not engine._llm.output_processor.request_states
