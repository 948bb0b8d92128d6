"""A replica that leaves as planned costs its replies nothing."""

import pytest

from beamsplit.errors import HandedOver
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.unit.pipeline.test_failover import TEXT, FlakyBackend, streamed

LIFETIMES = [3, 0, 2, 1, 2]


@pytest.fixture
def server():
    args = {"models": [scripted_model()], "ingress": {"max_failovers": 0}}
    with serving(args, FlakyBackend) as endpoint:
        endpoint.backend.error = HandedOver
        yield endpoint


def test_a_stream_is_handed_over_again_and_again_with_no_failover(server):
    text, last = streamed(server, LIFETIMES)
    assert (text, last["usage"]) == (TEXT, streamed(server, [])[1]["usage"])
    assert not server.metrics["beamsplit_failovers"]


@pytest.mark.parametrize(("seed", "kept"), [(None, [0, 3, 3, 5, 6, 8]), (7, [0] * 6)])
def test_a_whole_reply_keeps_its_tokens_unless_it_has_a_seed(server, seed, kept):
    server.backend.lifetimes = LIFETIMES
    moved = server.chat(messages=say(TEXT), seed=seed).json
    assert [len(each.progress.token_ids) for each in server.backend.generations] == kept
    undisturbed = server.chat(messages=say(TEXT), seed=seed).json
    assert (moved["choices"], moved["usage"]) == (undisturbed["choices"], undisturbed["usage"])
